"""docs/settings.md against the settings that exist."""

import re
from pathlib import Path
from typing import get_args

from kvrelay.config.settings import Settings
from kvrelay.system.section import Section

MANUAL = Path(__file__).parents[2] / "docs/settings.md"


def keys_of(section, name=None):
    """(the section's name, or None at the top level; the key; whether it is a section itself)"""
    for key, field in section.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        inner = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)
        yield name, key, inner is not None
        if inner:
            yield from keys_of(inner, key)


def quoted(text):
    return [word for span in re.findall(r"`([\w.]+)`", text) for word in span.split(".")]


def documented(sections):
    """(section, key) for each key in the first column of a table, by the sections that its heading names.

    A small section may instead have its keys in its own row.
    """
    text = re.sub(r"(?s)```.*?```", "", MANUAL.read_text())
    for heading, body in re.findall(r"(?ms)^#+ (.*?)$(.*?)(?=^#+ |\Z)", text):
        named = sections.intersection(quoted(heading)) or ({None} if "top level" in heading.lower() else set())
        for first, rest in re.findall(r"(?m)^\|(.*?)\|(.*)", body) if named else ():
            yield from ((section, key) for section in named for key in quoted(first))
            if len(small := sections.intersection(quoted(first))) == 1:
                yield from ((*small, key) for key in quoted(first + rest))


def test_every_setting_is_in_the_manual():
    keys = list(keys_of(Settings))
    sections = {key for _, key, is_section in keys if is_section}
    assert {(section, key) for section, key, is_section in keys if not is_section} - set(documented(sections)) == set()
