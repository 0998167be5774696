"""Prepares a model for the GPU, so that no request pays for compiling and no step runs out of memory."""

import time
from typing import NamedTuple

from kvrelay.config.settings import Settings
from kvrelay.core.layout import CacheSpec
from kvrelay.core.sampling import SamplingParams
from kvrelay.core.step import Chunk, Draw, StepPlan
from kvrelay.engine.executor.executor import ModelExecutor
from kvrelay.engine.executor.memory import KvMemory
from kvrelay.model.paged_model import PagedModel

_HUNGRIEST_DRAW = Draw(SamplingParams(top_p=0.5, logprobs=1), seed=0, generated=0)
_LONG_CONTEXT = 8192 + 4096 + 2048
"""Enough keys to bring out every shape that cuDNN is given."""
_SIZES = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
"""Products are tiled by their number of tokens."""


class Timing(NamedTuple):
    """Of one prefill, so that even a server's first load can be weighed against computing."""

    prefills: list[range]
    began: float
    ended: float


def prepare_model(model: PagedModel, spec: CacheSpec, settings: Settings, max_seq_len: int) -> Timing | None:
    if model.device.type != "cuda":
        return None
    if not settings.enforce_eager:
        model.fuse()
    executor = ModelExecutor(model, KvMemory(spec, 0, model.device), settings.max_batch_size, settings.max_num_tokens)
    _rehearse(executor, settings, max_seq_len)
    num_tokens, began = min(settings.max_num_tokens, max_seq_len), time.monotonic()
    _run(executor, [executor.memory.scratch_chunk(num_tokens)])
    return Timing([range(num_tokens)], began, time.monotonic())


def _rehearse(executor: ModelExecutor, settings: Settings, max_seq_len: int) -> None:
    """Run each kind of step. torch keeps the memory that they took, so what is still free can go to the cache."""
    chunk = executor.memory.scratch_chunk
    budget = settings.max_num_tokens
    longest = min(budget, max_seq_len)
    draws = (_HUNGRIEST_DRAW,) * min(budget, 1 + executor.model.max_drafts)
    steps: list[list[Chunk]] = [
        [chunk(draws=draws[:1])],
        *([chunk(size)] for size in _SIZES if size < longest),
        [chunk(longest, start=min(_LONG_CONTEXT, max_seq_len - longest))] * (budget // longest),
        [chunk(longest)],  # a prompt's opening
        [chunk(2), chunk(draws=draws[:1])],
        [chunk(2, start=min(_LONG_CONTEXT, max(0, max_seq_len - 2)))],  # whose keys are split
        [chunk(len(draws), draws=draws)] * min(budget // len(draws), settings.max_batch_size),
    ]
    for chunks in steps:
        _run(executor, chunks)
    if executor.model.vision:
        executor.model.vision.rehearse()


def _run(executor: ModelExecutor, chunks: list[Chunk]) -> None:
    executor.launch(StepPlan(tuple(chunk._replace(request_id=-1 - n) for n, chunk in enumerate(chunks)))).result()
