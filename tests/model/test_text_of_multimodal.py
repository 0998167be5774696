"""The language models of Gemma 3 and Mistral 3. `test_parity.py` has what they share with every family."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoTokenizer

from kvrelay.bench.model_shape import ModelShape
from kvrelay.core.messages import Ready
from kvrelay.errors import ConfigError, RequestError
from kvrelay.frontend.images.prompter import load_image_prompter
from kvrelay.frontend.text.chat import Chat
from kvrelay.frontend.text.prompts import PromptEncoder
from kvrelay.frontend.text.tokenizer import load_tokenizer
from kvrelay.model.load import load_module, read_config
from tests.support.adapters import peft_model, save_adapter
from tests.support.models import edited_copy, random_prompt, reference_model, reference_tokens, save_tiny_model
from tests.support.parity import check_shared, uncached_tokens
from tests.support.real_templates import real_template
from tests.support.templates import save_tokenizer

PROMPTS = [random_prompt(30), random_prompt(150, seed=1)]


def renamed(source, folder, old, new):
    stored = load_file(source / "model.safetensors")
    moved = {new + name.removeprefix(old): stored[name] for name in stored if name.startswith(old)}
    assert moved
    return edited_copy(source, folder, {name: None for name in stored if name.startswith(old)} | moved)


@pytest.mark.parametrize(("model_type", "decoder"), [("gemma3", "gemma3_text"), ("mistral3", "ministral3")])
def test_two_ranks_equal_transformers_and_share_pages_with_one(model_type, decoder, start_engine, tmp_path):
    model = save_tiny_model(
        tmp_path / "model", model_type, decoder=decoder, tie_word_embeddings=decoder == "ministral3"
    )
    two, one = (start_engine(model, pool=tmp_path / "pool", tensor_parallel_size=size) for size in (2, 1))
    check_shared(two, one, PROMPTS, partial(reference_tokens, model))


@pytest.mark.parametrize("model_type", ["gemma3", "mistral3"])
def test_both_namings_of_the_tensors_are_one_model(model_type, tiny_model, start_engine, tmp_path):
    published = tiny_model(model_type)
    other = renamed(published, tmp_path / "a", "language_model.model.", "model.language_model.")
    other = renamed(other, tmp_path / "b", "language_model.lm_head.", "lm_head.")
    other = renamed(other, tmp_path / "c", "vision_tower.", "model.vision_tower.")
    a, b = (start_engine(model, pool=tmp_path / "pool") for model in (published, other))
    check_shared(a, b, PROMPTS, partial(reference_tokens, published))


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_the_vision_tower_is_not_loaded(load_format, tiny_model):
    whole = reference_model(tiny_model("gemma3"))
    module = load_module(tiny_model("gemma3"), "auto", torch.device("cpu"), load_format, "eager")
    assert module.num_parameters() == whole.model.language_model.num_parameters() + whole.lm_head.weight.numel()


def test_the_default_of_the_wrapper_does_not_tie_a_head_of_its_own(tiny_model, start_engine, tmp_path):
    """Mistral Small 3.1 does not state the key."""
    model = edited_copy(tiny_model("mistral3"), tmp_path, tie_word_embeddings=None)
    assert start_engine(model).generate(PROMPTS[0]).tokens == reference_tokens(tiny_model("mistral3"), PROMPTS[0])


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"language_model.model.norm.weight": None}, "lacks 1 tensors, such as model.norm"),
        ({"language_model.model.extra": torch.ones(1)}, "does not use, such as model.extra"),
        ({"model.language_model.norm.weight": torch.ones(64)}, "model.norm.weight is stored twice"),
    ],
)
def test_wrong_tensors_are_refused(tensors, words, tiny_model, start_engine, tmp_path):
    with pytest.raises(ConfigError, match=words):
        start_engine(edited_copy(tiny_model("gemma3"), tmp_path, tensors))


def test_the_sparse_config_of_gemma_3_4b_is_completed_as_transformers_does(tmp_path):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    text |= {"model_type": "gemma3_text", "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    whole = {"model_type": "gemma3", "torch_dtype": "bfloat16", "eos_token_id": [1, 106], "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(whole))
    config, shape = read_config(tmp_path), ModelShape.read(str(tmp_path), "auto")

    assert (config.dtype, config.eos_token_id, config.tie_word_embeddings) == (torch.bfloat16, [1, 106], True)
    assert config.rope_parameters["full_attention"]["factor"] == 8
    assert shape.kv_bytes_per_token == 34 * 2 * config.num_key_value_heads * config.head_dim * 2
    assert (shape.vocab_size, shape.products_per_pair) == (config.vocab_size, 2 * config.num_attention_heads * 256)
    assert [window is None for window in shape.windows] == [kind == "full_attention" for kind in config.layer_types]


@pytest.mark.parametrize(("model_type", "name"), [("gemma3", "gemma3"), ("mistral3", "mistral_medium_3_5")])
def test_the_processors_template_takes_text_and_an_image_is_refused(model_type, name, tiny_model, tmp_path):
    template = real_template(name)
    edited_copy(tiny_model(model_type), tmp_path, files={"chat_template.json": {"chat_template": template}})
    save_tokenizer(tmp_path, "the tokenizer's own")
    ready = Ready("cpu", "float32", 4096, 1 << 20, 32, 0, 0, 0, 0, None)
    encoder = PromptEncoder(load_tokenizer(tmp_path), load_image_prompter(tmp_path, ()), ready)
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        messages, chat_template=template, add_generation_prompt=True, return_dict=False
    )
    assert encoder.encode_chat(Chat(messages)).token_ids == expected

    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    with pytest.raises(RequestError, match="reads only text, and a message has an image"):
        encoder.encode_chat(Chat([{"role": "user", "content": [image]}]))


def test_an_adapter_that_was_made_for_the_whole_model_equals_peft(tiny_model, start_engine, tmp_path):
    model, whole = tiny_model("mistral3"), AutoModelForImageTextToText
    adapter = save_adapter(tmp_path, model, loader=whole, target_modules=r".*language_model.*_proj")
    expected = uncached_tokens(peft_model(model, adapter, whole), PROMPTS[0], 8)
    assert start_engine(model, lora_adapters={"x": adapter}).generate(PROMPTS[0], adapter="x").tokens == expected
    assert expected != reference_tokens(model, PROMPTS[0])


@pytest.mark.gpu
@pytest.mark.parametrize(("model_type", "decoder"), [("gemma3", "gemma3_text"), ("mistral3", "ministral3")])
def test_on_a_gpu_it_equals_transformers_and_a_cpu_reads_its_pages(model_type, decoder, start_engine, tmp_path):
    model, pool = save_tiny_model(tmp_path / "model", model_type, decoder=decoder), tmp_path / "pool"
    on_gpu = start_engine(model, pool=pool, device="cuda", max_batch_size=4, max_num_tokens=64)
    check_shared(on_gpu, start_engine(model, pool=pool), PROMPTS, partial(reference_tokens, model))
