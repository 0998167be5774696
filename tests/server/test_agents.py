"""Real agent clients, with their default settings, run a tool loop through the router onto two real servers.

The router takes the servers in turn, so each turn finds the one before it only in the pool.
"""

import asyncio
from typing import NamedTuple

import agents
import anthropic
import httpx
import openai
import pydantic_ai
import pytest

from kvrelay.bench.cluster import Cluster
from kvrelay.system.sizes import MIB
from tests.support.models import random_prompt
from tests.support.servers import MODEL_NAME, QUESTION, complete, sdk, start_server
from tests.support.tool_user import ANSWER, NUM_CALLS, save_tool_user

BLOCK = 32
RUNNER = asyncio.Runner()
"""One event loop for all, since the frameworks keep their connections."""
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


class Used(NamedTuple):
    prompt: int
    cached: int
    reply: int


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    model = save_tool_user(tmp_path_factory.mktemp("tool_user"), "weather", {"city": "Bern"})
    with Cluster(environment={"OMP_NUM_THREADS": "1"}) as cluster:
        pool = cluster.start_pool("folder", 8 * MIB)
        servers = [start_server(cluster, model, name=name, **pool) for name in "AB"]
        ready = [server.wait_ready() for server in servers]
        yield cluster.start_router(ready, "--policy", "round-robin").wait_ready(), servers
        RUNNER.close()


@pytest.fixture
def weather(fleet, monkeypatch):
    """The tool. As a user would, it points the clients at the router through their variables."""
    router, servers = fleet
    variables = {"OPENAI_BASE_URL": f"{router.url}/v1", "ANTHROPIC_BASE_URL": router.url}
    for name, value in (variables | dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "none")).items():
        monkeypatch.setenv(name, value)
    agents.set_tracing_disabled(True)

    def weather(city: str) -> str:
        """Today's weather in a city."""
        for server in servers:
            server.client.wait_for_saves()
        return f"Sunny in {city}."

    return weather


def openai_chat(question, weather, stream):
    client, used = openai.OpenAI().chat.completions, []
    asked = {"model": MODEL_NAME, "tools": [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]}
    messages = [{"role": "user", "content": question}]
    while True:
        if stream:
            with client.stream(messages=messages, stream_options={"include_usage": True}, **asked) as events:
                reply = events.until_done().current_completion_snapshot
        else:
            reply = client.create(messages=messages, **asked)
        usage, message = reply.usage, reply.choices[0].message
        used.append(Used(usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens))
        if not message.tool_calls:
            return message.content, used
        messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": weather("Bern")}]


def openai_responses(question, weather, stream, *, is_chained=False):
    client, used = openai.OpenAI().responses, []
    asked = {"model": MODEL_NAME, "tools": [{"type": "function", "name": "weather", "parameters": CITY}]}
    asked["input"] = [{"role": "user", "content": question}]
    while True:
        if stream:
            with client.stream(**asked) as events:
                response = events.get_final_response()
        else:
            response = client.create(**asked)
        used.append(used_by_response(response.usage))
        if (call := response.output[-1]).type != "function_call":
            return response.output_text, used
        result = {"type": "function_call_output", "call_id": call.call_id, "output": weather("Bern")}
        if is_chained:
            asked |= {"previous_response_id": response.id, "input": [result]}
        else:
            asked["input"] += [*response.output, result]


def openai_chained_responses(question, weather, stream):
    return openai_responses(question, weather, stream, is_chained=True)


def used_by_response(usage):
    return Used(usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens)


def anthropic_tool_runner(question, weather, stream):
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model=MODEL_NAME,
        max_tokens=1024,
        tools=[anthropic.beta_tool(weather)],
        messages=[{"role": "user", "content": question}],
        stream=stream,
    )
    replies = [each.get_final_message() if stream else each for each in runner]
    counts = (
        (each.usage.input_tokens, each.usage.cache_read_input_tokens, each.usage.output_tokens) for each in replies
    )
    return replies[-1].content[-1].text, [Used(rest + cached, cached, reply) for rest, cached, reply in counts]


