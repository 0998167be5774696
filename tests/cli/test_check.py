"""`kvrelay check`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kvrelay.cli.main import app

EXAMPLES = Path(__file__).parents[2] / "examples"
LLAMA = json.loads((EXAMPLES / "tiny-llama-shape" / "config.json").read_text())


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setattr("kvrelay.cli.main.configure_logging", lambda: None)

    def check(config, *flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        result = CliRunner().invoke(app, ["check", str(tmp_path), "--json", *flags])
        return result.exit_code, json.loads(result.stdout)

    return check


def run(model):
    command = [sys.executable, "-X", "importtime", "-m", "kvrelay", "check", str(model)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_it_answers_without_torch_or_weights():
    result = run(EXAMPLES / "qwen3-8b-shape")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "can be served" in result.stdout and "144KiB" in result.stdout
    assert "typer" in imported and not imported & {"torch", "transformers"}


def test_a_refusal_exits_with_its_reason(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v32", "index_topk": 2048}))
    result = run(tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert "its attention is sparse" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(("dtype", "of_kv"), [("float32", "auto"), ("bf16", "auto"), ("bf16", "fp8")])
def test_the_bytes_of_a_token_are_the_engines(dtype, of_kv, check, gemma, start_engine):
    flags = ("--dtype", dtype, "--kv-cache-dtype", of_kv)
    status, answer = check(json.loads((gemma / "config.json").read_text()), *flags)
    ready = start_engine(gemma, dtype=dtype, kv_cache_dtype=of_kv).ready
    assert answer["kv_cache_dtype"] == ready.kv_cache_dtype
    assert (status, answer["can_be_served"], answer["takes_images"]) == (0, True, False)
    assert (answer["dtype"], answer["kv_bytes_per_token"]) == (ready.dtype, ready.kv_bytes_per_token)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gemma3n"}, "gemma3n"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE type dynamic"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantiz"),
        ({"dtype": "float64"}, "dtype is float64"),
        ({"hidden_size": "wide"}, "does not describe"),
    ],
)
def test_json_gives_the_reason(changes, words, check):
    status, answer = check(LLAMA | changes)
    assert (status, answer["can_be_served"]) == (1, False)
    assert words in answer["reason"]
