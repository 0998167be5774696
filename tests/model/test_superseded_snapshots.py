"""What a hybrid model's conversations leave in a pool, with each request on a server that has nothing cached."""

from array import array
from itertools import cycle

import pytest

from kvrelay.core.hashing import BlockHashes
from kvrelay.core.request import CachedTokens
from kvrelay.core.retention import LONG_TOKENS
from kvrelay.core.tickets import SECRET_VARIABLE
from kvrelay.pool.stores.base import Write
from kvrelay.pool.stores.folder.admin import FolderAdmin
from kvrelay.pool.superseded import mark_of
from kvrelay.pool.verification import verify
from tests.support.engines import BLOCK
from tests.support.models import random_prompt, reference_tokens, save_tiny_model
from tests.support.small_pools import keeping

OPENING = random_prompt(6 * BLOCK + 10)


class Servers:
    def __init__(self, model, engines):
        self.model, self.engines, self._next = model, engines, cycle(engines)

    def ask(self, prompt, max_tokens=2, **options):
        """The prompt with its reply, and the blocks that came from the pool."""
        engine = next(self._next)
        engine.engine.reset_cache()
        answer = engine.generate(prompt, max_tokens=max_tokens, **options)
        assert answer.tokens == reference_tokens(self.model, prompt, max_tokens)
        assert answer.cached == CachedTokens(pool=answer.cached.total)
        return prompt + answer.tokens, answer.cached.pool // BLOCK

    def snapshots(self, tokens):
        """The blocks after which the store has any page of state, or a mark."""
        worker, hashes = self.engines[0].worker, BlockHashes(BLOCK, None)
        worker = getattr(worker, "_local", worker)
        hashes.extend(array("i", tokens), len(tokens))
        groups, store = worker.context.spec.state_groups, worker._connection.store
        pages = ([(group, name) for group in groups for name in (each, mark_of(each))] for each in hashes.whole)
        return [block for block, own in enumerate(pages, 1) if any(store.contains(worker.keys.at_all_sizes(own)))]


def follow_up(history, seed=1):
    """Three blocks longer, with a reply of two tokens."""
    return history + random_prompt(3 * BLOCK - 2, seed)


@pytest.fixture
def qwen(tiny_model):
    return tiny_model("qwen3_5_text")


@pytest.fixture
def servers(qwen, start_engine, pool):
    return Servers(qwen, [start_engine(qwen, **pool) for _ in range(2)])


@pytest.fixture
def on_a_folder(qwen, start_engine, tmp_path):
    return Servers(qwen, [start_engine(qwen, pool=tmp_path) for _ in range(2)])


def test_a_conversation_keeps_only_its_last_turn_which_can_be_regenerated(servers):
    history, _ = servers.ask(OPENING)
    for blocks in (6, 9):
        history, hit = servers.ask(prompt := follow_up(history))
        assert (hit, servers.snapshots(history)) == (blocks, [blocks + 3])
    for _ in range(2):
        history, hit = servers.ask(prompt, max_tokens=2 * BLOCK)
        assert (hit, servers.snapshots(history)) == (12, [12, 14])

    history, hit = servers.ask(follow_up(history))
    assert (hit, servers.snapshots(history)) == (14, [17])
    assert sum(engine.metric("pool_snapshots_superseded_total") for engine in servers.engines) == 4


def test_the_place_of_an_edit_or_a_branch_comes_back_and_stays(on_a_folder):
    history, _ = on_a_folder.ask(OPENING)
    hits = []
    for seed in range(4):
        branch, hit = on_a_folder.ask(follow_up(history, seed))
        branch, _ = on_a_folder.ask(follow_up(branch))
        hits.append(hit)
    assert (hits, on_a_folder.snapshots(branch)) == ([6, 0, 6, 6], [6, 12])


def test_a_shared_head_outlasts_the_conversations_on_it(on_a_folder):
    hits = []
    for seed in range(4):
        history, hit = on_a_folder.ask(follow_up(OPENING, seed))
        history, _ = on_a_folder.ask(follow_up(history))
        hits.append(hit)
    assert (hits, on_a_folder.snapshots(history)) == ([0, 0, 6, 6], [6, 12])


def test_a_snapshot_that_goes_between_a_lookup_and_its_load_is_computed_and_then_stays(servers, monkeypatch):
    history, _ = servers.ask(OPENING)
    slow, quick = reversed(servers.engines)
    start_load = slow.worker.start_load_kv

    def let_the_other_go_first(orders):
        if orders.prefix_loads:
            assert quick.generate(follow_up(history, seed=2)).cached.total == 6 * BLOCK
            assert servers.snapshots(history) == []
        start_load(orders)

    monkeypatch.setattr(slow.worker, "start_load_kv", let_the_other_go_first)
    branch, hit = servers.ask(follow_up(history))
    assert (hit, slow.metric("pool_load_failures_total"), servers.snapshots(branch)) == (0, 1, [6, 9])


@pytest.mark.parametrize("lost", ["attention_groups", "state_groups"])
def test_nothing_goes_until_a_later_turn_is_stored_whole(lost, on_a_folder, monkeypatch):
    history, _ = on_a_folder.ask(OPENING)
    worker = on_a_folder.engines[1].worker
    store, prefix = worker._connection.store, worker.keys.key(getattr(worker.context.spec, lost)[-1], b"")
    write = store.write

    def write_all_but_one_group(pages, size):
        return [Write.FAILED if page.key.startswith(prefix) else write([page], size)[0] for page in pages]

    monkeypatch.setattr(store, "write", write_all_but_one_group)
    history, _ = on_a_folder.ask(follow_up(history))
    history, hit = on_a_folder.ask(follow_up(history))
    assert hit == 6 and 6 not in on_a_folder.snapshots(history)


