"""Sizes as people write them."""

import logging

import pytest

from kvrelay.system.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [(4096, 4096), ("4096", 4096), ("512MiB", 512 << 20), ("1.5 gib", 3 << 29), ("16GB", 16 * 10**9), ("2Ki", 2048)],
)
def test_sizes(text, size):
    assert parse_size(text) == size
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.01)


@pytest.mark.parametrize("text", ["", "-1", "1,5GiB", "lots", True, "5 GiBs"])
def test_what_is_not_a_size(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(text)


def test_a_decimal_size_is_logged_as_resolved(caplog):
    with caplog.at_level(logging.INFO, "kvrelay"):
        parse_size("16GB")
    assert "16000000000 bytes (14.9GiB)" in caplog.text
