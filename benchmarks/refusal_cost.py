"""Time how soon bodies far past each limit are refused, and show what memory they leave."""

import json
import time
from collections import defaultdict
from pathlib import Path

import httpx
import psutil

from kvrelay.bench.cluster import Cluster
from kvrelay.core.retention import MAX_RANGES
from kvrelay.core.sampling import MAX_LOGPROBS, MAX_STOP_STRING_CHARS, MAX_STOP_STRINGS, MAX_TOKEN_LIST
from kvrelay.frontend.choices import MAX_N
from kvrelay.frontend.formats.grammars import MAX_GBNF_CHARS, MAX_GRAMMAR_CHARS
from kvrelay.frontend.frontend import MAX_LABEL_CHARS
from kvrelay.frontend.text.prompts import MAX_CHARS_PER_TOKEN
from kvrelay.server.fields import MAX_TICKET_CHARS
from kvrelay.server.openai.body import MAX_CHOICES
from kvrelay.server.openai.chat_body import MAX_MESSAGES, MAX_PARTS, MAX_PARTS_AND_CALLS, MAX_TOOLS
from kvrelay.server.openai.tokenizing import MAX_CONTEXTS
from kvrelay.system.sizes import MIB
from kvrelay.web.request import MAX_BODY_BYTES, MAX_BRACKETS
from tests.support.models import SMOL

ROUNDS = 10
TIMES = 10
MAX_NESTING = 200
PIECE_BYTES = 64 * 1024
USER, PART = {"role": "user", "content": "a"}, {"type": "text", "text": "a"}


def completion(**fields):
    return "/v1/completions", json.dumps({"prompt": "a", **fields}, separators=(",", ":")).encode()


def chat(**fields):
    return "/v1/chat/completions", json.dumps({"messages": [USER], **fields}).encode()


def detokenize(count):
    return "/detokenize", b'{"tokens":[' + b"3," * count + b"3]}"


def bodies(context):
    """(route, body), by the limit that it is past."""
    many_parts = [{"role": "user", "content": [PART] * MAX_PARTS}] * (TIMES * MAX_PARTS_AND_CALLS // MAX_PARTS)
    return {
        "body size": ("/v1/completions", b" " * TIMES * MAX_BODY_BYTES),
        "brackets": completion(extra=[[]] * TIMES * MAX_BRACKETS),
        "nesting": ("/v1/completions", b'{"extra":' + b"[" * TIMES * MAX_NESTING + b"]" * TIMES * MAX_NESTING + b"}"),
        "prompt, as ids": completion(prompt=[3] * TIMES * context),
        "prompt, as words": completion(prompt=" a" * TIMES * context),
        "prompt, as characters": completion(prompt="a" * TIMES * MAX_CHARS_PER_TOKEN * context),
        "n": completion(n=TIMES * MAX_N),
        "choices": completion(prompt=["a"] * TIMES * MAX_CHOICES),
        "scores": completion(prompt=[3] * (context - 1), n=MAX_N, echo=True, logprobs=MAX_LOGPROBS, max_tokens=0),
        "messages": chat(messages=[USER] * TIMES * MAX_MESSAGES),
        "parts of one message": chat(messages=[{"role": "user", "content": [PART] * TIMES * MAX_PARTS}]),
        "parts in all": chat(messages=many_parts),
        "tools": chat(tools=[{"function": {"name": "f"}}] * TIMES * MAX_TOOLS),
        "schema": completion(guided_json={"enum": ["a"] * (TIMES * MAX_GRAMMAR_CHARS // len('"a", '))}),
        "GBNF": completion(guided_grammar='root ::= "' + "a" * TIMES * MAX_GBNF_CHARS + '"'),
        "/detokenize": detokenize(TIMES * MAX_CONTEXTS * context),
        "ticket": completion(disaggregated_params={"encoded_opaque_state": "a" * TIMES * MAX_TICKET_CHARS}),
        "stop strings": completion(stop=["a"] * TIMES * MAX_STOP_STRINGS),
        "a stop string": completion(stop="a" * TIMES * MAX_STOP_STRING_CHARS),
        "stop_token_ids": completion(stop_token_ids=[3] * TIMES * MAX_TOKEN_LIST),
        "logit_bias": completion(logit_bias=dict.fromkeys(range(TIMES * MAX_TOKEN_LIST), 1)),
        "logprobs": completion(logprobs=TIMES * MAX_LOGPROBS),
        "salt": completion(cache_salt="a" * TIMES * MAX_LABEL_CHARS),
        "retention": completion(kv_cache_retention={"token_range_retention_configs": [{}] * TIMES * MAX_RANGES}),
        "a whole body of ids": detokenize(MAX_BODY_BYTES // 2 - 10),
    }


def seconds_to_refuse(http, front, route, body):
    """(on the clock, of the HTTP process's processor time)"""
    # httpx would take seconds over a large body in one piece.
    pieces = (body[start : start + PIECE_BYTES] for start in range(0, len(body), PIECE_BYTES))
    began, busy = time.perf_counter(), sum(front.cpu_times()[:2])
    reply = http.post(route, content=pieces, headers={"content-length": str(len(body))})
    assert reply.status_code in (400, 413), f"{route} answered {reply.status_code}"
    return time.perf_counter() - began, sum(front.cpu_times()[:2]) - busy


def peak_mib(process):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) // 1024


def main(options, stack):
    seconds, resident = defaultdict(list), []
    with Cluster() as cluster:
        server = cluster.start_server("the server", SMOL, device="cpu").wait_ready()
        front, cases = psutil.Process(server.process.popen.pid), bodies(server.client.card["max_model_len"])
        at_start = front.memory_info().rss // MIB
        with httpx.Client(base_url=server.url, timeout=60) as http:
            for _ in range(ROUNDS):
                for name, case in cases.items():
                    seconds[name].append(seconds_to_refuse(http, front, *case))
                resident.append(front.memory_info().rss // MIB)
        peak = peak_mib(front)
    for name, times in seconds.items():
        clock, busy = map(max, zip(*times, strict=True))
        print(f"{name:24} at worst {clock:5.2f} s, and {busy:5.2f} s of processor time")
    print(f"The HTTP process, in MiB: {at_start} at the start, {resident} after each round, {peak} at its peak")