def test_what_a_client_asks_for_stays_until_it_is_deleted(servers):
    history, _ = servers.ask(OPENING)
    assert servers.engines[0].steer("pin", history).count == 6 * BLOCK
    history, _ = servers.ask(follow_up(history), **keeping())
    history, _ = servers.ask(follow_up(history))
    history, _ = servers.ask(follow_up(history), **keeping(blocks=12))  # a breakpoint on what is already stored
    history, _ = servers.ask(follow_up(history))
    assert servers.snapshots(history) == [6, 9, 12, 18]

    servers.engines[1].steer("delete", history)
    assert servers.snapshots(history) == []


def test_a_pinned_snapshot_that_is_computed_again_gets_no_mark(on_a_folder, qwen, start_engine, tmp_path):
    history, _ = on_a_folder.ask(OPENING)
    [place] = on_a_folder.snapshots(history)
    on_a_folder.engines[0].steer("pin", history)
    producer = start_engine(qwen, pool=tmp_path, role="producer")
    producer.generate(OPENING, max_tokens=2)

    history, _ = on_a_folder.ask(follow_up(history))

    assert on_a_folder.snapshots(history) == [place, place + 3]
    assert verify(FolderAdmin(tmp_path)).damaged_keys == []


def test_a_server_that_only_reads_removes_nothing(on_a_folder, qwen, start_engine, tmp_path):
    history, _ = on_a_folder.ask(OPENING)
    history, _ = on_a_folder.ask(prompt := follow_up(history), max_tokens=2)
    on_a_folder.ask(OPENING[:58])  # an earlier turn than those that are stored
    before = on_a_folder.snapshots(history)
    reader = start_engine(qwen, kv_connector_config={"folder_store": {"path": tmp_path, "role": "consumer"}})
    assert reader.generate(prompt).cached == CachedTokens(pool=9 * BLOCK)
    assert on_a_folder.snapshots(history) == before == [3, 9]


def test_short_turns_leave_sparse_snapshots(on_a_folder):
    history, _ = on_a_folder.ask(random_prompt(59 * BLOCK + 10))
    for _ in range(4):
        history, _ = on_a_folder.ask(follow_up(history))
    assert on_a_folder.snapshots(history) == [65, 71]  # the first beyond 1,024 tokens, and the last


@pytest.mark.slow
def test_ranks_remove_what_another_size_has_stored(qwen, start_engine, tmp_path):
    servers = Servers(qwen, [start_engine(qwen, pool=tmp_path, tensor_parallel_size=size) for size in (1, 2)])
    history, _ = servers.ask(OPENING)
    history, first = servers.ask(follow_up(history))
    history, second = servers.ask(follow_up(history))
    assert (first, second, servers.snapshots(history)) == (6, 9, [12])
    history, _ = servers.ask(follow_up(history))
    assert servers.snapshots(history) == [15]


@pytest.mark.mooncake
def test_turns_that_are_handed_off_are_superseded_too(qwen, start_engine, tmp_path, monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, "0123456789abcdef")
    context, generation = engines = [start_engine(qwen, pool=tmp_path, cache_transceiver_config={}) for _ in range(2)]
    history, hits = random_prompt(3 * BLOCK + 4), []
    for _ in range(3):
        context.engine.reset_cache()
        context.finish(prefill := context.submit(prompt := follow_up(history), hands_off=True))
        reply = generation.generate(prompt, max_tokens=2 * BLOCK + 2, ticket=prefill.ticket).tokens
        context.drain()
        assert reply == reference_tokens(qwen, prompt, len(reply))
        history, hits = prompt + reply, [*hits, prefill.cached.pool // BLOCK]
    assert (hits, Servers(qwen, engines).snapshots(history)) == ([0, 8, 13], [15, 16, 18])


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    """As small as can be, since transformers' attention takes the square of the length."""
    small = {"num_hidden_layers": 2, "full_attn_idxs": [1], "num_attention_heads": 1, "num_key_value_heads": 1}
    small |= {"hidden_size": 16, "max_position_embeddings": 16384}
    return save_tiny_model(tmp_path_factory.mktemp("long"), "lfm2", **small)


@pytest.fixture
def long_servers(long_model, start_engine, tmp_path):
    return Servers(long_model, [start_engine(long_model, pool=tmp_path, cache={"max_tokens": 9000}) for _ in range(2)])


def test_the_last_message_of_a_long_conversation_can_be_edited(long_servers):
    blocks = LONG_TOKENS // BLOCK
    history, _ = long_servers.ask(random_prompt(LONG_TOKENS + 10))
    for _ in range(3):
        before = history
        history, _ = long_servers.ask(follow_up(history))
    assert [each - blocks for each in long_servers.snapshots(history) if each > blocks] == [6, 9]
    assert long_servers.ask(follow_up(before, seed=2))[1] == blocks + 6


@pytest.mark.slow
@pytest.mark.parametrize("first_question", [10, 60])
def test_a_document_of_8192_tokens_is_a_hit_from_its_third_use(first_question, long_servers):
    """A short first question leaves its snapshot within the document, where the second looks like its next turn."""
    document = random_prompt(8192)
    long_servers.ask(document + random_prompt(first_question, seed=1), max_tokens=1)
    history, _ = long_servers.ask(follow_up(document, seed=2), max_tokens=1)
    long_servers.ask(follow_up(history), max_tokens=1)
    assert long_servers.ask(follow_up(document, seed=3), max_tokens=1)[1] == 512
