"""The life of a rank other than 0: under torchrun by `follow`, or else as `python -m kvrelay.llm.ranks FD`."""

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

from kvrelay.config.settings import Settings
from kvrelay.errors import KvRelayError
from kvrelay.llm.child_process import exit_now, set_up_output, tune_interpreter
from kvrelay.llm.rank_link import Dismissed, RankLink
from kvrelay.llm.torchrun import Launch
from kvrelay.model.files import resolve_model

if TYPE_CHECKING:
    from kvrelay.llm.parts import Parts, Place

log = logging.getLogger("kvrelay.rank")

_INVITATION_SECONDS = 60
_STOPPING_SECONDS = 25
"""How long rank 0 may take for its saves, once its requests have ended."""


def follow(settings: Settings, launch: Launch) -> NoReturn:
    """Under torchrun, on a rank other than 0."""
    from kvrelay.llm.team import call_rank_zero, check_settings, join_launch

    folder = resolve_model(settings.model, weights=settings.load_format != "dummy")
    settings = settings.model_copy(update={"model": str(folder)})
    check_settings(settings)
    place, address = join_launch(settings, launch)
    link = call_rank_zero(place.group, address, _leave)
    _live(link, lambda: _serve(settings, place, link))


def _follow_parent(link: RankLink) -> None:
    from kvrelay.llm.team import Invitation, take_place  # seconds of imports, during which its death is already heard

    invitation = msgspec.msgpack.decode(link.receive(_INVITATION_SECONDS)[0], type=Invitation)
    settings = Settings.model_validate_json(invitation.settings)
    place = take_place(settings, invitation.rendezvous, invitation.rank, invitation.rank)
    place.group.compare_notes(True, bool)  # the file that they met by can now be removed
    _serve(settings, place, link)


def _serve(settings: Settings, place: "Place", link: RankLink) -> None:
    from kvrelay.llm.parts import build_parts

    parts = build_parts(settings, place)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: _wait_for_dismissal(settings.shutdown_timeout + _STOPPING_SECONDS))
    tune_interpreter()
    with suppress(Dismissed):
        _own_requests(parts, place, link) if settings.enable_attention_dp else _obey_plans(parts, link)
    for worker in parts.workers:
        worker.shutdown()


def _own_requests(parts: "Parts", place: "Place", link: RankLink) -> None:
    from kvrelay.executor.lockstep import Lockstep
    from kvrelay.llm.build import make_engine
    from kvrelay.llm.owners import serve_as_owner

    lockstep = Lockstep(parts.executor, place.group)
    serve_as_owner(make_engine(parts, lockstep), lockstep, link)


def _obey_plans(parts: "Parts", link: RankLink) -> None:
    from kvrelay.engine.follower import Follower

    follower, last_active = Follower(parts.executor, parts.workers, link), time.monotonic()
    while True:
        # An order wakes it at once. The end of a transfer is looked for less often, the longer that has taken.
        if follower.step(wait=min(0.1, max(0.001, (time.monotonic() - last_active) / 50))):
            last_active = time.monotonic()


def _live(link: RankLink, work: Callable[[], None]) -> NoReturn:
    failure = None
    try:
        work()
    except Exception as error:
        failure = error
        if not isinstance(error, KvRelayError):
            log.exception("a rank failed")
    link.say_farewell(failure)
    if failure is None:
        link.wait_for_end(_STOPPING_SECONDS)
    exit_now(1 if failure else 0)


def _wait_for_dismissal(seconds: float) -> None:
    timer = threading.Timer(seconds, _leave, ["it was told to stop, and rank 0 was not"])
    timer.daemon = True
    timer.start()


def _leave(reason: object) -> None:
    log.error("a rank exits: %s", reason)
    exit_now(1)


if __name__ == "__main__":
    set_up_output(logging.WARNING)  # rank 0 says the rest
    parent = RankLink(socket.socket(fileno=int(sys.argv[1])), "rank 0", _leave)
    _live(parent, lambda: _follow_parent(parent))
