"""Images in a real engine: its answers against transformers, where hits end, and when the encoder runs."""

import threading

import pytest
import torch

from kvrelay.checkpoint.files import resolve_model
from kvrelay.core.request import CachedTokens
from kvrelay.frontend.images.prompter import load_image_prompter
from kvrelay.model.vision import Vision
from tests.support.adapters import edit_json
from tests.support.engines import BLOCK, whole_blocks
from tests.support.images import (
    IMAGE_TOKEN,
    SMOL_VLM,
    Unhashable,
    copy_processor,
    images_in,
    picture,
    reference_inputs,
    reference_reply,
    reference_vlm,
    template_ids,
)

CAT, DOG = picture(seed=1), picture(seed=2)
INTRO, QUESTION = " so" * 37, " What is in it?" * 8
COLD = CachedTokens()
ENCODED = "images_encoded_total"


class Chat:
    """A conversation, as the engine takes it and as transformers answers it."""

    def __init__(self, folder, prompter, turns, wrap=lambda image: image):
        self.folder, self.turns = folder, turns
        self.prompt, self.images = prompter.expand(template_ids(*turns), [wrap(each) for each in images_in(*turns)])

    def submit(self, engine, **options):
        return engine.submit(self.prompt, images=self.images, **options)

    def ask(self, engine, **options):
        """Checks the answer, and gives what was cached."""
        answer = engine.generate(self.prompt, images=self.images, logprobs=0, **options)
        self.check(answer)
        expected = reference_vlm(self.folder)(**reference_inputs(self.folder, *self.turns), logits_to_keep=1).logits
        assert answer.logprobs[0].chosen == pytest.approx(expected[0, -1].log_softmax(-1).max().item(), abs=1e-3)
        return answer.cached

    def check(self, answer, count=8):
        assert answer.tokens == reference_reply(self.folder, *self.turns, count=count)


@pytest.fixture
def chat(vlm, prompter):
    return lambda *turns, **options: Chat(vlm, prompter, turns, **options)


def block_floor(position):
    return position // BLOCK * BLOCK


def test_the_pictures_of_these_tests_change_the_answer(vlm):
    assert reference_reply(vlm, [INTRO, CAT, QUESTION]) != reference_reply(vlm, [INTRO, DOG, QUESTION])


def test_a_pool_hit_equals_transformers_and_skips_the_encoder(vlm, chat, start_engine, pool):
    question = chat([INTRO, CAT, " and ", picture(20, 90), QUESTION])
    a, b = start_engine(vlm, **pool), start_engine(vlm, **pool)

    assert (question.ask(a), a.metric(ENCODED)) == (COLD, 2)
    assert (question.ask(b), b.metric(ENCODED)) == (CachedTokens(pool=whole_blocks(question.prompt)), 0)


@pytest.mark.parametrize(("budget", "overlap"), [(7, False), (50, True), (4096, False)])
def test_a_batch_chunked_anywhere_equals_transformers_and_encodes_each_image_once(
    budget, overlap, vlm, chat, start_engine
):
    chats = [chat([CAT, DOG]), chat(["Only text."]), chat([INTRO, picture(90, 10), QUESTION])]
    engine = start_engine(vlm, max_num_tokens=budget, overlap=overlap, cache={"enable_block_reuse": False})

    answers = [each.submit(engine) for each in chats]
    engine.finish(*answers)

    for each, answer in zip(chats, answers, strict=True):
        each.check(answer)
    assert engine.metric(ENCODED) == 3


@pytest.mark.parametrize("start", [2 * BLOCK - 1, 2 * BLOCK, 2 * BLOCK + 1])
def test_another_image_of_the_same_size_ends_a_pool_hit_at_its_start(start, vlm, chat, start_engine, tmp_path):
    intro = "so" + " so" * (start - chat(["so", CAT]).images[0].start)
    cat, dog = chat([intro, CAT, QUESTION]), chat([intro, DOG, QUESTION])
    assert (cat.prompt, dog.images[0].start) == (dog.prompt, start)

    cat.ask(start_engine(vlm, pool=tmp_path))

    assert dog.ask(start_engine(vlm, pool=tmp_path)) == CachedTokens(pool=block_floor(start))


@pytest.mark.parametrize("intro", ["", INTRO], ids=["in the first block", "in the third"])
def test_part_of_a_block_is_reused_locally_only_up_to_another_image(intro, vlm, chat, start_engine):
    cat, dog = chat([intro, CAT, QUESTION]), chat([intro, DOG, QUESTION])
    engine, start = start_engine(vlm), dog.images[0].start

    assert cat.ask(engine) == COLD
    assert block_floor(start) <= dog.ask(engine).total <= start
    assert cat.ask(engine).device >= whole_blocks(cat.prompt)
    assert engine.metric(ENCODED) == 2


def test_requests_that_arrive_together_with_different_images_get_their_own_answers(vlm, chat, start_engine, tmp_path):
    chats = [chat([INTRO, image, QUESTION]) for image in (CAT, DOG, CAT)]
    engine = start_engine(vlm, pool=tmp_path, max_num_tokens=64)

    first = engine.admit(chats[0].submit(engine))
    assert not first.tokens, "its prompt is still being computed when the others come"
    answers = [first, *(each.submit(engine) for each in chats[1:])]
    engine.finish(*answers)

    for each, answer in zip(chats, answers, strict=True):
        each.check(answer)
    shared = (0, block_floor(chats[1].images[0].start), whole_blocks(chats[0].prompt))
    assert [answer.cached for answer in answers] == [CachedTokens(device=count) for count in shared]


