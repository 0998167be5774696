"""The pool, driven by another engine: transformers' own KV, in one tensor for each layer."""

import json
import subprocess
import sys
import threading
from itertools import product

import msgspec
import pytest
import torch

from kvrelay.connector import CacheSpec, ConnectorContext, LayerGroup, PageRef, PageSave, PrefixLoad
from kvrelay.core.request import CachedTokens
from kvrelay.errors import ConfigError
from kvrelay.pool.config import FolderStoreConfig
from kvrelay.pool.connection import connect
from kvrelay.pool.memory import StridedLayout
from kvrelay.pool.orders import PoolOrders
from kvrelay.pool.transfer import strided
from kvrelay.pool.transfer.devices import pool_device
from kvrelay.pool.worker import PoolWorker
from tests.pool.deciding_process import block_hashes
from tests.support.engines import BLOCK
from tests.support.models import random_prompt, reference_model, reference_tokens
from tests.support.pages import stored_pages
from tests.support.settings import WAITING, waiting_settings
from tests.support.waiting import eventually

PROMPT, BLOCKS, PAGES = random_prompt(5 * BLOCK + 1), 5, 12
OWN_PAGES = [2 * block + 1 for block in range(BLOCKS)]
PADDED = CacheSpec((LayerGroup((0, 2)), LayerGroup((1,), window=1000)), BLOCK, 2, 16, "bfloat16")


def split_by_kind(spec, device):
    """[K and V, pages, tokens, heads, dim], as FlashAttention takes them."""
    shape = (2, PAGES, spec.tokens_per_block, spec.num_kv_heads, spec.head_dim)
    return torch.zeros(shape, dtype=getattr(torch, spec.dtype), device=device).transpose(2, 3).unbind(0)


def side_by_side(spec, device):
    """[pages, heads, tokens, K beside V]"""
    shape = (PAGES, spec.num_kv_heads, spec.tokens_per_block, 2 * spec.head_dim)
    return torch.zeros(shape, dtype=getattr(torch, spec.dtype), device=device).chunk(2, dim=3)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def start_worker(request, start_master):
    device, workers = torch.device(request.param), []

    def start(config, context, allocate=split_by_kind):
        layers = {layer: allocate(context.spec, device) for group in context.spec.groups for layer in group.layers}
        workers.append(PoolWorker(connect(config, context, pool_device(device)), pool_device(device)))
        workers[-1].register_kv_cache_layout(StridedLayout(context.spec, layers))
        return workers[-1], layers

    yield start
    for worker in workers:
        worker.shutdown()


def transformers_kv(model):
    """By layer, keys and values as [blocks, heads, tokens, dim]."""
    with torch.no_grad():
        cache = reference_model(model)(torch.tensor([PROMPT[:-1]]), use_cache=True).past_key_values
    return [
        [part[0].unflatten(1, (BLOCKS, BLOCK)).transpose(0, 1) for part in (c.keys, c.values)] for c in cache.layers
    ]


def refs_of(spec):
    hashes, groups = block_hashes(spec, PROMPT), range(len(spec.groups))
    return tuple(PageRef(group, b, hashes[b], OWN_PAGES[b]) for b, group in product(range(BLOCKS), groups))


def saves_of(spec):
    return PoolOrders(saves=tuple(PageSave(number, ref) for number, ref in enumerate(refs_of(spec))))


def device_of(layers):
    """What an engine gives as `wait_for_device`."""
    return torch.cuda.current_stream().record_event().synchronize if layers[0][0].is_cuda else None


def save(worker, layers):
    worker.start_load_kv(saves_of(worker.context.spec), device_of(layers))
    eventually(lambda: not worker.num_pending_saves())


def load(worker, layers, orders=None):
    everything = PrefixLoad(0, 0, 0, BLOCKS * BLOCK, True, refs_of(worker.context.spec), 1)
    worker.start_load_kv(orders or PoolOrders((everything,)), device_of(layers))
    [report] = eventually(worker.get_finished_prefix_loads)
    return {group: sorted(blocks) for group, blocks in report.arrived.items()}


@pytest.mark.parametrize("allocate", [split_by_kind, side_by_side])
def test_kv_that_transformers_computed_is_a_hit_on_our_engine(allocate, pool, llama, start_engine, start_worker):
    ours = start_engine(llama, **pool)
    theirs, layers = start_worker(
        waiting_settings(llama, **pool).kv_connector_config.store, ours.worker.context, allocate
    )
    for layer, computed in enumerate(transformers_kv(llama)):
        for tensor, part in zip(layers[layer], computed, strict=True):
            tensor[OWN_PAGES] = part.to(tensor.device)

    save(theirs, layers)
    answer = ours.generate(PROMPT)

    assert (answer.tokens, answer.cached) == (reference_tokens(llama, PROMPT), CachedTokens(pool=BLOCKS * BLOCK))


