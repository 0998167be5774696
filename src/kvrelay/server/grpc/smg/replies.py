"""The responses of one `Generate` call."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from smg_grpc_proto.generated import trtllm_service_pb2 as pb

from kvrelay.core.request import Logprobs
from kvrelay.frontend.generation import Delta, Generation
from kvrelay.frontend.text.tokenizer import Tokenizer
from kvrelay.server.grpc.stops import StopFilter


class Replies:
    """What is said of the prompt comes from the first sequence, which computed it for all."""

    def __init__(
        self, request: pb.GenerateRequest, generations: Mapping[int, Generation], tokenizer: Tokenizer
    ) -> None:
        self._request, self._generations, self._tokenizer = request, generations, tokenizer
        self._filters: dict[int, StopFilter] = {}
        self._outputs: dict[int, list[Delta]] = {}
        self._times = pb.PerfMetrics(arrival_time=request.arrival_time or time.time())

    def add(self, index: int, delta: Delta) -> Iterator[pb.GenerateResponse]:
        self._times.last_token_time = time.time()
        self._times.first_token_time = self._times.first_token_time or self._times.last_token_time
        if index not in self._filters:
            keeps_stop = self._request.include_stop_token_in_output
            self._filters[index] = StopFilter(self._generations[index], self._tokenizer, keeps_stop=keeps_stop)
        ready = self._filters[index].add(delta)
        self._outputs.setdefault(index, []).extend(ready)
        if ready and self._request.streaming:
            chunk = pb.GenerateStreamChunk(token_ids=[each.token for each in ready], **self._common(index, ready))
            yield pb.GenerateResponse(request_id=self._request.request_id, chunk=chunk)
        if delta.finish_reason:
            yield pb.GenerateResponse(request_id=self._request.request_id, complete=self._complete(index, delta))

    def _complete(self, index: int, last: Delta) -> pb.GenerateComplete:
        first, deltas = self._generations[0], self._outputs.pop(index)
        stop_string = self._generations[index].stop_string
        return pb.GenerateComplete(
            output_token_ids=[delta.token for delta in deltas],
            finish_reason=last.finish_reason,
            matched_stop_str=stop_string,
            matched_token_id=last.token if last.finish_reason == "stop" and stop_string is None else None,
            prompt_logprobs=map(_logprob, first.request.prompt[1:], first.prompt_logprobs or ()),
            perf_metrics=self._times if self._request.output_config.return_perf_metrics else None,
            **self._common(index, deltas),
        )

    def _common(self, index: int, deltas: list[Delta]) -> dict[str, Any]:
        first = self._generations[0]
        return {
            "sequence_index": index,
            "prompt_tokens": len(first.request.prompt),
            "cached_tokens": first.cached.total,
            "completion_tokens": self._generations[index].num_tokens,
            "logprobs": [_logprob(delta.token, delta.logprobs) for delta in deltas if delta.logprobs],
        }


def _logprob(token: int, logprobs: Logprobs) -> pb.TokenLogprob:
    top = [pb.TopLogprob(token_id=other, logprob=logprob) for other, logprob in logprobs.top]
    return pb.TokenLogprob(token_id=token, logprob=logprobs.chosen, top_logprobs=top)
