"""Both kinds of attention on the CPU, against the definition in float64."""

import random
from typing import NamedTuple

import pytest
import torch

from kvrelay.core.layout import CacheSpec, LayerGroup
from kvrelay.kernels import native
from kvrelay.kernels.attention_cpu import CpuAttention
from kvrelay.kernels.attention_torch import TorchAttention
from kvrelay.kernels.paged import FlatBatch, Scoring, Span, paged_layers

TOLERANCE = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}
# (tokens cached, new tokens): decodes, the short chunks of speculation, and prefills that span several tasks
MIXED = [(0, 1), (31, 1), (32, 1), (300, 1), (7, 2), (90, 3), (62, 5), (64, 5), (200, 5), (96, 24), (0, 150), (45, 70)]


class Shape(NamedTuple):
    dtype: str = "float32"
    heads: int = 6
    kv_heads: int = 2
    dim: int = 16
    block: int = 16
    window: int | None = None
    softcap: float | None = None
    has_sinks: bool = False


class Requests:
    """Random sequences on shuffled pages. Whatever a request must not read is NaN."""

    def __init__(self, shape, lengths):
        torch.manual_seed(0)
        self.shape, dtype = shape, getattr(torch, shape.dtype)
        self.scoring = Scoring(shape.dim**-0.5, shape.softcap, torch.randn(shape.heads) if shape.has_sinks else None)
        heads = (shape.heads, shape.kv_heads, shape.kv_heads)
        self.qkv = [[torch.randn(length, count, shape.dim).to(dtype) for count in heads] for length in lengths]
        groups = (LayerGroup((0, 1)), LayerGroup((2, 3), shape.window))
        spec = CacheSpec(groups, shape.block, shape.kv_heads, shape.dim, shape.dtype)
        blocks = [spec.blocks_for(length) for length in lengths]
        self.table_starts = [sum(blocks[:index]) for index in range(len(blocks))]
        self.tables = torch.randperm(2 * sum(blocks), dtype=torch.int32).view(-1, 2)
        pages = torch.full((2 * sum(blocks), spec.page_stride_bytes), 255, dtype=torch.uint8)
        self.layer = paged_layers(spec, pages)[3]
        kv = pages[:, : spec.kv_bytes].view(dtype).unflatten(1, (shape.kv_heads, 2, 2, shape.block, shape.dim))
        self.stored = kv[:, :, 1]

    def slots(self, request, positions):
        pages = self.tables[self.table_starts[request] + positions // self.shape.block, 1].long()
        return pages, slice(None), slice(None), positions % self.shape.block

    def kv(self, request, positions):
        return torch.stack(self.qkv[request][1:], dim=2)[positions]

    def cache(self, request, cached):
        positions = torch.arange(max(0, cached - self.shape.window + 1) if self.shape.window else 0, cached)
        self.stored[self.slots(request, positions)] = self.kv(request, positions)

    def step(self, attention, chunks):
        """`chunks` are (request, position, tokens). Gives each one's result."""
        spans, first = [], 0
        for request, position, count in chunks:
            spans.append(Span(first, count, position, self.table_starts[request]))
            first += count
        positions = torch.cat([torch.arange(position, position + count) for _, position, count in chunks]).int()
        starts = torch.tensor([span.table_start for span in spans for _ in range(span.num_tokens)]).int()
        new = [torch.cat([self.qkv[r][part][at : at + count] for r, at, count in chunks]) for part in range(3)]
        out = attention(FlatBatch(spans, positions, starts, self.tables, torch.zeros_like(positions)))(
            self.layer, *new, self.scoring
        )
        return out.split([span.num_tokens for span in spans])

    def expected(self, request):
        shape = self.shape
        q, k, v = (part.double() for part in self.qkv[request])
        k, v = (part.repeat_interleave(shape.heads // shape.kv_heads, dim=1) for part in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k) * self.scoring.scale
        if shape.softcap:
            scores = (scores / shape.softcap).tanh() * shape.softcap
        behind = torch.arange(len(q))[:, None] - torch.arange(len(q))
        weights = scores.exp() * ((behind >= 0) & (behind < (shape.window or len(q))))
        sinks = self.scoring.sinks.double().exp()[:, None, None] if shape.has_sinks else 0
        return torch.einsum("hqk,khd->qhd", weights / (weights.sum(-1, keepdim=True) + sinks), v)


def check_step(attention, shape, chunks):
    requests = Requests(shape, [cached + new for cached, new in chunks])
    for request, (cached, _) in enumerate(chunks):
        requests.cache(request, cached)

    results = requests.step(attention, [(request, *chunk) for request, chunk in enumerate(chunks)])

    for request, ((cached, new), result) in enumerate(zip(chunks, results, strict=True)):
        torch.testing.assert_close(
            result.double(), requests.expected(request)[cached:], rtol=0, atol=TOLERANCE[shape.dtype]
        )
        written = torch.arange(cached, cached + new)
        assert torch.equal(requests.stored[requests.slots(request, written)], requests.kv(request, written))


@pytest.fixture
def attention(either_path):
    return CpuAttention if native.library() else TorchAttention


@pytest.mark.parametrize(
    "shape",
    [
        Shape(),
        Shape("bfloat16", 9, 3, 64, 32),
        Shape("float16", 4, 4, 48, 128),
        Shape("bfloat16", 8, 1, 80, 5, window=33, softcap=1.5, has_sinks=True),
        Shape(heads=32, kv_heads=1, block=5),
        Shape(window=48),
        Shape(window=1),
        Shape(softcap=1.5),
        Shape(window=20, has_sinks=True),
        Shape(dim=12),
    ],
    ids=str,
)
def test_a_mixed_batch_equals_the_definition(attention, shape):
    check_step(attention, shape, MIXED)


@pytest.mark.parametrize("seed", range(30))
def test_random_shapes_equal_the_definition(attention, seed):
    pick = random.Random(seed).choice
    dtype = pick(["float32", "bfloat16"])
    kv_heads, window = pick([1, 2, 3]), pick([None, None, 2, 31, 32, 33, 100])
    shape = Shape(dtype, kv_heads * pick([1, 2, 5, 8]), kv_heads, pick([16, 32, 80]), pick([1, 7, 32, 48]), window)
    chunks = [(pick(range(130)), pick([1, 1, 2, 3, 4, 9, 33, 65])) for _ in range(pick([1, 3, 8]))]
    check_step(attention, shape, sorted(chunks, key=lambda chunk: chunk[1] > 1))


@pytest.mark.parametrize("window", [None, 100, 700])
def test_prefills_of_several_tiles_equal_the_definition(attention, window):
    check_step(attention, Shape(heads=2, kv_heads=1, window=window), [(0, 600), (150, 600)])


def test_with_no_kernels_torch_does_it_all(monkeypatch):
    monkeypatch.setattr(native, "library", lambda: None)
    check_step(CpuAttention, Shape(), MIXED)


@pytest.mark.parametrize(("block", "page"), [(0, -1), (2, 6), (3, None)])
def test_a_table_that_points_outside_the_cache_is_an_error(attention, block, page):
    requests = Requests(Shape(), [48])
    requests.qkv[0] = [part.repeat(2, 1, 1) for part in requests.qkv[0]]
    if page is not None:
        requests.tables[block, 1] = page
    with pytest.raises(IndexError):
        requests.step(attention, [(0, max(40, block * 16), 1)])


def test_scores_far_apart_neither_overflow_nor_vanish(attention):
    requests = Requests(Shape(), [100])
    requests.qkv[0][0] *= 100
    (result,) = requests.step(attention, [(0, 0, 100)])
    torch.testing.assert_close(result.double(), requests.expected(0), rtol=0, atol=1e-3)


@pytest.mark.parametrize("shape", [Shape(), Shape("bfloat16", window=40, softcap=3.0, has_sinks=True)], ids=str)
def test_the_kernel_gives_the_same_bits_however_a_prompt_is_chunked_and_on_any_threads(kernels, shape, monkeypatch):
    (whole,) = Requests(shape, [200]).step(CpuAttention, [(0, 0, 200)])

    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    requests, chunks = Requests(shape, [200]), [(0, 1), (1, 4), (5, 100), (105, 1), (106, 94)]
    pieces = [requests.step(CpuAttention, [(0, *chunk)])[0] for chunk in chunks]

    assert torch.equal(torch.cat(pieces), whole)
