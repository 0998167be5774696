"""`LLM`: the engine in a Python program."""

import operator
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import is_dataclass, replace
from itertools import islice
from numbers import Integral
from queue import SimpleQueue
from typing import Any, Self, TypedDict, TypeVar, Unpack, overload

import msgspec

from kvrelay.config.load import load_settings
from kvrelay.core.request import Output
from kvrelay.core.retention import Retention
from kvrelay.core.sampling import CHECKPOINT_FIELDS, SamplingParams
from kvrelay.errors import RequestError
from kvrelay.frontend.formats.grammars import json_lark, raw_grammar
from kvrelay.frontend.formats.reply_format import ReplyFormat
from kvrelay.frontend.formats.reply_grammar import reply_grammar
from kvrelay.frontend.formats.structural_tags import structural_tag_lark
from kvrelay.frontend.frontend import CacheOptions, Extras, Frontend, Job
from kvrelay.frontend.generation import Delta, Generation, Result
from kvrelay.frontend.text.chat import Chat, ChatMessage
from kvrelay.frontend.truncation import Side, Truncation

T = TypeVar("T")
Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None
RetentionLike = Retention | Mapping[str, Any] | None
_NO_LISTS = (str, bytes, bytearray, Mapping)
_DEFAULTS = SamplingParams()


class Options(TypedDict, total=False):
    """The keywords of `generate`."""

    json_schema: Mapping[str, Any] | None
    structural_tag: Mapping[str, Any] | str | None
    adapter: str | None
    cache_salt: str | None
    conversation_id: str | None
    kv_cache_retention: RetentionLike
    explain_cache: bool
    truncate_prompt_tokens: int | None
    truncation_side: Side | None


