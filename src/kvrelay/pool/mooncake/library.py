"""Mooncake's own wheel, imported late: it needs system libraries that a folder pool does not."""

import importlib
import logging
import os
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
_QUIET = {"MC_LOG_LEVEL": "ERROR", "GLOG_minloglevel": "3"}
"""It logs several errors a second while the master is away. The breaker says it once."""


def import_store() -> Any:
    """The module `mooncake.store`. Variables that the operator has set are left alone."""
    is_debugging = logging.getLogger(__name__).isEnabledFor(logging.DEBUG)
    for name, value in (_ENVIRONMENT if is_debugging else _ENVIRONMENT | _QUIET).items():
        os.environ.setdefault(name, value)
    try:
        return importlib.import_module("mooncake.store")
    except ModuleNotFoundError:
        raise ConfigError(_NOT_INSTALLED) from None
    except ImportError as error:
        raise ConfigError(
            f"Mooncake cannot be loaded ({error}); on Debian or Ubuntu: apt-get install libibverbs1 libnuma1 libcurl4"
        ) from None


def master_binary() -> Path:
    import_store()  # the binary needs the same system libraries, and this names them
    spec = find_spec("mooncake")
    assert spec is not None and spec.origin is not None
    binary = Path(spec.origin).with_name("mooncake_master")
    if not os.access(binary, os.X_OK):  # some installers drop the mode
        binary.chmod(binary.stat().st_mode | 0o111)
    return binary
