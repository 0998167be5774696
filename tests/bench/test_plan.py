"""Plans for traces whose answers are worked out by hand."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

from kvrelay.bench.model_shape import ModelShape
from kvrelay.cli.main import app
from kvrelay.errors import ConfigError
from tests.support.models import WINDOW, reference_model

MODEL = Path(__file__).parents[2] / "examples" / "tiny-llama-shape"
ID_BYTES = 512 * 2 * 2 * 16 * 4  # tokens, layers, K and V, head size, float32


def write_trace(path, prompts, output_length=1, spare_tokens=1):
    """Each prompt is whole ids, and then `spare_tokens` of its own."""
    rows = [
        {
            "timestamp": number,
            "input_length": 512 * len(ids) + spare_tokens,
            "output_length": output_length,
            "hash_ids": [*ids, 1000 + number] if spare_tokens else ids,
        }
        for number, ids in enumerate(prompts)
    ]
    path.write_bytes(gzip.compress("\r\n".join(map(json.dumps, reversed(rows))).encode("utf-8-sig")))
    return path


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Gives the rows, with sizes and hits counted in ids."""
    monkeypatch.setattr("kvrelay.cli.main.configure_logging", lambda: None)

    def run(prompts, flags, sizes=(), **trace):
        arguments = [write_trace(tmp_path / "trace", prompts, **trace), "--model", MODEL, "--json", tmp_path / "out"]
        arguments += ["--sizes", ", ".join(str(int(size * ID_BYTES)) for size in sizes)] if sizes else []
        result = CliRunner().invoke(app, ["plan", *map(str, arguments), *flags.split()], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return {
            row["pool_bytes"] and row["pool_bytes"] / ID_BYTES: tuple(
                row[kind]["cached_tokens"] / 512 for kind in ("shared", "unshared")
            )
            for row in json.loads((tmp_path / "out").read_text())["rows"]
        }

    return run


def test_only_a_shared_pool_serves_the_other_server(plan):
    rows = plan([[1, 2], [1, 2, 3], [1, 2, 3, 4]], "--cache-tokens 0", sizes=[5, 100])
    assert rows == {0: (0, 0), 5: (5, 2), 100: (5, 2), None: (5, 2)}


def test_devices_serve_what_the_pool_has_lost_and_the_pool_extends_it(plan):
    assert plan([[1, 2, 3], [1, 2, 3]], "--servers 1 --cache-tokens 1024", sizes=[1, 3]) == {
        0: (2, 2),
        1: (2, 2),
        3: (3, 3),
        None: (3, 3),
    }


@pytest.mark.parametrize(("store", "size", "hits"), [("folder", 21, 20), ("folder", 20, 17), ("mooncake", 21, 17)])
def test_a_full_store_evicts_tails_down_to_its_threshold(plan, store, size, hits):
    long = list(range(20))
    assert plan([long, [50], long], f"--servers 1 --cache-tokens 0 --store {store}", [size])[size] == (hits, hits)


def test_replies_take_room_and_a_prompts_last_block_is_computed(plan):
    prompts, flags = [[1, 2], [3], [1, 2]], "--servers 1 --cache-tokens 0"
    assert plan(prompts, flags, [3], spare_tokens=0)[3][0] == 2 - 32 / 512
    assert plan(prompts, flags, [3], spare_tokens=0, output_length=513)[3][0] == 0


def test_a_hybrids_snapshots_take_room(plan):
    """Its tokens have as many bytes as the other model's, and each request adds a snapshot of just over three ids."""
    prompts, flags = [[1, 2], [3], [1, 2]], "--servers 1 --cache-tokens 0"
    plain, hybrid = (
        plan(prompts, f"{flags} --model {MODEL.with_name(name)}", [4, 12])
        for name in (MODEL.name, "tiny-qwen3.5-shape")
    )
    assert [rows[size][0] for rows in (plain, hybrid) for size in (4, 12)] == [2, 2, 0, 2]


def test_the_default_sizes_reach_the_endless_pool(plan, tmp_path):
    *_, before, largest, endless = plan([list(range(20))] * 2, f"--cache-tokens 0 --plot {tmp_path}/plan.png").items()
    assert (before, largest, endless) == ((16, (14, 0)), (32, (20, 0)), (None, (20, 0)))
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("sizes", ["1,024GiB", "64,128GiB", ",", "big"])
def test_sizes_that_are_unclear(sizes, monkeypatch):
    monkeypatch.setattr("kvrelay.cli.main.configure_logging", lambda: None)
    result = CliRunner().invoke(app, ["plan", "trace", "--model", "any", "--sizes", sizes])
    assert (result.exit_code, "--sizes" in result.output) == (2, True)


def test_it_imports_no_model_library(tmp_path):
    arguments = ["-m", "kvrelay", "plan", write_trace(tmp_path / "trace", [[1]]), "--model", MODEL]
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert imported & {"torch", "transformers", "msgspec"} == {"msgspec"}


def test_the_arithmetic_is_what_torch_counts(llama):
    shape, tokens = ModelShape.read(str(llama), "auto"), 10
    with FlopCounterMode(display=False) as counter:
        reference_model(llama).model(torch.ones(1, tokens, dtype=torch.long))
    masked = 2 * shape.products_per_pair * tokens * (tokens - 1) // 2  # eager attention computes these pairs too
    assert counter.get_total_flops() / 2 == pytest.approx(shape.prefill_products(tokens) + masked, rel=1e-3)


def test_a_window_bounds_the_cost_of_a_token(gemma):
    shape = ModelShape.read(str(gemma), "auto")
    last = shape.prefill_products(1000) - shape.prefill_products(999)
    assert last == shape.products_per_token + (WINDOW + WINDOW + 1000) * shape.products_per_pair


def test_a_multimodal_config_is_read_for_its_decoder(tmp_path):
    text = json.loads((MODEL / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"text_config": text}))
    assert ModelShape.read(str(tmp_path), "bfloat16").kv_bytes_per_token == ID_BYTES / 512 / 2
    (tmp_path / "config.json").write_text(json.dumps(text | {"num_hidden_layers": None}))
    with pytest.raises(ConfigError, match="does not describe"):
        ModelShape.read(str(tmp_path), "auto")
