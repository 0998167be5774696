"""Tiles, tokens and embeddings against transformers' processor and model, with no engine."""

import random
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from transformers import Idefics3VisionConfig

from kvrelay.checkpoint.image_processor import Tiling
from kvrelay.errors import ConfigError, RequestError
from kvrelay.frontend.images.prompter import load_image_prompter
from kvrelay.frontend.images.sources import MAX_SIDE
from kvrelay.model.fingerprint import fingerprint
from kvrelay.model.load import load_module
from kvrelay.model.vision import Vision
from tests.support.adapters import edit_json
from tests.support.images import (
    IMAGE_TOKEN,
    copy_processor,
    data_url,
    file_of,
    images_in,
    picture,
    reference_inputs,
    reference_processor,
    reference_vlm,
    template_ids,
)


def load(folder, load_format="auto", dtype="float32"):
    return load_module(folder, dtype, torch.device("cpu"), load_format, "eager")


@pytest.mark.parametrize(
    ("edge", "tile", "others"),
    [(96, 32, {}), (75, 20, {"resample": 2}), (20, 32, {}), (96, 32, {"do_image_splitting": False})],
)
def test_tiles_equal_transformers_pixel_for_pixel_at_any_size(edge, tile, others, tmp_path):
    copy_processor(tmp_path, size={"longest_edge": edge}, max_image_size={"longest_edge": tile}, **others)
    tiling, processor = Tiling.read(tmp_path), reference_processor(tmp_path).image_processor
    rng = random.Random(0)
    sizes = [(1, 1), (900, 1), (1, 900), (32, 32), (96, 64), (99, 100)]
    for size in sizes + [(rng.randint(2, 200), rng.randint(2, 200)) for _ in range(60)]:
        image = picture(*size)
        expected = processor([[image]], do_rescale=False, do_normalize=False, return_row_col_info=True)

        assert tiling.grid(size) == (expected["cols"][0][0], expected["rows"][0][0]), size
        assert np.array_equal(tiling.cut(image), np.moveaxis(expected["pixel_values"][0], 1, 3)), size


@pytest.mark.parametrize(
    "turns",
    [
        [["No image here."]],
        [[picture(), "What is this?"]],
        [["Compare\n", picture(30, 90), picture(200, 10), "\n\n and ", picture(50, 50)], ["No."], [picture(), " Now?"]],
    ],
)
def test_a_prompt_has_the_ids_of_transformers_processor(turns, vlm, prompter):
    prompt, images = prompter.expand(template_ids(*turns), [data_url(image) for image in images_in(*turns)])

    assert prompt == reference_inputs(vlm, *turns)["input_ids"][0].tolist()
    for image in reversed(images):
        prompt[image.start : image.end] = [IMAGE_TOKEN]
    assert prompt == template_ids(*turns)


@pytest.mark.parametrize(("splits", "length"), [(True, 873), (False, 78)])
def test_so_has_one_with_smolvlms_own_settings(splits, length, tmp_path):
    copy_processor(tmp_path, do_image_splitting=splits)
    turn = [picture(300, 200), "What is it?"]
    prompt, _ = load_image_prompter(tmp_path, ()).expand(template_ids(turn), turn[:1])

    assert prompt == reference_inputs(tmp_path, turn)["input_ids"][0].tolist()
    assert len(prompt) == pytest.approx(length, abs=2)


@pytest.mark.parametrize("changes", [{}, {"image_mean": [0.1, 0.4, 0.7], "image_std": 0.3}, {"do_normalize": False}])
def test_embeddings_equal_transformers(changes, vlm, tmp_path):
    folder = shutil.copytree(vlm, tmp_path / "model")
    edit_json(folder / "preprocessor_config.json", **changes)
    turn = [picture(50, 50)]
    prompt, [image] = load_image_prompter(folder, ()).expand(template_ids(turn), turn)
    features = reference_vlm(vlm).get_image_features(reference_inputs(folder, turn)["pixel_values"]).pooler_output

    embeddings = load(folder).vision.encode(image.data)

    assert len(embeddings) == prompt.count(IMAGE_TOKEN) == 160
    torch.testing.assert_close(embeddings, torch.cat(list(features)), atol=1e-3, rtol=0)


