"""A tiny model that reads images, and an adapter for it."""

import pytest
from transformers import AutoModelForImageTextToText

from kvrelay.frontend.images.prompter import load_image_prompter
from tests.support.adapters import save_adapter
from tests.support.images import save_tiny_vlm


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    return save_tiny_vlm(tmp_path_factory.mktemp("vlm"))


@pytest.fixture(scope="session")
def prompter(vlm):
    return load_image_prompter(vlm, ())


@pytest.fixture(scope="session")
def vlm_adapter(vlm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vlm_adapter")
    return save_adapter(folder, vlm, loader=AutoModelForImageTextToText, target_modules=r".*text_model.*_proj")
