"""With no GPU, nothing else would notice a Triton kernel that no longer takes what one of its callers gives."""

import os
import subprocess
import sys
from pathlib import Path

TRITON = Path(sys.prefix, "triton")
"""`make install` puts it aside, since torch would otherwise take it for its own."""
QUICKEST = [
    "tests/kernels/test_latent.py::test_what_is_not_finite_is_noted_and_never_stored[triton]",
    "tests/kernels/test_recurrent.py::test_the_kernel_steps_matrices_that_cross_pages[1-shape2]",
    "tests/kernels/test_sampling_kernels.py::test_logits_that_are_not_finite_still_give_tokens[nan]",
    "tests/kernels/test_triton.py::test_a_token_that_is_not_finite_is_flagged_and_spoils_no_earlier_one",
    "tests/model/test_fused.py::test_a_router_with_an_adapter_is_not_fused",
    "tests/model/test_fused.py::test_fused_layers_equal_transformers[qwen2-{}]",
    "tests/model/test_fused.py::test_fused_layers_equal_transformers[glm4_moe_lite-{}]",
]


def test_the_quickest_tests_of_the_gpus_kernels_pass_in_tritons_interpreter():
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": f"{TRITON}:{os.environ['PYTHONPATH']}"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *QUICKEST]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
