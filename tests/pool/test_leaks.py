"""What leaves a server holds the KV of its own prefix, and nothing else."""

import ctypes
from hashlib import sha256

import numpy as np
import pytest

from kvrelay.core.request import CachedTokens
from kvrelay.core.tickets import SECRET_VARIABLE
from kvrelay.kernels.checksum import bindings, weighted_sums
from tests.pool.test_other_connectors import connector
from tests.support.drafts import eagle3, save_eagle3_head
from tests.support.engines import BLOCK, whole_blocks
from tests.support.models import random_prompt, reference_tokens, save_tiny_model
from tests.support.pages import stored_pages
from tests.support.waiting import eventually

PROMPT = random_prompt(3 * BLOCK + 5)
SMALL = {"max_tokens": 10 * BLOCK}


def save_gemma(folder, num_layers):
    """Five sliding layers to each full one, as in the published models."""
    types = ["sliding_attention" if (layer + 1) % 6 else "full_attention" for layer in range(num_layers)]
    return save_tiny_model(folder, "gemma3_text", num_hidden_layers=num_layers, layer_types=types)


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    return save_gemma(tmp_path_factory.mktemp("padded"), 26)


def serve_other_tenants(engine):
    """Until every page has been used."""
    for seed in range(1, 8):
        engine.generate(random_prompt(4 * BLOCK + seed, seed), max_tokens=2, cache_salt="other")


def files_in(folder):
    pages = stored_pages(folder).values() or [path for path in folder.rglob("*") if len(path.name) >= 64]
    return {page.name: page.read_bytes() for page in pages}


def stored_fresh_and_used(start, folder):
    fresh, used = start(folder / "fresh"), start(folder / "used")
    spec = fresh.worker.context.spec
    assert any(len(group.layers) < spec.layers_per_page for group in spec.groups), "no page has padding"
    serve_other_tenants(used)
    others = files_in(folder / "used")
    for engine in (fresh, used):
        engine.generate(PROMPT, max_tokens=1, cache_salt="ours")
    ours = {name: data for name, data in files_in(folder / "used").items() if name not in others}
    assert len(ours) == 3 * len(spec.groups)
    return files_in(folder / "fresh"), ours


@pytest.mark.parametrize("num_layers", [26, 34])
@pytest.mark.slow
def test_a_fresh_server_and_a_used_one_store_the_same_bytes(num_layers, any_kernels, start_engine, tmp_path):
    model = save_gemma(tmp_path / "model", num_layers)
    fresh, used = stored_fresh_and_used(
        lambda pool: start_engine(model, cache=SMALL, pool=pool, **any_kernels), tmp_path
    )
    assert [name for name in fresh if fresh[name] != used[name]] == []


def test_so_do_other_connectors(padded, start_engine, tmp_path):
    fresh, used = stored_fresh_and_used(
        lambda folder: start_engine(padded, cache=SMALL, **connector(folder, module="examples.file_connector")),
        tmp_path,
    )
    assert [name for name in fresh if fresh[name] != used[name]] == []


def test_so_does_a_server_with_a_draft_layer(any_kernels, padded, start_engine, tmp_path):
    drafts = eagle3(save_eagle3_head(tmp_path / "head", padded, [PROMPT[:4]], epochs=1))
    settings = {"cache": SMALL, "speculative_config": drafts, **any_kernels}
    fresh, used = stored_fresh_and_used(lambda pool: start_engine(padded, pool=pool, **settings), tmp_path)
    assert [name for name in fresh if fresh[name] != used[name]] == []


def slots_of(page, spec):
    """[head, layer, K and V, token, bytes]"""
    shape = (spec.num_kv_heads, spec.layers_per_page, 2, spec.tokens_per_block, -1)
    return np.frombuffer(page, np.uint8)[: spec.kv_bytes].reshape(shape)


def test_a_last_block_goes_to_a_tier_with_its_unused_slots_zero(any_kernels, llama, start_engine, tmp_path):
    """Even where it began as a copy of a longer one."""
    tiers = {"max_tokens": 24 * BLOCK, "host_cache_size": "8MiB"}
    engine = start_engine(llama, cache=tiers, **any_kernels)
    serve_other_tenants(engine)
    store, spec, written = engine.worker._connection.store, engine.worker.context.spec, []
    write = store.write
    store.write = lambda pages, size: (
        written.extend(ctypes.string_at(p.address, size) for p in pages) or write(pages, size)
    )

    engine.generate(PROMPT[:12], max_tokens=1)
    assert engine.generate([*PROMPT[:5], 9, 9], max_tokens=1).cached == CachedTokens(device=5)
    serve_other_tenants(engine)

    lengths = {int(slots_of(page, spec).any(axis=(0, 1, 2, 4)).sum()) for page in written}
    assert {7, 12} <= lengths


def test_a_page_with_old_bytes_in_its_padding_hits_and_is_passed_on_clean(any_kernels, padded, start_engine, tmp_path):
    writer, reader = (start_engine(padded, pool=tmp_path, enforce_eager=True, **any_kernels) for _ in range(2))
    writer.generate(PROMPT, max_tokens=1)
    spec, clean = writer.worker.context.spec, files_in(tmp_path)
    dirty = [path for path in stored_pages(tmp_path).values() if not slots_of(clean[path.name], spec)[:, -1].any()]
    for path in dirty:
        page = bytearray(clean[path.name])
        slots_of(page, spec)[:, -1] = 255  # which is NaN, too
        seed = int.from_bytes(sha256(path.name.encode()).digest()[:8], "little")
        sums = weighted_sums(slots_of(page, spec).ravel(), spec.num_kv_heads) + bindings([seed], spec.num_kv_heads)
        path.write_bytes(page[: spec.kv_bytes] + sums.tobytes())

    answer = reader.generate(PROMPT, max_tokens=4)
    for path in dirty:
        path.unlink()
    reader.generate(PROMPT, max_tokens=1)

    assert (answer.tokens, answer.cached) == (reference_tokens(padded, PROMPT, 4), CachedTokens(pool=3 * BLOCK))
    assert dirty and files_in(tmp_path) == clean


@pytest.mark.mooncake
def test_a_hand_off_sends_the_same_bytes_and_leaves_none_in_staging(padded, start_engine, monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, "0123456789abcdef")
    fresh, used, taker = (start_engine(padded, cache=SMALL, cache_transceiver_config={}) for _ in range(3))
    serve_other_tenants(used)
    transport, received = taker.engine._handoff_worker._transport, []
    read = transport.read

    def read_and_keep(peer, copies):
        is_done = read(peer, copies)
        received[-1].update(ctypes.string_at(copy.local, copy.size) for copy in copies)
        return is_done

    transport.read = read_and_keep
    for context in (fresh, used):
        received.append(set())
        taker.engine.reset_cache()
        context.finish(prefill := context.submit(PROMPT, hands_off=True))
        assert taker.generate(PROMPT, ticket=prefill.ticket).tokens == reference_tokens(padded, PROMPT)

    assert taker.metric("prompt_tokens_computed_total") == 2 * (len(PROMPT) - whole_blocks(PROMPT))
    assert received[0] and len(received[0] ^ received[1]) == 0
    for memory in (engine.engine._handoff_worker._memory for engine in (used, taker)):
        staging = np.ctypeslib.as_array((ctypes.c_uint8 * memory.size).from_address(memory.address))
        eventually(lambda staging=staging: not staging.any(), 10)
