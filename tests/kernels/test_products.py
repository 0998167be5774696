"""The GPU's products and what lies between them, at the sizes of real models, against float64."""

import pytest
import torch
from torch.nn import functional

from kvrelay.kernels.grouped import Gating, Weights
from tests.support.triton_kernels import DEVICE, error_of

pytestmark = pytest.mark.gpu

CLAMPED = Gating("clamped", 1.702, 2.0)


def normal(*shape, scale=1.0):
    return (scale * torch.randn(shape, device=DEVICE)).bfloat16()


def clamped(gate, up):
    gate = gate.clamp(max=CLAMPED.limit)
    return gate * torch.sigmoid(CLAMPED.alpha * gate) * (up.clamp(-CLAMPED.limit, CLAMPED.limit) + 1)


@pytest.mark.parametrize(("outputs", "inputs"), [(6144, 4096), (4096, 12288), (5120, 2880), (128, 2048), (98, 1000)])
def test_dense_products(outputs, inputs):
    from kvrelay.kernels import products

    weights = Weights(normal(outputs, inputs, scale=inputs**-0.5), normal(outputs))
    for tokens in (1, 17, 64, 200):
        x = normal(tokens, inputs)
        expected = functional.linear(x.double(), *(part.double() for part in weights))
        gate, up = expected.chunk(2, dim=1)
        assert error_of(products.multiply(x, weights).sum(0), expected) < 5e-3
        assert error_of(products.multiply_gated(x, weights, Gating("silu")), functional.silu(gate) * up) < 1e-2


@pytest.mark.parametrize(
    ("experts", "own", "choices", "width", "inner"),
    [(128, range(128), 8, 2048, 768), (32, range(8, 16), 4, 2880, 2880), (6, range(6), 6, 200, 72)],
)
def test_products_by_experts(experts, own, choices, width, inner):
    from kvrelay.kernels.products import TritonGroups

    both = Weights(normal(len(own), 2 * inner, width, scale=width**-0.5), normal(len(own), 2 * inner))
    gate, up = (Weights(both.matrix[:, first::2], both.bias[:, first::2]) for first in (0, 1))
    down = Weights(normal(len(own), width, inner, scale=inner**-0.5), normal(len(own), width))
    for tokens in (1, 64, 500, 3000):
        x, popularity = normal(tokens, width), torch.randn(experts, device=DEVICE)
        scales, chosen = (torch.randn(tokens, experts, device=DEVICE) + popularity).softmax(1).topk(choices)
        groups = TritonGroups(chosen, own, has_all=len(own) == experts)

        got = groups.multiply(groups.multiply_gated(x[:, None], gate, up, CLAMPED), down, scales)

        expected = torch.zeros_like(got, dtype=torch.float64)
        for local, expert in enumerate(own):
            rows, places = torch.where(chosen == expert)
            of_gate, of_up, of_down = ([part[local].double() for part in each] for each in (gate, up, down))
            hidden = clamped(*(functional.linear(x[rows].double(), *each) for each in (of_gate, of_up)))
            expected[rows, places] = functional.linear(hidden, *of_down) * scales[rows, places, None]
        assert error_of(got, expected) < 1e-2


def test_a_token_whose_logits_are_not_finite_still_gets_different_experts_and_no_finite_result():
    from kvrelay.kernels.layer_ops import choose_experts

    logits = torch.randn(1, 4, 100, device=DEVICE)
    logits[0, 0], logits[0, 1, 3], logits[0, 2] = torch.nan, torch.inf, -torch.inf

    scales, chosen = choose_experts(logits, torch.float32, 8, normalize=False)

    assert all(len(set(row)) == 8 and set(row) <= set(range(100)) for row in chosen.tolist())
    assert scales.sum(1).isfinite().tolist() == [False, False, False, True]
    expected = logits[0, 3].softmax(0).topk(8)
    assert chosen[3].tolist() == expected.indices.tolist()
    assert error_of(scales[3], expected.values) < 1e-5
