"""Settings as people write them."""

import re
from pathlib import Path

import pytest

from kvrelay.config.load import load_settings
from kvrelay.errors import ConfigError
from kvrelay.frontend.images.prompter import load_image_prompter
from kvrelay.pool.config import FolderStoreConfig

YAML = "max_batch_size: 7\nkv_cache_config:\n  host_cache_size: 1.5 GiB\n"


def from_file(tmp_path, content, **arguments):
    path = tmp_path / "settings.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_settings("model", path, **arguments)


@pytest.mark.parametrize(
    "content",
    [
        YAML,
        YAML.replace("\n", "\r\n"),
        YAML.encode("utf-8-sig"),
        YAML.encode("utf-16"),
        "---\n# comment\n" + YAML + "scheduler_config:\n",
        b'\xef\xbb\xbf{\r\n\t"max_batch_size": 7,\r\n\t"kv_cache_config": {"host_cache_size": "1536mib"}}',
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(content, tmp_path):
    read = from_file(tmp_path, content)
    assert (read.max_batch_size, read.kv_cache_config.host_cache_size) == (7, 3 << 29)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("kv_cache_config:\n  max_token: 5", "kv_cache_config: unknown key 'max_token'; did you mean 'max_tokens'?"),
        ("max_tokens: 5", "unknown key 'max_tokens'; 'max_tokens' goes under kv_cache_config"),
        ("kv_cache_config.max_tokens: 5", "'max_tokens' goes under kv_cache_config"),
        ("kv_cache_config: {max_seq_len: 5}", "'max_seq_len' goes at the top level"),
        ("role: both", "under kv_connector_config.mooncake_store or under kv_connector_config.folder_store"),
        ("tokens_per_blok:", "'tokens_per_block' goes under kv_cache_config"),
        ("MAX-BATCH-SIZE: 5", "did you mean 'max_batch_size'?"),
        ("max_num_seqs: 5", "did you mean 'max_batch_size'?"),
        ("port: 8001", "unknown key 'port'; it is given only as the flag --port"),
        ("max_batch_size: yes", "max_batch_size is not a switch"),
        ("kv_cache_config: {max_tokens: true}", "kv_cache_config: max_tokens is not a switch"),
        ("device: gpu", "device: it must be auto, cpu, cuda or cuda:N, not 'gpu'"),
        ("kv_cache_config: {disk_cache_path: $HOME/kv}", "variables are not expanded"),
        ("dtype: auto\n---\ndevice: cpu", "line 2: expected a single document in the stream, but found another"),
        ("kv_cache_config:\n\tmax_tokens: 5", "line 2: YAML takes spaces here, not a tab"),
        ("max_batch_size: 1\nmax_batch_size: 2", "line 2: 'max_batch_size' is set twice"),
        ('{\n\t"max_batch_size": 1, "max_batch_size": 2}', "'max_batch_size' is set twice"),
        ("lora_adapters: {'': folder}", "lora_adapters: an adapter's name may not be empty"),
        ("max_num_tokens: 0", "max_num_tokens: Input should be greater than 0, not 0"),
        ("lora_adapters: {a: ~no-such-user/x}", "lora_adapters.a: cannot find the home folder"),
        ("max_batch_size: 2026-13-25", "max_batch_size: Input should be a valid integer"),
        ("max_batch_size: 0x_", "a value that YAML cannot read"),
        ("enforce_eager: !!bool maybe", "a value that YAML cannot read"),
        (
            '{"kv_connector_config": {"mooncake_store": {"namespace": 1.10}}}',
            "namespace is a name, so put it in quotes",
        ),
        ("- a", "must hold `key: value` pairs"),
        ("pipeline_parallel_size: 2", "pipeline parallelism is not supported"),
        ("speculative_config: {}", "speculative_config.decoding_type: Field required"),
        ("cache_transceiver_config: {backend: UCX}", "cache_transceiver_config.backend"),
        ("tensor_parallel_size: 0", "tensor_parallel_size: Input should be greater than or equal to 1"),
        ("kv_cache_config: {disk_cache_size: 1GiB}", "disk_cache_size needs disk_cache_path"),
        ("kv_connector_config: {connector: folder-store}", "needs folder_store.path"),
        ("kv_connector_config: {connector_module: m}", "go together"),
        (
            "kv_connector_config: {connector: mooncake-store, folder_store: {path: p}}",
            "found mooncake-store and folder",
        ),
    ],
)
def test_a_bad_file_names_the_cause(content, words, tmp_path):
    with pytest.raises(ConfigError, match=re.escape(words)):
        from_file(tmp_path, content)


def test_a_key_that_is_near_none_gets_no_guess(tmp_path):
    with pytest.raises(ConfigError, match=r"^unknown key 'colour'$"):
        from_file(tmp_path, "colour: red")


