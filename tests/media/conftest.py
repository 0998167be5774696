import pytest

from kvrelay.llm.images import load_image_prompter
from tests.support.images import save_tiny_vlm


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    return save_tiny_vlm(tmp_path_factory.mktemp("vlm"))


@pytest.fixture(scope="session")
def prompter(vlm):
    return load_image_prompter(vlm, ())
