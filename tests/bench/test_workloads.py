"""What the workloads send, as mock servers see it."""

from dataclasses import replace

import pytest

from kvrelay.bench.client import ServerClient
from kvrelay.bench.load.driver import Call, Driver, FixedCalls, distinct_calls
from kvrelay.bench.load.multiturn import Conversations, Multiturn
from kvrelay.bench.load.trace import Replay, trace_calls
from kvrelay.bench.prompts import Prompts
from kvrelay.bench.trace_file import TraceRow
from kvrelay.errors import KvRelayError

LOAD = Multiturn(
    conversations=4,
    first_tokens=10,
    turns=3,
    input_tokens=5,
    output_tokens=2,
    concurrency=1,
    order="round-robin",
    servers=2,
)
REPLAY = Replay(limit=None, tokens_per_id=32, max_output_tokens=4, rate_scale=None, concurrency=1, servers=2)


def drive(servers, make_workload, concurrency=1, seed=0):
    prompts = Prompts(1000, seed)
    return Driver([ServerClient(server.url) for server in servers], prompts, concurrency).run(make_workload(prompts))


def test_distinct_prompts_follow_the_seed_and_each_run_has_its_own_salt(mock_server):
    servers = [mock_server() for _ in range(3)]
    for server, seed in zip(servers, (0, 0, 1), strict=True):
        drive([server], lambda prompts: distinct_calls(prompts, "test", 5, 8, 3), seed=seed)
    first, again, other = ([tuple(body["prompt"]) for body in server.bodies] for server in servers)
    assert first == again
    assert len({*first, *other}) == 10
    assert len({body["cache_salt"] for server in servers for body in server.bodies}) == 3
    assert all(body["ignore_eos"] for body in servers[0].bodies)


@pytest.mark.parametrize("order", ["round-robin", "random"])
@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_turn_extends_the_real_reply_and_goes_to_the_next_server(mock_server, order, concurrency):
    servers = [mock_server(), mock_server()]
    drive(servers, lambda prompts: Conversations(replace(LOAD, order=order), prompts), concurrency)
    for number in range(LOAD.conversations):
        turns = [
            (body["prompt"], place)
            for place, server in enumerate(servers)
            for body in server.bodies
            if body["conversation_params"] == {"conversation_id": f"c{number}"}
        ]
        prompts, places = zip(*sorted(turns), strict=True)
        assert [len(prompt) for prompt in prompts] == [10, 17, 24, LOAD.final_tokens - 2]
        assert [prompt[:-5] for prompt in prompts[1:]] == [[*prompt, 7, 7] for prompt in prompts[:-1]]
        assert places in ((0, 1, 0, 1), (1, 0, 1, 0))


def test_sticky_conversations_go_on_from_their_earlier_turns(mock_server):
    before, after = [mock_server(), mock_server()], [mock_server(), mock_server()]
    earlier = drive(before, lambda prompts: Conversations(replace(LOAD, turns=1), prompts, "sticky"))
    drive(after, lambda prompts: Conversations(LOAD, prompts, "sticky", earlier))
    for old, new, names in zip(before, after, (["c0", "c2"], ["c1", "c3"]), strict=True):
        assert [body["conversation_params"]["conversation_id"] for body in old.bodies + new.bodies] == names * 4
        assert [body["prompt"][:17] for body in new.bodies] == [body["prompt"] for body in old.bodies[2:]] * 2


def test_the_order_of_turns(mock_server):
    def speakers(order, seed):
        exchanges = drive(
            [mock_server()], lambda prompts: Conversations(replace(LOAD, order=order), prompts), seed=seed
        )
        return [each.call.conversation for each in exchanges]

    assert speakers("round-robin", 0) == [0, 1, 2, 3] * 4
    assert speakers("random", 0) == speakers("random", 0) != speakers("random", 1)


@pytest.mark.parametrize(
    ("fault", "message"), [({"status": 503}, "answered 503"), ({"tokens_short": 1}, "was asked for 3 tokens after 8")]
)
def test_one_failed_request_ends_the_run(mock_server, fault, message):
    with pytest.raises(KvRelayError, match=message):
        drive([mock_server(), mock_server(**fault)], lambda prompts: distinct_calls(prompts, "test", 20, 8, 3), 2)


def test_a_url_without_a_scheme_is_explained():
    with pytest.raises(KvRelayError, match="http://HOST:PORT"):
        ServerClient("127.0.0.1").metrics()


def test_a_trace_is_scaled_and_equal_ids_give_equal_tokens():
    rows = [TraceRow(0, 1024 + 100, 500, (0, 1, 2)), TraceRow(0, 1024, 0, (0, 3))]
    first, second = trace_calls(rows, REPLAY, Prompts(1000, 0))
    assert [(call.prompt_tokens, call.max_tokens, call.server) for call in (first, second)] == [(71, 4, 0), (64, 1, 1)]
    assert first.prompt[:32].tolist() == second.prompt[:32].tolist()
    assert first.prompt[32:64].tolist() != second.prompt[32:64].tolist()


def test_a_paced_trace_is_sent_in_order_and_never_early(mock_server):
    rows = [TraceRow(timestamp, 512, 1, (number,)) for number, timestamp in enumerate((1500, 1000, 2000))]
    paced = replace(REPLAY, rate_scale=10)
    exchanges = drive([mock_server()], lambda prompts: FixedCalls(trace_calls(rows, paced, prompts)))
    assert [each.call.due_s for each in exchanges] == [0, 0.05, 0.1]
    assert all(each.late_s >= 0 for each in exchanges)


def test_a_chat_may_end_before_its_limit(mock_server):
    server = mock_server(tokens_short=2)
    (exchange,) = drive(
        [server], lambda prompts: FixedCalls([Call((prompts.tokens(4, "chat"),), 5, may_end_early=True)])
    )
    assert (exchange.output_tokens, server.bodies[0]["ignore_eos"]) == (3, False)
