"""Real engines, and Mooncake's real transfer engine between them."""

import base64
import ctypes
import socket
from itertools import count

import msgspec
import pytest

from kvrelay.core.request import CachedTokens
from kvrelay.core.tickets import SECRET_VARIABLE, SIGNATURE_BYTES, Claim, Endpoint, Signer, TicketIssuer
from kvrelay.errors import ConfigError
from tests.support.engines import BLOCK, whole_blocks
from tests.support.models import WINDOW, random_prompt, reference_tokens

pytestmark = pytest.mark.mooncake


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, "0123456789abcdef")


@pytest.fixture
def start(start_engine):
    return lambda model, timeout_ms=60000, **settings: start_engine(
        model, cache_transceiver_config={"kv_transfer_timeout_ms": timeout_ms}, **settings
    )


def prefill(context, prompt, **options):
    answer = context.submit(prompt, hands_off=True, **options)
    context.finish(answer)
    return answer


def hand_off(context, generation, prompt, **options):
    answer = generation.generate(prompt, ticket=prefill(context, prompt, **options).ticket, **options)
    context.drain()
    assert context.metric("pages_in_use") == generation.metric("pages_in_use") == 0
    return answer


@pytest.mark.parametrize("reuses", [True, False])
def test_the_generation_server_computes_only_the_last_block(reuses, llama, start):
    context, generation = (start(llama, cache={"enable_block_reuse": reuses}) for _ in range(2))
    for length in (1, BLOCK, BLOCK + 1, 80 * BLOCK):
        prompt, before = random_prompt(length, seed=length), generation.metric("prompt_tokens_computed_total")
        answer = hand_off(context, generation, prompt)

        assert (answer.tokens, answer.cached) == (reference_tokens(llama, prompt), CachedTokens())
        assert generation.metric("prompt_tokens_computed_total") - before == length - whole_blocks(prompt)
    assert generation.metric("handoff_failures_total") == context.metric("handoffs_expired_total") == 0