@pytest.mark.parametrize(("given", "dtype"), [("BF16", "bfloat16"), ("half", "float16"), ("fp32", "float32")])
def test_a_dtype_by_its_short_name(given, dtype):
    assert load_settings("model", dtype=given).dtype == dtype


@pytest.mark.parametrize(
    ("idle", "working", "words"),
    [
        ({"enable_attention_dp": True}, {"tensor_parallel_size": 2}, "enable_attention_dp has no effect"),
        ({"pool": "dir://dev/shm/kv"}, {"pool": "dir:///dev/shm/kv"}, "did you mean dir:///dev/shm/kv?"),
        *(
            ({"kv_cache_config": idle}, {"kv_cache_config": idle | working}, f"{name} has no effect")
            for name, idle, working in [
                ("disk_cache_path", {"disk_cache_path": "/kv"}, {"disk_cache_size": "1GiB"}),
                (
                    "max_num_turns",
                    {"block_reuse_config": {"max_num_turns": 2}},
                    {"block_reuse_config": {"max_num_turns": 2, "policy": "per_conversation"}},
                ),
                (
                    "block_reuse_config",
                    {"block_reuse_config": {"policy": "per_request"}, "enable_block_reuse": False},
                    {"enable_block_reuse": True},
                ),
            ]
        ),
    ],
)
def test_a_setting_that_will_not_do_what_it_seems_to_says_so(idle, working, words, caplog):
    load_settings("model", **idle | working)
    assert not caplog.text
    load_settings("model", **idle)
    assert words in caplog.text


def test_media_hosts_on_a_text_model_say_so(tmp_path, caplog):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert (load_image_prompter(tmp_path, []), caplog.text) == (None, "")
    load_image_prompter(tmp_path, ["a.example"])
    assert "allowed_media_hosts has no effect" in caplog.text


def test_a_null_leaves_the_default_and_one_host_needs_no_list(tmp_path):
    content = (
        "max_batch_size:\nlora_adapters:\nkv_cache_config: {host_cache_size: null}\nallowed_media_hosts: a.example"
    )
    assert (
        from_file(tmp_path, content).model_dump()
        == load_settings("model", allowed_media_hosts=["a.example"]).model_dump()
    )


@pytest.mark.parametrize("name", ["1.10", "010", "0x1F", "1_000", "12:30", "no", "2026-12-25", "2026-13-25", "7"])
def test_a_name_keeps_its_text(name, tmp_path):
    content = f"""
    lora_adapters:
      {name}: {name}
    allowed_media_hosts:
      - {name}
    kv_connector_config:
      folder_store:
        path: {name}
        namespace: {name}
        model_key: {name}
        async_load: no
    """
    read = from_file(tmp_path, content)
    store = read.kv_connector_config.store
    assert {store.namespace, store.model_key, store.path.name, *read.allowed_media_hosts} == {name}
    assert (read.lora_adapters, store.async_load) == ({name: store.path}, False)


def test_adapters_from_flags_are_merged_over_those_of_the_file(tmp_path):
    read = from_file(tmp_path, "lora_adapters: {a: /old, b: ~/kept}", lora_adapters={"a": "/new", "c": "/added"})
    assert read.lora_adapters == {"a": Path("/new"), "b": Path.home() / "kept", "c": Path("/added")}


def test_flags_beat_the_file_and_leave_the_rest_of_it(tmp_path):
    content = YAML + "kv_connector_config:\n  folder_store: {path: old, role: producer, max_size: 1MiB}"
    read = from_file(tmp_path, content, pool="~/new", role="Consumer", max_batch_size=3, dtype=None)
    assert read.max_batch_size == 3
    assert read.kv_connector_config.store == FolderStoreConfig(
        path=Path.home() / "new", role="consumer", max_size=1 << 20
    )


@pytest.mark.parametrize(
    ("pool", "is_folder"),
    [
        ("dir://a.json", True),
        ("a/b", True),
        ("file://a", False),
        ("a/b.json", False),
        ("host:50051", False),
        (__file__, False),
    ],
)
def test_the_pool_shorthand(pool, is_folder):
    assert isinstance(load_settings("model", pool=pool).kv_connector_config.store, FolderStoreConfig) == is_folder


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        *(
            ({"pool": pool}, "is not dir://FOLDER")
            for pool in ("redis://host", "dir:/dev/shm/kv", "10.0.0.5", "localhost", ":50051", "host:", "[::1]:50051")
        ),
        ({"pool": "~no-such-user/x"}, "cannot find the home folder"),
        ({"config": "~no-such-user/x"}, "cannot find the home folder"),
        ({"role": "producer"}, "role needs a pool"),
        ({"pool": "folder", "segment_size": "1GiB"}, "a folder is limited by its max_size"),
        ({"pool": "folder", "role": "capacity"}, "a folder takes none"),
    ],
)
def test_shorthand_that_cannot_work(arguments, words):
    with pytest.raises(ConfigError, match=words):
        load_settings("model", **arguments)
