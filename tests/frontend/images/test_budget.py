"""The images of all open requests share one limit."""

from unittest.mock import Mock, patch

import pytest

from kvrelay import SamplingParams
from kvrelay.config.settings import Settings
from kvrelay.core.request import Failure, Image, Token
from kvrelay.errors import EngineError, OverloadedError
from kvrelay.frontend.frontend import Extras, Frontend, Job
from tests.support.scripted import ScriptedEngine


@pytest.fixture
def frontend(tmp_path, monkeypatch):
    monkeypatch.setattr("kvrelay.frontend.images.budget.MAX_OPEN_IMAGE_BYTES", 10)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with patch("kvrelay.frontend.frontend.EngineClient", ScriptedEngine):
        frontend = Frontend(Settings(model=str(tmp_path)))
    frontend.engine.submit = Mock()
    return frontend


def start(frontend, *sizes):
    images = tuple(Image(0, 1, None, bytes(size)) for size in sizes)
    return frontend.start(Job([3], SamplingParams(), extras=Extras(images=images)), Mock())


@pytest.mark.parametrize("end", [Token(0, 3, finish_reason="stop"), Failure(0, "invalid", "no"), None])
def test_bytes_count_until_their_request_ends_or_is_cancelled(frontend, end):
    first = start(frontend, 3, 3)
    _, deliver = frontend.engine.submit.call_args.args
    deliver(Token(0, 3))
    start(frontend, 4)
    start(frontend)
    with pytest.raises(OverloadedError, match="10B of images"):
        start(frontend, 1)
    assert frontend.engine.submit.call_count == 3

    if end:
        deliver(end)
    else:
        first.cancel()
    start(frontend, 6)
    first.cancel()
    with pytest.raises(OverloadedError):
        start(frontend, 1)


def test_a_request_that_was_never_sent_holds_nothing(frontend):
    frontend.engine.submit.side_effect = [EngineError("stopped"), None]
    with pytest.raises(EngineError):
        start(frontend, 10)
    assert start(frontend, 10).request.images
