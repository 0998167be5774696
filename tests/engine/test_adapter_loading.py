"""Adapters that are loaded into a running engine, against PEFT."""

import os
import shutil
import threading
from concurrent.futures import Future

import pytest

from kvrelay import LLM, SamplingParams
from kvrelay.core.messages import FindBusySlots
from kvrelay.core.request import CachedTokens
from kvrelay.errors import ConfigError, OverloadedError, RequestError
from kvrelay.frontend.adapters import AdapterMissing, AdapterSet
from kvrelay.model import lora
from tests.engine.test_engine_on_gpu import ON_GPU, PROMPTS
from tests.support.adapters import ON_EXPERTS, edit_json, peft_tokens, save_adapter
from tests.support.engines import whole_blocks
from tests.support.models import random_prompt
from tests.support.quantized import save_quantized
from tests.support.settings import waiting_settings
from tests.support.waiting import eventually

PROMPT = random_prompt(40)
COLD = CachedTokens()
ON_A_MIXTURE = {
    "target_modules": ["q_proj", "o_proj"],
    "target_parameters": [*ON_EXPERTS, "router.weight", "gate.weight"],
}


class Client:
    """In place of the engine's process. Requests stand still meanwhile, except that attention-DP owners need steps."""

    def __init__(self, driver, steps):
        self._engine, self._step = driver.engine, driver.step if steps else driver.rest
        self.name_adapters = self._engine.manage_adapters

    def require_running(self):
        pass

    def ask_ranks(self, command, ranks):
        answers, result = [], Future()
        self._engine.manage_adapters(command)
        eventually(lambda: answers.extend(self._engine.take_adapter_answers()) or len(answers) == ranks, 60, self._step)
        result.set_result(answers)
        return result


@pytest.fixture
def start(start_engine):
    def start(model, root, cache=None, overlap=False, **settings):
        engine = start_engine(model, cache=cache, overlap=overlap, lora_root=root, **settings)
        engine.client = Client(engine, settings.get("enable_attention_dp"))
        loaded = waiting_settings(model, lora_root=root, **settings)
        return engine, AdapterSet(loaded, engine.client, engine.ready.adapters)

    return start


