"""Real servers for tests. Start them with `kvrelay.bench.cluster.Cluster`, and talk to them with these."""

from contextlib import contextmanager

import openai
import psutil

from tests.support.settings import waiting_settings
from tests.support.waiting import eventually

MODEL_NAME = "test-model"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def start_server(cluster, model, *flags, name="the server", **settings):
    """A float32 CPU server with a small cache, unless `settings` say otherwise. Call `wait_ready()` before using it."""
    defaults = {"dtype": "float32", "device": "cpu", "kv_cache_config": {"max_tokens": 16384}}
    return cluster.serve(
        name, waiting_settings(model, **defaults | settings), "--served-model-name", MODEL_NAME, *flags
    )


def sdk(server, api_key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=api_key, max_retries=0, timeout=120)


def complete(server, prompt, max_tokens=8, *, stream=False, headers=None, **fields):
    """A greedy completion that ignores EOS and returns its token ids. `fields` go into the body as they are."""
    return sdk(server).completions.create(
        model=MODEL_NAME,
        prompt=prompt,
        max_tokens=max_tokens,
        stream=stream,
        extra_body={"temperature": 0, "ignore_eos": True, "return_token_ids": True, **fields},
        extra_headers=headers,
    )


def chat(server, messages=QUESTION, **fields):
    return sdk(server).chat.completions.create(model=MODEL_NAME, messages=messages, **{"temperature": 0} | fields)


def token_ids(reply):
    return reply.choices[0].token_ids


def cached(reply):
    """The sources that gave any tokens, as in `{"pool": 96}`."""
    details = reply.usage.prompt_tokens_details
    assert sum(details.cached_tokens_by_source.values()) == details.cached_tokens
    return {source: count for source, count in details.cached_tokens_by_source.items() if count}


def engine_process(server):
    """Waits until the server has started it."""

    def find():
        children = psutil.Process(server.process.popen.pid).children()
        return next((child for child in children if "kvrelay.engine.runtime.engine_process" in child.cmdline()), None)

    return eventually(find)


@contextmanager
def paused(process):
    """So that a reply is sure to be running still, however fast the machine."""
    process.suspend()
    try:
        yield
    finally:
        process.resume()
