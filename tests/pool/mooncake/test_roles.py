"""A producer and a consumer that lend nothing, and a capacity server that holds their pages."""

import json
from types import SimpleNamespace

import pytest

from kvrelay.bench.pool_report import build_report
from kvrelay.pool.stores.mooncake.client_config import CONFIG_VARIABLE
from kvrelay.system.sizes import MIB
from tests.pool.mooncake.helpers import BLOCKS, TOKENS, Growth, Prompt, SharedPool, health, joining, segment_of
from tests.support.engines import BLOCK, LocalEngine
from tests.support.models import reference_tokens
from tests.support.waiting import eventually

pytestmark = pytest.mark.mooncake


@pytest.fixture(scope="module")
def job(tmp_path_factory, tiny_model):
    folder, model = tmp_path_factory.mktemp("job"), tiny_model("llama")
    run_dir, inherited = folder / "run", folder / "inherited.json"
    with SharedPool(folder, "--run-dir", run_dir) as shared:
        tiers = {"max_tokens": 16 * BLOCK, "host_cache_size": "1MiB"}
        capacity = shared.engine(model, tiers, role="capacity", run_dir=run_dir)
        producer = shared.engine(model, role="producer", segment_size=0, run_dir=run_dir)
        # The consumer's own settings name a pool that does not exist, so it can only join by the inherited file.
        address = shared.master.manifest["master_server_address"]
        inherited.write_text(json.dumps({"master_server_address": address, "global_segment_size": 0}))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(CONFIG_VARIABLE, str(inherited))
            consumer = LocalEngine(model, **joining(folder / "absent.json", role="consumer", run_dir=run_dir))
        shared.callback(consumer.close)
        yield SimpleNamespace(
            master=shared.master, run_dir=run_dir, capacity=capacity, producer=producer, consumer=consumer
        )


def test_pages_go_from_the_producer_through_the_capacity_server_to_the_consumer(job, llama):
    prompt, before = Prompt(llama), job.master.used_bytes()
    assert list(before) == [segment_of(job.capacity)]
    assert prompt.from_pool(job.producer) == 0
    landed = job.master.used_bytes()[segment_of(job.capacity)] - before[segment_of(job.capacity)]
    assert landed == BLOCKS * job.producer.worker.context.spec.page_bytes
    assert prompt.from_pool(job.consumer) == prompt.whole


def test_a_producer_and_a_capacity_server_never_load(job, llama):
    prompt = Prompt(llama)
    assert prompt.from_pool(job.producer) == 0
    assert all(prompt.stored(job.producer))
    for engine in (job.producer, job.capacity):
        assert prompt.from_pool(engine) == 0
        assert engine.metric("pool_lookups_total") == 0


def test_a_consumer_and_a_capacity_server_never_save(job, llama):
    prompt = Prompt(llama)
    assert (prompt.from_pool(job.consumer), prompt.from_pool(job.capacity)) == (0, 0)
    assert not any(prompt.stored(job.producer))


def test_a_capacity_server_keeps_its_tiers_and_partial_reuse(job, llama):
    engine, prompt, other = job.capacity, Prompt(llama), Prompt(llama, blocks=15)
    assert prompt.from_pool(engine) == 0
    branch = [*prompt.tokens[: BLOCK + 5], 1, 1, 1]
    answer = engine.generate(branch, max_tokens=TOKENS)
    assert (answer.tokens, answer.cached.device) == (reference_tokens(llama, branch, TOKENS), BLOCK + 5)
    assert engine.generate(other.tokens, max_tokens=TOKENS).tokens == other.expected  # it needs the whole cache
    answer = engine.generate(prompt.tokens, max_tokens=TOKENS)
    assert (answer.tokens, answer.cached.host) == (prompt.expected, prompt.whole)
    assert health(engine) == "ok"


def test_each_servers_client_config_is_rendered(job):
    configs = [json.loads(path.read_text()) for path in job.run_dir.glob("mooncake-*.json")]
    sizes = {config["local_hostname"]: config["global_segment_size"] for config in configs}
    assert sizes == {segment_of(job.capacity): 4 * MIB, segment_of(job.producer): 0, segment_of(job.consumer): 0}
    assert {config["master_server_address"] for config in configs} == {job.master.manifest["master_server_address"]}


def test_the_report_agrees_with_the_engines_and_the_live_master(job, llama):
    grown = Growth(job.producer)
    assert Prompt(llama).from_pool(job.producer) == 0
    assert grown["pool_pages_saved_total"] == BLOCKS
    saved = job.producer.metric("pool_pages_saved_total")
    eventually(lambda: build_report(job.run_dir).pages_landed == saved)
    report = build_report(job.run_dir)
    assert {row.role: (row.capacity_bytes, row.pages_written, row.pages_landed) for row in report.rows} == {
        "capacity": (4 * MIB, 0, saved),
        "producer": (0, saved, 0),
        "consumer": (0, 0, 0),
        "master": (0, 0, 0),
    }
    assert (report.live.capacity_bytes, report.live.used_bytes) == (4 * MIB, sum(job.master.used_bytes().values()))
