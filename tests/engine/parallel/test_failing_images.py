"""An image that only one rank fails on, as when that one is short of memory."""

from dataclasses import replace

from kvrelay.core.request import CachedTokens
from kvrelay.frontend.images.prompter import load_image_prompter
from kvrelay.model import vision
from tests.support.images import picture, reference_reply, save_tiny_vlm, template_ids


def test_it_fails_its_request_and_leaves_nothing_to_hit(start_engine, tmp_path, monkeypatch):
    (model := tmp_path / "model").mkdir()
    turn = [picture(), " What is it?" * 8]
    prompt, (image,) = load_image_prompter(save_tiny_vlm(model), ()).expand(template_ids(turn), [picture()])
    two = start_engine(model, tensor_parallel_size=2, pool=tmp_path / "pool")
    pixels = vision.unpack(image.data)
    monkeypatch.setattr(vision, "unpack", lambda data: pixels)  # rank 0 is in this process, and rank 1 is not

    failed = two.generate(prompt, images=(replace(image, data=b"undecodable"),))
    again = two.generate(prompt, images=(image,))

    assert failed.tokens == []
    assert "another rank could not encode an image" in failed.failure.message
    assert (again.tokens, again.cached) == (reference_reply(model, turn, count=8), CachedTokens())
