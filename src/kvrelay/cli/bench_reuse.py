"""`kvrelay bench reuse`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Option

from kvrelay.cli.options import SMALL_MODEL, Config, Device, Dtype, LoadFormat, Model, Store, StoreKind
from kvrelay.cli.signals import interrupt_on_signals
from kvrelay.errors import KvRelayError

if TYPE_CHECKING:
    from kvrelay.bench.reuse_report import Report

MIN_LENGTH = 64


def bench_reuse(
    model: Model = SMALL_MODEL,
    store: Store = StoreKind.FOLDER,
    server: Annotated[
        list[str] | None, Option(metavar="URL", help="Give it twice to measure running servers that share a pool.")
    ] = None,
    dtype: Dtype = None,
    device: Device = None,
    load_format: LoadFormat = None,
    config: Config = None,
    segment_size: Annotated[
        str | None, Option(metavar="SIZE", help="The pool's size. By default, enough for the whole run.")
    ] = None,
    cache_tokens: Annotated[
        int | None, Option(min=1, help="Each server's cache. By default, a little over the longest prompt.")
    ] = None,
    lengths: Annotated[str, Option(help="Prompt lengths in tokens, with commas between.")] = "512,2048",
    repeats: Annotated[int, Option(min=1, help="Timed runs at each length, after one to warm up.")] = 3,
    seed: Annotated[int, Option(help="Of the random prompts.")] = 0,
    compute_floors: Annotated[
        bool, Option("--compute-floors", help="Also measure a one-pass prefill, and decode's memory floor.")
    ] = False,
    json: Annotated[Path | None, Option(metavar="FILE", help="Write the figures here.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw them here, as PNG, SVG or PDF.")] = None,
) -> None:
    """Time the first token cold, on a local hit, and on a hit from another server."""
    if server and len(server) != 2:
        raise BadParameter("give it exactly twice", param_hint="--server")
    _check_outputs(json, plot)
    prompt_lengths = _parse_lengths(lengths)
    interrupt_on_signals()
    from kvrelay.bench.reuse import ReuseOptions, run_reuse
    from kvrelay.bench.reuse_table import print_report

    options = ReuseOptions(
        model=model,
        config=config,
        overrides={"dtype": dtype, "device": device, "load_format": load_format},
        urls=server or [],
        store=store.value,
        segment_size=segment_size,
        cache_tokens=cache_tokens,
        lengths=prompt_lengths,
        repeats=repeats,
        seed=seed,
        compute_floors=compute_floors,
    )
    report = run_reuse(options)
    print_report(report)
    try:
        _save(report, json, plot)
    except OSError as error:
        raise KvRelayError(f"cannot write {error.filename}: {error.strerror}") from None


def _parse_lengths(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and int(word) >= MIN_LENGTH for word in words):
        raise BadParameter(f"write numbers of at least {MIN_LENGTH}, such as 512,2048", param_hint="--lengths")
    return sorted(set(map(int, words)))


def _check_outputs(json: Path | None, plot: Path | None) -> None:
    """Now, and not after minutes of measuring."""
    for flag, path in (("--json", json), ("--plot", plot)):
        if path and not path.parent.is_dir():
            raise BadParameter(f"the folder {path.parent} does not exist", param_hint=flag)
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BadParameter("the name must end in .png, .svg or .pdf", param_hint="--plot")


def _save(report: "Report", json: Path | None, plot: Path | None) -> None:
    if json:
        import msgspec

        json.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    if plot:
        from kvrelay.bench.reuse_plot import save_plot

        save_plot(report, plot)
