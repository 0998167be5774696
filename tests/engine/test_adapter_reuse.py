"""Adapters in a real engine: their answers against PEFT, and whom they share KV with."""

import shutil

import pytest

from kvrelay.core.request import CachedTokens
from tests.support.adapters import peft_tokens, save_adapter
from tests.support.engines import whole_blocks
from tests.support.models import WINDOW, random_prompt

PROMPT = random_prompt(75)
HIT = whole_blocks(PROMPT)
COLD = CachedTokens()


def save_pair(folder, model):
    return {
        "x": save_adapter(folder / "x", model, seed=1),
        "y": save_adapter(folder / "y", model, seed=2, r=7, use_rslora=True, target_modules=["k_proj", "down_proj"]),
    }


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    return save_pair(tmp_path_factory.mktemp("adapters"), tiny_model())


@pytest.fixture(scope="module")
def expected(tiny_model, adapters):
    tokens = {name: peft_tokens(tiny_model(), adapters.get(name), PROMPT) for name in (None, "x", "y")}
    assert len(set(map(tuple, tokens.values()))) == 3
    return tokens


def together(engine, jobs, **options):
    answers = [engine.submit(prompt, adapter=name, **options) for name, prompt in jobs]
    engine.finish(*answers)
    engine.drain()
    return answers


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
def test_a_batch_of_several_adapters_equals_peft_cold_and_from_the_pool(model_type, tiny_model, start_engine, tmp_path):
    model = tiny_model(model_type)
    adapters = save_pair(tmp_path, model)
    prompts = [random_prompt(length, seed=length) for length in (3, 2 * WINDOW + 5)]
    jobs = [(name, prompt) for prompt in prompts for name in ("y", None, "x")]
    expected = [peft_tokens(model, adapters.get(name), prompt) for name, prompt in jobs]
    settings = {"pool": f"dir://{tmp_path}/pool", "lora_adapters": adapters}

    cold = together(start_engine(model, max_num_tokens=37, **settings), jobs)
    hits = together(start_engine(model, overlap=True, **settings), jobs)

    assert [answer.tokens for answer in cold] == expected
    assert [answer.tokens for answer in hits] == expected
    assert [answer.cached for answer in cold] == [COLD] * len(jobs)
    assert [answer.cached for answer in hits] == [CachedTokens(pool=whole_blocks(prompt)) for _, prompt in jobs]


def test_only_the_same_weights_hit_in_the_pool_whatever_their_name(llama, adapters, expected, start_engine, tmp_path):
    def ask(name, folders):
        engine = start_engine(llama, lora_adapters=folders, pool=f"dir://{tmp_path}/pool")
        return engine.generate(PROMPT, adapter=name)

    own = {**adapters, "y": shutil.copytree(adapters["y"], tmp_path / "y")}
    answers = [ask(name, own) for name in (None, "x", "y", "y")]
    save_adapter(own["y"], llama, seed=3, r=7, use_rslora=True, target_modules=["k_proj", "down_proj"])
    replaced = ask("y", own)

    assert [answer.cached for answer in (*answers, replaced)] == [COLD, COLD, COLD, CachedTokens(pool=HIT), COLD]
    assert [answer.tokens for answer in answers] == [expected[name] for name in (None, "x", "y", "y")]
    assert replaced.tokens == peft_tokens(llama, own["y"], PROMPT) != expected["y"]


def test_not_even_part_of_a_block_is_shared_between_adapters_locally(llama, adapters, expected, start_engine):
    engine, names = start_engine(llama, lora_adapters=adapters), (None, "x", "y", "y", None)

    answers = [engine.generate(PROMPT, adapter=name) for name in names]

    assert [answer.cached for answer in answers] == [COLD] * 3 + [CachedTokens(device=len(PROMPT) - 1)] * 2
    assert [answer.tokens for answer in answers] == [expected[name] for name in names]


def test_a_server_hits_with_its_adapters_in_another_order_under_other_names_or_with_none(
    llama, adapters, expected, start_engine, tmp_path
):
    together(start_engine(llama, pool=tmp_path, lora_adapters=adapters), [(name, PROMPT) for name in expected])
    b = start_engine(llama, pool=tmp_path, lora_adapters={"y": adapters["y"], "renamed": adapters["x"]})

    answers = together(b, [("renamed", PROMPT), ("y", PROMPT)])
    answers.append(start_engine(llama, pool=tmp_path).generate(PROMPT))

    assert [answer.cached for answer in answers] == [CachedTokens(pool=HIT)] * 3
    assert [answer.tokens for answer in answers] == [expected[name] for name in ("x", "y", None)]


def test_preempted_requests_keep_their_adapters(llama, adapters, start_engine):
    jobs = [(name, random_prompt(30, seed)) for seed, name in enumerate(("x", "y", None, "y"))]
    engine = start_engine(llama, lora_adapters=adapters, cache={"max_tokens": 160}, overlap=True)

    answers = together(engine, jobs, max_tokens=40)

    assert engine.metric("preemptions_total") > 0
    assert [answer.tokens for answer in answers] == [
        peft_tokens(llama, adapters.get(name), prompt, 40) for name, prompt in jobs
    ]


def test_an_unknown_adapter_fails_only_its_own_request(llama, adapters, expected, start_engine):
    unknown, known = together(start_engine(llama, lora_adapters=adapters), [("z", PROMPT), ("x", PROMPT)])
    assert (unknown.failure.kind, known.tokens) == ("invalid", expected["x"])
    assert "'z'" in unknown.failure.message
