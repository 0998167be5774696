"""The Triton kernels against their PyTorch references. With TRITON_INTERPRET=1 the small cases run on a CPU."""

import os
import random
from array import array
from dataclasses import replace

import numpy as np
import pytest
import torch

from kvrelay.core.layout import FP8, CacheSpec, HeadShape, KvRounding, KvScales, LayerGroup, PageRef
from kvrelay.core.step import NO_PAGE, Chunk
from kvrelay.engine.executor.inputs import pack, unpack
from kvrelay.engine.executor.memory import KvMemory
from kvrelay.kernels import checksum, finite, strided
from kvrelay.kernels.attention_torch import TorchAttention
from kvrelay.kernels.paged import Scoring
from tests.kernels.test_strided import CASES, check_copies

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
pytestmark = [] if INTERPRETED else [pytest.mark.gpu]

MIXED = [(70, 1), (0, 45), (0, 1), (37, 90), (300, 1), (200, 3)]
"""(tokens behind, new tokens) for each request."""


SCALES = KvScales(0.006, 0.37)
"""The first clips a few keys."""


@pytest.fixture(autouse=True)
def fp8_as_on_a_gpu(monkeypatch):
    """Triton's interpreter rounds to FP8 wrongly."""
    if not INTERPRETED:
        return
    from triton.runtime import interpreter

    def convert(data, source, target, rounding, others=interpreter._convert_float):
        if target.is_fp8e4nv():
            return torch.tensor(data).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        if source.is_fp8e4nv():
            return torch.tensor(data).view(torch.float8_e4m3fn).float().numpy()
        return others(data, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", convert)


def in_fp8(spec, scales):
    return replace(spec, dtype=FP8, rounding=KvRounding(spec.dtype, (scales,) * 4)) if scales else spec


def attention_error(
    dtype, heads, kv_heads, dim, requests, *, block=16, window=None, softcap=None, sinks=False, first=0, scales=None
):
    """Both implementations get the same random pages. Every slot that no request has written is NaN."""
    from kvrelay.kernels.attention_triton import TritonAttention

    torch.manual_seed(0)
    spec = CacheSpec((LayerGroup((0, 1), window), LayerGroup((2, 3), window)), block, kv_heads, dim, dtype)
    spec = in_fp8(spec, scales)
    needed = sum(spec.blocks_for(behind + new) for behind, new in requests)
    free = iter(random.Random(0).sample(range(first, first + 2 * needed), 2 * needed))
    tables = [[array("i", [next(free) for _ in range(spec.blocks_for(sum(r)))]) for _ in range(2)] for r in requests]
    memory = KvMemory(spec, first + 2 * needed, DEVICE)
    memory.pages[first:].fill_(255)
    scoring = Scoring(dim**-0.5, softcap, torch.randn(heads, device=DEVICE) if sinks else None)

    def step(spans):
        chunks = [Chunk(0, start, array("i", [0]) * count, tuple(table)) for start, count, table in spans if count]
        packed = pack(chunks)
        batch = unpack(packed.buffer.to(DEVICE), packed.spans, 2).batch
        shapes = [(len(batch.positions), count, dim) for count in (heads, kv_heads, kv_heads)]
        q, k, v = (torch.randn(shape, device=DEVICE).to(getattr(torch, dtype)) for shape in shapes)
        return batch, (memory.layers[3], 2 * q, k, v, scoring)

    batch, inputs = step([(0, behind, table) for (behind, _), table in zip(requests, tables, strict=True)])
    TorchAttention(batch)(*inputs)
    for (behind, _), table in zip(requests, tables, strict=True):
        for gone in spec.skipped_blocks(1, behind):
            table[1][gone] = NO_PAGE
    batch, inputs = step([(*request, table) for request, table in zip(requests, tables, strict=True)])
    got = TritonAttention(batch)(*inputs).float()
    written = memory.pages[first:].clone()
    expected = TorchAttention(batch)(*inputs).float()
    assert torch.equal(written, memory.pages[first:])
    return ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


@pytest.mark.parametrize(
    ("dtype", "shape", "options"),
    [
        ("float32", (4, 2, 16), {}),
        ("float32", (6, 2, 24), {"block": 5, "window": 40, "softcap": 2.0, "sinks": True}),
        ("float16", (9, 3, 64), {"sinks": True}),
        ("bfloat16", (8, 2, 128), {"block": 32}),
        ("bfloat16", (4, 1, 256), {"window": 64, "softcap": 50.0}),
        ("float16", (16, 2, 512), {"block": 32}),
        ("float32", (8, 1, 512), {}),
        ("float16", (16, 2, 512), {"block": 32, "scales": SCALES}),
        ("float32", (6, 2, 24), {"block": 5, "window": 40, "softcap": 2.0, "sinks": True, "scales": SCALES}),
        ("float16", (9, 3, 64), {"scales": SCALES}),
        ("bfloat16", (8, 2, 128), {"block": 32, "scales": SCALES}),
        ("bfloat16", (4, 1, 256), {"window": 64, "softcap": 50.0, "scales": SCALES}),
    ],
)
def test_attention_matches_its_reference(dtype, shape, options):
    if INTERPRETED and dtype == "bfloat16":
        pytest.skip("the interpreter has no bfloat16")
    assert attention_error(dtype, *shape, MIXED, **options) < (1e-4 if dtype == "float32" else 2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "sinks"), [((8, 2, 128), False), ((9, 3, 64), True), ((4, 1, 256), False)])
