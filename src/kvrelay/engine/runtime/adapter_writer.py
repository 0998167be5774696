"""Reads an adapter from under `lora_root` into one rank's slot, on a thread, while steps go on."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from kvrelay.core.adapters import LoadRefusal
from kvrelay.core.messages import AdapterAnswer, WriteAdapter
from kvrelay.errors import ConfigError
from kvrelay.model.lora import AdapterSlots
from kvrelay.model.lora_files import CONFIG, WEIGHTS
from kvrelay.system.sizes import MIB, format_size

log = logging.getLogger(__name__)

_MAX_CONFIG_BYTES = MIB
_MAX_HEADER_BYTES = 32 * MIB
_WIDEST_NUMBER_BYTES = 8


class SlotWriter:
    def __init__(self, slots: AdapterSlots, root: Path, device: torch.device, wake: Callable[[], None]) -> None:
        self._slots, self._root, self._device, self._wake = slots, root, device, wake
        self._max_bytes = {
            CONFIG: _MAX_CONFIG_BYTES,
            WEIGHTS: _MAX_HEADER_BYTES + _WIDEST_NUMBER_BYTES * slots.numbers_per_slot,
        }
        self._writing = threading.Lock()
        self._answers: deque[AdapterAnswer] = deque()

    def begin(self, order: WriteAdapter) -> None:
        """One at a time, so a write that its caller has given up on can never overwrite a later one."""
        if self._writing.acquire(blocking=False):
            threading.Thread(target=self._run, args=[order], name="kvrelay-adapter", daemon=True).start()
        else:
            refusal = LoadRefusal("unavailable", "an earlier adapter is still being read")
            self._answers.append(AdapterAnswer(order.call_id, refusal=refusal))

    def take_answers(self) -> list[AdapterAnswer]:
        return [self._answers.popleft() for _ in range(len(self._answers))]

    def _run(self, order: WriteAdapter) -> None:
        digest, refusal = b"", None
        try:
            folder = self._checked_folder(order.path)
            with _beside_the_steps(self._device):
                digest = self._slots.write(order.slot, folder)
        except (FileNotFoundError, NotADirectoryError):
            refusal = LoadRefusal("missing", f"there is no {CONFIG} in {order.path!r}")
        except (ConfigError, OSError) as error:
            refusal = LoadRefusal("invalid", str(error))
        except Exception as error:  # such as too little memory. The slot has no name yet, so serving can go on.
            log.exception("cannot load an adapter")
            refusal = LoadRefusal("unavailable", f"{type(error).__name__}; the server's log has the details")
        self._writing.release()
        self._answers.append(AdapterAnswer(order.call_id, digest=digest, refusal=refusal))
        self._wake()

    def _checked_folder(self, path: str) -> Path:
        """What lies outside the root gets one answer, whether or not it exists."""
        root = _real(self._root)
        folder = _real(root / path)
        files = {name: _real(folder / name) for name in self._max_bytes}
        if not all(each.is_relative_to(root) and _real(each) == each for each in (folder, *files.values())):
            raise ConfigError(f"{path!r} leads outside the folder that lora_root names")
        files[CONFIG].stat()
        for name, file in files.items():
            limit = self._max_bytes[name]
            if file.exists() and not file.is_file():  # reading a pipe might never end
                raise ConfigError(f"{name} is not a regular file")
            if file.exists() and file.stat().st_size > limit:
                raise ConfigError(f"{name} is over {format_size(limit)}, which is too large for max_lora_rank")
        return folder


def _real(path: Path) -> Path:
    """At a loop of links it stops following them, so only a path that it leaves unchanged is known to have none."""
    return Path(os.path.realpath(path))


@contextmanager
def _beside_the_steps(device: torch.device) -> Iterator[None]:
    """Copies get a stream of their own, and have arrived when the block ends."""
    if device.type != "cuda":
        yield
        return
    stream = torch.cuda.Stream(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        try:
            yield
        finally:
            stream.synchronize()