def test_only_pages_in_the_window_and_not_already_there_are_sent(gemma, start):
    context, generation = start(gemma, max_num_tokens=40), start(gemma)
    first = random_prompt(12 * BLOCK)
    second = first + random_prompt(2 * BLOCK + 1, seed=1)

    assert hand_off(context, generation, first, max_tokens=1).tokens == reference_tokens(gemma, first, 1)
    assert context.metric("handoff_pages_sent_total") == (sent := 11 + 2 * WINDOW // BLOCK)
    answer = hand_off(context, generation, second)

    assert (answer.tokens, answer.cached) == (reference_tokens(gemma, second), CachedTokens(device=12 * BLOCK))
    assert (
        context.metric("handoff_pages_sent_total") == generation.metric("handoff_pages_received_total") == sent + 2 * 3
    )


def test_the_context_server_computes_through_the_pool(llama, start, tmp_path):
    settings, prompt = (
        {"pool": tmp_path, "kv_connector_config": {"folder_store": {"namespace": "n"}}},
        random_prompt(100),
    )
    first, second, generation = start(llama, **settings), start(llama, **settings), start(llama)
    hand_off(first, generation, prompt)
    generation.engine.reset_cache()

    computed = prefill(second, prompt)
    answer = generation.generate(prompt, ticket=computed.ticket)

    assert (computed.cached, answer.cached) == (CachedTokens(pool=96), CachedTokens())
    assert answer.tokens == reference_tokens(llama, prompt) and computed.tokens == answer.tokens[:1]
    assert generation.metric("handoff_pages_received_total") == 12


def test_the_two_sides_may_differ_in_tensor_parallel_size(gemma, start, tmp_path):
    two, one = start(gemma, tensor_parallel_size=2, pool=tmp_path), start(gemma)
    for seed, (context, generation) in enumerate([(two, one), (one, two)]):
        prompt, before = random_prompt(150, seed), generation.metric("prompt_tokens_computed_total")
        assert hand_off(context, generation, prompt).tokens == reference_tokens(gemma, prompt)
        assert generation.metric("prompt_tokens_computed_total") - before == 6
        assert generation.metric("handoff_failures_total") == 0


def test_attention_dp_owners_send_and_receive(llama, start):
    owners, one = start(llama, tensor_parallel_size=2, enable_attention_dp=True), start(llama)
    for seed, (context, generation) in enumerate([(owners, one)] * 2 + [(one, owners)] * 2):
        prompt = random_prompt(100, seed)
        assert hand_off(context, generation, prompt).tokens == reference_tokens(llama, prompt)
    for name in ("handoff_pages_sent_total", "handoff_pages_received_total"):
        assert (owners.own_metric(name), owners.metric(name)) == (6, 12)


def test_pages_that_nobody_collects_are_released_in_time(llama, start):
    context, generation, prompt = start(llama, timeout_ms=200), start(llama), random_prompt(100)
    ticket = prefill(context, prompt).ticket
    assert context.metric("pages_in_use") == 6

    context.drain()
    assert (context.metric("pages_in_use"), context.metric("handoffs_expired_total")) == (0, 1)
    assert generation.generate(prompt, ticket=ticket).tokens == reference_tokens(llama, prompt)
    assert generation.metric("handoff_failures_total") == 1


@pytest.mark.parametrize("stage", ["computing", "replying", "routing", "queued", "taking", "generating"])
def test_cancelling_at_any_stage_leaves_no_page_held(stage, llama, start):
    context, generation, prompt = start(llama, max_num_tokens=32), start(llama), random_prompt(100)
    computed = context.submit(prompt, hands_off=True)
    context.step() if stage == "computing" else context.finish(computed)
    assert context.metric("pages_in_use") > 0
    if stage in ("computing", "replying"):
        context.engine.abort(computed.id)
    elif stage == "routing":
        context.engine.release_handoff(computed.ticket)
    else:
        answer = generation.submit(prompt, max_tokens=1000, ticket=computed.ticket)
        generation.run_until(
            lambda: stage == "queued" or (answer.tokens if stage == "generating" else generation.metric("pages_in_use"))
        )
        generation.engine.abort(answer.id)
        generation.step()
        generation.drain()

    context.run_until(lambda: context.engine.is_idle, seconds=20)
    assert context.metric("pages_in_use") == generation.metric("pages_in_use") == 0
    assert context.metric("handoffs_expired_total") == 0


@pytest.mark.parametrize("fault", ["other salt", "other model", "damage", "gone midway"])
def test_a_hand_off_that_fails_costs_only_time(fault, llama, tiny_model, start, monkeypatch):
    context, prompt = start(tiny_model("qwen2") if fault == "other model" else llama), random_prompt(200 * BLOCK)
    generation = start(llama)
    ticket, transport = prefill(context, prompt).ticket, generation.engine._handoff_worker._transport
    read, calls = transport.read, count(1)

    def faulty_read(peer, copies):
        result, call = read(peer, copies), next(calls)
        if fault == "damage" and call == 3:
            ctypes.memset(copies[0].local, 1, 4)
        if fault == "gone midway" and call == 1:
            monkeypatch.setattr("kvrelay.engine.handoff.receiver.BATCH_SECONDS", 0.3)  # its port stays open, and silent
            context.close()
        return result

    transport.read = faulty_read
    answer = generation.generate(prompt, ticket=ticket, cache_salt="s" if fault == "other salt" else None)

    assert (answer.tokens, answer.cached) == (reference_tokens(llama, prompt), CachedTokens())
    assert (generation.metric("handoff_failures_total"), generation.metric("pages_in_use")) == (1, 0)
    assert (generation.metric("handoff_pages_received_total") > 0) == (fault in ("damage", "gone midway"))


def test_a_forged_ticket_is_refused_and_nothing_is_dialled(llama, start, monkeypatch):
    context, generation, prompt = start(llama), start(llama), random_prompt(100)
    ticket = prefill(context, prompt).ticket
    claim, signature = Signer().claim(ticket), base64.urlsafe_b64decode(ticket)[:SIGNATURE_BYTES]
    with socket.create_server(("127.0.0.1", 0)) as bait:
        elsewhere = msgspec.msgpack.encode(Claim(claim.id, (bait.getsockname(),), claim.expires_at))
        monkeypatch.setenv(SECRET_VARIABLE, "another secret altogether")
        forgeries = [signature + elsewhere, Signer().seal(b"ticket 1", elsewhere), b""]
        for forged in [*(base64.urlsafe_b64encode(each).decode() for each in forgeries), "é", ticket[:-8]]:
            failure = generation.generate(prompt, ticket=forged).failure
            assert (failure.kind, failure.field) == ("invalid", "disaggregated_params")
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_a_client_cannot_ask_for_pages_with_its_ticket(llama, start):
    context = start(llama)
    claim = Signer().claim(prefill(context, random_prompt(100)).ticket)
    unsigned = bytes(SIGNATURE_BYTES) + msgspec.msgpack.encode([claim.id, []])
    for message in (len(unsigned).to_bytes(4, "little") + unsigned, b"GET / HTTP/1.1\r\n\r\n"):
        with socket.create_connection(claim.senders[0], timeout=10) as connection:
            connection.sendall(message)
            assert connection.recv(100) == b""
    context.step()
    assert context.metric("handoffs_held") == 1


def test_a_context_server_that_is_frozen_delays_no_other(llama, start):
    context, generation, prompt = start(llama), start(llama), random_prompt(100)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        office = TicketIssuer(Signer(), [Endpoint(*silent.getsockname())], 60)
        stuck = [generation.submit(random_prompt(100, seed), ticket=office.issue()) for seed in range(1, 7)]
        generation.finish(healthy := generation.submit(prompt, ticket=prefill(context, prompt).ticket))

        assert healthy.tokens == reference_tokens(llama, prompt)
        assert generation.metric("handoff_pages_received_total") == 6
        assert not any(answer.tokens for answer in stuck)
    generation.finish(*stuck)
    assert stuck[0].tokens == reference_tokens(llama, random_prompt(100, 1))


def test_a_ticket_serves_every_choice_that_came_with_it(llama, start):
    context, prompt = start(llama), random_prompt(100)
    generation, ticket = (
        start(llama, cache={"enable_block_reuse": False}, max_batch_size=1),
        prefill(context, prompt).ticket,
    )
    answers = generation.generate_all([prompt] * 3, ticket=ticket)
    context.drain()

    assert [answer.tokens for answer in answers] == [reference_tokens(llama, prompt)] * 3
    assert (generation.metric("prompt_tokens_computed_total"), context.metric("pages_in_use")) == (3 * 4, 0)


def test_a_request_is_admitted_only_if_all_can_finish(llama, start):
    context, generation = start(llama), start(llama, cache={"max_tokens": 256})
    prompts = [random_prompt(50, seed) for seed in range(4)]
    answers = [generation.submit(each, max_tokens=70, ticket=prefill(context, each).ticket) for each in prompts]
    generation.run_until(lambda: any(answer.tokens for answer in answers))
    assert (generation.metric("requests_running"), generation.metric("requests_waiting")) == (2, 2)

    generation.finish(*answers)
    assert [answer.tokens for answer in answers] == [reference_tokens(llama, prompt, 70) for prompt in prompts]
    assert (generation.metric("preemptions_total"), generation.metric("prompt_tokens_computed_total")) == (0, 4 * 2)


def test_a_context_server_that_is_full_of_held_pages_waits_for_them(llama, start):
    context = start(llama, cache={"max_tokens": 128})
    first, second = prefill(context, random_prompt(100)), context.submit(random_prompt(100, seed=1), hands_off=True)
    for _ in range(20):
        context.step()
    assert not second.is_done

    context.engine.release_handoff(first.ticket)
    context.run_until(lambda: second.ticket)


def test_what_is_missing_is_named(llama, start, start_engine, monkeypatch):
    assert "no cache_transceiver_config" in start_engine(llama).generate([1], hands_off=True).failure.message
    monkeypatch.delenv(SECRET_VARIABLE)
    with pytest.raises(ConfigError, match=SECRET_VARIABLE):
        start(llama)
