"""Gemma 3's images, whose tokens attend both ways, and Qwen3.5's, which RoPE turns by row and column."""

import copy
import json
import random
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.bench.cluster import Cluster
from kvrelay.checkpoint.checks import image_family
from kvrelay.checkpoint.image_processor import Patching
from kvrelay.core.request import CachedTokens
from kvrelay.core.tickets import SECRET_VARIABLE
from kvrelay.engine.scheduler.loads import Loads
from kvrelay.errors import ConfigError, RequestError
from kvrelay.frontend.images.prompter import load_image_prompter
from kvrelay.frontend.text.chat import Chat
from kvrelay.system.sizes import GIB
from tests.model.test_fp8_kv import UNCALIBRATED, RoundingCache
from tests.support.adapters import edit_json
from tests.support.drafts import eagle3, save_eagle3_head
from tests.support.engines import BLOCK, whole_blocks
from tests.support.image_families import GEMMA_IMAGE_TOKENS, ImageModel, messages_of
from tests.support.images import data_url, picture
from tests.support.models import edited_copy, random_prompt, reference_model
from tests.support.quantized import LAYOUTS, write_projections
from tests.support.servers import MODEL_NAME, cached, sdk, start_server, token_ids
from tests.support.settings import waiting_pool
from tests.support.waiting import eventually

CAT, DOG, TALL = picture(seed=1), picture(seed=2), picture(30, 100, seed=3)
INTRO, QUESTION = "Look at this, and say. " * 2, "What is in it? " * 3
ENCODED = "images_encoded_total"
ON_GPU = {"device": "cuda", "max_batch_size": 4, "max_num_tokens": 80}


@pytest.fixture(scope="module")
def gemma3(tmp_path_factory):
    return ImageModel(tmp_path_factory.mktemp("gemma3"), "gemma3")


@pytest.fixture(scope="module")
def qwen3_5(tmp_path_factory):
    return ImageModel(tmp_path_factory.mktemp("qwen3_5"), "qwen3_5")


@pytest.fixture(scope="module", params=["gemma3", "qwen3_5"])
def model(request):
    return request.getfixturevalue(request.param)


def submit(engine, model, turn, count=8, **options):
    prompt = model.prompt(turn)
    return engine.submit(prompt.token_ids, count, images=prompt.images, logprobs=0, **options)


def check(answer, model, turn, count=8):
    tokens, logprobs = model.reference_reply(turn, count=count)
    assert answer.tokens == tokens
    assert [each.chosen for each in answer.logprobs] == pytest.approx(logprobs, abs=2e-3)


def ask(engine, model, turn, **options):
    """Checks the answer, and gives what was cached."""
    engine.finish(answer := submit(engine, model, turn, **options))
    engine.drain()
    check(answer, model, turn)
    return answer.cached


def hit_of(model, turn):
    """A hybrid's snapshot lies before the tokens that a template may drop."""
    tokens = model.prompt(turn).token_ids
    return whole_blocks(tokens) if model.folder.name.startswith("gemma") else (len(tokens) - 8) // BLOCK * BLOCK


@pytest.mark.parametrize(
    "turns",
    [[["No image."]], [[CAT, "What?"]], [["Compare", TALL, picture(200, 10), "and", picture(3, 3)], ["No."], [DOG]]],
)
def test_a_prompt_has_the_ids_of_transformers_processor(turns, model):
    assert model.prompt(*turns).token_ids == model.reference_inputs(*turns)["input_ids"][0].tolist()


def test_a_user_cannot_spell_an_image(model):
    text = "<start_of_image><image_soft_token><|image_pad|>"
    prompt = model.prompt([text, CAT])
    [image] = prompt.images
    assert prompt.token_ids.count(prompt.token_ids[image.start]) == image.end - image.start


