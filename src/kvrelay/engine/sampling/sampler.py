"""Chooses tokens on the device, without waiting for it. A row's choice depends on nothing but that row."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvrelay.core.step import Chunk, Ints
from kvrelay.engine.sampling.masks import Limits, mask_of, num_words
from kvrelay.engine.sampling.matchers import GrammarMasks
from kvrelay.engine.sampling.slots import PLAIN, Slots
from kvrelay.kernels import sampling
from kvrelay.kernels.paged import upload
from kvrelay.kernels.sampling import NONE, Draws


class Sampler:
    def __init__(self, max_requests: int, max_drafts: int, vocab_size: int, device: torch.device) -> None:
        self._slots = Slots(max_requests, vocab_size, device)
        self._vocab_size, self._device = vocab_size, device
        self._max_recent = 1 + 2 * max_drafts if max_drafts else 0
        """Accepted by the step before, and drafts of this one."""
        self._no_masks = torch.zeros((1, num_words(vocab_size)), dtype=torch.int32, device=device)
        self._choose, self.top_logprobs = sampling.choose, sampling.top_logprobs
        if device.type == "cuda":
            from kvrelay.kernels import logprob_kernels, sampling_kernels  # CPU builds of torch come without Triton

            self._choose, self.top_logprobs = sampling_kernels.choose, logprob_kernels.top_logprobs

    def sample(self, logits: Tensor, chunks: Sequence[Chunk], drawn: Tensor, grammars: GrammarMasks | None) -> Tensor:
        """int64 [draws], from [draws, vocabulary]. Every chunk has draws. `drawn` has those of the step before."""
        slots = list(map(self._slots.find, chunks))
        limits = [Limits.of(draw) for chunk in chunks for draw in chunk.draws]
        if not grammars and not any(limits) and slots.count(PLAIN) == len(slots):
            return sampling.likeliest(logits)
        self._slots.flush()
        mask_rows, masks = self._masks(limits, grammars)
        rows = np.frombuffer(self._rows(chunks, slots), np.int32).reshape(len(limits), -1)
        rows[:, 2] = mask_rows
        return self._choose(
            logits, self._slots.tables, Draws(upload(torch.from_numpy(rows), self._device), masks, drawn)
        )

    def _rows(self, chunks: Sequence[Chunk], slots: list[int]) -> Ints:
        """See `Draws.rows`."""
        rows, padding = array("i"), [NONE] * self._max_recent
        for chunk, slot in zip(chunks, slots, strict=True):
            fed_by = NONE if chunk.fed_by is None else chunk.fed_by
            for count, draw in enumerate(chunk.draws):
                rows.extend((slot, draw.generated, NONE, fed_by))
                if padding:
                    rows.extend([*draw.unsettled, *chunk.drafts[:count], *padding][: len(padding)])
        return rows

    def _masks(self, limits: list[Limits | None], grammars: GrammarMasks | None) -> tuple[list[int], Tensor]:
        """Each draw's row, and the masks on the device. A grammar's mask has the draw's limits in it already."""
        parts, taken, first = ([grammars.bits], grammars.rows, len(grammars.bits)) if grammars else ([], {}, 0)
        shared: dict[Limits, int] = {}
        rows = [
            taken[draw] if draw in taken else shared.setdefault(each, first + len(shared)) if each else NONE
            for draw, each in enumerate(limits)
        ]
        if shared:
            parts.append(torch.from_numpy(np.stack([mask_of(each, self._vocab_size) for each in shared])))
        width = self._no_masks.shape[1]
        return rows, torch.cat([upload(part, self._device)[:, :width] for part in parts]) if parts else self._no_masks
