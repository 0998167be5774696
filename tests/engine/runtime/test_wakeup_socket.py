"""The pool wakes an engine that is waiting for it."""

import select
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe

from kvrelay.core.messages import Stop, Submit, decode_event, encode
from kvrelay.core.request import CachedTokens, Request
from kvrelay.core.sampling import SamplingParams
from kvrelay.engine.runtime import engine_process
from kvrelay.engine.runtime.engine_process import WakeupSocket
from tests.support.engines import LocalEngine
from tests.support.models import random_prompt, reference_tokens

LONG_SECONDS = 30


def first_token(connection):
    while connection.poll(LONG_SECONDS):
        if tokens := decode_event(connection.recv_bytes()).tokens:
            return tokens[0]
    raise TimeoutError("the engine slept on")


def test_a_hit_needs_no_polling(llama, start_engine, tmp_path, monkeypatch):
    prompt, wakeup, (ours, theirs) = random_prompt(100), WakeupSocket(), Pipe()
    start_engine(llama, pool=tmp_path).generate(prompt)
    monkeypatch.setattr(engine_process, "_BUSY_POLL_SECONDS", 2 * LONG_SECONDS)
    monkeypatch.setattr(engine_process, "DRAIN_SECONDS", 0)
    loop = engine_process.EngineLoop(LocalEngine(llama, pool=tmp_path, wake=wakeup.wake).engine, theirs, wakeup)

    with ThreadPoolExecutor() as threads:
        running = threads.submit(loop.run)
        ours.send_bytes(encode(Submit.of(Request(0, prompt, SamplingParams(max_tokens=1, temperature=0)))))
        try:
            token = first_token(ours)
        finally:
            ours.send_bytes(encode(Stop()))
        running.result()

    assert (token.token, token.cached) == (reference_tokens(llama, prompt)[0], CachedTokens(pool=96))


def test_wakeups_that_nobody_reads_never_block_and_can_be_cleared():
    wakeup = WakeupSocket()
    for _ in range(100_000):
        wakeup.wake()
    assert select.select([wakeup], [], [], 0)[0]
    for _ in range(100):
        wakeup.clear()
    assert not select.select([wakeup], [], [], 0)[0]
