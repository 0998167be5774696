"""A grammar compiles beside the steps, and only its own request waits for it."""

import threading

import pytest

from kvrelay.executor import grammars
from kvrelay.llm.tokenizer import load_tokenizer
from tests.support.engines import LocalEngine
from tests.support.models import reference_tokens


@pytest.fixture(scope="module")
def engine(agent_model):
    engine = LocalEngine(agent_model)
    yield engine
    engine.close()


@pytest.fixture
def compiles(monkeypatch):
    """Records the thread of each compile, and holds it until `may_end` is set."""

    class Compiles:
        threads, may_end = [], threading.Event()

    def held(*arguments, real=grammars.LLMatcher, **options):
        Compiles.threads.append(threading.current_thread())
        assert Compiles.may_end.wait(60)
        return real(*arguments, **options)

    monkeypatch.setattr(grammars, "LLMatcher", held)
    yield Compiles
    Compiles.may_end.set()


def test_others_are_served_while_a_grammar_compiles(engine, agent_model, compiles):
    kept, dropped = (engine.submit([5], grammar='start: "held back"') for _ in range(2))
    plain = engine.submit([5, 6, 7], max_tokens=1)
    engine.finish(plain)
    assert plain.tokens == reference_tokens(agent_model, [5, 6, 7], 1)
    assert not kept.tokens and not engine.engine.is_idle

    engine.engine.abort(dropped.id)
    compiles.may_end.set()
    engine.drain()
    assert (load_tokenizer(agent_model).decode(kept.tokens), dropped.tokens) == ("held back", [])
    assert len(compiles.threads) == 1 and threading.current_thread() not in compiles.threads


def test_more_grammars_at_once_than_are_kept(engine, agent_model):
    answers = [engine.submit([5], grammar=f'start: "{number}"') for number in range(80)]
    engine.drain()
    decode = load_tokenizer(agent_model).decode
    assert [decode(answer.tokens) for answer in answers] == list(map(str, range(80)))
