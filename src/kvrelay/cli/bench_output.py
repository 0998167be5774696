"""Puts a benchmark's report where it was asked for."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from kvrelay.errors import KvRelayError

if TYPE_CHECKING:
    from kvrelay.bench.load.report import Report

AnyReport = TypeVar("AnyReport")


def save(report: AnyReport, json: Path | None, plot: Path | None, save_plot: Callable[[AnyReport, Path], None]) -> None:
    import msgspec

    try:
        if json:
            json.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
        if plot:
            save_plot(report, plot)
    except OSError as error:
        raise KvRelayError(f"cannot write {error.filename}: {error.strerror}") from None


def show_load_report(report: "Report", json: Path | None, plot: Path | None) -> None:
    from kvrelay.bench.load.plot import save_plot
    from kvrelay.bench.load.table import print_report

    print_report(report)
    save(report, json, plot, save_plot)
