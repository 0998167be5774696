"""A grammar compiles beside the steps, and only its own request waits for it."""

import threading

import pytest

from kvrelay.core.tickets import SECRET_VARIABLE
from kvrelay.engine.sampling import grammars
from kvrelay.frontend.text.tokenizer import load_tokenizer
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


def test_requests_that_wait_for_a_grammar_are_part_of_the_queue(agent_model, start_engine, compiles):
    engine = start_engine(agent_model, max_queued_requests=2)
    answers = [engine.submit([5], grammar='start: "queued"') for _ in range(3)]
    engine.step()
    assert [answer.failure and answer.failure.kind for answer in answers] == [None, None, "overloaded"]
    assert engine.metric("requests_waiting") == 2


@pytest.mark.mooncake
def test_cancelling_one_releases_its_hand_off(agent_model, start_engine, compiles, monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, "0123456789abcdef")
    settings = {"cache_transceiver_config": {"kv_transfer_timeout_ms": 600_000}}
    context, generation = (start_engine(agent_model, **settings) for _ in range(2))
    context.finish(prefill := context.submit([5] * 40, hands_off=True))
    assert context.metric("handoffs_held") == 1

    generation.engine.abort(generation.submit([5] * 40, ticket=prefill.ticket, grammar='start: "never"').id)
    generation.drain()
    context.drain()

    assert (context.metric("handoffs_held"), context.metric("handoffs_expired_total")) == (0, 0)


def test_more_grammars_at_once_than_are_kept(engine, agent_model):
    answers = [engine.submit([5], grammar=f'start: "{number}"') for number in range(80)]
    engine.drain()
    decode = load_tokenizer(agent_model).decode
    assert [decode(answer.tokens) for answer in answers] == list(map(str, range(80)))


@pytest.mark.parametrize(("quick_seconds", "num_compiles"), [(60, 3), (0, 1)])
def test_a_quick_grammar_is_compiled_again_for_a_crowd(
    quick_seconds, num_compiles, engine, agent_model, compiles, monkeypatch
):
    """Copies of one compilation share a lock, so their masks would be filled one after another."""
    monkeypatch.setattr(grammars, "_QUICK_SECONDS", quick_seconds)
    texts = [f"a crowd of {num_compiles}"] * 12 + [f"{num_compiles} alone", f"{num_compiles} apart"]
    answers = [engine.submit([5], 30, grammar=f'start: "{text}"') for text in texts]
    compiles.may_end.set()
    engine.drain()
    assert [load_tokenizer(agent_model).decode(answer.tokens) for answer in answers] == texts
    assert len(compiles.threads) == num_compiles + 2
