"""`kvrelay router`."""

import math
from contextlib import suppress
from enum import StrEnum
from typing import Annotated

from typer import BadParameter, Option

from kvrelay.cli.signals import interrupt_on_signals


class Policy(StrEnum):
    ROUND_ROBIN = "round-robin"
    LEAST_LOAD = "least-load"
    CONVERSATION = "conversation"


def router(
    server: Annotated[list[str] | None, Option(metavar="URL", help="Serves whole requests. Repeatable.")] = None,
    context_server: Annotated[list[str] | None, Option(metavar="URL", help="Computes prompts. Repeatable.")] = None,
    generation_server: Annotated[
        list[str] | None, Option(metavar="URL", help="Generates from a context server's pages. Repeatable.")
    ] = None,
    policy: Annotated[Policy, Option(case_sensitive=False, help="How a server is chosen.")] = Policy.CONVERSATION,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="KVRELAY_API_KEY", help="Required of clients on every route but /health.")
    ] = None,
    reply_timeout: Annotated[
        float, Option(min=0.001, metavar="SECONDS", help="The longest wait for a reply, or a stream's next event.")
    ] = 1800,
) -> None:
    """Give many servers one address."""
    if bool(context_server) != bool(generation_server) or bool(server) == bool(context_server):
        raise BadParameter("give either --server, or both --context-server and --generation-server")
    if api_key is not None and not api_key.strip():  # most likely an unset shell variable
        raise BadParameter("it is empty, which would let everyone in", param_hint="--api-key")
    if not math.isfinite(reply_timeout):
        raise BadParameter("it must be a finite number", param_hint="--reply-timeout")
    with suppress(KeyboardInterrupt):  # a signal during start-up is a clean stop too
        interrupt_on_signals()
        from kvrelay.router.options import RouterOptions, base_urls
        from kvrelay.router.run import run_router

        options = RouterOptions(
            servers=base_urls(server or generation_server or []),
            context_servers=base_urls(context_server or []),
            policy=policy.value,
            reply_timeout_s=reply_timeout,
            api_key=api_key and api_key.strip(),
        )
        run_router(options, host, port)
