"""The JSON of completion and chat replies, whole and in chunks."""

import time
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

from kvrelay.llm.generation import Delta, Generation
from kvrelay.server.bodies.chat import ChatBody
from kvrelay.server.bodies.generation import GenerationBody
from kvrelay.server.choices import Json
from kvrelay.server.jobs import Job


class Reply:
    """Formats one request's reply. Each job is one choice, and has the generation of the same index."""

    def __init__(
        self, model: str, body: GenerationBody, jobs: Sequence[Job], generations: Sequence[Generation]
    ) -> None:
        is_chat = isinstance(body, ChatBody)
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._header = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_kind if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._body = body
        self._jobs = jobs
        self._generations = generations

    def whole(self, deltas: Sequence[Sequence[Delta]]) -> Json:
        choices = [self._choice(index, each) for index, each in enumerate(deltas)]
        return {**self._header, "choices": choices, "usage": self._usage()}

    def chunk(self, index: int, delta: Delta) -> Json:
        chunk: Json = {**self._header, "choices": [self._choice(index, [delta])]}
        if (options := self._body.stream_options).include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return chunk

    def usage_chunk(self) -> Json:
        return {**self._header, "choices": [], "usage": self._usage()}

    def _choice(self, index: int, deltas: Sequence[Delta]) -> Json:
        generation, state = self._generations[index], self._jobs[index].choice
        choice = {"index": index, **state.add(deltas, generation)}
        if self._body.return_token_ids:
            choice["token_ids"] = [delta.token for delta in deltas] if state.num_tokens else []
        if generation.ticket:
            choice["disaggregated_params"] = {
                "request_type": "generation_only",
                "encoded_opaque_state": generation.ticket,
            }
        return choice

    def _usage(self) -> Json:
        """A prompt counts once, as its first choice found it."""
        firsts = [generation for job, generation in zip(self._jobs, self._generations, strict=True) if job.is_first]
        cached: Counter[str] = Counter()
        for generation in firsts:
            cached.update(asdict(generation.cached))
        prompt_tokens = sum(len(generation.request.prompt) for generation in firsts)
        completion_tokens = sum(job.choice.num_tokens for job in self._jobs)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached.total(), "cached_tokens_by_source": dict(cached)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(job.choice.num_reasoning_tokens for job in self._jobs)
            },
        }
