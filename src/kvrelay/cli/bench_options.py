"""The options that the benchmarks share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Context, Option

if TYPE_CHECKING:
    from kvrelay.bench.target import TargetOptions

DEFAULT_SERVERS = 2
MAX_CONCURRENCY = 1024


def _in_a_folder(path: Path | None) -> Path | None:
    """Checked now, and not after minutes of measuring."""
    if path and not path.parent.is_dir():
        raise BadParameter(f"the folder {path.parent} does not exist")
    return path


def _a_picture(path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BadParameter("the name must end in .png, .svg or .pdf")
    return _in_a_folder(path)


Urls = Annotated[
    list[str] | None, Option(metavar="URL", help="Measure this running server, and start none. Repeatable.")
]
NumServers = Annotated[int | None, Option(min=1, max=64, help=f"How many take turns. By default, {DEFAULT_SERVERS}.")]
SegmentSize = Annotated[
    str | None, Option(metavar="SIZE", help="The whole pool's size. By default, enough for the run.")
]
CacheTokens = Annotated[int | None, Option(min=1, help="Each server's cache. By default, sized for the workload.")]
DirectReads = Annotated[bool, Option(help="Read a Mooncake segment on this host directly, and not through TCP.")]
Seed = Annotated[int, Option(min=0, help="Of the random prompts.")]
CONCURRENCY = Option(min=1, max=MAX_CONCURRENCY, help="The most requests in flight.")
OutputTokens = Annotated[int, Option(min=1, help="The length of each reply.")]
ComputeFloors = Annotated[bool, Option("--compute-floors", help="Also measure what the hardware allows.")]
Json = Annotated[
    Path | None, Option(metavar="FILE", dir_okay=False, callback=_in_a_folder, help="Write the figures here.")
]
Plot = Annotated[
    Path | None, Option(metavar="FILE", dir_okay=False, callback=_a_picture, help="Draw them, as PNG, SVG or PDF.")
]


def target_options(context: Context) -> "TargetOptions":
    """From the options that every benchmark declares under these names."""
    from kvrelay.bench.target import TargetOptions

    given = context.params
    return TargetOptions(
        model=given["model"],
        config=Path(given["config"]) if given["config"] else None,
        overrides={name: given[name] for name in ("dtype", "device", "load_format")},
        urls=list(given["server"] or ()),
        store=str(given["store"]),
        segment_size=given["segment_size"],
        cache_tokens=given["cache_tokens"],
        direct_reads=given["direct_reads"],
        seed=given["seed"],
    )


def count_servers(urls: list[str] | None, num_servers: int | None) -> int:
    if urls and num_servers:
        raise BadParameter("it starts servers, so it cannot go with --server", param_hint="--servers")
    return len(urls or ()) or num_servers or DEFAULT_SERVERS
