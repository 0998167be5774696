"""Quantize SmolLM2 with the real tools, and compare what kvrelay computes with each tool's own model.

The tools run in an environment of their own, which `make compare-quantizers` builds. Both sides compute in float32 on
the CPU. Rounding activations to FP8 magnifies differences in the last bit, so each matrix is also compared alone.
"""

import os
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import torch
from transformers.utils.logging import disable_progress_bar

from kvrelay.checkpoint.files import resolve_model
from kvrelay.core.request import CachedTokens
from tests.support.engines import LocalEngine, whole_blocks
from tests.support.models import SMOL

TOOLS_TIMEOUT_S = 3600
LOG_TAIL = 4000
HEADER = """\
| Scheme | Logprobs, mean | Logprobs, worst | The tool against itself, mean | Products, worst | Pool hit |
|---|---|---|---|---|---|"""


def add_options(parser):
    parser.add_argument("schemes", nargs="*", help="such as llm-compressor-w4a16; by default, all")
    parser.add_argument("--python", type=Path, default=".engines/quantizers/bin/python", help="the one with the tools")


def quantize(python, folder, schemes):
    if not python.exists():
        raise SystemExit(f"error: there is no {python}; run `make compare-quantizers`, or give --python")
    command = [python, "-m", "benchmarks.quantizer_tools", resolve_model(SMOL), folder, *schemes]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
    tools = subprocess.run(command, env=offline, capture_output=True, text=True, timeout=TOOLS_TIMEOUT_S)
    if tools.returncode:
        raise SystemExit(f"{tools.stderr[-LOG_TAIL:]}\nerror: the tools exited with code {tools.returncode}")


def worst_product(engine, products):
    """The largest relative error of any matrix, given the inputs that it had in the tool's model."""
    module = engine.engine._executor.model.module
    errors = [(module.get_submodule(name)(x) - y).norm() / y.norm() for name, (x, y) in products.items()]
    return torch.stack(errors).max()


def compare(checkpoint, reference, pool):
    """Prints a row, and says whether a second engine took all that it could from the pool."""
    prompt, expected = reference["prompt"], reference["logprobs"]
    with closing(LocalEngine(checkpoint, dtype="float32", pool=pool)) as first:
        cold = first.generate(prompt, max_tokens=1, prompt_logprobs=0)
        product = worst_product(first, reference["products"])
    with closing(LocalEngine(checkpoint, dtype="float32", pool=pool)) as second:
        hit = second.generate(prompt, max_tokens=1)
    errors = (torch.tensor([each.chosen for each in cold.prompt_logprobs]) - expected).abs()
    figures = (errors.mean(), errors.max(), (reference["nudged"] - expected).abs().mean(), product)
    reuse = f"{hit.cached.pool} of {whole_blocks(prompt)}, {'same' if hit.tokens == cold.tokens else 'other'} token"
    cells = (checkpoint.name, *(f"{each:.2g}" for each in figures), reuse)
    print(f"| {' | '.join(cells)} |", flush=True)
    return hit.cached == CachedTokens(pool=whole_blocks(prompt))


def main(options, stack):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvrelay-")))
    quantize(options.python, folder, options.schemes)
    disable_progress_bar()
    print(HEADER)
    records = sorted(folder.glob("*.pt"))
    hits = [compare(each.with_suffix(""), torch.load(each), folder / f"{each.stem}-pool") for each in records]
    if not all(hits):
        raise SystemExit("error: a second engine did not get the hit that it should have")