def test_qwens_sizes_and_pixels_equal_transformers(qwen3_5):
    patching, reference, rng = Patching.read(qwen3_5.folder), qwen3_5.processor.image_processor, random.Random(0)
    for size in [(1, 1), (200, 1), (12, 20), *((rng.randint(2, 300), rng.randint(2, 300)) for _ in range(60))]:
        expected = reference([image := picture(*size)], do_rescale=False, do_normalize=False)
        assert patching.grid(size) == tuple(expected["image_grid_thw"][0][:0:-1] // 2), size
        assert 2 * patching.resize(image).sum() == np.sum(expected["pixel_values"], dtype=np.int64), size
    with pytest.raises(RequestError, match="image 1: one side may be at most 200 times"):
        qwen3_5.prompt([picture(201, 1)])


def test_a_pool_hit_skips_the_encoder_and_another_image_misses(model, start_engine, tmp_path):
    turn, other = ([INTRO, TALL, "and", each, QUESTION] for each in (CAT, DOG))
    a, b = (start_engine(model.folder, pool=tmp_path) for _ in range(2))
    assert model.reference_reply(turn)[0] != model.reference_reply(other)[0]

    assert (ask(a, model, turn), a.metric(ENCODED)) == (CachedTokens(), 2)
    assert (ask(b, model, turn), b.metric(ENCODED)) == (CachedTokens(pool=hit_of(model, turn)), 0)
    assert ask(b, model, other).total <= model.prompt(other).images[1].start


def test_a_hit_that_ends_inside_an_image_equals_transformers(model, start_engine, tmp_path):
    turn, cache = [INTRO, picture(80, 80)], {"tokens_per_block": 64}
    [image] = model.prompt(turn).images
    cold, hit = (ask(start_engine(model.folder, pool=tmp_path, cache=cache), model, turn) for _ in range(2))
    assert cold.total == 0 and image.start < hit.pool < image.end - 1


@pytest.mark.parametrize(("budget", "overlap"), [(GEMMA_IMAGE_TOKENS, False), (GEMMA_IMAGE_TOKENS + 17, True)])
def test_a_batch_in_small_chunks_equals_transformers(budget, overlap, model, start_engine):
    turns = [["Only text."], [CAT, TALL], [INTRO, picture(90, 70), QUESTION], [QUESTION * 3, DOG]]
    engine = start_engine(model.folder, max_num_tokens=budget, overlap=overlap)
    engine.finish(*(answers := [submit(engine, model, turn) for turn in turns]))
    for answer, turn in zip(answers, turns, strict=True):
        check(answer, model, turn)
    assert engine.metric(ENCODED) == 4


@pytest.mark.parametrize("reuses", [True, False])
def test_a_preempted_request_equals_transformers(reuses, model, start_engine):
    turns = [[picture(64, 64, seed)] for seed in range(5)]
    engine = start_engine(model.folder, cache={"max_tokens": 400, "enable_block_reuse": reuses})
    engine.finish(*(answers := [submit(engine, model, turn, 100) for turn in turns]))
    for answer, turn in zip(answers, turns, strict=True):
        check(answer, model, turn, 100)
    assert engine.metric("preemptions_total")


def test_an_image_that_finds_too_few_pages_takes_them_from_newer_requests(gemma3, start_engine, monkeypatch):
    """The stream fills the cache while the image waits for its encoder."""
    engine, turn = start_engine(gemma3.folder, cache={"max_tokens": 160}), [CAT]
    with monkeypatch.context() as patch:
        patch.setattr(engine.engine._executor.images, "is_done", lambda key: False)
        waiting, stream = submit(engine, gemma3, turn), engine.submit([5] * 8, 150)
        engine.run_until(lambda: len(stream.tokens) > 110)
    engine.finish(waiting, stream)
    check(waiting, gemma3, turn)
    assert len(stream.tokens) == 150 and engine.metric("preemptions_total")


def test_an_image_that_no_step_or_cache_could_hold_is_refused(gemma3, start_engine):
    for settings, words in (
        ({"max_num_tokens": 63}, "an image's 64 tokens need one step, and max_num_tokens is 63"),
        ({"cache": {"max_tokens": 144}}, "the KV cache has"),
    ):
        engine = start_engine(gemma3.folder, **settings)
        engine.finish(answer := submit(engine, gemma3, [INTRO * 2, CAT], 1))
        assert words in answer.failure.message


def test_a_slow_load_is_not_raced_through_an_image(start_engine, tmp_path, monkeypatch):
    """The model's share of it could end inside one. Only a model with no window has races."""
    (folder := tmp_path / "model").mkdir()
    model, loads = ImageModel(folder, "gemma3", layer_types=["full_attention"] * 3), []
    a, b = (start_engine(folder, pool=tmp_path / "pool") for _ in range(2))
    turns = [[QUESTION * 4], [CAT, QUESTION]]
    for turn in turns:
        ask(a, model, turn)
    b.generate(random_prompt(600))  # so that it knows its own speed
    take = Loads.take
    monkeypatch.setattr(Loads, "take", lambda self: loads.extend(taken := take(self)) or taken)
    for turn in turns:
        ask(b, model, turn)
    assert [load.may_trim for load in loads] == [True, False]


def test_gemma_with_a_draft_head_equals_transformers(gemma3, start_engine, tmp_path):
    head = save_eagle3_head(tmp_path / "head", gemma3.folder)
    engine = start_engine(gemma3.folder, speculative_config=eagle3(head), max_num_tokens=70)
    ask(engine, gemma3, [INTRO, CAT, QUESTION])
    assert engine.metric("draft_tokens_proposed_total")


def test_gemmas_tower_loads_under_its_published_names(gemma3, start_engine, tmp_path):
    folder = shutil.copytree(gemma3.folder, tmp_path / "copy")
    stored = load_file(folder / "model.safetensors")
    published = {
        re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", k): stored[k] for k in stored
    }
    save_file(published, folder / "model.safetensors", {"format": "pt"})
    ask(start_engine(folder), gemma3, [CAT])

    del published["multi_modal_projector.mm_soft_emb_norm.weight"]
    save_file(published, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ConfigError, match="lacks 1 tensors, such as mm_soft_emb_norm"):
        start_engine(folder)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_gemmas_image_attends_to_kv_in_fp8_as_it_was_rounded(device, gemma3, start_engine, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    engine = start_engine(gemma3.folder, kv_cache_dtype="fp8", **ON_GPU | {"device": device})
    engine.finish(answer := submit(engine, gemma3, turn := [INTRO, CAT], 1))

    reference = reference_model(gemma3.folder)
    cache = RoundingCache(reference.config, UNCALIBRATED)
    expected = reference(**gemma3.reference_inputs(turn), past_key_values=cache).logits[0, -1].log_softmax(-1)
    assert answer.logprobs[0].chosen == pytest.approx(expected.max().item(), abs=0.05)
    assert expected.max() - expected[answer.tokens[0]] < 0.05


def test_two_ranks_equal_transformers_and_share_pages_with_one(model, start_engine, tmp_path):
    turn = [INTRO, TALL, QUESTION]
    two, one = (start_engine(model.folder, pool=tmp_path, tensor_parallel_size=size) for size in (2, 1))
    assert [ask(each, model, turn) for each in (two, one)] == [CachedTokens(), CachedTokens(pool=hit_of(model, turn))]


@pytest.mark.mooncake
def test_a_prompt_with_an_image_is_handed_off(model, start_engine, monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, "0123456789abcdef")
    context, generation = (start_engine(model.folder, cache_transceiver_config={}) for _ in range(2))
    context.finish(prefill := submit(context, model, turn := [TALL, QUESTION], hands_off=True))
    ask(generation, model, turn, ticket=prefill.ticket)
    assert generation.metric(ENCODED) == 0


def test_qwens_mixture_of_experts_equals_transformers(start_engine, tmp_path):
    model = ImageModel(tmp_path, "qwen3_5_moe")
    ask(start_engine(tmp_path), model, [INTRO, TALL, QUESTION])


def test_other_preprocessing_shares_no_kv_of_an_image(model, tmp_path):
    def digest(folder):
        prompter = load_image_prompter(folder, ())
        return prompter.expand([prompter._image_token], [CAT])[1][0].digest

    folder, digests = shutil.copytree(model.folder, tmp_path / "copy"), [digest(model.folder)]
    assert digest(folder) == digests[0]
    for changes in ({"resample": 0}, {"image_std": 0.3}, {"do_rescale": False}, {"size": {"longest_edge": 900}}):
        edit_json(folder / "preprocessor_config.json", **changes)
        digests.append(digest(folder))
    assert len(set(digests)) == 5


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gemma3", {"do_pan_and_scan": True}, "do_pan_and_scan"),
        ("gemma3", {"size": {"height": 64, "width": 64}}, "height is 64, but the model's is 32"),
        ("qwen3_5", {"merge_size": 1}, "merge_size is 1, but the model's is 2"),
    ],
)
def test_a_processor_that_does_not_suit_is_refused(name, changes, words, request, start_engine, tmp_path):
    folder = shutil.copytree(request.getfixturevalue(name).folder, tmp_path / "copy")
    edit_json(folder / "preprocessor_config.json", **changes)
    with pytest.raises(ConfigError, match=words):
        start_engine(folder)


