"""Tokens to text, with no engine."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from kvrelay.checkpoint.files import resolve_model
from kvrelay.errors import ConfigError, RequestError
from kvrelay.frontend.text.chat import Chat
from kvrelay.frontend.text.detokenizer import MAX_PENDING_TOKENS, Detokenizer, StopStrings
from kvrelay.frontend.text.tokenizer import load_tokenizer
from tests.support.models import SMOL
from tests.support.templates import HERMES, save_tokenizer

UNK, HELLO, WORLD = 256, 257, 258


@pytest.fixture(scope="module")
def byte_level():
    return load_tokenizer(resolve_model(SMOL, weights=False))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Decodes as Llama 2's does. Tokens 0 to 255 are bytes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "<unk>", "▁hello", "▁world"]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    folder = tmp_path_factory.mktemp("sentencepiece")
    PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>").save_pretrained(folder)
    return load_tokenizer(folder)


def pieces_of(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer.decode, prompt)
    return [*map(detokenizer.add, tokens), detokenizer.pending_text()]


@given(text=st.text(st.characters(min_codepoint=32, codec="utf-8", exclude_characters="\ufffd")))
def test_pieces_join_to_the_text_and_never_split_a_character(byte_level, text):
    tokens = byte_level.encode(text, add_special_tokens=False)
    prompt = byte_level.encode("Say 🦀", add_special_tokens=False)
    assert "".join(pieces_of(byte_level, prompt, tokens)) == byte_level.decode(tokens)


def test_token_bytes_join_to_the_text(byte_level, sentencepiece):
    tokens = byte_level.encode("a 🦀 né 語", add_special_tokens=False)
    assert b"".join(map(byte_level.token_bytes, tokens)).decode() == "a 🦀 né 語"
    assert b"".join(map(sentencepiece.token_bytes, [HELLO, *"é".encode()])).decode() == " helloé"


def test_a_byte_level_token_is_not_read_as_sentencepiece(tmp_path):
    backend = Tokenizer(models.BPE({"<0x41>": 0, "<end▁of▁turn>": 1, "Ġa": 2}, []))
    backend.decoder = decoders.Sequence([decoders.ByteLevel()])
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    assert b"".join(map(load_tokenizer(tmp_path).token_bytes, range(3))).decode() == backend.decode([0, 1, 2])


def test_spaces_survive_the_prompts_end_and_special_tokens(sentencepiece):
    assert "".join(pieces_of(sentencepiece, [HELLO], [WORLD, UNK, WORLD])) == " world world"


def test_a_context_that_starts_inside_a_character_spoils_nothing(sentencepiece):
    assert pieces_of(sentencepiece, list("語語".encode()), "語".encode()) == ["", "", "語", ""]


def test_bytes_that_never_form_a_character_are_let_through(sentencepiece):
    assert pieces_of(sentencepiece, [HELLO], [0xFF] * MAX_PENDING_TOKENS)[-2] == "\ufffd" * MAX_PENDING_TOKENS


def test_code_that_comes_with_a_tokenizer_is_never_run(tmp_path):
    folder = save_tokenizer(tmp_path, HERMES)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert load_tokenizer(folder).encode("hi", add_special_tokens=False)

    (folder / "tokenizer.json").rename(folder / "vocab.json")
    with pytest.raises(ConfigError, match="custom code"):
        load_tokenizer(folder)
    assert not (tmp_path / "ran").exists()


def test_a_model_with_no_chat_template_says_so(sentencepiece):
    with pytest.raises(RequestError, match="no chat template"):
        sentencepiece.render_chat(Chat([{"role": "user", "content": "hi"}]))


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_no_part_of_a_stop_string_is_shown(pieces, stops):
    matcher, seen, shown = StopStrings(stops), "", ""
    for piece in pieces:
        seen += piece
        shown += matcher.feed(piece)
        starts = [seen.index(stop) for stop in stops if stop in seen]
        assert bool(matcher.found) == bool(starts)
        if starts:
            assert shown == seen[: min(starts)]
            assert seen.startswith(shown + matcher.found)
            return
    assert shown + matcher.held == seen


def test_a_stop_string_that_came_too_early_does_not_count_later():
    matcher = StopStrings(["ab"])
    assert matcher.feed("xab", may_stop=False) + matcher.feed("c") == "xabc"
    assert not matcher.found