@pytest.fixture(scope="module")
def root(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    save_adapter(root / "x", tiny_model(), seed=1, r=16)
    save_adapter(root / "y", tiny_model(), seed=2, r=7, use_rslora=True, target_modules=["k_proj", "down_proj"])
    return root


def together(engine, names, prompt=PROMPT):
    answers = [engine.submit(prompt, adapter=name) for name in names]
    engine.finish(*answers)
    engine.drain()
    return answers


def busy_slots(engine, ranks=1):
    return set().union(*(each.busy_slots for each in engine.client.ask_ranks(FindBusySlots(-1), ranks).result()))


def test_loaded_adapters_equal_peft_and_share_pages_with_fixed_ones(llama, root, start, start_engine, tmp_path):
    engine, adapters = start(llama, root, pool=tmp_path, lora_adapters={"y": root / "y"})
    adapters.load("x", "x").result()
    names = (None, "x", "y")
    expected = [peft_tokens(llama, name and root / name, PROMPT) for name in names]

    cold = together(engine, names)
    hits = together(start_engine(llama, pool=tmp_path, lora_adapters={"x": root / "x", "y": root / "y"}), names)

    assert len(set(map(tuple, expected))) == 3
    assert [each.tokens for each in cold] == [each.tokens for each in hits] == expected
    assert [each.cached for each in cold + hits] == [COLD] * 3 + [CachedTokens(pool=whole_blocks(PROMPT))] * 3


@pytest.mark.parametrize("model_type", ["gemma3_text", "mixtral", "glm4_moe"])
def test_other_families_equal_peft(model_type, tiny_model, start, tmp_path):
    model = tiny_model(model_type)
    engine, adapters = start(model, save_adapter(tmp_path, model))
    adapters.load("x", ".").result()
    expected = [peft_tokens(model, folder, PROMPT) for folder in (None, tmp_path)]
    assert [each.tokens for each in together(engine, [None, "x"])] == expected and expected[0] != expected[1]


def test_a_quantized_model_takes_an_adapter_from_python(tmp_path):
    model, greedy = save_quantized(tmp_path, "awq"), SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    adapter = save_adapter(tmp_path / "adapter", model.meant)
    with LLM(model.folder, lora_root=tmp_path, device="cpu", kv_cache_config={"max_tokens": 4096}) as llm:
        llm.load_adapter("x", adapter)
        result = llm.generate(PROMPT, greedy, adapter="x")
        llm.unload_adapter("x")
        with pytest.raises(RequestError, match="there is no adapter 'x'"):
            llm.generate(PROMPT, greedy, adapter="x")
    assert (list(result.token_ids), result.cached_tokens) == (peft_tokens(model.meant, adapter, PROMPT), 0)


def test_queued_running_and_preempted_requests_keep_their_weights_and_their_slot(llama, root, start, monkeypatch):
    monkeypatch.setattr("kvrelay.frontend.adapters.SLOT_SECONDS", 0)
    engine, adapters = start(llama, root, {"max_tokens": 112}, overlap=True, max_loras=1, max_batch_size=2)
    adapters.load("a", "x").result()
    prompts = [random_prompt(40, seed) for seed in range(3)]
    old = [engine.submit(prompt, 40, adapter="a") for prompt in prompts]
    engine.run_until(lambda: engine.metric("preemptions_total"))
    assert [bool(each.tokens) for each in old] == [True, True, False] and not any(each.is_done for each in old)

    adapters.load("a", "y", replaces=True).result()
    new = engine.submit(prompts[0], adapter="a")
    with pytest.raises(OverloadedError, match="requests still run"):
        adapters.load("a", "y", replaces=True).result()
    adapters.unload("a").result()
    late = engine.submit(PROMPT, adapter="a")
    engine.finish(*old, new, late)

    assert [each.tokens for each in old] == [peft_tokens(llama, root / "x", prompt, 40) for prompt in prompts]
    assert (new.tokens, new.cached) == (peft_tokens(llama, root / "y", prompts[0]), COLD)
    assert "there is no adapter 'a'" in late.failure.message


def test_a_slot_is_busy_until_the_last_step_on_it_ends_and_then_keeps_nothing(llama, root, start):
    engine, adapters = start(llama, root, overlap=True)
    slot = adapters.load("x", "x").result().weights.slot
    running = engine.submit(PROMPT, 100, adapter="x")
    engine.run_until(lambda: running.tokens)
    adapters.unload("x").result()
    engine.engine.abort(running.id)
    assert busy_slots(engine) == {slot}
    engine.drain()

    assert adapters.load("y", "y").result().weights.slot == slot
    adapters.load("x again", "x").result()
    other, same = together(engine, ["y", "x again"])

    assert (other.tokens, other.cached) == (peft_tokens(llama, root / "y", PROMPT), COLD)
    assert (same.tokens, same.cached.device) == (peft_tokens(llama, root / "x", PROMPT), len(PROMPT) - 1)


def test_steps_go_on_while_files_are_read(llama, root, start, monkeypatch):
    engine, adapters = start(llama, root)
    is_reading, may_read, read = threading.Event(), threading.Event(), lora.read_adapter
    monkeypatch.setattr(lora, "read_adapter", lambda folder: (is_reading.set(), may_read.wait(60), read(folder))[-1])
    loading = adapters.load("x", "x")
    assert is_reading.wait(60)

    assert engine.generate(PROMPT).tokens == peft_tokens(llama, None, PROMPT)
    assert not loading.done()
    may_read.set()
    assert loading.result().name == "x"


def test_a_failed_load_changes_nothing(llama, root, start, tmp_path):
    own = tmp_path / "root"
    for name in ("good", "dora", "cut", "linked", "pipe", "huge", "../outside", "../root2"):
        shutil.copytree(root / "y", own / name)
    weights = "adapter_model.safetensors"
    edit_json(own / "dora/adapter_config.json", use_dora=True)
    os.truncate(own / "cut" / weights, 2000)
    os.truncate(own / "huge" / weights, 1 << 30)
    for name in ("linked", "pipe"):
        (own / name / weights).unlink()
    (own / "linked" / weights).symlink_to(root / "y" / weights)
    os.mkfifo(own / "pipe" / weights)
    (own / "link").symlink_to(tmp_path / "outside")
    (own / "loop").symlink_to(own / "loop")
    save_adapter(own / "wide", llama, r=9, target_modules=["k_proj"])
    save_adapter(own / "elsewhere", llama, target_modules=["v_proj"])
    room = {"max_loras": 1, "max_lora_rank": 8, "lora_target_modules": ["k_proj", "down_proj"]}
    engine, adapters = start(llama, own, **room)
    adapters.load("a", str(own / "good")).result()
    before = adapters.current

    outside = ("../outside", "../absent", str(tmp_path / "root2"), "link", "linked", "loop/../link")
    refusals = dict.fromkeys(outside, "outside the folder") | {
        "dora": "DoRA",
        "cut": "cannot read",
        "huge": "too large",
        "pipe": "not a regular file",
        "loop": "symbolic links",
        "wide": "has rank 9 .* max_lora_rank 8",
        "elsewhere": "v_proj, which lora_target_modules leaves out",
        "a\0b": "NUL",
    }
    for path, words in refusals.items():
        with pytest.raises(RequestError, match=words):
            adapters.load("a", path, replaces=True).result()
    with pytest.raises(AdapterMissing):
        adapters.load("a", "absent", replaces=True).result()
    with pytest.raises(RequestError, match="which is max_loras"):
        adapters.load("b", "good").result()

    assert adapters.current is before
    assert engine.generate(PROMPT, adapter="a").tokens == peft_tokens(llama, root / "y", PROMPT)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"lora_root": None, "max_loras": 2}, "needs lora_root"),
        ({"lora_root": "absent"}, "is not a folder"),
        ({"max_loras": 1, "lora_adapters": {"x": "x", "y": "y"}}, "max_loras is 1"),
        ({"lora_target_modules": "lm_head"}, "has only down_proj, gate_proj"),
    ],
)
def test_room_that_cannot_work_is_refused(settings, words, llama, root, start_engine):
    with pytest.raises(ConfigError, match=words):
        start_engine(llama, **{"lora_root": root} | settings)


