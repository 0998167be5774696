import subprocess
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

from kvrelay.frontend.formats.grammars import regex_grammar


def test_a_grammar_that_many_requests_bring_at_once_is_tried_once(monkeypatch):
    monkeypatch.setattr(subprocess, "run", run := Mock(wraps=subprocess.run))
    with ThreadPoolExecutor(8) as threads:
        grammars = set(threads.map(regex_grammar, ["(together){1,8}"] * 8))
    assert len(grammars) == run.call_count == 1
