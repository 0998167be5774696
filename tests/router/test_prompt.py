import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.router.prefix_index import PrefixIndex
from kvrelay.router.prompt import IMAGE_TOKENS, MAX_TOKENS, Prompt, read_prompt

TEXT = "0123" * 128
MARK = {"cache_control": {"type": "ephemeral"}}


def shared(first, second, salts=(None, None)):
    """The tokens of the second body that are found once the first has been seen."""
    index, prompt = PrefixIndex(), read_prompt(second, salts[1])
    index.add(read_prompt(first, salts[0]))
    return prompt.lengths[index.match(prompt, len(prompt.keys))]


def ids(tokens):
    return read_prompt({"prompt": tokens}, None)


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"prompt": TEXT}, {"prompt": [TEXT + "more", "other"]}),
        ({"prompt": list(range(128))}, {"prompt": [list(range(200))]}),
        ({"messages": [user(TEXT)]}, {"temperature": 1, "messages": [user(TEXT), user("more")]}),
        ({"messages": [user([{"type": "text", "text": TEXT, **MARK}])]}, {"messages": [user(TEXT), user("more")]}),
        ({"system": TEXT, "messages": [user("one")]}, {"messages": [user("another")], "system": TEXT}),
        ({"input": TEXT}, {"input": "more", "stored_items": {"resp": [{"id": "a", **user([{"text": TEXT}])}]}}),
    ],
)
def test_a_later_turn_finds_the_earlier_one(first, second):
    assert shared(first, second) == 128


@pytest.mark.parametrize(
    "change",
    [{"model": "adapter"}, {"cache_salt": "t"}, {"lora_request": {"lora_name": "a"}}, {"tools": [{"name": "f"}]}],
)
def test_other_tenants_adapters_and_tools_share_nothing(change):
    body = {"model": "base", "messages": [user(TEXT)]}
    assert (shared(body, body | change), shared(body | change, body | change) >= 128) == (0, True)


@pytest.mark.parametrize("changed", [8, 17, 151_643])
def test_ids_are_shared_up_to_the_piece_in_which_one_differs(changed):
    tokens = [7] * 128
    assert shared({"prompt": tokens}, {"prompt": [*tokens[:70], changed, *tokens[71:]]}) == 64


def test_a_salt_is_the_same_in_a_header():
    body = {"prompt": TEXT}
    assert (shared(body, body | {"cache_salt": "t"}, ("t", None)), shared(body, body, ("t", "u"))) == (128, 0)


def test_an_image_counts_by_its_identity_and_not_by_its_bytes():
    cat, dog = ({"messages": [user([{"type": "image_url", "image_url": {"url": "a" * 10**5 + end}}])]} for end in "cd")
    assert (shared(cat, cat), shared(cat, dog)) == (IMAGE_TOKENS, 0)


def test_a_prompt_has_few_keys_however_long():
    assert len(ids([1] * 32768).keys) == 64
    huge = Prompt.of("x" * 8 * MAX_TOKENS)
    assert (huge.tokens, len(huge.keys)) == (MAX_TOKENS, 104)


NAMES = st.sampled_from(["prompt", "messages", "input", "tools", "model", "cache_salt", "type", "content"])
LEAVES = st.none() | st.integers() | st.floats() | st.text() | st.just("image")


@given(st.dictionaries(NAMES, st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(NAMES, inner))))
def test_any_body_is_read_since_refusing_is_for_the_server(body):
    prompt = read_prompt(body, None)
    assert len(prompt.lengths) == len(prompt.keys) + 1


def test_the_index_gives_up_the_end_of_its_oldest_prompt():
    index, old, new = PrefixIndex(), ids([1] * 128), ids([2] * 128)
    index.add(old)
    index.add(new)
    index.trim(100, 192)
    assert (index.match(old, 4), index.match(new, 4), index.tokens) == (2, 4, 192)
    index.trim(3, 192)
    assert (index.match(old, 4), index.match(new, 4), index.tokens) == (0, 3, 96)
