"""Latent attention against plain attention in float64 over every head's own keys and values."""

import random
from array import array
from dataclasses import replace

import pytest
import torch

from kvrelay.core.layout import CacheSpec, LayerGroup
from kvrelay.core.step import Chunk
from kvrelay.engine.executor.inputs import pack, unpack
from kvrelay.engine.executor.memory import KvMemory
from kvrelay.kernels import latent
from kvrelay.kernels.latent import TorchLatentAttention, is_cheaper_expanded, to_halves
from kvrelay.kernels.paged import Expansion, Scoring, Span
from tests.support.triton_kernels import DEVICE, error_of, needs_triton

# Heads, and the sizes of the compressed part, the key, the rotated part and the value.
TINY, ODD = (4, 32, 16, 8, 16), (3, 40, 8, 8, 24)
GLM, DEEPSEEK = (20, 512, 192, 64, 256), (128, 512, 128, 64, 128)
MIXED = [(70, 1), (0, 45), (0, 1), (150, 7), (200, 3), (300, 1), (37, 90)]
"""(tokens behind, new tokens) for each request."""
TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}


@pytest.fixture(params=["torch", pytest.param("triton", marks=needs_triton)])
def way(request):
    if request.param == "torch":
        return TorchLatentAttention, torch.device("cpu")
    from kvrelay.kernels.latent_triton import TritonLatentAttention

    return TritonLatentAttention, DEVICE


def plain_attention(q, compressed, rotated, expansion, scale):
    """For the last tokens of one request."""
    keys, values = (torch.einsum("tr,hdr->htd", compressed.double(), each.double()) for each in expansion)
    keys = torch.cat([keys, rotated.double().expand(len(keys), -1, -1)], dim=2)
    scores = q.double().transpose(0, 1) @ keys.mT * scale
    is_later = torch.ones_like(scores[0], dtype=torch.bool).triu(len(compressed) - len(q) + 1)
    return (scores.masked_fill(is_later, -torch.inf).softmax(2) @ values).transpose(0, 1)


