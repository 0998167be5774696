"""A running engine and its tokenizer: all that the server and the Python API need to serve a model."""

import itertools
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

from kvrelay.checkpoint.files import resolve_model
from kvrelay.config.settings import KvEventsConfig, Settings
from kvrelay.core.request import Image, Request
from kvrelay.core.retention import Retention
from kvrelay.core.sampling import SamplingParams
from kvrelay.core.steering import Steered, Steering
from kvrelay.errors import ConfigError, RequestError
from kvrelay.frontend.adapters import AdapterSet
from kvrelay.frontend.cache_misses import CacheMisses
from kvrelay.frontend.client import Deliver, EngineClient
from kvrelay.frontend.events.log import EventLog
from kvrelay.frontend.formats.reply_format import ReplyFormat
from kvrelay.frontend.generation import Generation
from kvrelay.frontend.history import History, Turn
from kvrelay.frontend.images.budget import ImageBudget
from kvrelay.frontend.images.prompter import load_image_prompter
from kvrelay.frontend.metrics import RequestMetrics
from kvrelay.frontend.sampling_defaults import SamplingDefaults
from kvrelay.frontend.text.prompts import PromptEncoder, utf8
from kvrelay.frontend.text.recognition import Overrides
from kvrelay.frontend.text.tokenizer import NoTokenizer, load_tokenizer
from kvrelay.frontend.token_rules import TokenRuleEncoder
from kvrelay.frontend.truncation import Truncation, Truncator
from kvrelay.system.signals import signals_deferred

MAX_LABEL_CHARS = 1024


@dataclass(frozen=True, slots=True)
class CacheOptions:
    """Whom a request shares KV with, and how long its blocks are kept."""

    cache_salt: str | None = None
    conversation_id: str | None = None
    retention: Retention | None = None
    explain: bool = False
    """Whether to work out why its hit fell short."""

    def __post_init__(self) -> None:
        for field, label in (("cache_salt", self.cache_salt), ("conversation_id", self.conversation_id)):
            if label is None:
                continue
            if not isinstance(label, str) or not 0 < len(label) <= MAX_LABEL_CHARS:
                raise RequestError(field, f"{field} must be a string of 1 to {MAX_LABEL_CHARS} characters")
            utf8(field, label)


@dataclass(frozen=True, slots=True, kw_only=True)
class Extras:
    """What few requests need. The first four mean what they do in `Request`."""

    adapter: str | None = None
    images: tuple[Image, ...] = ()
    hands_off: bool = False
    ticket: str | None = None
    form: ReplyFormat | None = None
    """Of a chat's reply."""
    arrived_at: float | None = None
    """By `time.monotonic`, so that the time to the first token includes making the prompt."""


@dataclass(frozen=True, slots=True)
class Job:
    """One request for the engine, as an API or `LLM` has made it."""

    prompt: list[int]
    params: SamplingParams
    cache: CacheOptions = CacheOptions()
    extras: Extras = Extras()