@pytest.mark.parametrize(
    ("model_type", "targets", "ranks"),
    [
        ("phi3", {}, {}),
        ("gpt_oss", ON_A_MIXTURE, {}),
        ("qwen3_moe", ON_A_MIXTURE, {"enable_attention_dp": True, "moe_expert_parallel_size": 2}),
    ],
    ids=["fused projections", "cut experts", "whole experts"],
)
def test_all_ranks_load_the_same_weights_or_none_does(
    model_type, targets, ranks, tiny_model, start, tmp_path, monkeypatch
):
    model = tiny_model(model_type)
    x, y = (save_adapter(tmp_path / name, model, seed, **targets) for seed, name in enumerate("xy"))
    engine, adapters = start(model, tmp_path, lora_adapters={"y": y}, tensor_parallel_size=2, **ranks)
    adapters.load("x", "x").result()
    read = lora.read_adapter
    monkeypatch.setattr(lora, "read_adapter", lambda folder: read(x))  # on rank 0 alone
    with pytest.raises(RequestError, match="the ranks read different weights"):
        adapters.load("x", "y", replaces=True).result()

    cold, hits = (together(engine, [None, "x", "y"]) for _ in range(2))

    expected = [peft_tokens(model, folder, PROMPT) for folder in (None, x, y)]
    assert len(set(map(tuple, expected))) == 3
    assert [each.tokens for each in cold] == [each.tokens for each in hits] == expected
    assert [each.cached.device for each in cold + hits] == [0] * 3 + [len(PROMPT) - 1] * 3
    for seed, name in enumerate("xy", 1):  # with attention DP, one for each owner
        engine.submit(random_prompt(9, seed), 200, adapter=name)
    assert busy_slots(engine, 2 if ranks else 1) == {1, 2}


@pytest.mark.gpu
@pytest.mark.parametrize(("model_type", "targets"), [("llama", {}), ("gpt_oss", ON_A_MIXTURE)], ids=["dense", "moe"])
def test_an_adapter_is_loaded_after_the_graphs_were_captured(model_type, targets, tiny_model, start, tmp_path):
    model = tiny_model(model_type)
    folders = [save_adapter(tmp_path / name, model, seed, **targets) for seed, name in enumerate("xy")]
    engine, adapters = start(model, tmp_path, max_loras=1, **ON_GPU)
    assert engine.engine._executor._runner._graphs is not None
    prompt = PROMPTS[1]
    base = engine.submit(prompt, 12)
    engine.run_until(lambda: base.tokens)

    answers = []
    for folder in folders:
        adapters.load("a", folder.name, replaces=True).result()
        answers.append(engine.submit(prompt, 12, adapter="a"))
    engine.finish(base, *answers)

    expected = [peft_tokens(model, folder, prompt, 12) for folder in (None, *folders)]
    assert [each.tokens for each in (base, *answers)] == expected
    assert [each.cached for each in answers] == [COLD] * 2
