"""`quantization: fp8`."""

import pytest

from kvrelay.core.request import CachedTokens
from kvrelay.errors import ConfigError
from tests.support.models import random_prompt
from tests.support.parity import check_shared
from tests.support.quantized import save_quantized

PROMPT = random_prompt(40)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_it_gives_the_model_that_a_quantizer_would(model_type, start_engine, tmp_path):
    model = save_quantized(tmp_path, "compressed-channel", model_type)
    at_load, stored = (
        start_engine(folder, pool=tmp_path / "pool", quantization="fp8")
        for folder in (tmp_path / "plain", model.folder)
    )
    check_shared(at_load, stored, [PROMPT], model.tokens)
    assert start_engine(tmp_path / "plain", pool=tmp_path / "pool").generate(PROMPT).cached == CachedTokens()


def test_the_transposed_experts_of_gpt_oss_stay_near_the_plain_ones(tiny_model, start_engine):
    engines = (start_engine(tiny_model("gpt_oss"), quantization=scheme) for scheme in (None, "fp8"))
    plain, rounded = (engine.generate(PROMPT, prompt_logprobs=0).prompt_logprobs[1:] for engine in engines)
    errors = sorted(abs(a.chosen - b.chosen) for a, b in zip(plain, rounded, strict=True))
    assert 0 < errors[len(errors) // 2] < 0.4


def test_it_is_refused_for_a_checkpoint_of_four_bits(start_engine, tmp_path):
    with pytest.raises(ConfigError, match="already in 4-bit awq"):
        start_engine(save_quantized(tmp_path, "awq").folder, quantization="fp8")
