"""Grammars see the tokens that transformers does, whether or not tokenizer.json has them all."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from kvrelay.engine.sampling import vocabulary

END = {"content": "[end]", "special": True}


@pytest.mark.parametrize(
    ("name", "content", "is_whole"),
    [
        ("tokenizer_config.json", {"eos_token": "[end]", "pad_token": None, "add_bos_token": False}, True),
        ("tokenizer_config.json", {"added_tokens_decoder": {256: END}, "additional_special_tokens": ["[end]"]}, True),
        ("special_tokens_map.json", {"eos_token": {"content": "[end]"}}, True),
        ("tokenizer_config.json", {"added_tokens_decoder": {258: {"content": "[new]", "special": True}}}, False),
        ("tokenizer_config.json", {"added_tokens_decoder": {257: {"content": "[plain]", "special": True}}}, False),
        ("tokenizer_config.json", {"pad_token": "[new]"}, False),
        ("tokenizer_config.json", {"extra_special_tokens": {"image_token": "[new]"}}, False),
        ("special_tokens_map.json", {"additional_special_tokens": ["[new]"]}, False),
        ("added_tokens.json", {"[new]": 258}, False),
    ],
)
def test_tokens_equal_transformers(name, content, is_whole, tmp_path):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    stored = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    stored.pre_tokenizer, stored.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    stored.add_special_tokens(["[end]"])
    stored.add_tokens(["[plain]"])
    stored.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / name).write_text(json.dumps(content))
    expected = PreTrainedTokenizerFast.from_pretrained(tmp_path).backend_tokenizer

    tokenizer = vocabulary.read_vocabulary(tmp_path, 100, frozenset([256]))

    assert tokenizer.vocab_size == expected.get_vocab_size()
    for index, token in expected.get_added_tokens_decoder().items():
        assert tokenizer.is_special_token(index) == token.special
    assert (vocabulary._as_stored(tmp_path) is not None) == is_whole
