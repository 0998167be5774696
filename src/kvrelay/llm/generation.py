"""One request's outputs, as text."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from kvrelay.core.request import CachedTokens, Failure, FinishReason, Logprobs, Output, Request, Token
from kvrelay.errors import EngineError, KvRelayError, OverloadedError, RequestError
from kvrelay.llm.detokenizer import Detokenizer
from kvrelay.llm.stop_strings import StopStrings
from kvrelay.llm.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Delta:
    """One generated token, and the text that became final with it."""

    token: int
    text: str
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    offset: int = 0
    """Where the token's own text starts in the reply, even if that text is still held back."""


@dataclass(frozen=True, slots=True)
class Result:
    text: str
    """Without the stop string or the stopping token."""
    token_ids: list[int]
    """Every generated token, the stopping one included."""
    finish_reason: FinishReason
    prompt_token_ids: list[int]
    cached_tokens_by_source: CachedTokens
    logprobs: list[Logprobs] | None
    """One for each of `token_ids`, if they were asked for."""
    prompt_logprobs: list[Logprobs] | None = None
    """One for each of `prompt_token_ids` but the first, if they were asked for."""

    @property
    def cached_tokens(self) -> int:
        return self.cached_tokens_by_source.total


class Generation:
    """A submitted request. Its owner passes each output to `accept`, and calls `cancel` if it leaves early.

    Its text leaves out special tokens other than `markers`, unless the request asks for all.
    """

    def __init__(
        self, request: Request, abort: Callable[[int], None], tokenizer: Tokenizer, markers: Collection[str] = ()
    ) -> None:
        self.request = request
        self.cached = CachedTokens()
        self.num_tokens = 0
        self.ticket: str | None = None
        self.prompt_logprobs: tuple[Logprobs, ...] | None = None
        """Its owner may set them, from another request with the same prompt."""
        self._num_chars = 0
        self._abort = abort
        self._decode = tokenizer.decoder(markers if request.params.skip_special_tokens else None)
        self._stops = StopStrings(request.params.stop, shows_stop=request.params.include_stop_str_in_output)

    @property
    def stop_string(self) -> str | None:
        """The one that ended the reply."""
        return self._stops.found

    def accept(self, output: Output) -> Delta:
        """Raises if the output is a failure. Takes nothing after a delta with a finish reason."""
        if isinstance(output, Failure):
            raise _error_of(output, self.request)
        if self.num_tokens == 0:
            self.cached = output.cached or self.cached
            self.ticket = output.ticket
            self.prompt_logprobs = self.prompt_logprobs or output.prompt_logprobs
        self.num_tokens += 1
        offset, text = self._num_chars, self._text_of(output)
        self._num_chars += len(text)
        text = self._stops.feed(text, may_stop=self.num_tokens > self.request.params.min_tokens)
        if self._stops.found:
            self.cancel()
            return Delta(output.token, text, output.logprobs, "stop", offset)
        if output.finish_reason:
            text += self._stops.held
        return Delta(output.token, text, output.logprobs, output.finish_reason, offset)

    def cancel(self) -> None:
        self._abort(self.request.id)

    def result(self, deltas: Sequence[Delta]) -> Result:
        """Join all that `accept` returned."""
        return Result(
            text="".join(delta.text for delta in deltas),
            token_ids=[delta.token for delta in deltas],
            finish_reason=deltas[-1].finish_reason or "length",
            prompt_token_ids=list(self.request.prompt),
            cached_tokens_by_source=self.cached,
            logprobs=[delta.logprobs for delta in deltas if delta.logprobs] or None,
            prompt_logprobs=None if self.prompt_logprobs is None else list(self.prompt_logprobs),
        )

    @cached_property
    def _detokenizer(self) -> Detokenizer:
        # Made at the first token, by when the engine has checked the prompt's ids.
        return Detokenizer(self._decode, self.request.prompt)

    def _text_of(self, output: Token) -> str:
        is_hidden = output.finish_reason == "stop" and not self.request.params.include_stop_str_in_output
        text = "" if is_hidden else self._detokenizer.add(output.token)
        return text + self._detokenizer.pending_text() if output.finish_reason else text


def _error_of(failure: Failure, request: Request) -> KvRelayError:
    if failure.kind == "invalid":
        return RequestError(failure.field or ("grammar" if request.params.grammar else ""), failure.message)
    return OverloadedError(failure.message) if failure.kind == "overloaded" else EngineError(failure.message)
