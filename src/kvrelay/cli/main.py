"""The `kvrelay` command. Each command imports what it needs when it runs, so that `--help` is quick."""

from typing import Annotated

import typer

from kvrelay import __version__
from kvrelay.cli import bench, pool
from kvrelay.cli.check import check
from kvrelay.cli.demo import demo
from kvrelay.cli.mooncake import mooncake_master, mooncake_pool_report
from kvrelay.cli.plan import plan
from kvrelay.cli.router import router
from kvrelay.cli.serve import serve
from kvrelay.errors import KvRelayError
from kvrelay.system.logs import configure_logging

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)

app.command()(serve)
app.command()(check)
app.command()(router)
app.command()(demo)
app.command()(mooncake_master)
app.command()(mooncake_pool_report)
app.command()(plan)
app.add_typer(pool.app, name="pool")
app.add_typer(bench.app, name="bench")


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"kvrelay {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """An OpenAI-compatible LLM server whose replicas share one KV cache."""
    configure_logging()


def main() -> None:
    try:
        app(prog_name="kvrelay")
    except KvRelayError as error:
        # The message comes last, where it is seen even after long notes.
        raise SystemExit("\n".join([*getattr(error, "__notes__", ()), f"error: {error}"])) from None
