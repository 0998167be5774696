"""RoPE as a config means it. The reference is transformers, given the same meaning in the keys that it reads."""

import math

import pytest
import torch

from kvrelay.core.request import CachedTokens
from kvrelay.errors import ConfigError
from kvrelay.model.fingerprint import fingerprint
from kvrelay.model.load import read_module
from tests.support.engines import whole_blocks
from tests.support.models import edited_copy, random_prompt, reference_model, reference_tokens, save_tiny_model

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 1024}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 512}
LINEAR = {"type": "linear", "factor": 4.0}
THETA = {"rope_type": "default", "rope_theta": 1e6}
CANCELLING = 0.8782488562869419
"""DeepSeek-R1-0528-Qwen3-8B's `attn_factor`, which is 1 / (1 + 0.1 ln 4)."""


def older(**keys):
    """The layout from before `rope_parameters`."""
    return {"rope_parameters": None, "rope_theta": 1000000, **keys}


def fingerprint_as_served(folder):
    return fingerprint(read_module(folder, "float32", torch.device("cpu"), "auto", "eager"))


@pytest.mark.parametrize(
    ("model_type", "written", "meant"),
    [
        ("qwen3", older(rope_scaling=YARN | {"attn_factor": CANCELLING}), THETA | YARN | {"attention_factor": 1.0}),
        (
            "llama",
            older(rope_scaling=YARN | {"attn_factor": 0.5, "mscale": 2.0, "mscale_all_dim": 1.0}),
            THETA | YARN | {"attention_factor": 0.5 * (1 + 0.2 * math.log(4)) / (1 + 0.1 * math.log(4))},
        ),
        ("qwen3", {"rope_parameters": THETA, "rope_scaling": YARN}, THETA | YARN),
        ("llama", {"rope_parameters": THETA, "rope_scaling": LINEAR}, THETA | LINEAR | {"rope_type": "linear"}),
        (
            "phi3",
            {"rope_parameters": THETA | {"partial_rotary_factor": 0.5}, "rope_scaling": {"rope_type": "default"}},
            THETA | {"partial_rotary_factor": 0.5},
        ),
        (
            "gemma3_text",
            older(rope_scaling=LINEAR),
            {
                "full_attention": THETA | {"rope_type": "linear", "factor": 4.0},
                "sliding_attention": {"rope_theta": 1e4},
            },
        ),
    ],
    ids=["attn_factor", "attn_factor+mscale", "theta+yarn", "theta+linear", "partial", "gemma3-type"],
)
def test_keys_that_transformers_drops_are_followed(model_type, written, meant, tiny_model, start_engine, tmp_path):
    model, prompt = edited_copy(tiny_model(model_type), tmp_path / "written", **written), random_prompt(200)
    reference = edited_copy(tiny_model(model_type), tmp_path / "meant", rope_parameters=meant)
    expected = reference_model(reference)(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max().item()
    cold, hit = (start_engine(model, pool=tmp_path / "pool").generate(prompt, logprobs=1) for _ in range(2))

    assert cold.tokens == hit.tokens == reference_tokens(reference, prompt)
    assert cold.logprobs[0].chosen == pytest.approx(expected, abs=2e-3)
    assert hit.cached == CachedTokens(pool=whole_blocks(prompt))
    assert fingerprint_as_served(model) != fingerprint(reference_model(model)), "misread pages would hit"


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("llama", older(rope_scaling=LLAMA3)),
        ("llama", older(rope_scaling=LINEAR)),
        ("llama", older(rope_interleaved=False, partial_rotary_factor=1.0, rotary_pct=1.0, rotary_emb_base=1000000)),
        ("llama", older(rope_scaling={"type": "yarn", "factor": 16.0, ORIGINAL: 256, "finetuned": True})),
        ("llama", {"rope_parameters": THETA | LLAMA3, "rope_scaling": LLAMA3, "rope_theta": 1000000}),
        ("qwen2", older(use_mrope=False, rope_scaling={"type": "default", "mrope_section": [2, 3, 3]})),
        ("qwen3", older(rope_scaling=YARN | {"attn_factor": 1, "extrapolation_factor": 1.0})),
        ("qwen3", older(rope_scaling=YARN | {"attn_factor": CANCELLING, "attention_factor": 1.0})),
        ("qwen3_moe", older(rope_scaling={"rope_type": "yarn", "factor": 4}, **{ORIGINAL: 1024})),
        ("phi3", older(partial_rotary_factor=0.75, **{ORIGINAL: 4096})),
        ("glm4_moe", older(partial_rotary_factor=0.5)),
        ("gpt_oss", older(rope_scaling=YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False})),
        ("gemma3_text", older(rope_local_base_freq=10000, rope_scaling={"rope_type": "linear", "factor": 8.0})),
    ],
)
def test_ordinary_configs_load_and_keep_their_fingerprint(model_type, keys, tiny_model, tmp_path):
    model = edited_copy(tiny_model(model_type), tmp_path, **keys)
    assert fingerprint_as_served(model) == fingerprint(reference_model(model))


