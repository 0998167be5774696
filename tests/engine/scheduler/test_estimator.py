"""The estimate of computing that a load is weighed against."""

import pytest

from kvrelay.engine.scheduler.estimator import PrefillEstimator
from tests.support.models import random_prompt

QWEN3_8B_SHARE = 1 / 23_600
ATTENTION_WEIGHTS, MLP_WEIGHTS, PRODUCTS_PER_PAIR = 64 * (64 + 32 + 32 + 64), 3 * 64 * 96, 2 * 64


def test_a_long_prompt_predicts_a_short_one():
    """On an H100, an 8B model took 1.36 s for 32,768 tokens and 0.237 s for 8,192. By count alone it would be 0.34."""
    estimator = PrefillEstimator(QWEN3_8B_SHARE)
    estimator.record([range(32768)], 0, 1.36)
    assert estimator.seconds_for(range(8192)) == pytest.approx(0.237, rel=0.02)
    assert estimator.seconds_for(range(8192)) + estimator.seconds_for(range(8192, 32768)) == pytest.approx(1.36)


def test_the_chunks_of_a_step_count_together():
    estimator = PrefillEstimator(0)
    estimator.record([range(63)], 0, 1)
    assert not estimator.is_known
    estimator.record([range(40), range(100, 160)], 0, 3)  # planned while the first ran, so it took 2 s
    assert estimator.seconds_for(range(50)) == pytest.approx(1)


@pytest.mark.parametrize(
    ("model_type", "share"),
    [
        ("llama", PRODUCTS_PER_PAIR / (ATTENTION_WEIGHTS + MLP_WEIGHTS)),
        ("mixtral", PRODUCTS_PER_PAIR / (ATTENTION_WEIGHTS + 2 * MLP_WEIGHTS)),  # two experts of four
        ("gemma3_text", PRODUCTS_PER_PAIR / (ATTENTION_WEIGHTS + MLP_WEIGHTS) / 3),  # one full layer of three
        ("mistral", 0),
    ],
)
def test_an_engine_weighs_late_tokens_by_its_models_shape(model_type, share, tiny_model, start_engine):
    engine = start_engine(tiny_model(model_type))
    engine.generate(random_prompt(100), max_tokens=1)
    estimator = engine.engine._scheduler.estimator
    late, early = estimator.seconds_for(range(3000, 3001)), estimator.seconds_for(range(1))
    assert late / early == pytest.approx(1 + 3000 * share, rel=0.02)