def test_long_prefills_match_across_the_cudnn_split(shape, sinks):
    requests = [(14500, 2048 + 1500), (20000, 1), (0, 4200), (9000, 40)]
    assert attention_error("bfloat16", *shape, requests, block=32, sinks=sinks) < 2e-2


@pytest.mark.gpu
@pytest.mark.parametrize(("decodes", "longest"), [(3, 9000), (12, 900), (70, 900), (130, 900), (130, 9000)])
def test_each_tiling_of_decodes_matches(decodes, longest):
    requests = [(longest, 1), *((1 + 37 * number % 300, 1) for number in range(decodes - 1))]
    assert attention_error("bfloat16", 16, 8, 64, requests, block=32) < 2e-2


@pytest.mark.gpu
@pytest.mark.parametrize("requests", [[(0, 8192), (5, 1)], [(300, 1), (0, 7500), (9000, 40)]])
def test_the_opening_of_a_long_prompt_matches(requests):
    assert attention_error("bfloat16", 8, 2, 128, requests, block=32) < 2e-2


@pytest.mark.gpu
@pytest.mark.parametrize(
    "requests",
    [[(300, 1), (0, 7500), (9000, 40)], [(14500, 2048 + 1500), (20000, 1)], [(900, 1)] * 20, [(90, 1)] * 520],
)
def test_fp8_matches_through_cudnn_and_in_each_tiling_of_decodes(requests):
    """Keys and values that were not rounded would be off by more than this."""
    assert attention_error("bfloat16", 8, 2, 128, requests, block=32, scales=SCALES) < 2e-2


def test_fp8_saturates_and_rounds_ties_to_even():
    from kvrelay.kernels.attention_triton import TritonAttention

    given = [448, 464, 465, 3e38, -3e38, 17, 19, 15.5, 2**-9, 2**-10, 1.5 * 2**-9, 0, 1, 1, 1, 1]
    meant = [448, 448, 448, 448, -448, 16, 20, 16, 2**-9, 0, 2**-8, 0, 1, 1, 1, 1]
    memory = KvMemory(in_fp8(CacheSpec((LayerGroup((0,)),), 1, 1, 16, "float32"), KvScales(1, 0.5)), 1, DEVICE)
    packed = pack([Chunk(0, 0, array("i", [0]), (array("i", [0]),))])
    batch, k = unpack(packed.buffer.to(DEVICE), packed.spans, 1).batch, torch.tensor([[given]], device=DEVICE)

    out = TritonAttention(batch)(memory.layers[0], torch.zeros_like(k), k, k / 2, Scoring(1.0))

    assert memory.layers[0].memory[:32].float().tolist() == meant * 2
    assert (2 * out).flatten().tolist() == pytest.approx(meant)
    assert not batch.overflowed.any()


