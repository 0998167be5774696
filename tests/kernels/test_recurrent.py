"""The recurrences against their definition, token by token, and the Triton kernel against them."""

import pytest
import torch

from kvrelay.kernels.paged_state import Part
from kvrelay.kernels.recurrent import ScanInputs, scan
from tests.support.triton_kernels import DEVICE, error_of, needs_triton


def random_inputs(requests, tokens, heads, key_heads, key_dim, value_dim, is_delta_rule):
    torch.manual_seed(0)
    query, key = torch.nn.functional.normalize(torch.randn(2, requests, tokens, key_heads, key_dim), dim=-1)
    log_decay, strength = -(torch.rand(requests, tokens, heads) ** 8) * 30, torch.rand(requests, tokens, heads)
    value = torch.randn(requests, tokens, heads, value_dim)
    return ScanInputs(query, key, value, log_decay, strength if is_delta_rule else None)


@pytest.mark.parametrize("is_delta_rule", [True, False])
@pytest.mark.parametrize("tokens", [1, 2, 64, 150])
def test_a_scan_equals_its_definition(tokens, is_delta_rule):
    inputs, first = random_inputs(1, tokens, 4, 2, 8, 6, is_delta_rule), torch.randn(1, 4, 8, 6)
    out, last = scan(first.clone(), inputs)

    for head, matrix in enumerate(first[0]):
        for token in range(tokens):
            key, update = inputs.key[0, token, head // 2], inputs.value[0, token, head]
            matrix = matrix * inputs.log_decay[0, token, head].exp()
            if is_delta_rule:
                update = (update - key @ matrix) * inputs.strength[0, token, head]
            matrix = matrix + torch.outer(key, update)
            torch.testing.assert_close(
                out[0, token, head], inputs.query[0, token, head // 2] @ matrix, atol=1e-3, rtol=0
            )
        torch.testing.assert_close(last[0, head], matrix, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(shape, marks=needs_triton)
        for shape in ((4, 2, 128, 128, True), (4, 1, 128, 64, False), (6, 2, 12, 40, True))
    ],
)
@pytest.mark.parametrize("tokens", [1, 37])
def test_the_kernel_steps_matrices_that_cross_pages(tokens, shape):
    from kvrelay.kernels import recurrent_triton

    heads, _, key_dim, value_dim, _ = shape
    inputs, place, count = random_inputs(2, tokens, *shape), 3 * value_dim, heads // 2 * key_dim * value_dim
    words = torch.randn(9, 2, (key_dim + 5) * value_dim)
    lists = torch.tensor([[4, 0, 7, 4, 0, 7], [1, 8, 2, 6, 3, 5]])  # one in place, and one to other pages

    def shares(memory, pages):
        return memory[pages].transpose(1, 2).flatten(2)

    expected_out, matrix = scan(
        shares(words, lists[:, :3])[..., place : place + count].reshape(2, heads, key_dim, -1), inputs
    )
    expected = shares(words, lists[:, 3:])
    expected[..., place : place + count] = matrix.view(2, 2, -1)
    memory, own = (
        words.to(DEVICE, copy=True),
        ScanInputs._make(None if each is None else each.to(DEVICE) for each in inputs),
    )

    out = recurrent_triton.scan(memory, Part(slice(0, 2 * tokens), *lists.to(DEVICE).chunk(2, dim=1)), place, own)

    assert error_of(out.cpu(), expected_out.flatten(0, 1)) < 1e-3
    torch.testing.assert_close(shares(memory.cpu(), lists[:, 3:]), expected, atol=1e-3, rtol=0)
    assert torch.equal(memory.cpu()[[1, 8, 2]], words[[1, 8, 2]])
