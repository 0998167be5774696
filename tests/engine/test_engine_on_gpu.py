"""Whole engines on the GPU."""

import pytest
import torch

from kvrelay.core.request import CachedTokens
from kvrelay.engine.executor.graphs import Shape
from tests.support.engines import whole_blocks
from tests.support.models import ARCHITECTURES, WINDOW, random_prompt, reference_tokens
from tests.support.pages import stored_pages

pytestmark = pytest.mark.gpu

ON_GPU = {"device": "cuda", "max_batch_size": 4, "max_num_tokens": 64}
EAGER = {**ON_GPU, "enforce_eager": True}
PROMPTS = [random_prompt(length, seed=length) for length in (1, 30, 4 * WINDOW + 5)]


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [*((name, ON_GPU) for name in ARCHITECTURES), *((name, EAGER) for name in ("llama", "gemma2", "gpt_oss"))],
)
def test_equals_transformers_and_a_cpu_reads_what_it_wrote(model_type, settings, tiny_model, start_engine, tmp_path):
    model = tiny_model(model_type)
    expected = [reference_tokens(model, prompt, 20) for prompt in PROMPTS]

    engine = start_engine(model, pool=tmp_path, **settings)
    cold = engine.generate_all(PROMPTS, max_tokens=20)
    alone = [engine.generate(prompt, max_tokens=20, cache_salt="new") for prompt in PROMPTS]  # short prefills' graphs
    on_cpu = start_engine(model, pool=tmp_path).generate_all(PROMPTS, max_tokens=20)

    assert [[answer.tokens for answer in answers] for answers in (cold, alone, on_cpu)] == [expected] * 3
    assert [answer.cached for answer in on_cpu] == [CachedTokens(pool=whole_blocks(prompt)) for prompt in PROMPTS]


def test_the_longest_graphs_equal_transformers_alone_and_beside_a_stream(llama, start_engine):
    engine = start_engine(llama, device="cuda", max_batch_size=4)
    graphs = engine.engine._executor._runner._graphs
    replay, replayed = graphs.replay, set()
    graphs.replay = lambda step: replayed.add(step.graph) or replay(step)
    prompts = [random_prompt(length, seed=length) for length in (500, 600, 1022)]

    alone = [engine.generate(prompt) for prompt in prompts]
    stream = engine.submit(PROMPTS[1], max_tokens=80)
    engine.run_until(lambda: stream.tokens)
    beside = []
    for prompt in prompts:  # one at a time, since a graph takes only one prefill
        beside.append(engine.submit(prompt, cache_salt="new"))
        engine.finish(beside[-1])
    engine.finish(stream)

    assert [answer.tokens for answer in alone + beside] == 2 * [reference_tokens(llama, each) for each in prompts]
    assert stream.tokens == reference_tokens(llama, PROMPTS[1], 80)
    assert replayed >= {Shape(decodes, size) for decodes in (0, 8) for size in (512, 768, 1024)}


def test_a_large_batch_equals_transformers_with_even_and_uneven_contexts(tiny_model, start_engine):
    model = tiny_model("qwen3_moe")
    engine = start_engine(model, device="cuda", max_batch_size=32, cache={"max_tokens": 8192})
    graphs = engine.engine._executor._runner._graphs
    replay, replayed = graphs.replay, set()
    graphs.replay = lambda step: replayed.add(step.graph) or replay(step)
    short, long = [random_prompt(20, seed) for seed in range(3)] * 10, random_prompt(2500)

    answers = engine.generate_all(short) + engine.generate_all([*short, long])

    expected = [reference_tokens(model, prompt) for prompt in short[:3]] * 20 + [reference_tokens(model, long)]
    assert [answer.tokens for answer in answers] == expected
    assert replayed >= {Shape(32, is_uneven=False), Shape(32, is_uneven=True)}


def test_a_pool_hit_equals_a_local_hit(pool, llama, start_engine):
    a, b = (start_engine(llama, dtype="bfloat16", **pool, **EAGER) for _ in range(2))
    prompt = random_prompt(1000)
    _, local, remote = (engine.generate(prompt, max_tokens=20, logprobs=2) for engine in (a, a, b))

    assert (local.cached, remote.cached) == (CachedTokens(device=992), CachedTokens(pool=992))
    assert remote.logprobs == local.logprobs
    assert b.metric("pool_pages_read_directly_total") == (62 if "segment_size" in pool else 0)


def test_reads_what_a_cpu_wrote_and_rejects_an_altered_page(llama, start_engine, tmp_path):
    prompt = random_prompt(49)
    start_engine(llama, pool=tmp_path).generate(prompt, max_tokens=1)
    reader = start_engine(llama, pool=tmp_path, **EAGER)
    assert reader.generate(prompt).cached == CachedTokens(pool=48)

    for page in stored_pages(tmp_path).values():
        page.write_bytes(bytes(4) + page.read_bytes()[4:])
    reader.engine.reset_cache()
    answer = reader.generate(prompt)
    assert (answer.tokens, answer.cached) == (reference_tokens(llama, prompt), CachedTokens())
    assert reader.metric("pool_pages_rejected_total") == 3


def test_suspends_to_the_host_tier_and_resumes(llama, start_engine):
    engine = start_engine(llama, cache={"max_tokens": 160, "host_cache_size": "8MiB"}, **EAGER)
    prompts = [random_prompt(40, seed) for seed in range(3)]
    answers = engine.generate_all(prompts, max_tokens=70)

    assert [answer.tokens for answer in answers] == [reference_tokens(llama, prompt, 70) for prompt in prompts]
    assert engine.metric("preemptions_total") > 0
    assert engine.metric("tier_pages_loaded_total") > 0


def test_sampling_gives_what_the_cpu_gives(llama, start_engine):
    options = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "seed": 7, "repetition_penalty": 1.2, "max_tokens": 20}
    on_gpu, on_cpu = (start_engine(llama, **settings).generate_all(PROMPTS, **options) for settings in (EAGER, {}))
    assert [answer.tokens for answer in on_gpu] == [answer.tokens for answer in on_cpu]


def test_launching_a_step_never_waits_for_the_device(llama, start_engine, tmp_path):
    engine = start_engine(llama, pool=tmp_path, role="consumer", **EAGER)  # a save waits, but on a thread of its own
    answers = [engine.submit(prompt, max_tokens=40, temperature=0.7, top_p=0.9, logprobs=2) for prompt in PROMPTS]
    torch.cuda.set_sync_debug_mode("error")  # it lets the one wait pass that a step needs, for its own event
    try:
        engine.finish(*answers)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [len(answer.tokens) for answer in answers] == [40] * 3
