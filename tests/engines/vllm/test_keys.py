"""Whatever shapes KV keeps pages apart, and nothing else does."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from kvrelay.kernels.native import processor_features
from tests.engines.vllm.engines import BLOCK, assert_right, whole_blocks
from tests.engines.vllm.models import IMAGE_TOKEN, save_eagle_head, save_llava, save_model
from tests.support.adapters import peft_model, save_adapter
from tests.support.images import picture
from tests.support.models import edited_copy, random_prompt, reference_model

PROMPT = random_prompt(200)
HIT = whole_blocks(PROMPT)


def test_a_model_is_known_by_its_weights_and_config_and_not_by_its_folder(model, folder, start_vllm, tmp_path):
    ours = shutil.copytree(model("llama"), tmp_path / "a" / "model")
    other_weights = save_model(tmp_path / "b" / "model", seed=1)
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
    first = start_vllm(ours, folder)
    engines = [
        (start_vllm(other_weights, folder), other_weights, 0),
        (start_vllm(ours, folder, hf_overrides=rope), edited_copy(ours, tmp_path / "rope", **rope), 0),
        (start_vllm(shutil.copytree(ours, tmp_path / "renamed"), folder), ours, HIT),
    ]
    first.generate(PROMPT)
    for engine, reference, cached in engines:
        assert_right(engine.generate(PROMPT), reference, PROMPT, cached)


def test_salts_and_embeddings(model, folder, start_vllm):
    llama = model("llama")
    engine = start_vllm(llama, folder, enable_prompt_embeds=True)
    for salt, cached in [("a", 0), ("b", 0), (None, 0), ("a", HIT), (None, HIT)]:
        assert_right(engine.generate(PROMPT, **{"cache_salt": salt} if salt else {}), llama, PROMPT, cached)
        engine.forget()

    # To vLLM's scheduler, all tokens of such a prompt are 0.
    engine.generate([0] * len(PROMPT))
    saved = engine.pool_metric("pages_saved")
    embeddings = reference_model(llama).get_input_embeddings()(torch.tensor(PROMPT)).detach()
    assert_right(engine.generate(None, prompt_embeds=embeddings), llama, PROMPT, cached=0)
    assert engine.pool_metric("pages_saved") == saved


@pytest.mark.skipif("avx512f" not in processor_features(), reason="vLLM's FP8 KV cache needs AVX-512 on a CPU")
def test_quantized_kv_is_kept_apart_and_comes_back_exactly(model, folder, start_vllm):
    engines = [start_vllm(model("llama"), folder, dtype="bfloat16", kv_cache_dtype=kv) for kv in ("auto", "fp8")]
    for engine in engines:
        assert engine.generate(PROMPT).cached == 0
        local = engine.generate(PROMPT)
        engine.forget()
        assert engine.generate(PROMPT) == local
        assert (local.cached, engine.pool_metric("pages_loaded")) == (HIT, HIT // BLOCK)


def test_an_adapter_is_known_by_its_content(model, folder, start_vllm, tmp_path):
    llama = model("llama")
    a, b = (start_vllm(llama, folder, enable_lora=True, dtype="float16") for _ in range(2))
    first, second, third = (save_adapter(tmp_path / str(seed), llama, seed) for seed in range(3))
    copy = shutil.copytree(first, tmp_path / "copy")

    def check(engine, adapter, content, cached):
        engine.forget()
        answer = engine.generate(PROMPT, max_tokens=2, adapter=adapter and (*adapter[:2], str(adapter[2])))
        assert_right(answer, peft_model(llama, content), PROMPT, cached, tolerance=0.05)

    check(a, ("sql", 1, first), first, cached=0)
    check(b, None, None, cached=0)
    check(b, ("sql", 1, second), second, cached=0)
    check(b, ("another name", 2, copy), first, cached=HIT)

    # vLLM goes on with what it has loaded, whatever the files say now.
    shutil.copytree(second, copy, dirs_exist_ok=True)
    check(b, ("another name", 2, copy), first, cached=0)

    # So it does if the files change before the first request. Nothing of that may reach the pool.
    early = shutil.copytree(first, tmp_path / "early")
    a.add_adapter("early", 2, str(early))
    shutil.copytree(third, early, dirs_exist_ok=True)
    check(a, ("early", 2, early), first, cached=0)
    check(b, ("third", 3, third), third, cached=0)


def reload_from(folder):
    return lambda driver: driver.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


def load_as_a_trainer_does(folder):
    weights = [(name, each) for name, each in load_file(folder / "model.safetensors").items() if "embed" in name]
    return lambda driver: driver.llm.apply_model(lambda model: len(model.load_weights(weights)))


def write_into_parameters(folder):
    def write(model):
        model.model.embed_tokens.weight.data.copy_(embeddings)

    embeddings = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    return lambda driver: driver.llm.apply_model(write)


@pytest.mark.parametrize("replace", [reload_from, load_as_a_trainer_does, write_into_parameters])
def test_replaced_weights_neither_load_nor_publish(model, folder, start_vllm, start_engine, tmp_path, replace):
    old = model("llama")
    embeddings = load_file(old / "model.safetensors")["model.embed_tokens.weight"]
    embeddings[0 if replace is write_into_parameters else 100 :].neg_()  # the sample ends before that row
    new = edited_copy(old, tmp_path / "new", {"model.embed_tokens.weight": embeddings})
    engine, later = start_vllm(old, folder), random_prompt(200, seed=1)
    engine.generate(PROMPT)
    engine.run(replace(new))
    engine.forget()
    assert_right(engine.generate(PROMPT), new, PROMPT, cached=0)
    assert_right(engine.generate(later), new, later, cached=0)

    reader = start_engine(old, cache={"tokens_per_block": BLOCK}, **folder)
    assert [reader.generate(prompt).cached.pool for prompt in (PROMPT, later)] == [HIT, 0]


def test_an_image_is_known_by_its_content_whatever_its_client_calls_it(folder, start_vllm, tmp_path):
    model, text = save_llava(tmp_path / "model"), [*random_prompt(40), IMAGE_TOKEN, *random_prompt(100, seed=1)]
    a, b = (start_vllm(model, folder, skip_tokenizer_init=False, tokenizer=str(model)) for _ in range(2))

    def ask(engine, seed, name):
        engine.forget()
        return engine.generate(text, multi_modal_data={"image": picture(seed=seed)}, multi_modal_uuids={"image": name})

    first = ask(a, 0, "photo")
    other = ask(b, 1, "photo")
    assert (first.cached, other.cached) == (0, BLOCK)  # the block before the image
    assert other.logprobs != pytest.approx(first.logprobs, abs=1e-2)
    again = ask(b, 0, "another name")
    assert (again.cached, again.tokens) == (4 * BLOCK, first.tokens)
    assert again.logprobs == pytest.approx(first.logprobs, abs=1e-3)


def test_a_draft_head_has_pages_of_its_own(model, folder, start_vllm, tmp_path):
    llama = model("llama")
    drafts = {"method": "eagle", "model": str(save_eagle_head(tmp_path / "head", llama)), "num_speculative_tokens": 2}
    plain, drafting = start_vllm(llama, folder), start_vllm(llama, folder, speculative_config=drafts)
    plain.generate(PROMPT)
    assert_right(drafting.generate(PROMPT), llama, PROMPT, cached=0)
    drafting.forget()
    assert_right(drafting.generate(PROMPT), llama, PROMPT, cached=HIT)
    drafting.forget()
    branch = [*PROMPT[: 4 * BLOCK], 3, 4, 5]  # the head's KV for the fourth block was made with another next token
    assert_right(drafting.generate(branch), llama, branch, cached=3 * BLOCK)
