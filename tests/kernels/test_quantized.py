"""The GPU's quantized products against PyTorch's."""

import pytest
import torch

from kvrelay.checkpoint.quantization import Scheme
from kvrelay.kernels import quantized
from kvrelay.kernels.quantized import Rounding
from kvrelay.model.quantized.rounded import round_matrix, rounding_of
from tests.support.triton_kernels import DEVICE, INTERPRETED, error_of, needs_triton

pytestmark = needs_triton

HALF = torch.float16 if INTERPRETED else torch.bfloat16
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
INT4, MXFP4 = Scheme("gptq", 128), Scheme("mxfp4", 32)


@pytest.fixture(autouse=True)
def right_rounding_in_the_interpreter(monkeypatch):
    """Its own conversion to FP8 loses the carry when a value rounds up to a power of two."""
    if not INTERPRETED:
        return
    from triton.language import float8e4nv
    from triton.runtime import interpreter

    def convert(values, source, target, mode, stock=interpreter._convert_float):
        if target != float8e4nv:
            return stock(values, source, target, mode)
        return torch.from_numpy(values).to(quantized.FP8).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)


def random_matrix(scheme, outputs, inputs, dtype):
    """Each row and each run of columns has a size of its own, so that a misplaced scale shows."""
    sizes = (0.2 + torch.rand(outputs, 1)) * (0.2 + torch.rand(inputs // 32)).repeat_interleave(32)
    matrix = round_matrix((sizes * torch.randn(outputs, inputs) / 16).to(DEVICE, dtype), scheme, DEVICE)
    if matrix.kind == "int4":
        matrix.scales ^= torch.randint_like(matrix.scales, 16)  # the zero points
    return matrix


@pytest.mark.parametrize(
    ("scheme", "dtype", "outputs", "inputs"),
    [
        (INT4, HALF, 200, 1152),
        (Scheme("awq", 64), torch.float16, 70, 4160),
        (Scheme("awq", 32), torch.float16, 72, 576),
        (MXFP4, HALF, 72, 384),
        (Scheme("fp8", 128), HALF, 200, 1024),
        (Scheme("fp8", 128, "group"), HALF, 256, 1024),
        (Scheme("fp8", None, "token"), HALF, 208, 1152),
        (Scheme("fp8", None, "static"), HALF, 208, 1152),
        (Scheme("fp8", 32, "group"), torch.float32, 72, 96),
    ],
    ids=str,
)
def test_products(scheme, dtype, outputs, inputs):
    from kvrelay.kernels.quantized_products import multiply

    torch.manual_seed(0)
    matrix, rounding = random_matrix(scheme, outputs, inputs, dtype), rounding_of(scheme)
    bias = torch.randn(outputs).to(DEVICE, dtype) / 4
    for tokens in (1, 3, 70, 131):
        x = (torch.randn(tokens, inputs) * (0.5 + torch.rand(tokens, 1))).to(DEVICE, dtype)
        got, expected = multiply(x, matrix, bias, rounding).sum(0), quantized.multiply(x, matrix, bias, rounding)
        assert error_of(got, expected) < max(TOLERANCES[dtype], 2e-3 if rounding else 0), tokens


@pytest.mark.parametrize(
    "rounding", [Rounding(), Rounding(True), Rounding(scale=0.004), Rounding(True, has_powers_of_2=True)], ids=str
)
def test_inputs_are_rounded_bit_for_bit(rounding):
    from kvrelay.kernels.quantized_products import to_fp8

    torch.manual_seed(0)
    x, group = torch.randn(5, 1152).to(DEVICE, HALF), 128 if rounding.by_group else 1152
    x[3], x[4, 0] = 0, 448 / 16  # whose scale is a power of 2 already
    (codes, scales), expected = (each(x, group, *rounding[1:]) for each in (to_fp8, quantized.to_fp8))
    assert torch.equal(scales[:, :5], expected[1])
    assert torch.equal(codes[:5].float(), expected[0].float())


@pytest.mark.gpu
@pytest.mark.parametrize("rounding", [Rounding(), Rounding(scale=0.004)], ids=str)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_spoils_its_own_token_and_no_other(rounding, value):
    from kvrelay.kernels.quantized_products import multiply

    x, matrix = torch.randn(3, 1152).to(DEVICE, HALF), random_matrix(Scheme("fp8"), 208, 1152, HALF)
    x[1, 7] = value
    assert multiply(x, matrix, None, rounding).sum(0).isfinite().all(1).tolist() == [True, False, True]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 3000, 0])
def test_one_token_with_an_extreme_input_through_4_bit_weights(value):
    """Its inputs become integers, which must neither hide what is not finite nor drown the small beside the large."""
    from kvrelay.kernels.quantized_products import multiply

    torch.manual_seed(0)
    x, matrix = torch.randn(1, 256).to(DEVICE, HALF), random_matrix(INT4, 24, 256, HALF)
    x[0, 7], x[0, 128:] = value, 0
    got, expected = multiply(x, matrix, None, None).sum(0), x.double() @ matrix.widen(torch.float32).double().T
    assert error_of(got, expected) < 2e-4 if x.isfinite().all() else not got.isfinite().any()


@pytest.mark.parametrize("scheme", [INT4, MXFP4, Scheme("fp8", 128), Scheme("fp8")], ids=str)
def test_experts(scheme):
    from kvrelay.kernels.quantized_products import TritonChoices

    torch.manual_seed(0)
    matrix = quantized.stack([random_matrix(scheme, 72, 256, HALF) for _ in range(5)])
    bias = torch.randn(5, 72).to(DEVICE, HALF) / 4
    for tokens, inputs_each in ((1, 1), (19, 2), (170, 1)):
        chosen = torch.rand(tokens, 7).topk(2).indices.to(DEVICE)
        x = torch.randn(tokens, inputs_each, 256).to(DEVICE, HALF)
        got = TritonChoices(chosen, range(1, 6), has_all=False).multiply(x, matrix, bias)
        assert (
            error_of(got, quantized.TorchChoices(chosen, range(1, 6)).multiply(x, matrix, bias)) < TOLERANCES[HALF]
        ), tokens


@pytest.mark.parametrize(("scheme", "error"), [(INT4, 0.16), (MXFP4, 0.16), (Scheme("fp8", 128), 0.04)], ids=str)
def test_rounded_weights_are_near_the_plain_ones(scheme, error):
    torch.manual_seed(0)
    weight = torch.randn(40, 256, device=DEVICE)
    assert error_of(round_matrix(weight, scheme, DEVICE).widen(torch.float32), weight) < error