@pytest.mark.parametrize("behind", [1, 500, 1100])
def test_splits_that_have_no_keys_are_left_out(behind, monkeypatch):
    def poisoned(like, *shape, **options):
        tensor = like.new_zeros(*shape, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    assert (
        attention_error(
            "float16", 4, 1, 128, [(behind, 1), (behind, 40), (2100 if INTERPRETED else 20000, 3)], block=32, sinks=True
        )
        < 2e-2
    )


@pytest.mark.gpu
def test_pages_beyond_32_bit_offsets_are_addressed_rightly():
    pages_in_10_gib = (10 << 30) // (2 * 2 * 2 * 32 * 128 * 2)
    assert attention_error("bfloat16", 8, 2, 128, MIXED, block=32, first=pages_in_10_gib) < 2e-2


@pytest.mark.parametrize(("part", "scales"), [(1, None), (2, None), (1, SCALES), (2, SCALES)])
def test_a_token_that_is_not_finite_is_flagged_and_spoils_no_earlier_one(part, scales):
    from kvrelay.kernels.attention_triton import TritonAttention

    spec = CacheSpec((LayerGroup((0,)),), 16, 2, 24, "float16")
    memory = KvMemory(in_fp8(spec, scales), 3, DEVICE)
    packed = pack([Chunk(0, 0, array("i", [0]) * 40, (array("i", [2, 0, 1]),))])
    qkv = [torch.randn((40, count, 24), device=DEVICE).half() for count in (4, 2, 2)]

    def attend(attention):
        batch = unpack(packed.buffer.to(DEVICE, copy=True), packed.spans, 1).batch
        return attention(batch)(memory.layers[0], *qkv, Scoring(0.2)), batch.overflowed.nonzero().flatten().tolist()

    clean, flagged_when_clean = attend(TorchAttention)
    qkv[part][33, 1, 23], qkv[part][37, 0, 0] = -torch.inf, torch.nan
    got, flagged = attend(TritonAttention)

    assert (flagged_when_clean, flagged) == ([], [33, 37])
    torch.testing.assert_close(got[:33], clean[:33], rtol=0, atol=5e-3)
    assert qkv[part].isfinite().all()  # cuDNN reads an opening's keys and values from there


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", FP8])
def test_loaded_pages_are_vetted_alike_on_both_devices(dtype):
    from kvrelay.kernels.page_kernels import scan

    spec = CacheSpec((LayerGroup((0, 1, 2)), LayerGroup((3, 4))), 32, 2, 72, dtype)
    kv = torch.randn((6, 2, 3, 2 * 32 * 72)).to(getattr(torch, dtype))
    kv[0, 0, 0, :2] = torch.tensor([torch.finfo(kv.dtype).max, torch.finfo(kv.dtype).min])
    worst = torch.nan if dtype == FP8 else torch.inf
    kv[1, 1, 2, -1], kv[2, 0, 0, 0], kv[3, 1, 1, -1], kv[4, 0, 2, 0] = worst, torch.nan, -worst, torch.nan
    on_host, groups = kv.flatten(1).view(torch.uint8), [0, 0, 0, 1, 1, 1]
    on_device = on_host.to(DEVICE, copy=True)
    table = finite.page_table(spec, [PageRef(group, 0, b"", page) for page, group in enumerate(groups)])

    got = scan("vet", spec, on_device, table.to(DEVICE)).all(1).tolist()
    expected = [finite.vet_page(spec, page.numpy(), group) for page, group in zip(on_host, groups, strict=True)]

    assert got == expected == [True, False, False, False, True, True]
    assert torch.equal(on_device.cpu(), on_host) and not kv[3:, :, 2].float().any() and kv[0, :, 2].float().any()


@pytest.mark.parametrize(("heads", "head_dim"), [(1, 8), (3, 64), (6, 152)])
def test_the_checksum_is_the_same_on_both_devices(heads, head_dim):
    from kvrelay.kernels.page_kernels import scan

    spec, pages, seeds = CacheSpec((LayerGroup((0, 1)),), 32, heads, head_dim, "float16"), [4, 1], [2**64 - 3, 7]
    memory = torch.randn(5, spec.page_stride_bytes // 2).half().view(torch.uint8).to(DEVICE)
    table = finite.page_table(spec, [PageRef(0, 0, b"", page) for page in pages], seeds).to(DEVICE)
    assert scan("check", spec, memory, table).all(1).tolist() == [False, False]

    scan("sign", spec, memory, table)

    signed = memory[pages].cpu().numpy()
    sums = np.stack([checksum.weighted_sums(page[: spec.kv_bytes], heads) for page in signed])
    assert signed[:, spec.kv_bytes : spec.page_bytes].tobytes() == (sums + checksum.bindings(seeds, heads)).tobytes()
    memory[1, spec.kv_bytes - 2] ^= 1
    assert scan("check", spec, memory, table).all(1).tolist() == [True, False]


@pytest.mark.parametrize(("layout", "dtype"), CASES)
def test_strided_pages_are_copied_alike_on_both_devices(layout, dtype, monkeypatch):
    def by_triton(self, pages, to_cache):
        from kvrelay.kernels.page_kernels import copy_strided

        copy_strided(self._first, self._packed, self._offsets, pages, self._geometry, self._alignment, to_cache)

    if INTERPRETED:
        monkeypatch.setattr(strided._AlikeParts, "copy", by_triton)
    check_copies(layout, dtype, DEVICE)


def test_one_step_attends_in_layers_of_different_heads():
    from kvrelay.kernels.attention_triton import TritonAttention

    shapes = [(40, HeadShape(4, 32)), (None, HeadShape(2, 128)), (40, HeadShape(4, 32))]
    spec = CacheSpec.of_layers(dict(enumerate(shapes)), 16, "float32")
    tables = [(array("i", [0, 1, 2, 3]), array("i", [4, 5, 6, 7])), (array("i", [8]), array("i", [9]))]
    packed = pack([Chunk(0, 0, array("i", [0]) * count, table) for count, table in zip((60, 1), tables, strict=True)])
    batch = unpack(packed.buffer.to(DEVICE), packed.spans, 2).batch
    ours, theirs = (KvMemory(spec, 10, DEVICE) for _ in range(2))
    for memory in (ours, theirs):
        memory.pages.zero_()
    attention, reference = TritonAttention(batch), TorchAttention(batch)
    for layer, (_, (kv_heads, dim)) in enumerate(shapes):
        inputs = (*(torch.randn(61, heads, dim, device=DEVICE) for heads in (8, kv_heads, kv_heads)), Scoring(0.1))
        expected = reference(theirs.layers[layer], *inputs)
        torch.testing.assert_close(attention(ours.layers[layer], *inputs), expected, atol=1e-4, rtol=0)
    assert torch.equal(ours.pages, theirs.pages)