def openai_agents(question, weather, stream):
    agent = agents.Agent(
        name="Guide", instructions="Be brief.", model=MODEL_NAME, tools=[agents.function_tool(weather)]
    )

    async def run():
        if not stream:
            return await agents.Runner.run(agent, question)
        result = agents.Runner.run_streamed(agent, question)
        async for _ in result.stream_events():
            pass
        return result

    result = RUNNER.run(run())
    return result.final_output, [used_by_response(each.usage) for each in result.raw_responses]


def pydantic_ai_on(provider):
    def loop(question, weather, stream):
        agent = pydantic_ai.Agent(f"{provider}:{MODEL_NAME}", instructions="Be brief.", tools=[weather])

        async def run():
            if not stream:
                return (result := await agent.run(question)).output, result.all_messages()
            async with agent.run_stream(question) as result:
                return await result.get_output(), result.all_messages()

        answer, messages = RUNNER.run(run())
        usages = [each.usage for each in messages if each.kind == "response"]
        return answer, [Used(each.input_tokens, each.cache_read_tokens, each.output_tokens) for each in usages]

    loop.__name__ = f"pydantic_ai_on_{provider}"
    return loop


LOOPS = [openai_chat, openai_responses, openai_chained_responses, anthropic_tool_runner, openai_agents]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("loop", [*LOOPS, *map(pydantic_ai_on, ["openai", "anthropic"])])
def test_every_turn_hits_all_whole_blocks_of_the_one_before(fleet, weather, loop, stream):
    def counts(name):
        return [server.client.metrics()[name] for server in fleet[1]]

    before = counts("generation_tokens_total")
    answer, used = loop(f"{loop.__name__} {stream}: what is the weather in Bern?", weather, stream)

    assert (answer, len(used)) == (ANSWER, NUM_CALLS + 1)
    # A reply's last token is never computed.
    assert [turn.cached for turn in used[1:]] == [(t.prompt + t.reply - 1) // BLOCK * BLOCK for t in used[:-1]]
    assert all(now > then for now, then in zip(counts("generation_tokens_total"), before, strict=True))


def ask(server, path, words, **fields):
    """The details of the usage."""
    turn = [{"role": "user", "content": words}]
    body = {
        "/v1/messages": {"messages": turn, "max_tokens": 1},
        "/v1/responses": {"input": turn, "max_output_tokens": 1},
    }
    reply = httpx.post(server.url + path, json=body[path] | fields, timeout=120).raise_for_status().json()
    server.client.wait_for_saves()
    return reply["usage"]["input_tokens_details"]


def test_a_prefix_that_is_to_be_kept_outlasts_a_flood_of_the_pool(fleet):
    (a, b), story = fleet[1], " and so on" * 45
    requests = [
        ("/v1/messages", f"One{story}", {"cache_control": {"type": "ephemeral"}}),
        ("/v1/responses", f"Two{story}", {"prompt_cache_retention": "24h"}),
        ("/v1/messages", f"Three{story}", {}),
    ]
    for path, words, fields in requests:
        ask(a, path, words, **fields)
    for seed in range(5):
        complete(a, random_prompt(4000, seed), 1)
        a.client.wait_for_saves()

    assert [ask(b, path, words)["cached_tokens_by_source"]["pool"] for path, words, _ in requests] == [128, 128, 0]


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses"])
def test_a_short_hit_is_explained(fleet, path):
    server, fields = fleet[1][0], {"explain_cache": True, "prompt_cache_key": path, "cache_salt": path}
    ask(server, path, " a" * 100, **fields)
    details = ask(server, path, " a" * 70 + " b" * 30, **fields)
    assert (details["cached_tokens"], details["cache_miss"]["at_token"]) == (64, 3 + 70)


def test_a_responses_logprobs_are_those_of_the_chat(smol):
    client, asked = sdk(smol), {"model": MODEL_NAME, "temperature": 0, "top_logprobs": 2}
    chat = client.chat.completions.create(messages=QUESTION, max_tokens=5, logprobs=True, **asked).choices[0]
    [part] = client.responses.create(input=QUESTION, max_output_tokens=5, **asked).output[0].content
    assert (part.text, len(part.logprobs)) == (chat.message.content, 5)
    for ours, theirs in zip(part.logprobs, chat.logprobs.content, strict=True):
        assert [each.token for each in ours.top_logprobs] == [each.token for each in theirs.top_logprobs]
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-3)
