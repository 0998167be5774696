"""`kvrelay router`."""

from contextlib import suppress
from enum import StrEnum
from typing import Annotated

from typer import BadParameter, Option

from kvrelay.cli.options import ApiKey, Host, Port, finite
from kvrelay.system.signals import interrupt_on_signals


class Policy(StrEnum):
    CACHE_AWARE = "cache-aware"
    ROUND_ROBIN = "round-robin"
    LEAST_LOAD = "least-load"
    CONVERSATION = "conversation"


def router(
    server: Annotated[
        list[str] | None,
        Option(
            metavar="URL", help="Serves whole requests. dns+http://NAME:PORT is every address of a name. Repeatable."
        ),
    ] = None,
    context_server: Annotated[list[str] | None, Option(metavar="URL", help="Computes prompts. Repeatable.")] = None,
    generation_server: Annotated[
        list[str] | None, Option(metavar="URL", help="Generates from a context server's pages. Repeatable.")
    ] = None,
    policy: Annotated[Policy, Option(case_sensitive=False, help="How a server is chosen.")] = Policy.CACHE_AWARE,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    api_key: ApiKey = None,
    reply_timeout: Annotated[
        float,
        Option(
            min=0.001,
            callback=finite,
            metavar="SECONDS",
            help="The longest wait for a reply, or a stream's next event.",
        ),
    ] = 1800,
    shutdown_timeout: Annotated[
        float,
        Option(min=0, callback=finite, metavar="SECONDS", help="How long open requests may run on after a signal."),
    ] = 120,
) -> None:
    """Give many servers one address."""
    if bool(context_server) != bool(generation_server) or bool(server) == bool(context_server):
        raise BadParameter("give either --server, or both --context-server and --generation-server")
    with suppress(KeyboardInterrupt):  # a signal during start-up is a clean stop too
        interrupt_on_signals()
        from kvrelay.router.router import RouterOptions
        from kvrelay.router.run import base_urls, run_router

        options = RouterOptions(
            servers=base_urls(server or generation_server or []),
            context_servers=base_urls(context_server or []),
            policy=policy.value,
            reply_timeout_s=reply_timeout,
            api_key=api_key,
            shutdown_timeout_s=shutdown_timeout,
        )
        run_router(options, host, port)
