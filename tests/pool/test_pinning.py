"""Memory that is pinned while a server runs, and the copies that may not span its pieces."""

import mmap

import numpy as np

from kvrelay.pool.memory import PIN_BYTES, HostMemory, cut_at_pins


def test_memory_is_pinned_in_pieces_that_cover_it_and_each_is_let_go():
    pinned = []

    def pin(address, size):
        pinned.append((address, address + size))
        return lambda: pinned.remove((address, address + size))

    memory = HostMemory(mmap.mmap(-1, 3 * PIN_BYTES + mmap.PAGESIZE), pin, is_serving=True)

    starts, ends = zip(*pinned, strict=True)
    assert (starts[0], starts[1:], ends[-1]) == (memory.address, ends[:-1], memory.address + memory.size)
    assert all(start // PIN_BYTES == (end - 1) // PIN_BYTES for start, end in pinned)
    del memory
    assert not pinned


def test_cut_copies_move_the_same_bytes_and_span_no_pieces():
    generator, apart = np.random.default_rng(0), 8 * PIN_BYTES * np.arange(200)
    starts = generator.integers(PIN_BYTES, size=(2, 200)) + apart
    whole = np.vstack([starts, generator.integers(1, 3 * PIN_BYTES, size=200)])
    whole[:, 0] = [PIN_BYTES, 0, PIN_BYTES]  # it fits exactly

    cut = cut_at_pins(whole.copy())

    assert (cut[:2] // PIN_BYTES == (cut[:2] + cut[2] - 1) // PIN_BYTES).all() and (cut[2] > 0).all()
    cut = cut[:, cut[0].argsort()]
    for number, (target, source, size) in enumerate(whole.T):
        own = cut[:, cut[0] // apart[1] == number]
        offsets = own[2].cumsum() - own[2]
        assert (own[:2] == [target + offsets, source + offsets]).all() and own[2].sum() == size
