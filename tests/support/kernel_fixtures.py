"""Runs a test on each build of the C kernels that this processor can run."""

import shutil
from functools import cache
from unittest.mock import patch

import pytest

from kvrelay.kernels import native

RUNNABLE = [names for names in native.INSTRUCTION_SETS if native.processor_features().issuperset(names)]
needs_kernels = pytest.mark.skipif(not (RUNNABLE and shutil.which("cc")), reason="needs AVX2 and a C compiler")
BUILDS = [pytest.param(names, id=names[-1], marks=needs_kernels) for names in RUNNABLE]


@cache
def build_for(names):
    with patch.object(native, "INSTRUCTION_SETS", (names,)):
        library = native.library.__wrapped__()
    assert library is not None, "the kernels do not compile"
    return library


def pretend_processor(names, monkeypatch):
    library = build_for(names) if names else None
    monkeypatch.setattr(native, "processor_features", lambda: frozenset(names))
    monkeypatch.setattr(native, "library", lambda: library)


@pytest.fixture(params=BUILDS)
def kernels(request, monkeypatch):
    pretend_processor(request.param, monkeypatch)


@pytest.fixture(params=[*BUILDS, pytest.param((), id="torch")])
def either_path(request, monkeypatch):
    pretend_processor(request.param, monkeypatch)
