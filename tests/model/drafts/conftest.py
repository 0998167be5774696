from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

from tests.model.drafts.references import PlainEagle3, TransformersMtp
from tests.support.drafts import eagle3, save_eagle3_head, save_mtp_model


@dataclass(frozen=True)
class Pair:
    """A model and its draft head."""

    model: Path
    head: Path
    config: dict
    reference: PlainEagle3 | TransformersMtp


@pytest.fixture(scope="session")
def pairs(tiny_model, tmp_path_factory):
    """Gives the pair for an architecture, trained once."""

    @cache
    def pair(model_type):
        folder = tmp_path_factory.mktemp("head")
        if model_type == "glm4_moe":
            return Pair(save_mtp_model(folder), folder, {"decoding_type": "MTP"}, TransformersMtp(folder))
        model = tiny_model(model_type)
        return Pair(model, save_eagle3_head(folder, model), eagle3(folder), PlainEagle3(model, folder))

    return pair


@pytest.fixture(params=["llama", "gemma3_text", "glm4_moe"])
def pair(request, pairs):
    """EAGLE-3 on a dense model and on a windowed one, and MTP."""
    return pairs(request.param)


@pytest.fixture
def dense(pairs):
    return pairs("llama")


@pytest.fixture
def mtp(pairs):
    return pairs("glm4_moe")
