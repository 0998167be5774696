import pytest

from kvrelay.web.errors import HttpError
from kvrelay.web.event_stream import EventReader

STREAM = b': note\r\ndata: {"a": 1}\r\n\r\nevent: b\ndata:2\n\ndata: [DONE]\n\ndata: late\n\n'


@pytest.mark.parametrize("size", [1, 7, len(STREAM)])
def test_events_are_the_same_wherever_the_stream_is_cut(size):
    reader = EventReader(len(STREAM))
    events = [event for start in range(0, len(STREAM), size) for event in reader.feed(STREAM[start : start + size])]
    assert (events, reader.is_done) == ([b'{"a": 1}', b"2"], True)


def test_an_event_that_never_ends_is_refused():
    reader = EventReader(8)
    assert (reader.feed(b"data: 1"), reader.is_done) == ([], False)
    with pytest.raises(HttpError, match="larger than"):
        reader.feed(b"23")
