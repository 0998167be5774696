"""The benchmarks under load, against real servers."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from kvrelay.bench.load.mixes import MIXES
from kvrelay.checkpoint.files import resolve_model
from kvrelay.cli.main import app
from kvrelay.errors import ConfigError
from tests.support.drafts import save_eagle3_head
from tests.support.images import save_tiny_vlm
from tests.support.models import SMOL, save_tiny_model


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs a benchmark and gives its JSON. In this process, which has already paid for importing torch."""
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    monkeypatch.setattr("kvrelay.cli.main.configure_logging", lambda: None)

    def run(words, *arguments):
        arguments = ["bench", *words.split(), *map(str, arguments), "--json", str(tmp_path / "report.json")]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads((tmp_path / "report.json").read_text())

    return run


def test_throughput_starts_a_server_with_a_pool_and_one_without(bench, gemma):
    report = bench("throughput --device cpu --input-tokens 70 --output-tokens 32 --concurrency 2 --model", gemma)
    off, on = report["runs"]
    assert [(run["speed"]["requests"], run["hits"]["rate"]) for run in (off, on)] == [(8, 0), (8, 0)]
    assert (off["saved_share"], on["saved_share"]) == (None, 1)
    assert on["counters"]["pool_pages_saved_total"] == 8 * 3 * 3  # requests, blocks, layer groups


def test_the_decode_step_alone_for_every_mix_and_its_floor_afterwards(bench, tmp_path, monkeypatch):
    monkeypatch.setattr("kvrelay.bench.hardware._memory_bytes_per_s", lambda device: 1.0)
    model = ("--model", save_tiny_model(tmp_path / "model", "qwen3_moe", vocab_size=49152, eos_token_id=2))
    shutil.copy(resolve_model(SMOL, weights=False) / "tokenizer.json", tmp_path / "model")
    sizes = "--decode-batches 1,3 --input-tokens 65 --output-tokens 48"
    timed = bench(f"throughput --device cpu --mix all {sizes} --plot", tmp_path / "steps.png", *model)
    waves = bench("throughput --floors-for", tmp_path / "report.json", *model)["waves"]
    assert [(wave["batch"], wave["mix"]) for wave in waves] == [(batch, mix) for batch in (1, 3) for mix in MIXES]
    assert [wave["hit_rate"] for wave in waves] == pytest.approx([64 / 65] * 12)
    assert [wave["step_over_greedy"] for wave in waves] == [wave["step_over_greedy"] for wave in timed["waves"]]
    alone = {wave["mix"]: wave for wave in waves[:6]}
    assert {wave["decode"]["experts_touched"] for wave in alone.values()} == {2}
    assert alone["greedy"]["replies"] == alone["logprobs"]["replies"] != alone["schema"]["replies"]
    assert alone["greedy"]["replies"] != alone["sampled"]["replies"]
    assert 2 < waves[6]["decode"]["experts_touched"] <= 4


def test_every_follow_up_is_hot_on_a_roomy_server(bench, tiny):
    sizes = "--conversations 3 --first-tokens 60 --turns 2 --input-tokens 24 --output-tokens 8"
    (run,) = bench(f"multiturn {sizes} --server", tiny.url)["runs"]
    assert run["hits"]["rate"] == run["hits"]["ideal_rate"] == (64 + 96) / (60 + 92 + 124)
    assert run["hits"]["hot_share"] == 1


def test_trace(bench, tiny, tmp_path):
    ids = ([0, 1, 2], [0, 1, 3], [4, 5, 6], [0, 7, 8])
    rows = ({"timestamp": 0, "input_length": 1536, "output_length": 2, "hash_ids": each} for each in ids)
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (run,) = bench("trace --tokens-per-id 32 --concurrency 1 --server", tiny.url, trace)["runs"]
    assert run["hits"]["rate"] == run["hits"]["ideal_rate"] == 3 / 12


def test_a_workload_beyond_the_context_is_refused_before_it_begins(bench, tiny):
    with pytest.raises(ConfigError, match="context is 131,072"):
        bench("multiturn --turns 1000 --server", tiny.url)


def test_reuse_without_direct_reads_reports_a_hit_that_was_not_from_the_pool(bench, tiny):
    report = bench("reuse --no-direct-reads --lengths 128 --repeats 1", *("--server", tiny.url) * 2)
    (row,) = report["rows"]
    assert row["remote_cached_tokens"] == 96
    assert row["stream"]["worst_gap_s"] >= row["stream"]["mean_gap_s"] > 0


@pytest.mark.mooncake
def test_disaggregated_hands_the_long_prompts_over(bench, llama):
    report = bench("disaggregated --device cpu --requests 3 --input-tokens 600 --streams 2 --model", llama)
    aggregated, disaggregated = report["runs"]
    assert aggregated["computed_again_share"] is None
    assert disaggregated["computed_again_share"] < 0.5
    for run in report["runs"]:
        assert run["speed"]["requests"] == 3
        assert run["streams"]["worst_gap_s"] >= run["streams"]["token_gap"]["p99_s"] > 0


def test_speculation_on_a_model_with_no_tokenizer(bench, llama, tmp_path):
    head = save_eagle3_head(tmp_path / "head", llama, epochs=1)
    report = bench("speculation --device cpu --requests 2 --output-tokens 16 --draft", head, "--model", llama)
    off, on = report["runs"]
    assert (report["workload"]["prompts"], off["drafts"]) == ("random ids", None)
    accepted, proposed = (on["counters"].get(f"draft_tokens_{what}_total", 0) for what in ("accepted", "proposed"))
    assert on["drafts"] == {"acceptance": accepted / proposed, "share_of_output": accepted / 32}


def test_image(bench, tmp_path):
    (model := tmp_path / "model").mkdir()
    report = bench(
        "image --device cpu --pixels 96 --repeats 1 --plot", tmp_path / "a.png", "--model", save_tiny_vlm(model)
    )
    whole_blocks = (report["prompt_tokens"] - 1) // 32 * 32
    assert [report[kind]["cached_tokens"] for kind in ("cold", "local_hit", "remote_hit")] == [0, *[whole_blocks] * 2]
