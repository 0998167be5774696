"""`kvrelay pool status`, `verify` and `delete`."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Exit, Option, Typer, echo

from kvrelay.errors import KvRelayError
from kvrelay.system.sizes import format_size

if TYPE_CHECKING:
    from kvrelay.pool.inspection import Inspectable, Status

app = Typer(no_args_is_help=True, help="See what a pool holds, check it, or delete from it.")

Pool = Annotated[str, Argument(help="As for --pool: dir://FOLDER, file://MANIFEST or HOST:PORT.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON instead of text.")]
IsShared = Annotated[bool, Option("--shared", help="Trust a folder that other users control.")]

_SERVERS_NOTE = "Running servers keep their own caches, and save those pages again when a request uses them."


@app.command()
def status(pool: Pool, as_json: AsJson = False, shared: IsShared = False) -> None:
    """Show a pool's size, age, models, pins and members."""
    with _opened(pool, shared) as admin:
        found = admin.status()
    echo(found.model_dump_json(indent=2) if as_json else "\n".join(_describe(found)))


@app.command()
def verify(pool: Pool, as_json: AsJson = False, shared: IsShared = False) -> None:
    """Read every page and check its checksums. Exits 1 if any is damaged."""
    from kvrelay.pool import verification

    with _opened(pool, shared) as admin:
        result = verification.verify(admin)
    lines = [f"damaged: {key!a}" for key in result.damaged_keys]
    lines.append(f"{result.checked_pages:,} pages checked, {len(lines):,} damaged")
    echo(result.model_dump_json(indent=2) if as_json else "\n".join(lines))
    raise Exit(1 if result.damaged_keys else 0)


@app.command()
def delete(
    pool: Pool,
    salt: Annotated[str | None, Option(help="Delete the pages of this cache_salt.")] = None,
    everything: Annotated[bool, Option("--all", help="Delete every page.")] = False,
    as_json: AsJson = False,
    shared: IsShared = False,
) -> None:
    """Delete the pages of one salt, or all pages."""
    from kvrelay.connector import tenant_of

    if salt == "":  # most likely an unset shell variable
        raise BadParameter("it is empty", param_hint="--salt")
    if everything == (salt is not None):
        raise BadParameter("give either --salt or --all")
    with _opened(pool, shared) as admin:
        result = admin.delete_tenant(tenant) if (tenant := tenant_of(salt)) else admin.delete_all()
    result.notes.append(_SERVERS_NOTE)
    lines = [f"{result.deleted_pages:,} pages deleted", *result.notes]
    echo(result.model_dump_json(indent=2) if as_json else "\n".join(lines))


@contextmanager
def _opened(pool: str, shared: bool) -> Iterator["Inspectable"]:
    from kvrelay.config.load import load_pool_settings
    from kvrelay.pool.config import FolderStoreConfig
    from kvrelay.pool.stores.base import StoreError
    from kvrelay.pool.stores.folder.admin import FolderAdmin
    from kvrelay.pool.stores.mooncake.admin import MooncakeAdmin

    config = load_pool_settings({"pool": pool})
    try:
        if isinstance(config, FolderStoreConfig):
            yield FolderAdmin(config.path, shared=shared)
        else:
            yield MooncakeAdmin(config)
    except StoreError as error:
        raise KvRelayError(str(error)) from None


def _describe(status: "Status") -> Iterator[str]:
    rows = {
        "store": status.store,
        "pages": f"{status.pages:,}",
        "size": _size(status.used_bytes),
        "limit": "automatic" if status.max_bytes is None else _size(status.max_bytes),
        "oldest page": _age(status.oldest_seconds),
        "newest page": _age(status.newest_seconds),
        "salts": status.salts,
        "pinned": _size(status.pinned_bytes),
        "retained": _size(status.kept_bytes),
        "members": status.members,
    }
    yield from (f"{name:<13}{'-' if value is None else value}" for name, value in rows.items())
    if status.models:
        yield f"\n{'model and layer group':<38}{'pages':>12}{'size':>12}"
    for model in status.models:
        yield f"{ascii(model.key_prefix)[1:-1]:<38}{model.pages:>12,}{_size(model.bytes):>12}"
    yield from (f"\n{note}" for note in status.notes)


def _size(size: int | None) -> str:
    return "-" if size is None else format_size(size)


def _age(seconds: float | None) -> str:
    return "-" if seconds is None else f"saved {timedelta(seconds=round(max(0, seconds)))} ago"
