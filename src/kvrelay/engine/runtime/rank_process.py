"""The life of a rank other than 0: under torchrun by `follow`, or else as a program that is given its socket."""

import logging
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

import msgspec

from kvrelay.checkpoint.files import resolve_model
from kvrelay.config.settings import Settings
from kvrelay.engine.parallel.link import PeerStopped, RankLink
from kvrelay.errors import KvRelayError
from kvrelay.system.process import exit_now, set_up_output, tune_interpreter
from kvrelay.system.torchrun import Launch

if TYPE_CHECKING:
    from kvrelay.engine.runtime.build import RankComponents
    from kvrelay.engine.runtime.launcher import RankPlacement

log = logging.getLogger("kvrelay.rank")

_CONFIG_SECONDS = 60
_STOPPING_SECONDS = 25
"""How long rank 0 may take for its saves, once its requests have ended."""


def follow(settings: Settings, launch: Launch) -> NoReturn:
    """Under torchrun, on a rank other than 0."""
    from kvrelay.engine.runtime.launcher import call_rank_zero, check_settings, join_launch

    folder = resolve_model(settings.model, settings.revision, weights=settings.load_format != "dummy")
    settings = settings.model_copy(update={"model": str(folder)})
    check_settings(settings)
    placement, address = join_launch(settings, launch)
    link = call_rank_zero(placement.group, address, _leave)
    _run_and_exit(link, lambda: _serve(settings, placement, link))


def _follow_parent(link: RankLink) -> None:
    # Seconds of imports, during which its death is already heard.
    from kvrelay.engine.runtime.launcher import RankConfig, place_rank

    config = msgspec.msgpack.decode(link.receive(_CONFIG_SECONDS)[0], type=RankConfig)
    settings = Settings.model_validate_json(config.settings)
    placement = place_rank(settings, config.rendezvous, config.rank, config.rank)
    placement.group.all_gather_object(True, bool)  # the file that they met by can now be removed
    _serve(settings, placement, link)


def _serve(settings: Settings, placement: "RankPlacement", link: RankLink) -> None:
    from kvrelay.engine.runtime.build import build_components

    components = build_components(settings, placement)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: _wait_for_rank_zero(settings.shutdown_timeout + _STOPPING_SECONDS))
    tune_interpreter()
    with suppress(PeerStopped):
        if settings.enable_attention_dp:
            _own_requests(components, placement, link)
        else:
            _follow_plans(components, link)
    for worker in components.workers.in_order():
        worker.shutdown()


def _own_requests(components: "RankComponents", placement: "RankPlacement", link: RankLink) -> None:
    from kvrelay.engine.parallel.data_parallel import Lockstep, serve_as_owner
    from kvrelay.engine.runtime.build import make_engine

    lockstep = Lockstep(components.executor, placement.group)
    serve_as_owner(make_engine(components, lockstep), lockstep, link)


def _follow_plans(components: "RankComponents", link: RankLink) -> None:
    from kvrelay.engine.parallel.tensor_parallel import Follower

    executor, workers = components.executor, components.workers.in_order()
    follower = Follower(executor, executor.images, workers, link, components.adapter_writer)
    last_active = time.monotonic()
    while True:
        # An order wakes it at once. The end of a transfer is looked for less often, the longer that has taken.
        if follower.step(wait=min(0.1, max(0.001, (time.monotonic() - last_active) / 50))):
            last_active = time.monotonic()


def _run_and_exit(link: RankLink, work: Callable[[], None]) -> NoReturn:
    failure = None
    try:
        work()
    except Exception as error:
        failure = error
        if not isinstance(error, KvRelayError):
            log.exception("a rank failed")
    link.announce_exit(failure)
    if failure is None:
        link.wait_for_end(_STOPPING_SECONDS)
    exit_now(1 if failure else 0)


def _wait_for_rank_zero(seconds: float) -> None:
    timer = threading.Timer(seconds, _leave, ["it was told to stop, and rank 0 was not"])
    timer.daemon = True
    timer.start()


def _leave(reason: object) -> None:
    log.error("a rank exits: %s", reason)
    exit_now(1)


if __name__ == "__main__":
    set_up_output(logging.WARNING)  # rank 0 says the rest
    parent = RankLink(socket.socket(fileno=int(sys.argv[1])), "rank 0", _leave)
    _run_and_exit(parent, lambda: _follow_parent(parent))
