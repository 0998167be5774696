"""The sampling kernels against their references. With TRITON_INTERPRET=1 they run on a CPU, with a small vocabulary."""

import pytest
import torch

from kvrelay.core.layout import ceil_div
from kvrelay.kernels import sampling
from kvrelay.kernels.sampling import NONE, Draws, Settings, Tables
from tests.support.triton_kernels import DEVICE, INTERPRETED, needs_triton

pytestmark = needs_triton

SIZE, DTYPE = (8300, torch.float16) if INTERPRETED else (151936, torch.bfloat16)
SHAPES = [(SIZE, DTYPE), (1003, torch.float32)]
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.7}
MIXES = [
    Settings(),
    Settings(has_bias=1, **PENALTIES),
    Settings(frequency_penalty=-2),
    Settings(1),
    Settings(1e-5, top_p=0.9),
    Settings(0.7, top_k=1),
    Settings(0.7, top_k=50, top_p=0.9),
    Settings(2, top_k=5),
    Settings(100, top_k=900, top_p=0.5),
    Settings(1, top_p=0.3),
    Settings(1, top_p=0),
    Settings(1.5, min_p=0.1),
    Settings(1.5, min_p=1),
    Settings(1.5, top_k=200, top_p=0.8, min_p=0.02, has_bias=1, **PENALTIES),
]


def random_step(size, dtype, repeats=4):
    """Each mix on flat logits, on peaked ones, under a mask of half the tokens, and under a mask of a few."""
    torch.manual_seed(0)
    slots, kinds = torch.arange(len(MIXES)).repeat(repeats), torch.arange(repeats).repeat_interleave(len(MIXES)) % 4
    logits = (torch.randn(len(slots), size) * torch.tensor([0.5, 4, 2, 2])[kinds, None] - 3 * kinds[:, None]).to(dtype)
    shape = len(MIXES), size
    counts = torch.randint(6, shape, dtype=torch.int32) * (torch.rand(shape) < 0.3)
    seeds = torch.randint(-(2**31), 2**31, (len(MIXES), 2), dtype=torch.int32)
    tables = Tables(torch.tensor(MIXES, dtype=torch.float32), seeds, counts, torch.randn(shape))
    masks = torch.randint(-(2**31), 2**31, (2, ceil_div(size, 32)), dtype=torch.int32)
    masks[1, 1:-1] = 0
    best, rows = logits.float().topk(3).indices, torch.arange(len(slots))  # recent tokens that change the choice
    columns = [slots, rows, (kinds - 2).clamp(min=NONE), rows.where(kinds != 1, NONE), best[:, 1], best[:, 2]]
    columns[-1] = columns[-1].where(kinds != 0, NONE)
    return logits, tables, Draws(torch.stack(columns, 1).int(), masks, best[:, 0].contiguous())


def choose(logits, tables, draws):
    from kvrelay.kernels import sampling_kernels

    tables, draws = (type(each)(*(part.to(DEVICE) for part in each)) for each in (tables, draws))
    return sampling_kernels.choose(logits.to(DEVICE), tables, draws).tolist()


def top_logprobs(*tensors, count):
    from kvrelay.kernels import logprob_kernels

    return [part.cpu() for part in logprob_kernels.top_logprobs(*(each.to(DEVICE) for each in tensors), count)]


@pytest.mark.parametrize(("size", "dtype"), SHAPES)
def test_the_same_tokens_are_chosen_in_a_batch_and_alone(size, dtype):
    logits, tables, draws = random_step(size, dtype, 4 if INTERPRETED else 8)
    expected = sampling.choose(logits, tables, draws).tolist()
    assert choose(logits, tables, draws) == expected
    for row in (6, 9, 41):
        assert choose(logits[[row]], tables, draws._replace(rows=draws.rows[[row]])) == [expected[row]]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_still_give_tokens(value):
    logits, tables, draws = random_step(*SHAPES[1], repeats=2)
    logits[: len(MIXES)], logits[len(MIXES) :, ::7] = value, value
    tokens = torch.tensor(choose(logits, tables, draws))
    _, reported = top_logprobs(logits, torch.tensor([0, len(MIXES)]), tokens, count=5)
    for each in (tokens, reported, sampling.choose(logits, tables, draws)):
        assert each.min() >= 0 and each.max() < logits.shape[1]


@pytest.mark.parametrize("count", [0, 1, 20])
@pytest.mark.parametrize(("size", "dtype"), SHAPES)
def test_logprobs(size, dtype, count):
    logits = (3 * torch.randn((4, size), generator=torch.Generator().manual_seed(0))).to(dtype)
    logits[2, 130:140], logits[2, -3:], logits[2, 131] = 19, 19, 20  # ties, within a block and between blocks
    rows, tokens = torch.tensor([3, 0, 2]), torch.tensor([7, 8, size - 1, 0])

    values, reported = top_logprobs(logits, rows, tokens, count=count)

    torch.testing.assert_close(values, sampling.top_logprobs(logits, rows, tokens, count)[0], atol=1e-4, rtol=0)
    ranked = logits[rows].float().sort(descending=True, stable=True).indices
    assert reported.tolist() == torch.cat([tokens[rows, None], ranked[:, :count]], 1).tolist()