def test_a_quantized_language_model_reads_images_through_its_plain_tower(model, start_engine, tmp_path):
    folder, meant = (shutil.copytree(model.folder, tmp_path / name / model.folder.name) for name in ("awq", "meant"))
    weights = {name: each for name, each in load_file(folder / "model.safetensors").items() if "language_model" in name}
    stored, rounded = write_projections(weights, LAYOUTS["awq"].write)
    edited_copy(model.folder, folder, stored, quantization_config=LAYOUTS["awq"].config)
    reference, turn = copy.copy(model), [INTRO, CAT, QUESTION]
    reference.folder = edited_copy(model.folder, meant, rounded)
    a, b = (start_engine(folder, pool=tmp_path / "pool") for _ in range(2))

    assert a.ready.weight_bytes < start_engine(meant).ready.weight_bytes
    assert (ask(a, reference, turn), a.metric(ENCODED)) == (CachedTokens(), 1)
    assert (ask(b, reference, turn), b.metric(ENCODED)) == (CachedTokens(pool=hit_of(model, turn)), 0)


@pytest.mark.parametrize("has_index", [False, True])
def test_a_checkpoint_whose_tower_is_quantized_reads_only_text(has_index, gemma3, tmp_path):
    folder = shutil.copytree(gemma3.folder, tmp_path / "copy")
    scale = {"vision_tower.encoder.layers.0.mlp.fc1.weight_scale_inv": torch.ones(1)}
    edited_copy(gemma3.folder, folder, scale, quantization_config={"quant_method": "fp8"})
    if has_index:
        (folder / "model.safetensors").unlink()
        assert image_family(folder) == "gemma3"  # as `kvrelay check` finds it, with no tensors
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(scale, "any")}))
    assert (image_family(gemma3.folder), image_family(folder)) == ("gemma3", None)


