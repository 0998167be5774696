"""The commands, run as a user runs them."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import closing

import psutil
import pytest
from transformers import AutoTokenizer
from typer.testing import CliRunner

import kvrelay
from kvrelay.bench.cluster import free_port
from kvrelay.checkpoint.files import resolve_model
from kvrelay.cli.main import app
from kvrelay.errors import ConfigError
from kvrelay.web.listener import Listener
from tests.support.models import SMOL, save_tiny_model
from tests.support.waiting import eventually

KVRELAY = [sys.executable, "-m", "kvrelay"]


def run(*arguments):
    return subprocess.run([*KVRELAY, *map(str, arguments)], capture_output=True, text=True, timeout=200)


def test_version():
    assert run("--version").stdout == f"kvrelay {kvrelay.__version__}\n"


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *KVRELAY[1:], "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "fastapi", "pydantic", "numpy", "httpx"}


@pytest.fixture
def settings_of(monkeypatch):
    served = []
    monkeypatch.setattr("kvrelay.cli.main.configure_logging", lambda: None)
    monkeypatch.setattr("kvrelay.cli.serve.interrupt_on_signals", lambda: None)
    monkeypatch.setattr("kvrelay.server.run.serve", lambda settings, *_, **__: served.append(settings))

    def settings_of(flags):
        result = CliRunner().invoke(app, ["serve", "any", *flags.split()])
        assert result.exit_code == 0, result.output
        return served.pop()

    return settings_of


def test_flags_by_the_names_of_other_servers(tmp_path, settings_of):
    (file := tmp_path / "extra.yaml").write_text("kv_cache_config: {max_tokens: 9, free_gpu_memory_fraction: 0.1}")
    flags = f"--tp_size 2 --max-model-len 7 --kv_cache_free_gpu_memory_fraction 0.4 --extra_llm_api_options {file}"
    settings = settings_of(flags)
    cache = settings.kv_cache_config
    assert (settings.tensor_parallel_size, settings.max_seq_len) == (2, 7)
    assert (cache.max_tokens, cache.free_gpu_memory_fraction) == (9, 0.4)


def test_quantization_at_load(settings_of):
    assert [settings_of(flags).quantization for flags in ("", "--quantization FP8", "-q fp8")] == [None, "fp8", "fp8"]


def test_a_command_line_that_was_written_for_vllm(tmp_path, settings_of):
    (file := tmp_path / "config.yaml").write_text("kv_cache_config: {max_tokens: 9, enable_block_reuse: false}")
    settings = settings_of(
        f"--config {file} -tp 2 --revision v1 --max-model-len 32K --max-num-seqs 5 --max-num-batched-tokens 1.1k "
        "--gpu-memory-utilization 0.45 --block-size 16 --enable-prefix-caching --enable-auto-tool-choice"
    )
    cache = settings.kv_cache_config
    assert (settings.tensor_parallel_size, settings.revision, settings.max_batch_size) == (2, "v1", 5)
    assert (settings.max_seq_len, settings.max_num_tokens) == (32768, 1100)
    assert (cache.gpu_memory_utilization, cache.tokens_per_block, cache.max_tokens) == (0.45, 16, 9)
    assert cache.enable_block_reuse
    assert not settings_of(f"--config {file}").kv_cache_config.enable_block_reuse
    assert not settings_of("--no-enable-prefix-caching").kv_cache_config.enable_block_reuse
    assert "not a number of tokens" in CliRunner().invoke(app, ["serve", "any", "--max-model-len", "1.5"]).output


def test_a_folder_has_no_revisions(llama):
    result = run("serve", llama, "--revision", "v1", "--port", 0)
    assert result.returncode == 1
    assert "revision 'v1' chooses a commit on the hub" in result.stderr


def test_underscores_work_and_a_bad_setting_is_a_plain_message():
    result = run("serve", "any", "--load_format", "[bold]")
    assert (result.returncode, result.stderr) == (
        1,
        "error: load_format: Input should be 'auto' or 'dummy', not '[bold]'\n",
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--lora", "folder"], "'folder' is not NAME=FOLDER"),
        (["--lora", "a=one", "--lora", "a=two"], "the name 'a' is given twice"),
        (["--lora", "a=one", "--served-model-name", "a"], "the adapter 'a' has the served model's name"),
    ],
)
def test_an_adapter_needs_a_name_of_its_own(flags, words):
    result = run("serve", "./no-such-model", *flags)
    assert result.returncode != 0
    assert words in result.stderr


@pytest.mark.parametrize("command", [["serve", "./no-such-model"], ["router"]])
@pytest.mark.parametrize("key", ["", " "])
def test_a_blank_key_in_the_environment_is_refused(command, key, monkeypatch):
    monkeypatch.setenv("KVRELAY_API_KEY", key)
    result = run(*command)
    assert (result.returncode, "it is empty" in result.stderr) == (2, True)


def test_grpc_without_its_extra_says_how_to_install_it():
    script = "import sys; sys.modules['smg_grpc_proto'] = None; from kvrelay.cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", script, "serve", "any", "--grpc"], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("error: --grpc needs an optional extra: pip install 'kvrelay[grpc]'")


def test_the_summary_says_what_is_served(tiny):
    summary = tiny.process.log_file.read_text().partition(f" at {tiny.url}\n")[2].splitlines()
    assert summary[0].endswith(" of float32 on cpu, context 131,072")
    assert summary[1] == "  cache  131,072 tokens (64MiB), blocks of 32"
    assert re.fullmatch("  pool   .*role both.*", summary[2])


def test_a_busy_port_fails_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run("serve", "./no-such-model", "--port", port)
    assert (result.returncode, result.stderr) == (
        1,
        f"error: cannot listen on 127.0.0.1:{port}: Address already in use\n",
    )


def test_a_port_is_taken_while_its_server_still_loads():
    with closing(Listener("127.0.0.1", 0)) as first, pytest.raises(ConfigError, match="in use"):
        Listener("127.0.0.1", int(first.address.rpartition(":")[2]))


def test_a_restarted_server_gets_its_port_back_while_old_connections_linger():
    port = free_port()
    with closing(Listener("127.0.0.1", port)) as first:
        listening = first.open()
        with socket.create_connection(("127.0.0.1", port)):
            listening.accept()[0].close()
    with closing(Listener("127.0.0.1", port)) as second:
        assert second.open().getsockname()[1] == port


def test_bench_reuse(model, tmp_path):
    outputs = ["--json", tmp_path / "reuse.json", "--plot", tmp_path / "reuse.png"]
    outputs += ["--new-tokens", "1,40", "--concurrency", 3]
    result = run(
        "bench", "reuse", "--model", model, "--device", "cpu", "--lengths", "128,200", "--repeats", 2, *outputs
    )
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "reuse.json").read_text())

    assert [(row["tokens"], row["remote_cached_tokens"]) for row in report["rows"]] == [(128, 96), (200, 192)]
    figures = ("concurrency", "pooled_tokens", "new_tokens", "remote_cached_tokens", "local_cached_tokens")
    assert [[turn[name] for name in figures] for turn in report["turns"]] == [
        [1, 128, 1, 128, 128],
        [1, 128, 40, 128, 128],
        [1, 200, 1, 192, 192],
        [1, 200, 40, 192, 192],
        [3, 128, 1, 128, 128],
    ]
    assert [each["context_tokens"] for each in report["decode"]] == [16, 128, 200]
    assert report["hardware"] in result.stdout
    assert (tmp_path / "reuse.png").read_bytes().startswith(b"\x89PNG")


def test_bench_reuse_fails_when_a_hit_is_not_from_the_other_server(tiny):
    result = run("bench", "reuse", "--server", tiny.url, "--server", tiny.url, "--lengths", 128)
    assert result.returncode == 1
    assert "not a hit: 0 of 128 tokens came from the pool" in result.stderr


def test_demo(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(resolve_model(SMOL, weights=False))
    tokenizer.save_pretrained(save_tiny_model(tmp_path, vocab_size=len(tokenizer)))
    result = run("demo", "--model", tmp_path, "--device", "cpu")
    assert result.returncode == 0, result.stderr
    counts = re.findall(r"ms +([\d,]+) of ([\d,]+)", result.stdout)
    (cold, length), (replayed, _) = ([int(number.replace(",", "")) for number in pair] for pair in counts)
    assert (cold, replayed) == (0, (length - 1) // 32 * 32)


def test_an_interrupted_demo_leaves_nothing(model, tmp_path):
    with psutil.Popen([*KVRELAY, "demo", "--model", model], env=os.environ | {"TMPDIR": str(tmp_path)}) as demo:
        eventually(lambda: len(demo.children(recursive=True)) >= 4)  # two servers and their engines
        started = demo.children(recursive=True)
        demo.terminate()
        assert demo.wait(60) != 0
    assert [process for process in started if process.is_running()] == []
    assert list(tmp_path.glob("kvrelay-*")) == []


def test_a_server_that_cannot_start_has_its_log_shown(model, tmp_path):
    shutil.copy(model / "config.json", tmp_path)
    (tmp_path / "tokenizer.json").write_text("broken")
    result = run("demo", "--model", tmp_path)
    assert result.returncode == 1
    assert "cannot load the tokenizer" in result.stderr.partition("--- log of server A ---")[2]
    assert result.stderr.endswith("error: server A exited with code 1\n")