@pytest.mark.parametrize(
    ("model_type", "keys", "words"),
    [
        ("llama", older(rope_scaling={"rope_type": "dynamic", "factor": 2.0}), "RoPE type dynamic"),
        ("llama", older(rope_scaling=YARN | {"llama_4_scaling_beta": 0.1}), "key llama_4_scaling_beta"),
        ("llama", older(rope_scaling=YARN | {"extrapolation_factor": 0.5}), "key extrapolation_factor"),
        ("llama", older(rope_scaling=YARN | {"apply_yarn_scaling": False}), "key apply_yarn_scaling"),
        ("llama", older(rope_scaling=YARN | {"mscale": 0.7}), "key mscale"),
        ("llama", older(rope_scaling=YARN | {"attn_factor": 0.5, "attention_factor": 1.0}), "attn_factor means"),
        ("llama", older(rope_scaling={"factor": 4.0}), "key factor"),
        ("llama", older(rope_scaling=LLAMA3 | {"type": "linear"}), "rope_type as both"),
        ("llama", older(partial_rotary_factor=0.5), "key partial_rotary_factor"),
        ("llama", older(rope_interleaved=True), "key rope_interleaved"),
        ("llama", {"rope_parameters": THETA, "rope_theta": 5e5}, "rope_theta as both"),
        ("llama", {"rope_parameters": THETA | LLAMA3, "rope_scaling": YARN}, "rope_type as both"),
        ("llama", older(rope_scaling={"type": "longrope"}), "RoPE type longrope is not supported in llama"),
        ("phi3", older(rope_scaling={"type": "longrope", "long_factor": [1] * 8}), "needs short_factor"),
        ("ministral3", {"rope_parameters": THETA}, "needs llama_4_scaling_beta"),
        ("phi3", older(rope_scaling=YARN | {ORIGINAL: 4096}), "RoPE type yarn"),
        ("gemma3_text", {"rope_parameters": THETA}, "rope_theta must be under"),
    ],
)
def test_keys_that_cannot_be_followed_are_refused(model_type, keys, words, tiny_model, start_engine, tmp_path):
    with pytest.raises(ConfigError, match=words):
        start_engine(edited_copy(tiny_model(model_type), tmp_path, **keys))


@pytest.mark.parametrize(
    ("model_type", "scaling", "default"),
    [
        ("qwen3", YARN | {ORIGINAL: 256}, 1024),
        ("qwen3", {"rope_type": "yarn", "factor": 4.0}, 1024),
        ("llama", LINEAR, 256),
        ("mistral", YARN | {ORIGINAL: 256}, 1024),  # whose window now slides
    ],
)
def test_a_scaling_lengthens_the_context(model_type, scaling, default, start_engine, tmp_path):
    window = 256 if model_type == "mistral" else None
    short = save_tiny_model(tmp_path / "short", model_type, max_position_embeddings=256, sliding_window=window)
    model, prompt = edited_copy(short, tmp_path / "long", **older(rope_scaling=scaling)), random_prompt(1016)
    cold, hit = (start_engine(model, max_seq_len=1024, pool=tmp_path / "pool").generate(prompt) for _ in range(2))

    assert cold.tokens == hit.tokens == reference_tokens(model, prompt)
    assert hit.cached == CachedTokens(pool=whole_blocks(prompt))
    assert start_engine(model).ready.max_seq_len == default
    with pytest.raises(ConfigError, match="only 1024 positions"):
        start_engine(model, max_seq_len=1025)


def test_the_context_ends_where_dual_chunk_attention_would_begin(tiny_model, start_engine, tmp_path):
    chunks = {"chunk_size": 512, "local_size": 64, ORIGINAL: 512}
    model = edited_copy(tiny_model("qwen2"), tmp_path, dual_chunk_attention_config=chunks)
    assert start_engine(model).ready.max_seq_len == 512
