"""The manual's links lead somewhere, and its settings examples are accepted."""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from kvrelay.config.load import load_settings

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *MANUAL]
ECHOED_YAML = re.compile(r"^echo '(.*)' > \S+\.yaml$", re.MULTILINE)


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens, seen = parse(page), Counter()
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            anchor = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def links(page):
    inline = (child for token in parse(page) for child in token.children or ())
    return [child.attrs.get("href") or child.attrs["src"] for child in inline if child.type in ("link_open", "image")]


def resolves(page, link):
    url = urlsplit(link)
    if url.scheme:
        return True
    target = page.parent / unquote(url.path) if url.path else page
    return target.exists() and (not url.fragment or unquote(url.fragment) in anchors(target))


def broken_links(page):
    return [link for link in links(page) if not resolves(page, link)]


def settings_examples(page):
    """Blocks of YAML, and the YAML files that shell examples write."""
    for token in parse(page):
        if token.type == "fence":
            for text in [token.content] if token.info == "yaml" else ECHOED_YAML.findall(token.content):
                yield pytest.param(text, id=f"{page.name}:{token.map[0] + 1}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    assert broken_links(page) == []


def test_broken_links_are_found(tmp_path):
    (tmp_path / "other.md").write_text("# The `a_b` key, again\n\n## Twice\n\n## Twice\n\n```sh\n# comment\n```\n")
    good = ["other.md", "other.md#the-a_b-key-again", "other.md#twice-1", "#here", "https://example.com/gone.md"]
    bad = ["gone.md", "other.md#here", "other.md#comment", "other.md#twice-2", "#twice"]
    page = tmp_path / "page.md"
    page.write_text("# Here\n\n| Link |\n|---|\n" + "".join(f"| [x]({to}) |\n" for to in good + bad) + "\n![x](a.png)")
    assert broken_links(page) == [*bad, "a.png"]


@pytest.mark.parametrize("text", [example for page in MANUAL for example in settings_examples(page)])
def test_every_settings_example_is_accepted_without_a_warning(text, tmp_path, caplog):
    config = tmp_path / "example.yaml"
    config.write_text(text, encoding="utf-8")
    assert load_settings("model", config) != load_settings("model")
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


def test_both_kinds_of_settings_example_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```yaml\na: 1\n```\n\n```sh\necho 'b: 2' > b.yaml\necho 'c' > c.txt\n```\n")
    assert [example.values for example in settings_examples(page)] == [("a: 1\n",), ("b: 2",)]


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_every_source_file_that_a_guide_names_exists(page):
    files = [str(path) for folder in ("src", "tests") for path in (ROOT / folder).rglob("*")]
    named = re.findall(r"`([\w/]+\.(?:py|c))`", (ROOT / page).read_text(encoding="utf-8"))
    assert named and [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def test_the_example_of_the_pool_as_a_library_runs():
    [example] = [token.content for token in parse(ROOT / "docs/pool-library.md") if token.info == "python"]
    names = {}
    exec(example, names)
    assert names["offer"].num_tokens == 16
