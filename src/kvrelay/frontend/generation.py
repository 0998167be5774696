"""One request's outputs, as text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from kvrelay.core.request import CachedTokens, CacheMiss, Failure, FinishReason, Logprobs, Output, Request, Token
from kvrelay.errors import ContextLengthError, EngineError, KvRelayError, OverloadedError, RequestError
from kvrelay.frontend.cache_misses import TurnInProgress
from kvrelay.frontend.formats.reply_format import ReplyFormat
from kvrelay.frontend.formats.reply_parser import ParsedDelta, ReplyParser
from kvrelay.frontend.text.detokenizer import Detokenizer, StopStrings
from kvrelay.frontend.text.tokenizer import Tokenizer


@dataclass(slots=True)  # not frozen, which would make it four times as slow to create
class Delta:
    """One generated token, and the text that became final with it. In a chat, that is the content alone."""

    token: int
    text: str
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    offset: int = 0
    """Where the token's own text starts in the reply, even if that text is still held back."""
    parts: ParsedDelta = field(default_factory=ParsedDelta)
    """In a chat: the content again, with the reasoning and the calls."""
    is_reasoning: bool = False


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
    cache_miss: CacheMiss | None = None
    """Why the hit fell short, if it did and `explain_cache` was set."""

    @property
    def cached_tokens(self) -> int:
        return self.cached_tokens_by_source.total


class Generation:
    """A submitted request. Its owner passes each output to `accept`, and calls `cancel` if it leaves early.

    Its text leaves out special tokens, unless the request asks for all. A chat reply has a `form`, by which it is taken
    apart before stop strings are looked for, so that they end neither a thought nor a call.
    """

    def __init__(
        self,
        request: Request,
        abort: Callable[[int], None],
        tokenizer: Tokenizer,
        form: ReplyFormat | None = None,
        turn: TurnInProgress | None = None,
    ) -> None:
        self.request = request
        self.cached = CachedTokens()
        self.num_tokens = 0
        self.ticket: str | None = None
        self.prompt_logprobs: tuple[Logprobs, ...] | None = None
        """Its owner may set them, from another request with the same prompt."""
        self._num_chars = 0
        self._abort, self._turn = abort, turn
        self._parser = None if form is None else ReplyParser(form)
        # A grammar has counted the reply's first space, which must then stay.
        self._opening = "continues" if form is None or form.answer is not None else form.opening
        self._written: list[str] = []
        self._content_chars = 0
        markers = form.markers if form else ()
        self._decode = tokenizer.decoder(markers if request.params.skip_special_tokens else None)
        self._stops = StopStrings(request.params.stop, shows_stop=request.params.include_stop_str_in_output)

    @property
    def explains_cache(self) -> bool:
        return self._turn is not None and self._turn.explains

    @property
    def cache_miss(self) -> CacheMiss | None:
        """Known from the first token on, if the request asked."""
        return self.any_cache_miss if self.explains_cache else None

    @property
    def any_cache_miss(self) -> CacheMiss | None:
        """The same, whether or not it asked."""
        return self._turn.miss if self._turn else None

    @property
    def stop_string(self) -> str | None:
        """The one that ended the reply."""
        return self._stops.found

    @property
    def made_calls(self) -> bool:
        return self._parser is not None and self._parser.made_calls

    def accept(self, output: Output) -> Delta:
        """Raises if the output is a failure. Takes nothing after a delta with a finish reason."""
        if isinstance(output, Failure):
            raise _error_of(output, self.request)
        if self.num_tokens == 0:
            self.cached = output.cached or self.cached
            self.ticket = output.ticket
            self.prompt_logprobs = self.prompt_logprobs or output.prompt_logprobs
        self.num_tokens += 1
        if self._turn:
            self._turn.add(output)
        offset, text = self._num_chars, self._text_of(output)
        self._num_chars += len(text)
        if offset == 0 and self._opening == "after_space":
            text = text.removeprefix(" ")
        if self._parser:
            return self._chat_delta(self._parser, output, text, offset)
        text, reason = self._up_to_stop(text, output)
        return Delta(output.token, text, output.logprobs, reason, offset)

    def cancel(self) -> None:
        self._abort(self.request.id)
        if self._turn:
            self._turn.end()

    def result(self, deltas: Sequence[Delta]) -> Result:
        """Join all that `accept` returned."""
        return Result(
            text=self._before_content() + "".join(delta.text for delta in deltas),
            token_ids=[delta.token for delta in deltas],
            finish_reason=deltas[-1].finish_reason or "length",
            prompt_token_ids=list(self.request.prompt),
            cached_tokens_by_source=self.cached,
            logprobs=[delta.logprobs for delta in deltas if delta.logprobs] or None,
            prompt_logprobs=None if self.prompt_logprobs is None else list(self.prompt_logprobs),
            cache_miss=self.cache_miss,
        )

    @cached_property
    def _detokenizer(self) -> Detokenizer:
        # Made at the first token, by when the engine has checked the prompt's ids.
        # SentencePiece begins a text with a space that is no part of it, and drops it only if it sees nothing before.
        return Detokenizer(self._decode, () if self._opening == "new" else self.request.prompt)

    def _chat_delta(self, parser: ReplyParser, output: Token, text: str, offset: int) -> Delta:
        was_reasoning = parser.is_reasoning
        self._written.append(text)
        parser.feed(text, is_last=output.finish_reason is not None, was_cut=output.finish_reason == "length")
        parts = parser.take()
        self._content_chars += len(parts.content)
        parts.content, reason = self._up_to_stop(parts.content, output)
        is_reasoning = was_reasoning or parser.is_reasoning
        return Delta(output.token, parts.content, output.logprobs, reason, offset, parts, is_reasoning)

    def _up_to_stop(self, text: str, output: Token) -> tuple[str, FinishReason | None]:
        text = self._stops.feed(text, may_stop=self.num_tokens > self.request.params.min_tokens)
        if self._stops.found:
            self.cancel()
            return text, "stop"
        return text + self._stops.held if output.finish_reason else text, output.finish_reason

    def _before_content(self) -> str:
        """The thought of a chat reply with no tools, as it was written."""
        written = "".join(self._written)
        return written[: len(written) - self._content_chars]

    def _text_of(self, output: Token) -> str:
        is_hidden = output.finish_reason == "stop" and not self.request.params.include_stop_str_in_output
        text = "" if is_hidden else self._detokenizer.add(output.token)
        return text + self._detokenizer.pending_text() if output.finish_reason else text


def _error_of(failure: Failure, request: Request) -> KvRelayError:
    if failure.kind == "invalid":
        kind = ContextLengthError if failure.message.startswith(ContextLengthError.OPENING) else RequestError
        return kind(failure.field or ("grammar" if request.params.grammar else ""), failure.message)
    return OverloadedError(failure.message) if failure.kind == "overloaded" else EngineError(failure.message)