def test_dummy_weights_encode_in_half_precision(vlm, prompter):
    _, [image] = prompter.expand([IMAGE_TOKEN], [picture()])
    embeddings = load(vlm, "dummy", "bfloat16").vision.encode(image.data)
    assert (embeddings.shape, embeddings.dtype) == ((112, 32), torch.bfloat16)


def test_an_image_that_cannot_be_cut_is_its_requests_error(vlm, monkeypatch):
    vision = load(vlm).vision
    assert len(vision.encode(file_of(picture(MAX_SIDE, 1)))) == 64
    with pytest.raises(RequestError, match="cannot be cut"):
        vision.encode(b"not an image")
    monkeypatch.setattr(Tiling, "cut", Mock(side_effect=MemoryError))
    with pytest.raises(RequestError, match="MemoryError"):
        vision.encode(file_of(picture()))


def test_no_image_gives_the_encoder_more_at_once_than_its_rehearsal(vlm):
    vision, sizes = load(vlm).vision, []
    vision.connector.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    vision.rehearse()
    vision.encode(file_of(picture(50, 50)))
    assert sizes[0] == sizes[1] > sizes[2]


def test_settings_are_read_alike_from_the_files_of_a_processor_saved_today(vlm, tmp_path):
    reference_processor(vlm).save_pretrained(tmp_path)
    assert Tiling.read(tmp_path).digest() == Tiling.read(vlm).digest()


def test_the_digest_of_smolvlms_settings_is_the_one_in_stored_keys(tmp_path):
    digest = Tiling.read(copy_processor(tmp_path)).digest()
    assert digest.hex() == "73d79ce9859e9cbe18ded9f0282486c7aeb561f6822259120e93fc8946abed84"


def test_the_fingerprint_covers_the_encoder(vlm):
    module = load(vlm)
    seen = [fingerprint(module)]
    for part in (module.vision.tower, module.vision.connector):
        next(part.parameters()).view(-1)[0] += 1
        seen.append(fingerprint(module))
    module.vision.config.layer_norm_eps = 0.1

    assert len({*seen, fingerprint(module)}) == 4
    assert fingerprint(load(vlm)) == seen[0]


def test_every_key_of_the_encoders_config_is_in_the_fingerprint_or_known_not_to_matter():
    shown_by_weights = {"hidden_size", "intermediate_size", "num_hidden_layers", "num_channels", "image_size"}
    judged = {*Vision.shaping_keys, *shown_by_weights, "patch_size", "attention_dropout", "initializer_range"}
    common = set(Idefics3VisionConfig.__mro__[1]().to_dict())
    assert set(Idefics3VisionConfig().to_dict()) - common - judged == set()


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("processor_config.json", {"image_seq_len": 64}, "image_seq_len is 64, but the model makes 16"),
        ("preprocessor_config.json", {"do_resize": False}, "do_resize"),
        ("preprocessor_config.json", {"size": {"height": 64, "width": 64}}, "longest_edge"),
        ("config.json", {"text_config": {"model_type": "qwen2"}}, "not 'qwen2'"),
        ("config.json", {"image_token_id": 7}, "image_token_id is 7"),
    ],
)
def test_a_checkpoint_whose_parts_disagree_is_refused(file, changes, words, vlm, tmp_path):
    folder = shutil.copytree(vlm, tmp_path / "model")
    edit_json(folder / file, **changes)
    with pytest.raises(ConfigError, match=words):
        load(folder)
        load_image_prompter(folder, ())


def test_a_text_model_has_no_prompter(llama):
    assert load_image_prompter(llama, ()) is None


def test_tiles_that_a_hit_covers_are_not_encoded(vlm):
    vision, data, tiles_seen = load(vlm).vision, file_of(picture()), []
    whole = vision.encode(data)
    vision.tower.register_forward_hook(lambda _, inputs, out: tiles_seen.append(len(out.last_hidden_state)))

    torch.testing.assert_close(vision.encode(data, len(whole) - 5), whole[-5:], atol=1e-4, rtol=1e-4)
    assert tiles_seen == [1] and len(whole) > 16
