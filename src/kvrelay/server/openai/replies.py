"""The JSON of completion and chat replies, whole and in chunks."""

import time
import uuid
from collections.abc import Mapping, Sequence

from kvrelay.frontend.generation import Delta, Generation
from kvrelay.frontend.text.tokenizer import Tokenizer
from kvrelay.server.fields import JsonObject, handoff_params
from kvrelay.server.openai.body import GenerationBody
from kvrelay.server.openai.chat_body import ChatBody
from kvrelay.server.openai.jobs import Jobs
from kvrelay.server.openai.prompt_scores import prompt_scores
from kvrelay.server.usage import Usage


class Reply:
    """Formats one request's reply. Each job is one choice, and has the generation of the same index."""

    def __init__(
        self, model: str, body: GenerationBody, jobs: Jobs, generations: Mapping[int, Generation], tokenizer: Tokenizer
    ) -> None:
        is_chat = isinstance(body, ChatBody)
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._header = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_kind if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._body, self._tokenizer = body, tokenizer
        self._choices = jobs.choices
        self._generations = generations
        self._used = Usage(sum(len(first.prompt) for first, *_ in jobs.by_prompt))

    def whole(self, deltas: Mapping[int, Sequence[Delta]]) -> JsonObject:
        choices = [self._choice(index, deltas[index]) for index in sorted(deltas)]
        reply = {**self._header, "choices": choices, "usage": self._usage()}
        if (count := self._body.num_prompt_logprobs) is not None:
            for index, place in enumerate([reply] if isinstance(self._body, ChatBody) else choices):
                place["prompt_logprobs"] = prompt_scores(self._generations[index], count, self._tokenizer)
        return reply

    def chunk(self, index: int, delta: Delta) -> JsonObject:
        chunk: JsonObject = {**self._header, "choices": [self._choice(index, [delta])]}
        if (options := self._body.stream_options).include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return chunk

    def usage_chunk(self) -> JsonObject:
        return {**self._header, "choices": [], "usage": self._usage()}

    def _choice(self, index: int, deltas: Sequence[Delta]) -> JsonObject:
        generation, state = self._generations[index], self._choices[index]
        choice = {"index": index, **self._add(index, deltas)}
        if self._body.return_token_ids and state.shows_tokens:
            choice["token_ids"] = [delta.token for delta in deltas] if state.num_tokens else []
        if generation.ticket:
            choice["disaggregated_params"] = handoff_params(generation.ticket)
        return choice

    def _add(self, index: int, deltas: Sequence[Delta]) -> JsonObject:
        generation, state = self._generations[index], self._choices[index]
        tokens_before, reasoning_before = state.num_tokens, state.num_reasoning_tokens
        added = state.add(deltas, generation)
        self._used.completion_tokens += state.num_tokens - tokens_before
        self._used.reasoning_tokens += state.num_reasoning_tokens - reasoning_before
        if not tokens_before:
            self._used.count_prompt(index // self._body.n, generation)
        return added

    def _usage(self) -> JsonObject:
        used = self._used
        return {
            "prompt_tokens": used.prompt_tokens,
            "completion_tokens": used.completion_tokens,
            "total_tokens": used.prompt_tokens + used.completion_tokens,
            "prompt_tokens_details": used.prompt_details(),
            "completion_tokens_details": {"reasoning_tokens": used.reasoning_tokens},
        }
