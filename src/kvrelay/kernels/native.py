"""Builds the C kernels in `c/` with the machine's own compiler, once, and loads them.

Nothing depends on them: with no compiler, or a processor that lacks AVX2, each caller takes its PyTorch path.
"""

import ctypes
import logging
import os
import shlex
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

import torch
from torch import Tensor

log = logging.getLogger(__name__)

TYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
LANES = 16
"""The floats in the widest vector. A kernel takes only rows of whole vectors."""

_SOURCES = Path(__file__).with_name("c")
_AVX2 = ("fma", "f16c", "avx2")
_AVX512 = (*_AVX2, "avx512dq", "avx512bw", "avx512vl", "avx512f")
INSTRUCTION_SETS = ((*_AVX512, "avx512_bf16"), _AVX512, _AVX2)
"""The best first."""
_FLAGS = ("-O2", "-shared", "-fPIC", "-fopenmp", "-fno-strict-aliasing")
_BUILD_TIMEOUT_S = 120
_NO_MEMORY, _NO_SUCH_PAGE = 1, 2
_POINTER, _NUMBER = ctypes.c_void_p, ctypes.c_int64
_SIGNATURES = {
    "add_experts": [_POINTER] * 6 + [_NUMBER] * 8,
    "after_attention": [_POINTER] * 5 + [_NUMBER] * 2,
    "all_finite": [_POINTER, _NUMBER] + [ctypes.c_uint32] * 3,
    "attend": [_POINTER],
    "before_attention": [_POINTER] * 8 + [_NUMBER] * 2,
    "copy_strided": [_POINTER] * 5 + [_NUMBER] * 4,
    "linear": [_POINTER] * 4 + [_NUMBER] * 5,
    "load_strided": [_POINTER] * 8 + [_NUMBER] * 3 + [ctypes.c_uint32] * 3,
    "rms_norm": [_POINTER] * 3 + [_NUMBER] * 4 + [ctypes.c_float],
    "weighted_sums": [_POINTER] * 3 + [_NUMBER] * 2,
}


@cache
def processor_features() -> frozenset[str]:
    """As Linux names them on x86."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return frozenset(next((line.split()[2:] for line in lines if line.startswith("flags")), ()))
    return frozenset()


@cache
def library() -> ctypes.CDLL | None:
    """Its functions release the GIL, and trust the addresses and sizes given. `check` takes a status."""
    compiler = os.environ.get("CC") or "cc"
    for names in (names for names in INSTRUCTION_SETS if processor_features().issuperset(names)):
        try:
            return _load([*shlex.split(compiler), *_FLAGS, *(f"-m{name.replace('_', '')}" for name in names)])
        except (OSError, ValueError, subprocess.SubprocessError) as error:  # an old compiler may know the next set
            output = (getattr(error, "stderr", None) or b"")[-500:].decode(errors="replace")
            log.warning("the CPU kernels were not built for %s, so steps are slower: %s %s", names[-1], error, output)
    return None


def library_for(x: Tensor, weight: Tensor) -> ctypes.CDLL | None:
    """None unless a kernel may take both by their addresses, out of sight of autograd."""
    if x.requires_grad or x.dtype != weight.dtype or x.dtype not in TYPE_CODES:
        return None
    return library() if x.is_cpu and weight.is_cpu and weight.is_contiguous() else None


def check(status: int) -> None:
    if status == _NO_MEMORY:
        raise MemoryError("no memory for a CPU kernel's working space")
    if status == _NO_SUCH_PAGE:
        raise IndexError("a page table lacks a page that attention needs")


def _load(command: list[str]) -> ctypes.CDLL:
    recipe = repr([command, [path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]"))]])
    name = f"kernels-{sha256(recipe.encode()).hexdigest()[:32]}.so"
    folder = _cache_folder()
    if folder and (folder / name).exists():
        with suppress(OSError):  # damaged, or built against another host's libraries
            return _open(folder / name)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, name)
        _build(command, built)
        loaded = _open(built)
        if folder:
            built.replace(folder / name)  # at once, since servers that start together all build it
        return loaded


def _open(path: Path) -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(path))
    for name, arguments in _SIGNATURES.items():
        getattr(loaded, name).argtypes = arguments
    return loaded


def _build(command: list[str], target: Path) -> None:
    log.info("building the CPU kernels")
    whole = "".join(f'#include "{path.name}"\n' for path in sorted(_SOURCES.glob("*.c")))  # the headers are read once
    arguments = [*command, f"-I{_SOURCES}", "-x", "c", "-", "-o", str(target)]
    subprocess.run(arguments, input=whole.encode(), capture_output=True, check=True, timeout=_BUILD_TIMEOUT_S)
    with target.open("rb") as file:
        os.fsync(file.fileno())


def _cache_folder() -> Path | None:
    """None unless it is this user's alone, since what is in it gets run."""
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvrelay")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if status.st_uid == os.geteuid() and not status.st_mode & 0o022 and os.access(folder, os.W_OK):
            return folder
    return None
