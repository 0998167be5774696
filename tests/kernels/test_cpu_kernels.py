"""The CPU's matrix products and checksum, with and without the C kernels, and how those are built."""

import numpy as np
import pytest
import torch

from kvrelay.checkpoint.architectures import DENSE, MIXTURES_OF_EXPERTS
from kvrelay.kernels import native
from kvrelay.kernels.checksum import multipliers, weighted_sums
from kvrelay.kernels.linear_cpu import linear
from kvrelay.model.cpu import fuse_norms, use_cpu_products
from tests.support.kernel_fixtures import needs_kernels
from tests.support.models import reference_model

HALF_TYPES = [torch.bfloat16, torch.float16]


def small_integers(*shape, dtype):
    """Their sums are exact in float32 in any order, so only the last rounding is left, and results must be equal."""
    return torch.randint(-30, 31, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def exact_product(x, weight, bias=None):
    return (x.double() @ weight.double().T + (0 if bias is None else bias.double())).to(x.dtype)


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(("rows", "width"), [(16, 32), (112, 160), (13, 32), (16, 48), (2064, 1024)])
def test_products_are_exact_up_to_their_last_rounding(either_path, dtype, rows, width):
    weight = small_integers(rows, width, dtype=dtype)
    for tokens in (*range(8), 17, 97):
        x = small_integers(1, tokens, width, dtype=dtype)
        assert torch.equal(linear(x, weight, None), exact_product(x, weight))


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_a_bias_is_added_before_rounding(either_path, dtype):
    x, weight, bias = (small_integers(*shape, dtype=dtype) for shape in ((9, 64), (48, 64), (48,)))
    assert torch.equal(linear(x, weight, bias), exact_product(x, weight, bias))


def test_slices_of_inputs_and_weights_are_read_as_slices(either_path):
    x, weight = (small_integers(*shape, dtype=torch.bfloat16) for shape in ((9, 64), (48, 64)))
    for inputs, weights in ((x[::2], weight[16:]), (x[:, 32:], weight[:, 32:]), (x[:, 16:48], weight[:, :32].clone())):
        assert torch.equal(linear(inputs, weights, None), exact_product(inputs, weights))


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_nan_and_infinity_stay_in_their_own_token(either_path, dtype):
    x = torch.ones(3, 32, dtype=dtype)
    x[0, 5], x[1, 6] = torch.nan, -torch.inf
    expected = torch.tensor([[torch.nan], [-torch.inf], [32]], dtype=dtype).expand(3, 16)
    torch.testing.assert_close(linear(x, torch.ones(16, 32, dtype=dtype), None), expected, equal_nan=True)


def test_an_input_of_the_wrong_width_is_an_error(either_path):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        linear(torch.ones(2, 64).bfloat16(), torch.ones(16, 32).bfloat16(), None)


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_a_token_gets_the_same_bits_in_any_batch_and_on_any_threads(kernels, dtype, monkeypatch):
    torch.manual_seed(0)
    x, weight = torch.randn(100, 256).to(dtype), torch.randn(208, 256).to(dtype)
    alone = torch.stack([linear(token, weight, None) for token in x])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(linear(x, weight, None), alone)


@pytest.mark.parametrize("model_type", DENSE + MIXTURES_OF_EXPERTS)
@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.float32, 64), (torch.bfloat16, 576), (torch.float16, 64), (torch.bfloat16, 12)]
)
def test_norms_round_as_transformers_does(kernels, model_type, dtype, width, tiny_model):
    torch.manual_seed(0)
    stock, ours = (type(reference_model(tiny_model(model_type)).model.norm)(width, eps=0.01) for _ in range(2))
    stock.weight.data = ours.weight.data = torch.randn(width).to(dtype)
    x = torch.randn(1, 3, 100, width).to(dtype).transpose(1, 2)

    fuse_norms(ours)

    assert (type(ours) is type(stock)) == model_type.startswith(("gemma", "gpt_oss"))
    # The squares are summed in another order, which now and then tips a rounding.
    torch.testing.assert_close(ours(x), stock(x), rtol=4 * torch.finfo(dtype).eps, atol=1e-7)
    assert dtype == torch.float32 or (ours(x) != stock(x)).float().mean() < 0.002


