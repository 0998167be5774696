"""`python -m benchmarks`, whose modules use internals that no other test would notice them losing."""

from pathlib import Path

import pytest

import benchmarks
from benchmarks.__main__ import COMMANDS, MODULES, main


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr("kvrelay.cli.main.configure_logging", lambda: None)

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["benchmarks", *arguments])
        main()

    return run


@pytest.mark.parametrize("name", [*MODULES, *COMMANDS])
def test_each_imports_and_answers_help(run, capsys, name):
    with pytest.raises(SystemExit) as stop:
        run(name, "--help")
    assert stop.value.code == 0
    assert f" {name} [" in capsys.readouterr().out.splitlines()[0]


def test_with_no_name_it_lists_every_benchmark(run, capsys):
    run()
    listed = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith("  ")}
    here = {path.stem for path in Path(benchmarks.__file__).parent.glob("[a-z]*.py") if "def main(" in path.read_text()}
    assert listed == here | {"reuse", "throughput", "multiturn", "trace", "disaggregated", "speculation", "image"}


def test_an_unknown_name_is_an_error(run):
    with pytest.raises(SystemExit, match="no benchmark named 'sock'"):
        run("sock")
