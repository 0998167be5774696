"""Our ranges admit what the engines' official releases pin, so that installing kvrelay there replaces nothing."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

# From each release's metadata. Where that gives a range, these are the versions that a new installation gets.
PINS = {
    "vLLM 0.33.0": {"torch": "2.14.0", "transformers": "5.20.0", "llguidance": "1.7.6", "fastapi": "0.136.3"},
    "SGLang 0.5.23": {"torch": "2.14.1", "transformers": "5.19.0", "llguidance": "1.9.1", "tokenizers": "0.23.2"},
}


@pytest.mark.parametrize("release", PINS)
def test_our_ranges_admit_the_pins_of(release):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    ranges = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    assert {name: version for name, version in PINS[release].items() if version not in ranges[name]} == {}
