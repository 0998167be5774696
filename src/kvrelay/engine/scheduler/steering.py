"""Carries out steering calls. None takes a place in the batch, holds a page or makes a step wait."""

from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import product
from typing import Any

from kvrelay.config.settings import Settings
from kvrelay.connector import tenant_of
from kvrelay.core.eviction import Clock
from kvrelay.core.hashing import digest
from kvrelay.core.request import CachedTokens, Request, Source
from kvrelay.core.steering import Refusal, Steered, Steering
from kvrelay.engine.cache.manager import CacheManager
from kvrelay.engine.cache.table import Content
from kvrelay.engine.scheduler.connector import Connector
from kvrelay.engine.scheduler.intake import Intake
from kvrelay.engine.scheduler.saves import Saves
from kvrelay.errors import OverloadedError, RequestError
from kvrelay.pool.steering import Found, Prefix

MAX_OPEN_CALLS = 64
SAVES_SECONDS = 5.0
"""How long a call waits for its prefix's saves, so that a prompt can be pinned as soon as it is answered."""


@dataclass(slots=True)
class _Call:
    request: Request
    steering: Steering
    content: Content | None
    """None stands for a whole salt."""
    starts_by: float
    deleted_pages: int = 0
    work: Future[Any] | None = None


class SteeringCalls:
    def __init__(
        self,
        settings: Settings,
        intake: Intake,
        cache: CacheManager,
        saves: Saves,
        connector: Connector | None,
        contents: Callable[[], Iterable[Content]],
        clock: Clock,
    ) -> None:
        """`contents` gives those of all requests and loads that are under way."""
        self._intake, self._cache, self._saves, self._contents, self._clock = intake, cache, saves, contents, clock
        self._pool = connector.steering if connector else None
        self._has_other_connector = self._pool is None and settings.kv_connector_config is not None
        self._open: list[_Call] = []
        self._answers: list[Steered] = []

    def __len__(self) -> int:
        return len(self._open)

    def add(self, request: Request, steering: Steering) -> None:
        try:
            self._open.append(self._begin(request, steering))
        except RequestError as error:
            self._refuse(request, Refusal("invalid", str(error), error.field))
        except OverloadedError as error:
            self._refuse(request, Refusal("unavailable", str(error)))

    def advance(self) -> None:
        calls, self._open = self._open, []
        for call in calls:
            call.work = call.work or self._start(call)
            if not (call.work and call.work.done()):
                self._open.append(call)
            elif isinstance(result := call.work.result(), Refusal):
                self._refuse(call.request, result)
            else:
                self._answers.append(self._answer(call, result))

    def take_answers(self) -> list[Steered]:
        answers, self._answers = self._answers, []
        return answers

    def _begin(self, request: Request, steering: Steering) -> _Call:
        is_of_salt = steering.action == "delete" and not request.prompt
        self._check(request, steering, is_of_salt)
        content = None if is_of_salt else self._intake.accept(request).content
        call = _Call(request, steering, content, self._clock() + SAVES_SECONDS)
        if steering.action == "delete":
            call.deleted_pages = self._forget_prefix(content) if content else self._forget_salt(request)
        return call

    def _check(self, request: Request, steering: Steering, is_of_salt: bool) -> None:
        if len(self._open) >= MAX_OPEN_CALLS:
            raise OverloadedError(f"{MAX_OPEN_CALLS} steering calls are under way")
        if self._has_other_connector:
            raise RequestError("", "a server with a connector_module or the role 'capacity' cannot be steered")
        if steering.action in ("pin", "release") and not (self._pool and self._pool.can_pin):
            raise RequestError("", "pins are kept in a pool, and this server has none")
        if is_of_salt and request.cache_salt is None:
            raise RequestError("cache_salt", "name a prompt, a conversation or a cache_salt to delete")

    def _forget_salt(self, request: Request) -> int:
        tenant = tenant_of(request.cache_salt)
        for content in self._contents():
            content.is_deleted |= content.tenant == tenant
        return self._cache.allocator.forget(self._cache.allocator.keys_of(tenant))

    def _forget_prefix(self, named: Content) -> int:
        hashes = named.hashes.whole
        for content in self._contents() if hashes else ():
            content.is_deleted |= content.hashes.whole[:1] == hashes[:1]
        return self._cache.allocator.forget(product(range(len(self._cache.spec.groups)), hashes))

    def _start(self, call: _Call) -> Future[Any] | None:
        """None while it waits for saves."""
        pool, content, action = self._pool, call.content, call.steering.action
        if pool is None:
            return _done({})
        if content is None:
            return pool.delete_tenant(str(tenant_of(call.request.cache_salt)))
        if self._saves.holds_any(content.hashes.whole):
            if self._clock() < call.starts_by:
                return None
            if action == "delete":  # the save would bring its page back
                return _done(Refusal("unavailable", "some of these pages are still being saved; try again"))
        if action == "delete":
            return pool.delete_prefix(Prefix(content.hashes.whole, content.tenant))
        prefix = Prefix(content.prefix.hashes, content.tenant)
        if action == "lookup":
            return pool.look_up(prefix)
        if action == "pin":
            return pool.pin(_pin_name(content), prefix, call.steering.ttl_seconds)
        return pool.release(_pin_name(content), prefix)

    def _answer(self, call: _Call, result: Any) -> Steered:
        if call.steering.action == "delete":
            count = call.deleted_pages + sum(each.deleted_pages for each in result)
            return Steered(call.request.id, count=count, notes=tuple(note for each in result for note in each.notes))
        if call.content and call.steering.action == "lookup":
            return Steered(call.request.id, _cached(self._cache, call.content, result))
        return Steered(call.request.id, count=result)

    def _refuse(self, request: Request, refusal: Refusal) -> None:
        self._answers.append(Steered(request.id, refusal=refusal))


def _pin_name(content: Content) -> bytes:
    """A conversation's pin keeps its name as the conversation grows."""
    if (conversation := content.request.conversation_id) is None:
        return content.hashes.parent_of(len(content.prefix.hashes))
    return digest(root=content.hashes.parent_of(0), conversation=conversation)


def _cached(cache: CacheManager, content: Content, found: Found) -> CachedTokens:
    """A block that no group would read is credited like the block after it, as in a request's usage."""
    spec, is_local, limit = cache.spec, cache.has_page(content), content.prefix.num_tokens
    size, local = spec.tokens_per_block, cache.match(content, limit)
    end = spec.longest_prefix(limit, lambda group, block: (group, block) in found or is_local(group, block))
    sources: dict[int, Source] = {}
    for group in range(len(spec.groups)):
        for block in spec.needed_blocks(group, end):
            sources[block] = sources.get(block, "device") if is_local(group, block) else found[group, block]
    tokens: Counter[str] = Counter()
    source: Source = "device"
    for block in reversed(range(end // size)):
        source = sources.get(block, "device" if block * size < local else source)
        tokens[source] += size
    return CachedTokens(**tokens)


def _done(result: object) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