class Case:
    """Pages in a random order. Every slot that no request has written is NaN."""

    def __init__(self, device, dtype, shape, requests, block=16):
        heads, rank, key_dim, rotated_dim, value_dim = shape
        self.requests, self.device = requests, device

        def draw(*size, scale=1.0):
            return (scale * torch.randn(size)).to(device, getattr(torch, dtype))

        expansion = Expansion(draw(heads, key_dim + value_dim, rank, scale=rank**-0.5), key_dim, rotated_dim)
        self.scoring = Scoring((key_dim + rotated_dim) ** -0.5, expansion=expansion)
        spec = CacheSpec((LayerGroup((0, 1)),), block, 1, expansion.half_dim, dtype, is_latent=True)
        needed = sum(spec.blocks_for(sum(each)) for each in requests)
        self.memory, free = KvMemory(spec, needed, device), iter(random.Random(0).sample(range(needed), needed))
        self.memory.pages[:needed].fill_(255)
        self.tables = [array("i", [next(free) for _ in range(spec.blocks_for(sum(each)))]) for each in requests]
        self.latents = [(draw(sum(each), rank), draw(sum(each), rotated_dim)) for each in requests]
        self.queries = [draw(new, heads, key_dim + rotated_dim, scale=2.0) for _, new in requests]
        for (behind, _), table, parts in zip(requests, self.tables, self.latents, strict=True):
            pages = self.memory.pages[:, : spec.kv_bytes].view(parts[0].dtype).unflatten(1, (2, 2, block, -1))
            positions = torch.arange(behind)
            slots = torch.tensor(table)[positions // block].to(device), (positions % block).to(device)
            for half, values in enumerate(to_halves(*parts)):
                pages[:, 1, half][slots] = values[:behind, 0]

    def run(self, attention, padding=0, **changes):
        """Each request's result, and whether each of its tokens overflowed."""
        each = zip(self.requests, self.tables, strict=True)
        chunks = [Chunk(0, behind, array("i", [0]) * new, (table,)) for (behind, new), table in each]
        packed = pack([*chunks, *([self.memory.scratch_chunk(padding)] if padding else [])])
        spans = list(packed.spans)
        rows = [slice(first, first + len(each.tokens)) for first, each in zip(packed.first_rows, chunks, strict=False)]
        if padding:  # as a graph was captured
            spans[-2:] = [spans[-2]._replace(num_tokens=spans[-2].num_tokens + padding, position=0)]
        batch = replace(unpack(packed.buffer.to(self.device), spans, 1).batch, ends_in_padding=padding > 0, **changes)
        q = self.queries[0].new_zeros((packed.num_tokens, *self.queries[0].shape[1:]))
        k, v = (q.new_zeros((len(q), 1, self.memory.spec.head_dim)) for _ in range(2))
        for own, queries, parts in zip(rows, self.queries, self.latents, strict=True):
            q[own], (k[own], v[own]) = queries, (half[-len(queries) :] for half in to_halves(*parts))
        out = attention(batch)(self.memory.layers[1], q, k, v, self.scoring)
        return [out[own] for own in rows], [batch.overflowed[own].tolist() for own in rows]

    def error(self, attention, **options):
        scale, expansion = self.scoring.scale, self.scoring.expansion
        each = zip(self.queries, self.latents, strict=True)
        expected = [plain_attention(q, *parts, (expansion.keys, expansion.values), scale) for q, parts in each]
        return error_of(torch.cat(self.run(attention, **options)[0]), torch.cat(expected))


@pytest.mark.parametrize(
    ("dtype", "shape", "block"), [("float32", TINY, 16), ("float32", ODD, 5), ("float16", ODD, 32)]
)
def test_a_mixed_batch_equals_plain_attention(way, dtype, shape, block, monkeypatch):
    attention, device = way
    monkeypatch.setattr(latent, "PIECE_KEYS", 16)
    assert Case(device, dtype, shape, MIXED, block).error(attention) < TOLERANCES[dtype]


def test_what_is_not_finite_is_noted_and_never_stored(way):
    attention, device = way
    case = Case(device, "float16", TINY, [(20, 1), (0, 5), (100, 3)])
    case.latents[1][0][3, 20], case.latents[2][1][102, 0] = torch.inf, torch.nan

    results, overflowed = case.run(attention)

    assert overflowed == [[0], [0, 0, 0, 1, 0], [0, 0, 1]]
    assert all(result.isfinite().all() for result in results)


@pytest.mark.parametrize(("shape", "least"), [(DEEPSEEK, 171), (GLM, 399)])
def test_only_a_long_chunk_is_worth_expanding_a_long_context_for(shape, least):
    """rank * (key + value) multiplications for each key, against 2 * rank - key - value saved on each pair."""
    heads, rank, key_dim, rotated_dim, value_dim = shape
    expansion = Expansion(torch.empty(heads, key_dim + value_dim, rank, device="meta"), key_dim, rotated_dim)
    spans = [Span(0, least - 2, 100_000, 0), Span(0, least, 100_000, 0), Span(0, 2, 0, 0)]
    assert [is_cheaper_expanded(span, expansion) for span in spans] == [False, True, True]


class TestTriton:
    pytestmark = needs_triton

    @pytest.fixture
    def attention(self):
        from kvrelay.kernels.latent_triton import TritonLatentAttention

        return TritonLatentAttention

    @pytest.mark.parametrize(("dtype", "shape"), [("float32", ODD), ("float16", GLM)])
    def test_a_padded_prefill_beside_decodes(self, attention, dtype, shape):
        case = Case(DEVICE, dtype, shape, [(140, 1), (3, 1), (130, 7)], block=32)
        assert case.error(attention, padding=6) < TOLERANCES[dtype]

    def test_decodes_that_are_too_many_to_split(self, attention):
        case = Case(DEVICE, "float16", TINY, [(7 * number, 1) for number in range(40)])
        assert case.error(attention, is_uneven=False) < TOLERANCES["float16"]

    @pytest.mark.gpu
    @pytest.mark.parametrize("shape", [GLM, DEEPSEEK])
    def test_real_sizes_in_both_ways(self, attention, shape):
        case = Case(DEVICE, "bfloat16", shape, [(9000, 1), (1, 1), (5000, 32), (0, 300), (8500, 500)], block=32)
        assert case.error(attention) < TOLERANCES["bfloat16"]