@pytest.mark.parametrize("num_words", [1, 4, 7, 1000])
def test_the_checksum_equals_its_definition_in_whole_numbers(either_path, num_words):
    kv = np.random.default_rng(num_words).integers(256, size=3 * num_words * 4, dtype=np.uint8)
    factors = multipliers(num_words).tolist()
    heads = kv.view("<u4").reshape(3, -1).tolist()
    expected = [sum(word * factor for word, factor in zip(head, factors, strict=True)) % 2**64 for head in heads]
    assert weighted_sums(kv, 3).tolist() == expected


@needs_kernels
class TestBuilding:
    @pytest.fixture
    def start(self, tmp_path, monkeypatch):
        """Loads as a new process would, and counts the builds. The compiler is real, and the source a small one."""
        sources = tmp_path / "c"
        sources.mkdir()
        (sources / "kernel.c").write_text("int answer(void) { return 1; }")
        monkeypatch.setattr(native, "_SOURCES", sources)
        monkeypatch.setattr(native, "_SIGNATURES", {"answer": []})
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        self.builds, build = [], native._build
        monkeypatch.setattr(native, "_build", lambda *given: (self.builds.append(given), build(*given)))
        return native.library.__wrapped__

    def test_the_build_is_kept_until_the_source_changes(self, start, tmp_path):
        assert (start().answer(), start().answer(), len(self.builds)) == (1, 1, 1)
        (tmp_path / "c" / "kernel.c").write_text("int answer(void) { return 2; }")
        assert (start().answer(), len(self.builds)) == (2, 2)

    def test_a_damaged_build_is_replaced(self, start, tmp_path):
        start()
        (kept,) = (tmp_path / "cache" / "kvrelay").iterdir()
        kept.unlink()
        kept.write_bytes(b"")
        assert (start().answer(), start().answer(), len(self.builds)) == (1, 1, 2)

    def test_a_folder_that_others_can_write_to_is_not_used(self, start, tmp_path):
        start()
        (tmp_path / "cache" / "kvrelay").chmod(0o777)
        assert (start().answer(), len(self.builds)) == (1, 2)

    def test_it_works_with_nowhere_to_keep_the_build(self, start, tmp_path):
        (tmp_path / "cache").write_text("a file in the folder's place")
        assert start().answer() == 1

    @pytest.mark.parametrize(
        ("compiler", "words"), [("no-such-compiler", "no-such-compiler"), ("cc -fnonsense", "error")]
    )
    def test_a_missing_or_failing_compiler_is_a_warning(self, start, compiler, words, monkeypatch, caplog):
        monkeypatch.setenv("CC", compiler)
        assert start() is None
        assert "the CPU kernels were not built" in caplog.text
        assert words in caplog.text

    def test_a_compiler_that_lacks_the_best_instructions_builds_for_the_next(self, start, monkeypatch, caplog):
        monkeypatch.setattr(native, "INSTRUCTION_SETS", (("avx2", "newest"), ("avx2",)))
        monkeypatch.setattr(native, "processor_features", lambda: frozenset({"avx2", "newest"}))
        assert (start().answer(), len(self.builds)) == (1, 2)
        assert "not built for newest" in caplog.text

    def test_a_processor_without_the_instructions_builds_nothing(self, start, monkeypatch):
        monkeypatch.setattr(native, "processor_features", lambda: frozenset({"sse2", "avx"}))
        assert (start(), self.builds) == (None, [])


def test_a_widened_convolution_equals_one_in_float32():
    convolution, pixels = torch.nn.Conv2d(3, 8, 4, stride=4).half(), torch.randn(2, 3, 8, 8).half()
    expected = torch.nn.functional.conv2d(pixels.float(), convolution.weight.float(), convolution.bias.float(), 4)
    use_cpu_products(convolution, torch.float16)
    torch.testing.assert_close(convolution(pixels), expected.half())