def test_the_halves_work_in_separate_processes(pool, llama, start_engine, start_worker):
    ours = start_engine(llama, **pool)
    ours.generate(PROMPT, max_tokens=1)
    config, context = waiting_settings(llama, **pool).kv_connector_config, ours.worker.context
    worker, layers = start_worker(config.store, context)
    given = {"config": config.model_dump(mode="json"), "spec": context.spec, "fingerprint": context.model_fingerprint}

    command = [sys.executable, "-m", "tests.pool.deciding_process", msgspec.json.encode(given)]
    prompts = f"{PROMPT}\n{PROMPT[::-1]}\n"
    *lines, modules = subprocess.check_output(command, input=prompts, text=True, timeout=120).splitlines()
    hit, miss = (msgspec.json.decode(line, type=PoolOrders) for line in lines)

    assert load(worker, layers, hit) == {0: list(range(BLOCKS))}
    assert (miss.prefix_loads, len(hit.renewals)) == ((), 1)
    for layer, computed in enumerate(transformers_kv(llama)):
        for tensor, part in zip(layers[layer], computed, strict=True):
            torch.testing.assert_close(tensor[OWN_PAGES].cpu(), part, rtol=0, atol=1e-4)
            assert not tensor[::2].any()
    unwanted = ("torch", "transformers", "fastapi", "kvrelay.engine", "kvrelay.config", "kvrelay.pool.worker")
    assert set(json.loads(modules)).isdisjoint(unwanted)


def test_groups_and_padding_survive_another_layout_and_damage_does_not(start_worker, tmp_path, monkeypatch):
    monkeypatch.setattr(strided, "BUFFER_BYTES", 2 * PADDED.page_stride_bytes)
    config, context = FolderStoreConfig(path=tmp_path, **WAITING), ConnectorContext(PADDED, "model")
    (writer, written), (reader, read) = start_worker(config, context), start_worker(config, context, side_by_side)
    for tensor in (tensor for pair in written.values() for tensor in pair):
        tensor.normal_()
    save(writer, written)

    assert load(reader, read) == {0: list(range(BLOCKS)), 1: list(range(BLOCKS))}
    assert all(torch.equal(read[i][j][OWN_PAGES], written[i][j][OWN_PAGES]) for i, j in product(range(3), range(2)))

    last = stored_pages(tmp_path)[writer.keys.key(1, refs_of(PADDED)[-1].block_hash)]
    page = last.read_bytes()
    assert not any(page[PADDED.used_head_bytes(1) : PADDED.head_bytes])
    last.write_bytes(bytes([page[0] ^ 1]) + page[1:])
    assert load(reader, read)[1] == list(range(BLOCKS - 1))
    assert not read[1][0][OWN_PAGES[-1]].any()


def test_nothing_is_saved_before_the_device_is_done_or_if_it_failed(start_worker, tmp_path):
    config, context = FolderStoreConfig(path=tmp_path, **WAITING), ConnectorContext(PADDED, "model")
    (writer, written), (reader, read) = start_worker(config, context), start_worker(config, context)
    is_waited_for, may_end = threading.Event(), threading.Event()

    def slow_step():
        is_waited_for.set()
        may_end.wait(60)
        written[0][0].fill_(1)
        written[0][0].cpu()

    writer.start_load_kv(saves_of(PADDED), lambda: 1 / 0)
    eventually(lambda: not writer.num_pending_saves())
    assert len(writer.get_finished()) == writer.stats()["pool_save_failures_total"] == 2 * BLOCKS
    assert load(reader, read) == {}

    writer.start_load_kv(saves_of(PADDED), slow_step)
    assert is_waited_for.wait(60) and load(reader, read) == {}
    may_end.set()
    eventually(lambda: not writer.num_pending_saves())
    assert load(reader, read)[0] == list(range(BLOCKS)) and (read[0][0][OWN_PAGES] == 1).all()


def test_a_layout_that_does_not_fit_the_spec_is_refused(start_worker, tmp_path):
    def heads_and_tokens_swapped(spec, device):
        return [tensor.transpose(1, 2) for tensor in side_by_side(spec, device)]

    with pytest.raises(ConfigError, match="layer 0 needs keys and values"):
        start_worker(FolderStoreConfig(path=tmp_path), ConnectorContext(PADDED, "model"), heads_and_tokens_swapped)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_strided_load_checks_every_part_of_a_page(dtype, either_path):
    spec = CacheSpec((LayerGroup((0, 1)),), tokens_per_block=16, num_kv_heads=2, head_dim=24, dtype=dtype)
    memory = torch.randn(2, 10, 2, 2, 16 * 24).to(getattr(torch, dtype))  # layer, page, head, keys or values
    memory[1, 3, 1, 1, -1] = torch.inf
    parts = [(each[:, :, 0].unflatten(2, (24, 16)).mT, each[:, :, 1].unflatten(2, (16, 24))) for each in memory]
    mover = pool_device(torch.device("cpu")).mover(StridedLayout(spec, dict(enumerate(parts))))
    stored, refs = torch.zeros(5, spec.page_bytes, dtype=torch.uint8), [PageRef(0, 0, b"", page) for page in range(10)]
    addresses = [page.data_ptr() for page in stored]
    mover.save(refs[:5], [0, 1, 2, 3, 4], addresses)
    stored[1, 0] ^= 1  # a key of the first head
    stored[2, spec.kv_bytes - 4] ^= 1  # a value of the last
    assert mover.load(refs[5:], [0, 1, 2, 3, 99], addresses) == [True, False, False, False, False]
    assert torch.equal(memory[:, 5], memory[:, 0]) and not memory[:, 6:].any()
