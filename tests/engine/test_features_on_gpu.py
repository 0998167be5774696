"""Drafts, adapters, images, ranks and hand-offs on the GPU, against the same engine on the CPU."""

import json

import pytest
import torch

from kvrelay.checkpoint.image_processor import pack
from kvrelay.core.request import CachedTokens, Image
from kvrelay.core.tickets import SECRET_VARIABLE
from kvrelay.engine.parallel.collectives import TorchGroup
from tests.engine.test_engine_on_gpu import EAGER, ON_GPU, PROMPTS
from tests.support.adapters import ON_EXPERTS, peft_tokens, save_adapter
from tests.support.drafts import KNOWN_PROMPTS, eagle3, save_eagle3_head, save_mtp_model
from tests.support.engines import whole_blocks
from tests.support.images import IMAGE_TOKEN, TILE_TOKENS, picture, save_tiny_vlm
from tests.support.models import random_prompt, reference_tokens

pytestmark = pytest.mark.gpu


def tokens_of(answers):
    return [answer.tokens for answer in answers]


@pytest.mark.parametrize("kind", ["Eagle3", "MTP"])
def test_drafts_equal_the_cpus_cold_and_from_the_pool(kind, llama, start_engine, tmp_path):
    model = llama if kind == "Eagle3" else save_mtp_model(tmp_path / "model")
    config = eagle3(save_eagle3_head(tmp_path / "head", llama)) if kind == "Eagle3" else {"decoding_type": "MTP"}
    engine = start_engine(model, pool=tmp_path / "pool", speculative_config=config, **ON_GPU)
    on_cpu = start_engine(model, speculative_config=config).generate_all(KNOWN_PROMPTS, max_tokens=30)

    together = engine.generate_all(KNOWN_PROMPTS, max_tokens=30)
    engine.engine.reset_cache()
    alone = [engine.generate(prompt, max_tokens=30) for prompt in KNOWN_PROMPTS]

    assert tokens_of(together) == tokens_of(alone) == [reference_tokens(model, each, 30) for each in KNOWN_PROMPTS]
    assert [answer.drafts for answer in alone] == [answer.drafts for answer in on_cpu]
    assert [answer.cached for answer in alone] == [CachedTokens(pool=whole_blocks(each)) for each in KNOWN_PROMPTS]
    assert engine.metric("draft_tokens_accepted_total") > 0.3 * engine.metric("draft_tokens_proposed_total")


@pytest.mark.parametrize(("model_type", "targets"), [("llama", {}), ("gpt_oss", {"target_parameters": ON_EXPERTS})])
def test_adapters_in_one_batch_equal_peft(model_type, targets, tiny_model, start_engine, tmp_path):
    model = tiny_model(model_type)
    folders = {name: save_adapter(tmp_path / name, model, seed, **targets) for seed, name in enumerate("xy")}
    engine = start_engine(model, lora_adapters=folders, **ON_GPU)
    jobs = [(name, prompt) for name in (None, "x", "y") for prompt in PROMPTS]
    answers = [engine.submit(prompt, max_tokens=12, adapter=name) for name, prompt in jobs]
    engine.finish(*answers)
    assert tokens_of(answers) == [peft_tokens(model, folders.get(name), prompt, 12) for name, prompt in jobs]


def write_plain_processor(folder, **changes):
    """In place of SmolVLM's files, since a GPU host may have no network."""
    (folder / "preprocessor_config.json").write_text(json.dumps(changes | {"do_image_splitting": False}))
    (folder / "processor_config.json").write_text("{}")


def test_an_image_gives_what_it_does_on_the_cpu(start_engine, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.support.images.copy_processor", write_plain_processor)
    model = save_tiny_vlm(tmp_path)
    prompt = [*random_prompt(56), *[IMAGE_TOKEN] * TILE_TOKENS, *random_prompt(20)]
    images = (Image(56, 56 + TILE_TOKENS, b"digest", pack(picture())),)
    engine = start_engine(model, **ON_GPU)

    cold, hit = (engine.generate(prompt, images=images) for _ in range(2))

    assert cold.tokens == hit.tokens == start_engine(model).generate(prompt, images=images).tokens
    assert cold.tokens != engine.generate(prompt).tokens
    assert engine.metric("images_encoded_total") == 1


def test_prompt_logprobs_equal_the_cpus(llama, start_engine):
    on_gpu, on_cpu = (start_engine(llama, **each).generate(PROMPTS[2], prompt_logprobs=1) for each in (EAGER, {}))
    assert [score.chosen for score in on_gpu.prompt_logprobs] == pytest.approx(
        [score.chosen for score in on_cpu.prompt_logprobs], abs=5e-3
    )


@pytest.mark.parametrize(
    ("model_type", "mode"),
    [
        ("gemma3_text", {}),
        ("llama", {"tensor_parallel_size": 4}),  # with copies of its two KV heads
        ("gpt_oss", {}),
        ("gpt_oss", {"enable_attention_dp": True, "moe_expert_parallel_size": 2}),
    ],
    ids=str,
)
def test_ranks_on_one_gpu_equal_transformers(model_type, mode, tiny_model, start_engine, tmp_path):
    model = tiny_model(model_type)
    ranks = {"device": "cuda:0", "tensor_parallel_size": 2, **mode}
    engine, expected = (
        start_engine(model, pool=tmp_path, **ON_GPU | ranks),
        [reference_tokens(model, each) for each in PROMPTS],
    )
    cold = engine.generate_all(PROMPTS)
    engine.engine.reset_cache()

    assert tokens_of(cold) == expected
    for reader in (engine, start_engine(model, pool=tmp_path, **EAGER)):
        hits = reader.generate_all(PROMPTS)
        assert tokens_of(hits) == expected
        assert [answer.cached for answer in hits] == [CachedTokens(pool=whole_blocks(prompt)) for prompt in PROMPTS]


def test_adapters_on_two_owners_equal_peft(llama, start_engine, tmp_path):
    ranks = {"device": "cuda:0", "tensor_parallel_size": 2, "enable_attention_dp": True}
    engine = start_engine(llama, lora_adapters={"x": save_adapter(tmp_path, llama)}, **ON_GPU | ranks)
    jobs = [(name, prompt) for name in (None, "x") for prompt in PROMPTS]
    answers = [engine.submit(prompt, adapter=name) for name, prompt in jobs]
    engine.finish(*answers)
    assert tokens_of(answers) == [peft_tokens(llama, name and tmp_path, prompt) for name, prompt in jobs]


def test_the_collectives_run_on_nccl(tmp_path, monkeypatch):
    """With one rank, since NCCL takes no two on one GPU."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    group, values = TorchGroup((tmp_path / "meet").as_uri(), 0, 1, nccl=True), torch.randn(3, 4, device="cuda")
    try:
        for result in (group.sum(values.clone()), group.join(values, [4], -1), group.first(values.clone())):
            assert torch.equal(result, values)
    finally:
        group.close()


@pytest.mark.mooncake
def test_a_hand_off_between_a_gpu_and_a_cpu(llama, start_engine, monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, "0123456789abcdef")
    gpu, cpu = (start_engine(llama, cache_transceiver_config={}, **settings) for settings in (EAGER, {}))
    for seed, (context, generation) in enumerate([(gpu, cpu), (cpu, gpu)]):
        prompt = random_prompt(2000, seed)
        context.finish(computed := context.submit(prompt, hands_off=True))
        assert generation.generate(prompt, ticket=computed.ticket).tokens == reference_tokens(llama, prompt)
        assert generation.metric("handoff_pages_received_total") == 124
        context.drain()