class LLM:
    """A model in a process of its own, joined to `pool` if one is given. Safe to use from several threads.

    `settings` are the keys of a server's settings file, and `config`, `role` and `segment_size` as for `kvrelay serve`.
    """

    def __init__(
        self, model: str | os.PathLike[str], pool: str | os.PathLike[str] | None = None, **settings: Any
    ) -> None:
        loaded = load_settings(model, pool=pool, **settings)
        self._max_open = min(loaded.max_queued_requests, 2 * loaded.max_batch_size)
        self._frontend = Frontend(loaded, log_level="WARNING")
        self._close = weakref.finalize(self, self._frontend.close)

    @overload
    def generate(  # type: ignore[overload-overlap]  # a string is a sequence of strings too
        self,
        prompts: Prompt,
        sampling_params: Params = None,
        **options: Unpack[Options],
    ) -> Result: ...

    @overload
    def generate(
        self,
        prompts: Sequence[Prompt],
        sampling_params: Params = None,
        **options: Unpack[Options],
    ) -> list[Result]: ...

    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        json_schema: Mapping[str, Any] | None = None,
        structural_tag: Mapping[str, Any] | str | None = None,
        adapter: str | None = None,
        cache_salt: str | None = None,
        conversation_id: str | None = None,
        kv_cache_retention: RetentionLike = None,
        explain_cache: bool = False,
        truncate_prompt_tokens: int | None = None,
        truncation_side: Side | None = None,
    ) -> Result | list[Result]:
        """Continue one prompt, as text or token ids, or a list of them, which gives a list in the same order."""
        batch, is_single = _as_batch(prompts)
        _, grammar = self._asking_for(json_schema, structural_tag, ReplyFormat())
        params = _params_for_each(sampling_params, len(batch), grammar)
        cache = _cache_options(cache_salt, conversation_id, kv_cache_retention, explain_cache)
        extras, truncation = Extras(adapter=adapter), Truncation(truncate_prompt_tokens, truncation_side)
        pairs = zip(batch, params, strict=True)
        jobs = (Job(self._token_ids(prompt, truncation, own), own, cache, extras) for prompt, own in pairs)
        results = self._run(jobs, has_params=sampling_params is not None)
        return results[0] if is_single else results

    def chat(
        self,
        messages: Sequence[ChatMessage],
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        documents: Sequence[Mapping[str, str]] | None = None,
        json_schema: Mapping[str, Any] | None = None,
        structural_tag: Mapping[str, Any] | str | None = None,
        adapter: str | None = None,
        cache_salt: str | None = None,
        conversation_id: str | None = None,
        kv_cache_retention: RetentionLike = None,
        explain_cache: bool = False,
        truncate_prompt_tokens: int | None = None,
        truncation_side: Side | None = None,
    ) -> Result:
        """The assistant's next turn in one conversation."""
        [params] = _params_for_each(sampling_params, 1, None)
        truncator = self._frontend.truncator(Truncation(truncate_prompt_tokens, truncation_side), params)
        documents = _checked("documents", documents or (), list[dict[str, str]])
        prompt = truncator.chat(Chat(messages, chat_template_kwargs or {}, documents=documents))
        form, grammar = self._asking_for(json_schema, structural_tag, prompt.form)
        [params] = _params_for_each(sampling_params, 1, grammar)
        cache = _cache_options(cache_salt, conversation_id, kv_cache_retention, explain_cache)
        if params.grammar and grammar is None:
            form = form.under_own_grammar()
        extras = Extras(adapter=adapter, images=prompt.images, form=form)
        return self._run([Job(prompt.token_ids, params, cache, extras)], has_params=sampling_params is not None)[0]

    def reset_prefix_cache(self) -> None:
        """Empty the local cache, not the pool."""
        self._frontend.engine.reset_prefix_cache()

    def load_adapter(self, name: str, path: str | os.PathLike[str], *, replace: bool = False) -> None:
        """Load a LoRA adapter from a folder under `lora_root`."""
        self._frontend.adapters.load(name, os.fspath(path), replaces=replace).result()

    def unload_adapter(self, name: str) -> None:
        """Requests that are under way end with its weights."""
        self._frontend.adapters.unload(name).result()

    def metrics(self) -> dict[str, float]:
        """The figures of a server's `/metrics` that come from the engine, less the `kvrelay_` prefix."""
        return self._frontend.engine.metrics()

    def close(self) -> None:
        """Store what is computed in the pool, and end the engine's process."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, jobs: Iterable[Job], *, has_params: bool) -> list[Result]:
        """Keeps only some of the jobs in the engine at a time, so that a batch of any size fits its queue."""
        if not has_params:
            jobs = (replace(job, params=self._frontend.with_default_limit(job.params, job.prompt)) for job in jobs)
        unstarted = iter(jobs)
        with closing(_Batch(self._frontend)) as batch:
            while True:
                for job in islice(unstarted, self._max_open - len(batch.open)):
                    batch.start(job)
                if not batch.open:
                    return batch.results()
                batch.take_output()

    def _asking_for(
        self, schema: Mapping[str, Any] | None, tag: Mapping[str, Any] | str | None, form: ReplyFormat
    ) -> tuple[ReplyFormat, str | None]:
        """The form with the schema or the structural tag, and its grammar."""
        added_token = self._frontend.tokenizer.added_token
        if schema is not None and tag is not None:
            raise RequestError("structural_tag", "a reply can have only one structure, but got json_schema too")
        try:
            answer = None if schema is None else json_lark(schema)
            form = form.asking(answer=answer if tag is None else structural_tag_lark(tag, added_token))
            return form, reply_grammar(form, added_token)
        except RequestError as error:
            raise RequestError("json_schema" if tag is None else "structural_tag", str(error)) from None

    def _token_ids(self, prompt: Prompt, truncation: Truncation, params: SamplingParams) -> list[int]:
        truncator = self._frontend.truncator(truncation, params)
        if isinstance(prompt, str):
            return truncator.text(prompt)[0]
        with suppress(TypeError):
            if not isinstance(prompt, _NO_LISTS):
                return truncator.token_ids(list(map(operator.index, prompt)))
        raise RequestError("prompt", "a prompt must be a string or a list of token ids; `chat` takes messages")


class _Batch:
    """The jobs of one call. Closing it, as the first failure or Ctrl-C does, cancels those that are open."""

    def __init__(self, frontend: Frontend) -> None:
        self.open: dict[int, tuple[Generation, list[Delta]]] = {}
        self._frontend = frontend
        self._outputs: SimpleQueue[Output] = SimpleQueue()
        self._results: dict[int, Result] = {}

    def start(self, job: Job) -> None:
        generation = self._frontend.start(job, self._outputs.put)
        self.open[generation.request.id] = generation, []

    def take_output(self) -> None:
        output = self._outputs.get()  # if the engine dies, a failure arrives
        if output.request_id not in self.open:
            return  # it was on its way when a stop string ended the request
        generation, deltas = self.open[output.request_id]
        deltas.append(generation.accept(output))
        if deltas[-1].finish_reason:
            self._results[output.request_id] = generation.result(deltas)
            del self.open[output.request_id]

    def results(self) -> list[Result]:
        return [self._results[request_id] for request_id in sorted(self._results)]  # ids rise with each start

    def close(self) -> None:
        for generation, _ in self.open.values():
            generation.cancel()


def _as_batch(prompts: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether one was given alone."""
    if isinstance(prompts, _NO_LISTS) or not isinstance(prompts, Iterable):
        return [prompts], True
    items = list(prompts)
    return ([items], True) if items and isinstance(items[0], Integral) else (items, False)


