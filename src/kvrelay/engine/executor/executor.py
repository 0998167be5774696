"""Runs step plans on one device."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

from kvrelay.core.step import Chunk, StepPlan
from kvrelay.engine.executor.drafter import Drafter, rows_of_draws
from kvrelay.engine.executor.images import ImageRows
from kvrelay.engine.executor.inputs import StepInputs
from kvrelay.engine.executor.memory import KvMemory
from kvrelay.engine.executor.results import LogprobsCopy, Overflows, RunningStep
from kvrelay.engine.executor.runner import LayerHooks, Runner, take_rows
from kvrelay.engine.sampling.grammars import Compiler
from kvrelay.engine.sampling.matchers import Matchers
from kvrelay.engine.sampling.sampler import Sampler
from kvrelay.kernels.paged import upload
from kvrelay.kernels.paged_state import StepState
from kvrelay.model.paged_model import Attend, Inserts, PagedModel
from kvrelay.pool.layerwise import LayerwiseCopy

_SCORED_ROWS = 128
"""Of a prompt, at a time, since each row's logits are as long as the vocabulary."""


class ModelExecutor:
    def __init__(
        self, model: PagedModel, memory: KvMemory, max_batch_size: int, max_num_tokens: int, stages: Sequence[int] = ()
    ) -> None:
        """`stages` are those of layer-wise loads, if there are to be any."""
        self.model, self.memory = model, memory
        max_draws = max_batch_size * (1 + model.max_drafts)
        self._runner = Runner(self._forward, memory, max_draws, stages)
        self._drafter = Drafter(model, memory, max_draws, max_num_tokens) if model.max_drafts else None
        self._runners = [self._runner, *([self._drafter.runner] if self._drafter else [])]
        self._sampler = Sampler(max_batch_size, model.max_drafts, model.config.vocab_size, model.device)
        self._matchers: Matchers | None = None
        self._last_to_draw = RunningStep()
        self._has_hooks = False
        self.images = ImageRows(model.vision)
        self._inserts: Inserts | None = None

    @torch.inference_mode()
    def capture_graphs(self, max_seq_len: int) -> None:
        for runner in self._runners if self.model.can_be_captured else ():
            runner.capture_graphs(max_seq_len)

    def follow_grammars(self, compiler: Compiler, max_matchers: int) -> None:
        self._matchers = Matchers(compiler, max_matchers, pins_memory=self.model.device.type == "cuda")

    def follow_loads(self, loads: LayerwiseCopy) -> None:
        self._runner.loads = loads

    def call_for_each_layer(self, hooks: LayerHooks) -> None:
        self._has_hooks = True
        for runner in self._runners:
            runner.call_for_each_layer(hooks)

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> RunningStep:
        step = RunningStep()
        self.memory.clear(plan.new_pages(self.memory.spec.tokens_per_block))
        for copy in plan.copies:
            self.memory.copy(copy)
        if plan.chunks:
            self._compute(plan.chunks, step)
        step.mark_end(self.model.device)
        if step.drafts and self._has_hooks:
            step.wait_for_tokens()  # so that the next plan, which the hooks read, needs no correcting
        return step

    def _compute(self, chunks: Sequence[Chunk], step: RunningStep) -> None:
        if self.model.device.type == "cpu":  # whose attention takes positions from the host
            chunks = self._corrected(chunks, step)
        packed = self._runner.pack(self._with_placeholders(chunks))
        if any(chunk.images for chunk in chunks):
            self._insert_images(chunks, packed.first_rows, step)
        output, overflowed = self._runner.run(packed)
        chunks = self._corrected(chunks, step)
        hidden, features = self.model.split_features(output)
        group = self.model.attached.tensor_group
        overflows = step.overflows = Overflows(
            chunks, packed.first_rows, group.sum(overflowed) if group else overflowed
        )
        self._inserts = None
        for chunk, first in zip(chunks, packed.first_rows, strict=False):
            if chunk.scores is not None:
                step.scores[chunk.request_id] = self._score(chunk, hidden, first, overflows)
        draw_rows = rows_of_draws(chunks, packed.first_rows)
        tokens = self._draw(self._logits(hidden, draw_rows, overflows), chunks, step) if draw_rows else None
        if self._drafter:
            step.drafts = self._drafter.propose(chunks, features, packed.first_rows, tokens)

    def _with_placeholders(self, chunks: Sequence[Chunk]) -> Sequence[Chunk]:
        if not (self._drafter and (drafts := self._last_to_draw.drafts)):
            return chunks
        mark = self._drafter.with_placeholders
        return [chunk if chunk.fed_by is None else mark(chunk, drafts.streams[chunk.request_id]) for chunk in chunks]

    def _corrected(self, chunks: Sequence[Chunk], step: RunningStep) -> Sequence[Chunk]:
        """If some chunks check drafts that the step before is still making, this waits for that step."""
        before = self._last_to_draw
        if not before.drafts or all(chunk.fed_by is None for chunk in chunks):
            return chunks
        step.known.corrected.update(before.drafts.correct(chunks, before.wait_for_tokens()))
        return [step.known.corrected.get(chunk.request_id, chunk) for chunk in chunks]

    def _insert_images(self, chunks: Sequence[Chunk], first_rows: Sequence[int], step: RunningStep) -> None:
        """Each rank decodes the images itself. One that fails computes on placeholders, which spoils all ranks' KV."""
        failures = step.known.failures
        self._inserts, num_encoded = self.images.inserts(chunks, first_rows, failures)
        step.known = replace(step.known, images_encoded=num_encoded)
        for chunk in compress(chunks, self.model.on_any_rank([chunk.request_id in failures for chunk in chunks])):
            failures.setdefault(chunk.request_id, "another rank could not encode an image; it may be short of memory")

    def _forward(self, tokens: Tensor, inputs: StepInputs, attend: Attend) -> Tensor:
        if self._drafter:
            tokens = self._drafter.for_next_step.fill_in(tokens, inputs.batch.positions)
        spec = self.memory.spec
        state = StepState(spec, self.memory.pages, inputs.batch) if spec.state_groups else None
        positions, vision = inputs.batch.positions, self.model.vision
        if vision and vision.has_grids:
            positions = positions - inputs.positions_saved
        return self.model.forward(tokens, positions, attend, inputs.adapters, self._inserts, state)

    def _logits(self, hidden: Tensor, rows: list[int], overflows: Overflows) -> Tensor:
        logits = self.model.logits(take_rows(hidden, rows))
        overflows.check_logits(rows, logits)
        return logits

    def _draw(self, logits: Tensor, chunks: Sequence[Chunk], step: RunningStep) -> Tensor:
        """The model's pass is queued by now, so the device has work while grammars wait for the step before."""
        chunks = [chunk for chunk in chunks if chunk.draws]
        wait, failures = self._last_to_draw.wait_for_tokens, step.known.failures
        masks = self._matchers.masks(chunks, wait, failures) if self._matchers else None
        tokens = self.model.agree(self._sampler.sample(logits, chunks, self._runner.drawn, masks))
        self._runner.drawn[: len(tokens)] = tokens
        step.tokens, step.dead_ends = tokens.to("cpu", non_blocking=True), masks.dead_ends if masks else ()
        self._last_to_draw = step
        asked = [draw.params.logprobs for chunk in chunks for draw in chunk.draws]
        if counts := {row: count for row, count in enumerate(asked) if count is not None}:
            step.logprobs = LogprobsCopy(self._sampler, logits, tokens, counts)
        return tokens

    def _score(self, chunk: Chunk, hidden: Tensor, first_row: int, overflows: Overflows) -> list[LogprobsCopy]:
        assert chunk.scores is not None
        following = [*chunk.tokens[1:], *([] if chunk.next_token is None else [chunk.next_token])]
        copies = []
        for start in range(0, len(following), _SCORED_ROWS):
            tokens = upload(torch.tensor(following[start : start + _SCORED_ROWS]), hidden.device)
            logits = self._logits(hidden, [first_row + start + row for row in range(len(tokens))], overflows)
            counts = dict.fromkeys(range(len(tokens)), chunk.scores)
            copies.append(LogprobsCopy(self._sampler, logits, tokens, counts, ranks=True))
        return copies
