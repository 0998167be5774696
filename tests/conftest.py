from functools import cache

import pytest

from tests.support.models import save_tiny_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the folder of a tiny model of some architecture, made once."""

    @cache
    def folder(model_type="llama"):
        return save_tiny_model(tmp_path_factory.mktemp(model_type), model_type)

    return folder