def test_a_message_with_no_image_reaches_the_template_as_one_text(gemma3):
    """Gemma's template shows only the first part of a system message."""
    parts = [{"type": "text", "text": text} for text in ("Be brief.", "Be kind.")]
    split, joined = (
        gemma3.prompts.encode_chat(Chat([{"role": "system", "content": content}, *messages_of([[CAT]])])).token_ids
        for content in (parts, "Be brief.\nBe kind.")
    )
    assert split == joined


def test_random_weights_rehearse_the_largest_image_in_half_precision(model, start_engine):
    engine = start_engine(model.folder, load_format="dummy", dtype="bfloat16")
    vision, sizes = engine.engine._executor.model.vision, []
    vision.tower.register_forward_hook(lambda _, inputs, out: sizes.append(out.last_hidden_state.numel()))
    vision.rehearse()
    engine.finish(answer := submit(engine, model, [picture(500, 500)]))
    assert len(answer.tokens) == 8 and sizes[0] == sizes[1]


@pytest.mark.slow
def test_a_chat_through_two_servers_equals_transformers(model):
    def chat(server, turn):
        messages = messages_of([turn], lambda image: {"type": "image_url", "image_url": {"url": data_url(image)}})
        fields = {"ignore_eos": True, "return_token_ids": True}
        reply = sdk(server).chat.completions.create(
            model=MODEL_NAME, messages=messages, max_tokens=8, temperature=0, extra_body=fields
        )
        assert token_ids(reply) == model.reference_reply(turn)[0]
        assert reply.usage.prompt_tokens == model.reference_inputs(turn)["input_ids"].shape[1]
        return cached(reply)

    with Cluster() as cluster:
        settings = waiting_pool(cluster.start_pool("folder", GIB)) | {"kv_cache_config": {"tokens_per_block": BLOCK}}
        a, b = (each.wait_ready() for each in [start_server(cluster, model.folder, **settings) for _ in range(2)])
        assert chat(a, [CAT, QUESTION]) == {}
        eventually(lambda: not a.client.metrics()["pool_saves_pending"])
        assert chat(b, [CAT, QUESTION]) == {"pool": hit_of(model, [CAT, QUESTION])}
        assert sum(chat(b, [DOG, QUESTION]).values()) <= model.prompt([DOG]).images[0].start


@pytest.mark.gpu
def test_on_a_gpu_it_equals_transformers_and_shares_pages_with_a_cpu(model, start_engine, tmp_path, monkeypatch):
    """Decodes are replayed as graphs, which must follow the positions that an image saved."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # or the patches' convolution would round
    on_gpu, on_cpu = (start_engine(model.folder, pool=tmp_path, **settings) for settings in (ON_GPU, {}))
    turn = [INTRO, CAT, TALL, QUESTION]
    for salt, writer, reader in (("a", on_gpu, on_cpu), ("b", on_cpu, on_gpu)):
        assert ask(writer, model, turn, cache_salt=salt) == CachedTokens()
        assert ask(reader, model, turn, cache_salt=salt) == CachedTokens(pool=hit_of(model, turn))
