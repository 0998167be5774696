"""Keeps a Prometheus metric's series to the models that are served."""

from collections.abc import Collection

from prometheus_client import Counter, Histogram


def drop_other_models(metric: Counter | Histogram, models: Collection[str]) -> None:
    samples = (sample.labels for family in metric.collect() for sample in family.samples)
    series = {tuple(labels.items()) for labels in samples if labels["model"] not in models and "le" not in labels}
    for labels in series:
        metric.remove(*(value for _, value in labels))
