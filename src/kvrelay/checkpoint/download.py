"""Fetches files from the Hugging Face hub, and shows progress only if there is something to wait for."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import tqdm
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from kvrelay.errors import ConfigError
from kvrelay.system.sizes import MIB, format_size

log = logging.getLogger(__name__)

LOG_EVERY_S = 5.0

Report = Callable[[int], None]
"""Takes the bytes that have arrived so far."""


def download(model: str, revision: str | None, patterns: list[str]) -> Path:
    """The cached folder that holds the files that match `patterns`. Only top-level ones, unless a pattern has a /."""
    ignored = [] if any("/" in pattern for pattern in patterns) else ["*/*"]
    snapshot = partial(snapshot_download, model, allow_patterns=patterns, ignore_patterns=ignored)
    silent = _bar_class(lambda done: None)
    # The hub's errors share no base class, and differ between its releases.
    try:
        # The commit that the config comes from, as transformers takes. A mirror may name a newer one than it has.
        commit = hf_hub_download(model, "config.json", revision=revision, dry_run=True).commit_hash
        files: Any = snapshot(revision=commit, dry_run=True, tqdm_class=silent)
    except Exception as error:
        with suppress(Exception):  # a model that is cached needs no hub
            return Path(snapshot(revision=revision, local_files_only=True))
        raise _refusal(model, error.__cause__ or error) from None
    try:
        with _progress(model, sum(file.file_size or 0 for file in files if file.will_download)) as report:
            folder = Path(snapshot(revision=commit, tqdm_class=_bar_class(report)))
        hf_hub_download(model, "config.json", revision=revision)  # notes its commit, for a start with no hub
        return folder
    except Exception as error:
        raise _refusal(model, error) from None


def _refusal(model: str, error: BaseException) -> ConfigError:
    reason = str(error).strip().partition("\n")[0]
    return ConfigError(f"model {model!r} is not a folder, and the hub did not give it: {reason}")


def _bar_class(report: Report) -> type[tqdm]:
    """The hub tells of progress only by driving bars. These draw nothing, and pass on the count of bytes."""

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]
            self._counts_bytes = options.get("unit") == "B"
            self._done = 0

        def update(self, n: float | None = 1) -> None:
            self._done += int(n or 0)
            if self._counts_bytes:
                report(self._done)

    return Bar


@contextmanager
def _progress(model: str, total: int) -> Iterator[Report]:
    if total < MIB:
        yield lambda done: None
        return
    log.info("downloading %s of %s", format_size(total), model)
    began, console = time.monotonic(), Console(stderr=True)
    columns = BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        yield _Meter(bar, total).report
    log.info("downloaded %s in %.0f s", format_size(total), time.monotonic() - began)


class _Meter:
    """Moves a bar on a terminal, and logs a line now and then anywhere else."""

    def __init__(self, bar: Progress, total: int) -> None:
        self._bar, self._total = bar, total
        self._task = bar.add_task("", total=total)
        self._done = 0
        self._logged_at = time.monotonic()

    def report(self, done: int) -> None:
        if done <= self._done:  # the hub counts bytes twice: as they are received, and as they are written
            return
        self._done = done
        self._bar.update(self._task, completed=done)
        if self._bar.disable and time.monotonic() - self._logged_at >= LOG_EVERY_S:
            self._logged_at = time.monotonic()
            log.info(
                "downloaded %s of %s (%d%%)", format_size(done), format_size(self._total), 100 * done // self._total
            )
