"""A model on all its ranks. It writes a fingerprint of the prefix into each slot, and checks each one that it reads."""

from collections import deque
from itertools import product

from kvrelay.core.step import NO_PAGE, StepResult
from tests.sim.fakes import GARBAGE, VOCAB, FakeEncoder


class FakeExecutor:
    """Runs a step only when its result is asked for, or by chance, as a device runs behind its host."""

    def __init__(self, world, addresses, is_done):
        self._world, self._spec, self._is_done = world, world.spec, is_done
        self.pages = [_Pages(world, address) for address in addresses]
        """By rank."""
        self._parts = list(product(world.spec.attention_groups, range(len(addresses))))
        self._state_parts = list(product(enumerate(world.spec.state_groups), range(len(addresses))))
        self._queue = deque()
        self._drawn = []
        self._drafted = {}
        """By request, what its last step with draws leaves on the device: see `Chunk.corrected`."""
        self.plans = []
        self.loads = None
        """A `LayerwiseCopy`, if the server makes such loads."""
        self.encoders = [FakeEncoder(world.loop, lambda: world.rng.choice((0, 0.003, 0.2, 3))) for _ in addresses]
        self.before_step = lambda: None
        """A step cannot run until every rank has come to it."""

    def launch(self, plan):
        self.encoders[0].check(plan)
        self.plans.append(plan)
        self._queue.append(_Step(self, plan))
        assert len(self._queue) <= 2
        if self.loads and self.loads.is_under_way:
            assert len(self._queue) == len(plan.chunks) == 1, "another request waits for a layer-wise load"
            self._queue[-1].has_misread = not self._reads_right_by_layer(*plan.chunks)
        return self._queue[-1]

    def page(self, page, rank=0):
        return self.pages[rank][page]

    def _run(self, step):
        while step.outcome is None:
            self.before_step()
            first = self._queue.popleft()
            self._prepare_pages(first.plan)
            first.outcome = result = StepResult([])
            for chunk in first.plan.chunks:
                if chunk.fed_by is not None and self._world.traits.max_drafts:
                    chunk = result.corrected[chunk.request_id] = chunk.corrected(*self._drafted[chunk.request_id])
                drawn = self._compute(chunk, first.has_misread)
                result.tokens.extend(drawn)
                if drawn and self._world.traits.max_drafts:
                    drafts = result.drafts[chunk.request_id] = self._draft(chunk, drawn)
                    accepted, without_room = chunk.accepted(drawn), [0] * self._world.traits.max_drafts
                    self._drafted[chunk.request_id] = accepted, len(drawn) - len(accepted), drafts + without_room
            self._drawn = result.tokens or self._drawn

    def _prepare_pages(self, plan):
        size = self._spec.tokens_per_block
        blank, new = [GARBAGE] * (size + 1), [*plan.new_pages(size), *[copy.target for copy in plan.copies]]
        for pages in self.pages:
            for page in new:
                pages[page][:] = blank
            for source, target, count, _ in plan.copies:
                pages[target][:count] = pages[source][:count]

    def _compute(self, chunk, has_misread):
        """Anything wrong in what it reads spoils what it writes and what it draws, as in a real model."""
        truth = self._world.truths[chunk.request_id]
        tokens = list(chunk.tokens) if chunk.fed_by is None else [self._drawn[chunk.fed_by]]
        assert chunk.draws or chunk.next_token == truth.tokens[chunk.end], "a chunk looks ahead to the wrong token"
        is_right, drawn = self._reads_right(chunk, truth) and self._has_right_state(chunk, truth), []
        is_right &= not has_misread
        for position, token in enumerate(tokens, chunk.start):
            is_right &= position + 1 < len(truth.tokens) and token == truth.tokens[position]
            self._write(chunk, position, truth if is_right else None)
            drawn.append(truth.tokens[position + 1] if is_right else GARBAGE)
        self._write_state(chunk, truth if is_right else None)
        return drawn[len(drawn) - len(chunk.draws) :]

    def _has_right_state(self, chunk, truth):
        size = self._spec.tokens_per_block
        return all(
            self.page(chunk.state.source[index], rank)[:size] == truth.state(chunk.start, group, rank, size)
            for (index, group), rank in self._state_parts
        )

    def _write_state(self, chunk, truth):
        size = self._spec.tokens_per_block
        for (index, group), rank in self._state_parts:
            state = truth.state(chunk.end, group, rank, size) if truth else [GARBAGE] * size
            self.page(chunk.state.target[index], rank)[:size] = state

    def _reads_right(self, chunk, truth):
        for group in self._spec.attention_groups:
            for start, end in self._visible(chunk, group):
                for rank in range(len(self.pages)):
                    if self._read(chunk.pages[group], start, end, rank) != truth.slots(start, end, group, rank):
                        return False
        return True

    def _reads_right_by_layer(self, chunk):
        """Each layer sees its own slots as they are once it has waited, whatever arrives later."""
        spec, truth, is_right = self._spec, self._world.truths[chunk.request_id], True
        layers = (
            (layer, group, slot) for group, each in enumerate(spec.groups) for slot, layer in enumerate(each.layers)
        )
        for layer, group, slot in sorted(layers):
            self.loads.wait_for(layer)
            for position in (position for span in self._visible(chunk, group) for position in range(*span)):
                if position % spec.tokens_per_block % spec.layers_per_page == slot:
                    is_right &= self._read(chunk.pages[group], position, position + 1, 0) == [
                        truth.slot(position, group, 0)
                    ]
        return is_right

    def _visible(self, chunk, group):
        layers = self._spec.groups[group]
        first = max(0, chunk.start - layers.window + 1) if layers.window else 0
        return [
            (start, end) for start, end in ((0, min(layers.sink_tokens, first)), (first, chunk.start)) if start < end
        ]

    def _read(self, pages, start, end, rank):
        size, memory, slots = self._spec.tokens_per_block, self.pages[rank], []
        for block in range(start // size, (end - 1) // size + 1):
            slots += memory[pages[block]]
        del slots[size :: size + 1]  # the seals
        return slots[start % size :][: end - start]

    def _write(self, chunk, position, truth):
        block, index = divmod(position, self._spec.tokens_per_block)
        for group, rank in self._parts:
            slot = truth.slot(position, group, rank) if truth else GARBAGE
            self.pages[rank][chunk.pages[group][block]][index] = slot

    def _draft(self, chunk, drawn):
        """Mostly right. Each draft but the last leaves a slot behind that no later step may rely on."""
        truth, rng = self._world.truths[chunk.request_id], self._world.rng
        end = chunk.end - len(drawn) + len(chunk.accepted(drawn))
        count = min(self._world.traits.max_drafts, 1 + len(chunk.pages[0]) * self._spec.tokens_per_block - end)
        for position in range(end, end + count - 1):
            self._write(chunk, position, None)
        right = [*truth.tokens[end + 1 :], *[0] * count][:count]
        return [token if rng.random() < 0.7 else rng.randrange(VOCAB) for token in right]


class _Pages(dict):
    """One rank's pages by number, which is quicker than by address."""

    def __init__(self, world, address):
        self._memory, self._address, self._stride = world.memory, address, world.spec.page_stride_bytes

    def __missing__(self, number):
        assert number != NO_PAGE, "a step uses a block that has no page"
        page = self[number] = self._memory[self._address + number * self._stride]
        return page


class _Step:
    def __init__(self, executor, plan):
        self._executor, self.plan, self.outcome = executor, plan, None
        self.has_misread = False

    def is_done(self):
        return self._executor._is_done()

    def result(self):
        self._executor._run(self)
        return self.outcome
