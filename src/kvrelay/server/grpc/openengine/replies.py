"""The responses of one `Generate` call."""

from collections.abc import Mapping
from typing import Any

from openengine.v1 import error_pb2
from openengine.v1 import generation_pb2 as pb

from kvrelay.core.request import Logprobs
from kvrelay.errors import KvRelayError, OverloadedError, RequestError
from kvrelay.frontend.generation import Delta, Generation
from kvrelay.frontend.text.tokenizer import Tokenizer
from kvrelay.server.grpc.openengine.request import num_sequences, wants_text
from kvrelay.server.grpc.openengine.sessions import session_of
from kvrelay.server.grpc.stops import StopFilter


class Replies:
    """What is said of the prompt comes from the first sequence, which computed it for all."""

    def __init__(
        self, request: pb.GenerateRequest, generations: Mapping[int, Generation], tokenizer: Tokenizer
    ) -> None:
        self._request, self._generations, self._tokenizer = request, generations, tokenizer
        self._wants_text = wants_text(request)
        self._unfinished = set(range(num_sequences(request)))
        self._filters: dict[int, StopFilter] = {}

    @property
    def has_begun(self) -> bool:
        return bool(self._filters)

    def add(self, index: int, delta: Delta) -> list[pb.GenerateResponse]:
        generation, responses = self._generations[index], []
        if not self.has_begun and self._request.response.return_prompt_logprobs:
            responses.append(self._response(prompt=self._prompt(generation)))
        if index not in self._filters:
            keeps_stop = self._request.stopping.include_stop_in_output
            self._filters[index] = StopFilter(generation, self._tokenizer, keeps_stop=keeps_stop)
        if generation.ticket:  # the server that takes the session draws the first token again
            self._unfinished.clear()
            return [*responses, self._response(prefill_ready={"kv_session": session_of(generation.ticket)})]
        tokens = [self._token(each.token, each.logprobs) for each in self._filters[index].add(delta)]
        text = delta.text if self._wants_text else ""
        if tokens or text:
            responses.append(self._response(token=pb.TokenOutput(output_index=index, tokens=tokens, text=text)))
        if delta.finish_reason == "stop":
            responses.append(self._finish(index, pb.FINISH_REASON_STOP, stop_match=_stop_match(generation, delta)))
        elif delta.finish_reason:
            responses.append(self._finish(index, pb.FINISH_REASON_LENGTH))
        return responses

    def cancelled(self) -> list[pb.GenerateResponse]:
        return [self._finish(index, pb.FINISH_REASON_CANCELLED) for index in sorted(self._unfinished)]

    def failed(self, error: error_pb2.EngineError) -> list[pb.GenerateResponse]:
        self._unfinished.clear()
        return [self._response(error=error)]

    def _finish(self, index: int, reason: int, **fields: Any) -> pb.GenerateResponse:
        self._unfinished.remove(index)
        return self._response(finished=pb.GenerationFinished(output_index=index, reason=reason, **fields))

    def _response(self, **event: Any) -> pb.GenerateResponse:
        usage = None if self._unfinished else self._usage()
        return pb.GenerateResponse(request_id=self._request.request_id, usage=usage, **event)

    def _usage(self) -> pb.Usage:
        if (first := self._generations.get(0)) is None:
            return pb.Usage()
        prompt, completion = len(first.request.prompt), sum(each.num_tokens for each in self._generations.values())
        return pb.Usage(
            prompt_tokens=prompt,
            completion_tokens=completion,
            total_tokens=prompt + completion,
            cached_prompt_tokens=first.cached.total if first.num_tokens else None,
        )

    def _prompt(self, first: Generation) -> pb.PromptOutput:
        return pb.PromptOutput(tokens=map(self._token, first.request.prompt, [None, *(first.prompt_logprobs or ())]))

    def _token(self, token: int, logprobs: Logprobs | None) -> pb.TokenInfo:
        info = pb.TokenInfo(token_id=token, token=self._text(token))
        if logprobs:
            info.logprob = logprobs.chosen
            for rank, (other, logprob) in enumerate(logprobs.top, 1):
                info.candidates.add(token_id=other, logprob=logprob, token=self._text(other), rank=rank)
                if other == token:
                    info.rank = rank
            if logprobs.rank:
                info.rank = logprobs.rank
        return info

    def _text(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="replace") if self._wants_text else ""


def engine_error(error: KvRelayError, *, is_stopping: bool) -> error_pb2.EngineError:
    match error:
        case RequestError():
            code = error_pb2.ERROR_CODE_INVALID_ARGUMENT
        case OverloadedError():
            code = error_pb2.ERROR_CODE_OVERLOADED
        case _:
            code = error_pb2.ERROR_CODE_DRAINING if is_stopping else error_pb2.ERROR_CODE_INTERNAL
    return error_pb2.EngineError(code=code, message=str(error), retryable=not isinstance(error, RequestError))


def _stop_match(generation: Generation, last: Delta) -> pb.StopMatch:
    if generation.stop_string is not None:
        return pb.StopMatch(stop_text=generation.stop_string)
    if last.token in generation.request.params.stop_token_ids:
        return pb.StopMatch(stop_token_id=last.token)
    return pb.StopMatch(eos_token_id=last.token)