def _params_for_each(params: Params, count: int, grammar: str | None) -> Iterable[SamplingParams]:
    def prepared(each: SamplingParams) -> SamplingParams:
        checked = _checked("sampling_params", each, SamplingParams)
        if grammar and checked.grammar:
            raise RequestError("json_schema", "a reply can have only one structure, but got grammar too")
        return replace(checked, grammar=raw_grammar(checked.grammar) if checked.grammar else grammar, **_unset(each))

    if not isinstance(params, Sequence):
        return [prepared(params or _DEFAULTS)] * count
    if len(params) != count:
        raise RequestError("sampling_params", f"got {len(params)} sampling_params for {count} prompts")
    return list(map(prepared, params))


def _unset(given: Any) -> dict[str, Any]:
    """The defaults that `given` has left alone, which `_checked` makes plain numbers of."""
    names = (
        set(CHECKPOINT_FIELDS).difference(given) if isinstance(given, Mapping) else getattr(given, "unset_fields", ())
    )
    return {name: getattr(_DEFAULTS, name) for name in names}


def _cache_options(
    salt: str | None, conversation_id: str | None, retention: RetentionLike, explain: bool
) -> CacheOptions:
    checked = _checked("kv_cache_retention", retention, Retention) if retention else None
    return CacheOptions(salt, conversation_id, checked, explain)


def _checked(field: str, value: object, kind: type[T]) -> T:
    """Rebuild `value` from exactly the types that `kind` declares, as the engine can read no others."""
    try:
        plain = msgspec.msgpack.encode(value, enc_hook=lambda numpy_scalar: numpy_scalar.item())
        checked = msgspec.msgpack.decode(plain, type=kind)
    except (ValueError, AttributeError, OverflowError, msgspec.MsgspecError) as error:
        raise RequestError(field, f"{field}: {error}") from None
    if unknown := next(_dropped_keys(value, checked), None):
        raise RequestError(field, f"{field}: unknown key {unknown!r}")
    return checked


def _dropped_keys(given: object, checked: object) -> Iterator[object]:
    """msgspec passes over a misspelt key of a dict that stands for a dataclass."""
    if isinstance(given, Mapping) and is_dataclass(checked):
        for key, value in given.items():
            yield from _dropped_keys(value, getattr(checked, key)) if hasattr(checked, key) else [key]
    elif isinstance(given, list | tuple) and isinstance(checked, tuple):
        for pair in zip(given, checked, strict=True):
            yield from _dropped_keys(*pair)
