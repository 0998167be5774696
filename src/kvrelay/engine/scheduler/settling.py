"""Takes in what a step has computed: tokens go to their requests, and whole blocks to the cache."""

from collections import Counter
from dataclasses import replace

from kvrelay.core.request import Failure, Token
from kvrelay.core.step import Chunk, StepResult
from kvrelay.engine.cache.manager import CacheManager
from kvrelay.engine.cache.table import PageTable
from kvrelay.engine.scheduler.handoffs import Handoffs
from kvrelay.engine.scheduler.saves import Saves
from kvrelay.engine.scheduler.sequence import Sequence


class Settling:
    def __init__(self, cache: CacheManager, saves: Saves, handoffs: Handoffs, counts: Counter[str]) -> None:
        self._cache, self._saves, self._handoffs, self._counts = cache, saves, handoffs, counts

    def settle(self, seq: Sequence, chunk: Chunk, result: StepResult, first_draw: int) -> list[Token] | Failure:
        table = seq.table
        assert table is not None
        if result.corrected and seq.id in result.corrected:
            chunk = result.corrected[seq.id]
            if chunk.start != seq.num_settled:  # the device went on behind an accepted draft that had overflowed
                return self._overflow(seq, seq.num_settled)
        if chunk.scores is not None:
            seq.scores[chunk.start :] = result.scores[seq.id]
        if result.failures and seq.id in result.failures:
            return Failure(seq.id, "invalid", result.failures[seq.id])
        sound_end = result.overflows.get(seq.id, chunk.end)
        if sound_end < chunk.end - chunk.num_drafts:
            return self._overflow(seq, sound_end)
        outputs = self._append(seq, chunk, result, first_draw, sound_end) if chunk.draws else []
        seq.settle(chunk, result.drafts.get(seq.id, ()))
        self._publish(seq, table, outputs)
        return outputs

    def _append(self, seq: Sequence, chunk: Chunk, result: StepResult, first_draw: int, sound_end: int) -> list[Token]:
        """A draft that overflowed is like one that was rejected. If the reply does go that way, the next step fails."""
        outputs = []
        drawn = result.tokens[first_draw : first_draw + len(chunk.draws)]
        accepted = chunk.accepted(drawn)[: len(drawn) - (chunk.end - sound_end)] if len(drawn) > 1 else drawn
        for draw, token in enumerate(accepted, first_draw):
            outputs.append(seq.append(token, result.logprobs.get(draw)))
            if seq.has_finished:
                break
        self._counts["generation_tokens_total"] += len(outputs)
        if len(drawn) > 1:
            self._counts["draft_tokens_proposed_total"] += chunk.num_drafts
            self._counts["draft_tokens_accepted_total"] += len(accepted) - 1
        return outputs

    def _publish(self, seq: Sequence, table: PageTable, outputs: list[Token]) -> None:
        """Saves and hand-offs take hold of their pages first, before those can leave the window."""
        size = self._cache.spec.tokens_per_block
        has_new_blocks = seq.num_settled // size > table.num_published
        if has_new_blocks:
            # What the model takes over from a load is in the store already, like a page that is reused.
            refs, taken_over = self._cache.publish(table, seq.num_settled), seq.load_start // size
            self._saves.offer(seq.content, (ref for ref in refs if ref.block < taken_over), reused=True)
            self._saves.offer(seq.content, (ref for ref in refs if ref.block >= taken_over))
        if outputs and seq.content.request.hands_off:
            outputs[0] = replace(outputs[0], ticket=self._handoffs.hold(seq))
        if has_new_blocks or table.states:
            self._cache.slide(table, seq.num_settled)

    def _overflow(self, seq: Sequence, position: int) -> Failure:
        dtype = self._cache.spec.model_dtype
        advice = "; serve the model with dtype bfloat16 or float32" if dtype == "float16" else ""
        message = f"the model's values overflowed {dtype} at token {position} of this request{advice}"
        return Failure(seq.id, "invalid", message, "prompt")