class Frontend:
    """Starts the engine's process and waits until it is ready. Safe to use from any thread."""

    def __init__(self, settings: Settings, log_level: str = "INFO") -> None:
        overrides = Overrides.of(settings)  # first, so that a mistake in them costs no download
        self.folder = folder = resolve_model(settings.model, settings.revision, weights=settings.load_format != "dummy")
        self.defaults = SamplingDefaults.read(folder)
        self._requires_salt = settings.require_cache_salt
        self._request_ids = itertools.count()
        self._image_budget = ImageBudget()
        self._history = History()
        self.metrics = RequestMetrics()
        with ExitStack() as cleanup:
            self.events = _start_events(settings.kv_events_config, cleanup)
            with signals_deferred():
                resolved = settings.model_copy(update={"model": str(folder), "revision": None})
                self.engine = EngineClient(resolved, log_level, self.events)
                cleanup.callback(self.engine.close)
            self.tokenizer = load_tokenizer(folder, overrides)  # while the engine loads the model
            images = load_image_prompter(folder, settings.allowed_media_hosts)
            self.info = self.engine.wait_ready()
            self.adapters = cleanup.enter_context(closing(AdapterSet(settings, self.engine, self.info.adapters)))
            if events := self.events:
                self.adapters.watch(lambda now: events.name_adapters({name: now[name].weights.digest for name in now}))
            self.prompts = PromptEncoder(self.tokenizer, images, self.info)
            self._rules = TokenRuleEncoder(self.tokenizer, self.prompts)
            is_hybrid = self.info.snapshot_bytes > 0
            self._misses = CacheMisses(settings, self.engine, self.info.tokens_per_block, self._history, is_hybrid)
            self._cleanup = cleanup.pop_all()

    def truncator(self, truncation: Truncation, params: SamplingParams) -> Truncator:
        return Truncator(self.prompts, self.info, truncation, params.max_tokens)

    def with_default_limit(self, params: SamplingParams, prompt: list[int]) -> SamplingParams:
        """For a request that names no `max_tokens`."""
        return self.defaults.limit(params, min(self.info.max_seq_len, self.info.cache_tokens) - len(prompt))

    def start(self, job: Job, deliver: Deliver) -> Generation:
        """Submit a request. The caller passes what `deliver` gets on to the generation, on a thread of its choice."""
        self._check(job)
        cache, extras = job.cache, job.extras
        request = Request(
            next(self._request_ids),
            job.prompt,
            self.defaults.fill(job.params),
            cache.cache_salt,
            cache.conversation_id,
            cache.retention,
            adapter=extras.adapter,
            images=extras.images,
            hands_off=extras.hands_off,
            ticket=extras.ticket,
            bad_sequences=self._rules.bad_sequences(tuple(job.params.bad_words)),
            thought_budget=self._rules.thought_budget(job.params.thinking_token_budget, job.prompt, extras.form),
        )
        self._submit(request, deliver)
        turn = self._misses.begin(self._by_weights(request), explains=cache.explain)
        return Generation(request, self._abort, self.tokenizer, extras.form, turn)

    def steer(self, job: Job, steering: Steering) -> Future[Steered]:
        self._check(job)
        if job.prompt:
            self.prompts.check_ids("prompt", job.prompt)
        request = self._naming(job)
        answer = self.engine.steer(request, steering)
        if steering.action == "delete":
            answer.add_done_callback(partial(self._delete_turns, self._by_weights(request)))
        return answer

    def last_turn(self, cache: CacheOptions, extras: Extras) -> list[int] | None:
        """The prompt and reply of a conversation's last request here, unless it is forgotten or had images."""
        request = self._naming(Job([], SamplingParams(), cache, extras))
        return self._history.last_tokens(Turn.of(self._by_weights(request)))

    def close(self) -> None:
        self._cleanup.close()

    def _delete_turns(self, request: Request, answer: Future[Steered]) -> None:
        """Or a conversation's id could bring back what was deleted. Until then it is needed, to try again."""
        if answer.exception() is None and answer.result().refusal is None:
            (self._history.delete if request.prompt else self._history.delete_salt)(Turn.of(request))

    def _by_weights(self, request: Request) -> Request:
        """For the history, since a name may come to mean other weights."""
        loaded = self.adapters.current.get(request.adapter) if request.adapter else None
        return replace(request, adapter=loaded.weights.digest.hex()) if loaded else request

    def _naming(self, job: Job) -> Request:
        """A request with only what its keys depend on."""
        images = tuple(replace(image, data=b"") for image in job.extras.images)
        labels = job.cache.cache_salt, job.cache.conversation_id
        params = self.defaults.fill(job.params)
        return Request(next(self._request_ids), job.prompt, params, *labels, adapter=job.extras.adapter, images=images)

    def _submit(self, request: Request, deliver: Deliver) -> None:
        with ExitStack() as on_failure:
            on_failure.callback(self._image_budget.release, request.id)
            try:
                self.engine.submit(request, self._image_budget.hold(request, deliver))
            except OverflowError:  # the engine checks every id that fits in a message
                self.prompts.check_ids("prompt", request.prompt)
                raise
            on_failure.pop_all()

    def _abort(self, request_id: int) -> None:
        self.engine.abort(request_id)
        self._image_budget.release(request_id)

    def _check(self, job: Job) -> None:
        if self._requires_salt and job.cache.cache_salt is None:
            message = "require_cache_salt is set, and this request has no cache_salt; a router may have dropped it"
            raise RequestError("cache_salt", message)
        self.prompts.check_length(job.prompt)
        if isinstance(self.tokenizer, NoTokenizer):
            if job.params.stop:
                raise RequestError("stop", "this model has no tokenizer to find stop strings with; use stop_token_ids")
            if job.params.grammar:
                raise RequestError("grammar", "this model has no tokenizer to follow a schema or grammar with")
        if (adapter := job.extras.adapter) is not None and adapter not in (known := self.adapters.current):
            raise RequestError("adapter", f"there is no adapter {adapter!r}, only {list(known)}")


def _start_events(config: KvEventsConfig, cleanup: ExitStack) -> EventLog | None:
    if not config.enable_kv_cache_events:
        return None
    events = EventLog(config.buffer_steps)
    if config.publisher == "zmq":
        try:
            from kvrelay.frontend.events.zeromq import Publisher
        except ModuleNotFoundError as error:
            raise ConfigError(f"KV events need an optional extra: pip install 'kvrelay[events]' ({error})") from None
        events.on_batch = cleanup.enter_context(closing(Publisher(config, events))).publish
    return events
