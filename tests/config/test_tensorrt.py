"""Settings files that were written for TensorRT-LLM."""

import logging

import pytest

from kvrelay.config.load import load_settings
from kvrelay.config.tensorrt import IGNORED, LACKING, RENAMED
from kvrelay.errors import ConfigError

THEIRS = """
backend: PyTorch
max_batch_size: 48
max_beam_width: 1
moe_expert_parallel_size: 1
kv_cache_free_gpu_memory_fraction: 0.7
trust_remote_code: true
sparse_attention_config: null
cuda_graph_config: {enable_padding: true, batch_sizes: [1, 2, 4]}
kv_cache_config: {dtype: auto, use_kv_cache_manager_v2: true, event_buffer_max_size: 0, tokens_per_block: 64}
speculative_config:
  decoding_type: Eagle3
  speculative_model_dir: /drafts
  num_nextn_predict_layers: 2
  eagle3_one_model: true
cache_transceiver_config: {backend: DEFAULT, max_tokens_in_buffer: 8448}
"""
OURS = """
max_batch_size: 48
kv_cache_config: {free_gpu_memory_fraction: 0.7, tokens_per_block: 64}
speculative_config: {decoding_type: Eagle3, speculative_model: /drafts, max_draft_len: 2}
cache_transceiver_config: {backend: DEFAULT}
"""


@pytest.fixture
def read(tmp_path):
    def read(content, **arguments):
        (tmp_path / "settings.yaml").write_text(content)
        return load_settings("model", tmp_path / "settings.yaml", **arguments)

    return read


def test_their_file_reads_as_ours_with_one_note(read, caplog):
    with caplog.at_level(logging.INFO, "kvrelay"):
        assert read(THEIRS) == read(OURS)
    [note] = caplog.messages
    assert note.partition(": ")[2].split(", ") == [
        "backend",
        "cache_transceiver_config.max_tokens_in_buffer",
        "cuda_graph_config",
        "kv_cache_config.event_buffer_max_size",
        "kv_cache_config.use_kv_cache_manager_v2",
        "max_beam_width",
        "sparse_attention_config",
        "speculative_config.eagle3_one_model",
        "trust_remote_code",
    ]


def test_experts_are_divided_over_all_ranks_or_none(read):
    assert read("moe_expert_parallel_size: -1").moe_expert_parallel_size == 1
    assert read("moe_expert_parallel_size: 2", tensor_parallel_size=2).moe_expert_parallel_size == 2
    assert read("tensor_parallel_size: 4", enable_expert_parallel=True).moe_expert_parallel_size == 4
    with pytest.raises(ConfigError, match="must be 1, or the same as tensor_parallel_size"):
        read("moe_expert_parallel_size: 2", tensor_parallel_size=4)


def test_every_feature_that_we_lack_is_named_at_once(read):
    content = """
    max_beam_width: 4
    sparse_attention_config: {algorithm: rocket}
    kv_cache_config: {use_kv_cache_manager_v2: false}
    """
    with pytest.raises(ConfigError) as refusal:
        read(content)
    assert str(refusal.value).splitlines() == [
        "max_beam_width: beam search is not supported",
        "sparse_attention_config: sparse attention is not supported",
        "kv_cache_config.use_kv_cache_manager_v2: cache manager V1 is not supported",
    ]


@pytest.mark.parametrize("cache", ["kv_cache_config: {dtype: NAME}", "kv_cache_dtype: NAME"])
def test_the_caches_dtype_has_two_names_and_vllms_spellings(cache, read):
    names = ("BFloat16", "FP8", "fp8_e4m3", "auto")
    found = [read(cache.replace("NAME", name)).kv_cache_config.dtype for name in names]
    assert found == ["bfloat16", "fp8", "fp8", "auto"]
    with pytest.raises(ConfigError, match=r"kv_cache_config\.dtype: .* not 'fp8_e5m2'"):
        read(cache.replace("NAME", "fp8_e5m2"))


def test_two_names_for_one_setting_may_not_differ(read):
    with pytest.raises(ConfigError, match="num_nextn_predict_layers is another name for"):
        read("speculative_config: {decoding_type: MTP, max_draft_len: 3, num_nextn_predict_layers: 1}")


def test_an_argument_beats_the_file_under_either_name_and_is_not_changed(read):
    section = {"speculative_model_dir": "/other"}
    assert read(OURS, speculative_config=section).speculative_config.speculative_model == "/other"
    assert section == {"speculative_model_dir": "/other"}


def test_no_foreign_key_hides_one_of_ours(read):
    ours = read(OURS).model_dump()
    names = {*ours, *(f"{name}.{key}" for name, keys in ours.items() if isinstance(keys, dict) for key in keys)}
    assert names >= set(RENAMED.values())
    assert not names & {*IGNORED, *LACKING, *RENAMED}
