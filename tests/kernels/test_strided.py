"""The strided copy against plain indexing."""

import pytest
import torch

from kvrelay.kernels.strided import StridedCopy

PAGES, HEADS, TOKENS, DIM, LAYERS = 7, 3, 16, 24, 2


def tokens_first(new):
    return [part for _ in range(LAYERS) for part in new(PAGES, 1, TOKENS, HEADS, 2, DIM).movedim(3, 1).unbind(4)]


def across_layers(new):
    return [part for layer in new(PAGES, HEADS, LAYERS, 1, TOKENS, 2, DIM).unbind(2) for part in layer.unbind(4)]


def split_blocks(new):
    return [part for _ in range(LAYERS) for part in new(PAGES, 4, HEADS, TOKENS // 4, 2, DIM).movedim(2, 1).unbind(4)]


def transposed_keys(new):
    pairs = [new(PAGES, HEADS, 1, 2, TOKENS * DIM).unbind(3) for _ in range(LAYERS)]
    return [part for k, v in pairs for part in (k.unflatten(3, (DIM, TOKENS)).mT, v.unflatten(3, (TOKENS, DIM)))]


def unaligned(new):
    return [new(PAGES, HEADS, 1, TOKENS, DIM + 3)[..., slot : slot + DIM] for slot in range(2 * LAYERS)]


CASES = [
    (tokens_first, torch.bfloat16),
    (across_layers, torch.float16),
    (split_blocks, torch.uint8),
    (transposed_keys, torch.float32),
    (transposed_keys, torch.bfloat16),
    (transposed_keys, torch.uint8),
    (unaligned, torch.bfloat16),
]


def check_copies(layout, dtype, device):
    wholes = []

    def new(*shape):
        wholes.append(torch.randint(1, 200, shape).to(device, dtype))
        return wholes[-1]

    parts, pages = layout(new), torch.tensor([5, 0, 6], device=device)
    packed = torch.zeros((4, HEADS, 2 * LAYERS + 1, TOKENS, DIM), dtype=dtype, device=device)
    copy = StridedCopy(parts, packed)

    copy(pages, to_cache=False)
    gathered = torch.stack([part[pages].flatten(2, 3) for part in parts], dim=2)
    assert torch.equal(packed[:3, :, :-1], gathered) and packed.count_nonzero() == gathered.numel()

    for whole in wholes:
        whole.zero_()
    copy(pages[1:], to_cache=True)
    assert torch.equal(torch.stack([part[pages[1:]].flatten(2, 3) for part in parts], dim=2), gathered[:2])
    assert sum(whole.count_nonzero() for whole in wholes) == gathered[:2].numel()


@pytest.mark.parametrize(("layout", "dtype"), CASES)
def test_pages_go_there_and_back_and_touch_nothing_else(layout, dtype, either_path):
    check_copies(layout, dtype, "cpu")
