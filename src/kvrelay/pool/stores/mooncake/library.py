"""Mooncake's own wheel, imported late: it needs system libraries that a folder pool does not."""

import ctypes
import importlib
import logging
import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kvrelay.errors import ConfigError

_NOT_INSTALLED = "Mooncake is not installed; on x86-64 Linux: pip install mooncake-transfer-engine-non-cuda"

_ENVIRONMENT = {
    # Calls cannot be interrupted, so these decide how long a thread stays stuck on a frozen master or peer.
    "MC_RPC_TIMEOUT_MS": "1000",
    "MC_TCP_PROGRESS_TIMEOUT_SEC": "2",
    "MC_TCP_LANES_PER_PEER": "16",
    # The default of 2,048 buffers can wedge a connection for good.
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
}
_GLOG_THRESHOLD, _GLOG_FATAL = "_ZN3fLI17FLAGS_minloglevelE", 3


def import_store() -> Any:
    return _import("mooncake.store")


def import_engine() -> Any:
    return _import("mooncake.engine")


def _import(module: str) -> Any:
    """Variables that the operator has set are left alone."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise ConfigError(_NOT_INSTALLED) from None
    except ImportError as error:
        raise ConfigError(
            f"Mooncake cannot be loaded ({error}); on Debian or Ubuntu: apt-get install libibverbs1 libnuma1 libcurl4"
        ) from None


def quieten() -> None:
    """Mooncake logs several errors a second while the master is away, where the breaker says it once.

    No variable raises its threshold above errors, so this sets it in the wheel's own copy of glog.
    """
    if "MC_LOG_LEVEL" not in os.environ and not logging.getLogger(__name__).isEnabledFor(logging.DEBUG):
        with suppress(OSError, ValueError):  # another build is merely noisier
            ctypes.c_int.in_dll(ctypes.CDLL(import_store().__file__), _GLOG_THRESHOLD).value = _GLOG_FATAL


def master_binary() -> Path:
    import_store()  # the binary needs the same system libraries, and this names them
    spec = find_spec("mooncake")
    assert spec is not None and spec.origin is not None
    binary = Path(spec.origin).with_name("mooncake_master")
    if not os.access(binary, os.X_OK):  # some installers drop the mode
        binary.chmod(binary.stat().st_mode | 0o111)
    return binary