def test_an_image_added_later_keeps_the_first_ones_hit(vlm, chat, start_engine, tmp_path):
    first = chat([CAT, QUESTION])
    second = chat([CAT, QUESTION], ["A cat."], [DOG, "And this?"])
    first.ask(start_engine(vlm, pool=tmp_path))
    b = start_engine(vlm, pool=tmp_path)

    assert second.ask(b) == CachedTokens(pool=block_floor(len(first.prompt)))
    assert b.metric(ENCODED) == 1


def test_a_hit_that_ends_inside_an_image_computes_the_rest_of_it(vlm, chat, start_engine, tmp_path):
    question = chat([CAT])
    hit, [image] = whole_blocks(question.prompt), question.images
    assert hit > image.start and IMAGE_TOKEN in question.prompt[hit:]
    question.ask(start_engine(vlm, pool=tmp_path))
    b = start_engine(vlm, pool=tmp_path)

    assert (question.ask(b), b.metric(ENCODED)) == (CachedTokens(pool=hit), 1)


def test_an_images_tokens_sent_as_a_raw_prompt_share_nothing_with_the_image(vlm, chat, start_engine):
    question, engine = chat([INTRO, CAT, QUESTION]), start_engine(vlm)
    ids, start = torch.tensor([question.prompt]), question.images[0].start

    raw = engine.generate(question.prompt, max_tokens=1)

    assert raw.tokens == [reference_vlm(vlm)(input_ids=ids, logits_to_keep=1).logits.argmax().item()]
    assert block_floor(start) <= question.ask(engine).total <= start


@pytest.mark.parametrize("has_pool", [True, False])
def test_an_unhashable_image_is_served_and_nothing_from_it_on_is_reused_or_stored(
    has_pool, vlm, chat, start_engine, tmp_path
):
    cat, dog = (chat([INTRO, image, QUESTION], wrap=Unhashable) for image in (CAT, DOG))
    engine, start = start_engine(vlm, pool=tmp_path if has_pool else None), cat.images[0].start

    assert cat.ask(engine) == COLD
    for again in (cat, dog):
        assert block_floor(start) <= again.ask(engine).total <= start
    assert engine.metric(ENCODED) == 3
    assert engine.metric("pool_pages_saved_total") == (start // BLOCK if has_pool else 0)
    assert engine.metric("pages_in_use") == 0


@pytest.mark.parametrize("wrap", [lambda image: image, Unhashable], ids=["hashable", "unhashable"])
@pytest.mark.slow
def test_preempted_requests_keep_their_images(wrap, vlm, chat, start_engine):
    chats = [chat([picture(90, 10, seed)], wrap=wrap) for seed in range(3)]
    engine = start_engine(vlm, cache={"max_tokens": 18 * BLOCK}, max_num_tokens=40, overlap=True)

    answers = [each.submit(engine, max_tokens=40) for each in chats]
    engine.finish(*answers)

    assert engine.metric("preemptions_total") > 0
    for each, answer in zip(chats, answers, strict=True):
        each.check(answer, 40)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_stream_goes_on_while_an_image_is_encoded(ranks, vlm, chat, start_engine, monkeypatch):
    may_encode, encode = threading.Event(), Vision.encode
    monkeypatch.setattr(Vision, "encode", lambda *arguments: may_encode.wait(60) and encode(*arguments))
    question, text = chat([INTRO, CAT, QUESTION]), chat(["Only text."])
    engine = start_engine(vlm, tensor_parallel_size=ranks)

    waiting = engine.admit(question.submit(engine))
    engine.finish(stream := text.submit(engine))
    assert not waiting.tokens
    may_encode.set()
    engine.finish(waiting)

    text.check(stream)
    question.check(waiting)
    assert waiting.cached == COLD
    assert (question.ask(engine).device >= whole_blocks(question.prompt), engine.metric(ENCODED)) == (True, 1)


def test_a_text_model_refuses_images(llama, chat, start_engine):
    question = chat([CAT])
    answer = start_engine(llama).generate([5] * len(question.prompt), images=question.images)
    assert answer.failure.kind == "invalid"
    assert "image" in answer.failure.message


@pytest.mark.slow
def test_the_real_smolvlm_equals_transformers_cold_and_from_the_pool(start_engine, tmp_path):
    """As one small tile and not seventeen large ones, to be quick."""
    folder = copy_processor(tmp_path, do_image_splitting=False, max_image_size={"longest_edge": 128})
    edit_json(folder / "processor_config.json", image_seq_len=4)
    (folder / "model.safetensors").symlink_to(resolve_model(SMOL_VLM) / "model.safetensors")
    question = Chat(folder, load_image_prompter(folder, ()), [[CAT, "Which colours do you see? "]])
    expected = reference_reply(folder, *question.turns, model=reference_vlm.__wrapped__(folder))
    engine = start_engine(folder, pool=f"dir://{tmp_path}/pool", dtype="float32", cache={"max_tokens": 256})

    cold = engine.generate(question.prompt, images=question.images)
    engine.engine.reset_cache()
    hit = engine.generate(question.prompt, images=question.images)

    assert cold.tokens == hit.tokens == expected
    assert (cold.cached, hit.cached) == (COLD, CachedTokens(pool=whole_blocks(question.prompt)))
    assert engine.metric(ENCODED) == 1
