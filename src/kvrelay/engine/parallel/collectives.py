"""The ranks' collectives, on `torch.distributed`: NCCL between GPUs, and gloo for all else."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.rendezvous import rendezvous

from kvrelay.errors import ConfigError, EngineError

T = TypeVar("T")

_START_TIMEOUT = timedelta(hours=1)
"""Ranks may load a large model at very different speeds."""
_GPU_STEP_TIMEOUT = timedelta(minutes=5)
"""For a rank that is frozen. One that has died is noticed at once."""
_CPU_STEP_TIMEOUT = timedelta(hours=1)
"""An idle owner waits out another's whole step, and on a few cores one that is full of images takes many minutes."""


class Rendezvous:
    """Where ranks find each other, and can leave notes before they have a group."""

    def __init__(self, url: str, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        with _blaming_a_rank():
            self.store, _, _ = next(rendezvous(url, rank, size, timeout=_START_TIMEOUT))
            self.store.set_timeout(_START_TIMEOUT)

    def exchange(self, note: str) -> list[str]:
        """Each rank's note."""
        with _blaming_a_rank():
            self.store.set(f"kvrelay/note/{self.rank}", note)
            return [self.store.get(f"kvrelay/note/{rank}").decode() for rank in range(self.size)]


class TorchGroup:
    def __init__(self, meeting: str | Rendezvous, rank: int, size: int, *, nccl: bool) -> None:
        self.rank, self.size = rank, size
        timeout = _GPU_STEP_TIMEOUT if nccl else _CPU_STEP_TIMEOUT
        with _blaming_a_rank():
            url, store = (meeting, None) if isinstance(meeting, str) else (None, meeting.store)
            dist.init_process_group("gloo", url, _START_TIMEOUT, size, rank, store)
            self._host = dist.new_group(backend="gloo", timeout=timeout)
            self._device = dist.new_group(backend="nccl", timeout=timeout) if nccl else self._host

    def sum(self, tensor: Tensor) -> Tensor:
        tensor = tensor.contiguous()
        with _blaming_a_rank():
            dist.all_reduce(tensor, group=self._device)
        return tensor

    def join(self, tensor: Tensor, lengths: Sequence[int], dim: int) -> Tensor:
        return torch.cat(self._gather(tensor, lengths, dim, self._device), dim)

    def first(self, tensor: Tensor) -> Tensor:
        with _blaming_a_rank():
            dist.broadcast(tensor, 0, group=self._device)
        return tensor

    def counts(self, own: int) -> list[int]:
        """Each rank's number. The device has no part in this."""
        return [int(count) for count in self._gather(torch.tensor([own]), [1] * self.size, 0, self._host)]

    def all_gather_object(self, note: T, kind: type[T]) -> list[T]:
        """Each rank's value, at start-up."""
        data = torch.tensor(list(msgspec.msgpack.encode(note)), dtype=torch.uint8)
        lengths = [int(length) for length in self._gather(torch.tensor([len(data)]), [1] * self.size, 0, None)]
        return [
            msgspec.msgpack.decode(bytes(each.tolist()), type=kind) for each in self._gather(data, lengths, 0, None)
        ]

    def check_alike(self, description: str) -> None:
        descriptions = self.all_gather_object(description, str)
        if odd := [rank for rank, other in enumerate(descriptions) if other != descriptions[0]]:
            raise ConfigError(f"rank {odd[0]} has other weights, adapters or settings than rank 0")

    def close(self) -> None:
        """So that this process can join another group. NCCL could wait here for ranks that are gone."""
        if self._device is self._host or self.size == 1:
            dist.destroy_process_group()

    def _gather(
        self, tensor: Tensor, lengths: Sequence[int], dim: int, group: dist.ProcessGroup | None
    ) -> list[Tensor]:
        shape = list(tensor.shape)
        shape[dim] = max(lengths)
        padded, parts = tensor.new_zeros(shape), [tensor.new_empty(shape) for _ in lengths]
        padded.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
        with _blaming_a_rank():
            dist.all_gather(parts, padded, group=group)
        return [part.narrow(dim, 0, length) for part, length in zip(parts, lengths, strict=True)]


@contextmanager
def _blaming_a_rank() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        raise EngineError(f"a rank has died, or no longer answers: {reason}") from None
