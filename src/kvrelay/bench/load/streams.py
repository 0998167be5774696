"""Streams that keep running beside a workload, to show how much it holds them up."""

import threading
import time
from contextlib import closing
from itertools import count

from kvrelay.bench.client import REPLY_TIMEOUT_S, ServerClient, TimedReply
from kvrelay.bench.load.figures import StreamGaps
from kvrelay.bench.prompts import Prompts
from kvrelay.errors import KvRelayError

PROMPT_TOKENS = 16
_SETTLING_TOKENS = 8


class Streams:
    """A context manager, entered once all are under way. A stream that ends is followed by another."""

    def __init__(self, server: ServerClient, prompts: Prompts, num_streams: int, max_tokens: int) -> None:
        self._server, self._prompts, self._max_tokens = server, prompts, max_tokens
        # Daemons, so that a failure or Ctrl-C does not wait for their next tokens.
        self._threads = [threading.Thread(target=self._run, args=(n,), daemon=True) for n in range(num_streams)]
        self._settled, self._stopped = threading.Semaphore(0), threading.Event()
        self._replies: list[TimedReply] = []
        self._failure: KvRelayError | None = None
        self._began = self._ended = 0.0

    @property
    def gaps(self) -> StreamGaps:
        return StreamGaps.of(self._replies, self._began, self._ended)

    def __enter__(self) -> None:
        for thread in self._threads:
            thread.start()
        if not all(self._settled.acquire(timeout=REPLY_TIMEOUT_S) for _ in self._threads) or self._failure:
            self._stopped.set()
            raise self._failure or KvRelayError(f"the streams were not under way within {REPLY_TIMEOUT_S} s")
        self._began = time.perf_counter()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._ended = time.perf_counter()
        self._stopped.set()
        if error is None:
            for thread in self._threads:
                thread.join(REPLY_TIMEOUT_S)
            if self._failure:
                raise self._failure

    def _run(self, number: int) -> None:
        try:
            self._follow(number)
        except KvRelayError as error:
            self._failure = error
            self._settled.release()

    def _follow(self, number: int) -> None:
        tokens = count(1)
        for turn in count():
            prompt = self._prompts.tokens(PROMPT_TOKENS, "stream", number, turn)
            fields = self._prompts.fields(self._server, prompt, self._max_tokens)
            self._replies.append(reply := TimedReply())
            with closing(self._server.follow(reply, **fields)) as chunks:
                for _ in chunks:
                    if next(tokens) == _SETTLING_TOKENS:
                        self._settled.release()
                    if self._stopped.is_set():
                        return
            if not reply.chunk_times_s:
                raise KvRelayError(f"{self._server.url} sent a stream with no tokens")
