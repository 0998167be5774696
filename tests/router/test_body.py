"""Token ids are passed on unparsed, and must mean to the router what they mean to `json`."""

import asyncio
import json

import pytest
from starlette.requests import Request

from kvrelay.errors import RequestError
from kvrelay.router.body import TokenIds
from kvrelay.router.call import Call
from kvrelay.router.prompt import read_prompt
from kvrelay.web.errors import HttpError
from kvrelay.web.request import MAX_BODY_BYTES

IDS = list(range(5, 1500, 7))


def read(*pieces, last="http.request"):
    messages = [{"type": "http.request", "body": piece, "more_body": True} for piece in pieces] + [{"type": last}]

    async def receive():
        return messages.pop(0)

    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": [], "query_string": b""}
    return asyncio.run(Call.read(Request(scope, receive)))


@pytest.mark.parametrize("style", [{}, {"separators": (",", ":")}, {"indent": "\t"}])
@pytest.mark.parametrize(
    ("body", "is_unparsed"),
    [
        ({"model": "m", "prompt": IDS, "stop": ["]"]}, True),
        ({"prompt": [IDS, [1]]}, False),
        ({"prompt": [1, "]", 2]}, False),
        ({"prompt": []}, False),
        ({"other": {"prompt": IDS}, "prompt": [7]}, False),
        ({"other": {"prompt": IDS}}, False),
        ({'a"prompt': IDS, "prompt": "text"}, False),
        ({"prompt": json.dumps({"prompt": IDS})}, False),
    ],
)
def test_a_body_is_the_same_to_the_policy_and_to_the_server(body, is_unparsed, style):
    raw = json.dumps(body, **style).encode()
    call = read(raw[:9], raw[9:])
    assert isinstance(call.fields.get("prompt"), TokenIds) == is_unparsed
    assert (call.prompt, call.encoded_body()) == (read_prompt(body, None), raw)
    assert json.loads(call.changed(added=1).encoded_body()) == body | {"added": 1}


def test_ids_are_counted_exactly_and_the_last_of_two_prompts_counts():
    assert read(json.dumps({"prompt": IDS}).encode()).prompt.tokens == len(IDS)
    assert read(b'{"prompt": [1, 2], "prompt": [3]}').fields == {"prompt": [3]}


def test_a_body_that_is_broken_cut_off_or_too_long_is_refused():
    with pytest.raises(RequestError, match="column 25"):
        read(b'{"prompt": [1, 2], "a": ?}')
    with pytest.raises(HttpError, match="did not arrive"):
        read(b'{"prompt": [1, 2]}', last="http.disconnect")
    with pytest.raises(HttpError, match="larger than"):
        read(b'{"prompt": [', b"1," * (MAX_BODY_BYTES // 2), b"1]}")
