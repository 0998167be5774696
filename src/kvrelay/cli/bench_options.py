"""The options that the benchmarks share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from kvrelay.cli.options import SMALL_MODEL, Config, Device, Dtype, LoadFormat, Model, Store, StoreKind
from kvrelay.system.signals import interrupt_on_signals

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


NumServers = Annotated[int | None, Option(min=1, max=64, help=f"How many take turns. By default, {DEFAULT_SERVERS}.")]
CONCURRENCY = Option(min=1, max=MAX_CONCURRENCY, help="The most requests in flight.")
OutputTokens = Annotated[int, Option(min=1, help="The length of each reply.")]
Repeats = Annotated[int, Option(min=1, help="Timed runs of each kind, after one to warm up.")]
ComputeFloors = Annotated[bool, Option("--compute-floors", help="Also measure what the hardware allows.")]
Json = Annotated[
    Path | None, Option(metavar="FILE", dir_okay=False, callback=_in_a_folder, help="Write the figures here.")
]
Plot = Annotated[
    Path | None, Option(metavar="FILE", dir_okay=False, callback=_a_picture, help="Draw them, as PNG, SVG or PDF.")
]
Trace = Annotated[Path, Argument(help="In Mooncake's format: JSON lines, plain or gzipped.")]
Limit = Annotated[int | None, Option(min=1, help="Take only this many requests from the start.")]
TokensPerId = Annotated[int, Option(min=1, max=4096, help="Scales the prompts. 512 keeps their lengths.")]
MaxOutputTokens = Annotated[int | None, Option(min=1, help="Cut longer replies to this.")]

Command = Callable[..., None]
_OF_THE_POOL = ("store", "segment_size", "direct_reads")


@dataclass(frozen=True, slots=True, kw_only=True)
class Bench:
    """Each field is an option of every benchmark."""

    model: Model = SMALL_MODEL
    dtype: Dtype = None
    device: Device = None
    load_format: LoadFormat = None
    config: Config = None
    server: Annotated[
        list[str] | None, Option(metavar="URL", help="Measure this running server, and start none. Repeatable.")
    ] = None
    store: Store = StoreKind.FOLDER
    segment_size: Annotated[
        str | None, Option(metavar="SIZE", help="The whole pool's size. By default, enough for the run.")
    ] = None
    cache_tokens: Annotated[
        int | None, Option(min=1, help="Each server's cache. By default, sized for the workload.")
    ] = None
    direct_reads: Annotated[
        bool, Option(help="Read a Mooncake segment on this host directly, and not through TCP.")
    ] = True
    seed: Annotated[int, Option(min=0, help="Of the random prompts.")] = 0
    json: Json = None
    plot: Plot = None

    @property
    def target(self) -> "TargetOptions":
        from kvrelay.bench.target import TargetOptions

        return TargetOptions(
            model=self.model,
            config=self.config,
            overrides={"dtype": self.dtype, "device": self.device, "load_format": self.load_format},
            urls=list(self.server or ()),
            store=self.store.value,
            segment_size=self.segment_size,
            cache_tokens=self.cache_tokens,
            direct_reads=self.direct_reads,
            seed=self.seed,
        )

    def count_servers(self, asked: int | None) -> int:
        if self.server and asked:
            raise BadParameter("it starts servers, so it cannot go with --server", param_hint="--servers")
        return len(self.server or ()) or asked or DEFAULT_SERVERS

    def require_a_pair(self) -> None:
        if self.server and len(self.server) != 2:
            raise BadParameter("give it exactly twice", param_hint="--server")


def benchmark(*, model: str = SMALL_MODEL, has_pool: bool = True) -> Callable[[Command], Command]:
    """Gives a command the fields of `Bench` as options. It receives them as its first argument."""
    shared = dict(inspect.signature(Bench).parameters)
    shared["model"] = shared["model"].replace(default=model)
    shared = {name: option for name, option in shared.items() if has_pool or name not in _OF_THE_POOL}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**given: Any) -> None:
            interrupt_on_signals()
            bench = Bench(**{name: given.pop(name) for name in shared})
            command(bench, **given)

        _, *own = inspect.signature(command).parameters.values()
        run.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
        return run

    return decorate
