"""The bytes that a decode step has to read."""

from pathlib import Path

import numpy as np
import pytest
import torch

from kvrelay.bench import hardware, routing
from kvrelay.bench.recording import Recording
from tests.support.models import VOCAB, reference_model, save_tiny_model

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def floor_of(monkeypatch):
    monkeypatch.setattr(hardware, "_memory_bytes_per_s", lambda device: 1.0)
    return lambda shape: hardware.DecodeFloor.measure(str(EXAMPLES / f"{shape}-shape"), "bfloat16", "cpu")


def test_a_step_reads_only_the_experts_that_it_touches(floor_of):
    floor, embeddings = floor_of("qwen3-30b-a3b"), 151936 * 2048
    assert (floor.step_bytes(0) / 2 + embeddings) / 1e9 == pytest.approx(3.3, abs=0.06)  # as its makers count
    assert (floor.step_bytes(0, experts=128) / 2 + embeddings) / 1e9 == pytest.approx(30.5, abs=0.05)


def test_a_sliding_layer_reads_only_its_window(floor_of):
    floor = floor_of("gpt-oss-20b")
    assert floor.step_bytes(1000, batch=3) - floor.step_bytes(0) == 3 * 12 * (1000 + 128) * 2 * 8 * 64 * 2


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "mixtral"])
def test_the_experts_of_a_step_are_those_that_the_routers_choose(tmp_path, monkeypatch, family):
    monkeypatch.setattr(routing, "_SEQUENCES_A_PASS", 2)
    monkeypatch.setattr(routing, "_TOKENS_A_SEQUENCE", 32)
    folder = save_tiny_model(tmp_path, family)
    tokens = np.random.default_rng(0).integers(VOCAB, size=(3, 80), dtype=np.int32)
    logits = reference_model(folder)(torch.tensor(tokens).long(), output_router_logits=True).router_logits
    chosen = [layer.view(3, 80, -1).topk(2).indices[:, 70:].tolist() for layer in logits]
    firsts = [0, 4, 2]
    sets = [
        {e for row, at in enumerate(firsts) for e in layer[row][at + step]} for layer in chosen for step in range(5)
    ]

    module = hardware.load_module(str(folder), "float32", "cpu", "auto", "eager")
    one, three = routing.route_replies(module, tokens[:, :70], [tokens[:1, 70:], tokens[:, 70:]])
    assert routing.distinct_experts(three, firsts, 5) == pytest.approx(np.mean([len(each) for each in sets]))
    assert routing.distinct_experts(one, [0], 10) == 2


def test_a_recording_gives_each_piece_with_its_time():
    recording = Recording()
    recording.pieces += [(1, b"abc"), (2, b"d")]
    assert [(recording.read(2), recording.arrived_at) for _ in range(4)] == [(b"ab", 1), (b"c", 1), (b"d", 2), (b"", 2)]


@pytest.mark.parametrize(
    ("shape", "quantization", "share"), [("qwen3-8b", "fp8", 1 / 2), ("qwen3-8b-awq", None, 17 / 64)]
)
def test_a_quantized_step_reads_fewer_bytes(shape, quantization, share):
    """The head stays in bfloat16. 4-bit weights have four bytes of scale for each 128."""
    head, layers = 2 * 151936 * 4096, 2 * 36 * 4096 * (6144 + 4096 + 3 * 12288)
    floor = hardware.DecodeFloor.measure(str(EXAMPLES / f"{shape}-shape"), "bfloat16", "cpu", "auto", quantization)
    assert floor.shared_bytes == pytest.approx(head + share * layers, rel=1e-3)
