"""Reads the size of a server's cache from what it publishes."""

from contextlib import suppress

import msgspec
from prometheus_client.parser import text_string_to_metric_families

DEFAULT_CACHE_TOKENS = 1 << 18
_VLLM_METRIC = b"vllm:cache_config_info{"


def from_models(document: bytes) -> int:
    """kvrelay's `/v1/models`. 0 if it does not say."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return max(0, int(msgspec.json.decode(document)["data"][0]["engine"]["cache_tokens"]))
    return 0


def from_metrics(document: bytes) -> int:
    """vLLM's `/metrics`, which has a line for each data-parallel engine. 0 if it does not say."""
    lines = b"\n".join(line for line in document.splitlines() if line.startswith(_VLLM_METRIC))
    with suppress(ValueError, LookupError):
        engines = (sample.labels for each in text_string_to_metric_families(lines.decode()) for sample in each.samples)
        return max(0, sum(int(labels["num_gpu_blocks"]) * int(labels["block_size"]) for labels in engines))
    return 0


SOURCES = {"/v1/models": from_models, "/metrics": from_metrics}
