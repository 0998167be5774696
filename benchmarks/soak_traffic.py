"""The soak's clients. They hold conversations with whichever servers are up, and check every token."""

import random
import threading
from collections import Counter
from typing import NamedTuple

import httpx
import torch

from benchmarks.servers import abandon, complete, steer
from tests.support.models import VOCAB, reference_model

ANSWER_TOKENS = 10
MIN_MARGIN = 0.01
"""Between the two best logits. Float32 sums in another order differ by far less, so no right answer can flip."""
_DOCUMENT_TOKENS = (20, 64, 130, 250, 400, 600)
_CONVERSATIONS_PER_DOCUMENT = 4
_TURNS = 4
_CLIENTS = 4
_MEAN_PAUSE_SECONDS = 0.7
_STYLES = {"whole": 4, "streamed": 4, "dropped": 1, "abandoned": 1}
_STEERING = {"lookup": {}, "prefetch": {"compute": True}, "pin": {"ttl_seconds": 20}, "release": {}, "delete": {}}
_STEERING_CHANCE = 0.3
_MAX_PROBLEMS = 20


class Turn(NamedTuple):
    prompt: list
    answer: list


def make_corpus(model, rng):
    """Conversations whose answers transformers has given, and gave by a clear margin.

    Each is a list of turns. Several begin with one document, and each turn's prompt holds the turns before it.
    """
    documents = [_tokens(length, rng) for length in _DOCUMENT_TOKENS]
    return [_conversation(model, each, rng) for each in documents for _ in range(_CONVERSATIONS_PER_DOCUMENT)]


def _conversation(model, history, rng):
    turns = []
    while len(turns) < _TURNS:
        prompt = history + _tokens(rng.randrange(1, 50), rng)
        if answer := _clear_answer(model, prompt):
            turns.append(Turn(prompt, answer))
            history = prompt + answer
    return turns


def _clear_answer(model, prompt):
    ids = torch.tensor([prompt])
    output = reference_model(model).generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=ANSWER_TOKENS,
        do_sample=False,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best, second = torch.cat(output.logits).topk(2).values.T
    return output.sequences[0, len(prompt) :].tolist() if (best - second).min() > MIN_MARGIN else None


def _tokens(count, rng):
    return [rng.randrange(3, VOCAB) for _ in range(count)]


class Traffic:
    """A context manager."""

    def __init__(self, servers, corpus, rng):
        self._servers, self._corpus = servers, corpus
        self.counts, self.problems = Counter({"wrong answers": 0, "failed requests": 0}), []
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._threads = [
            threading.Thread(target=self._client, args=(random.Random(rng.random()),)) for _ in range(_CLIENTS)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _client(self, rng):
        try:
            while not self._stop.is_set():
                self._converse(rng)
        except Exception as error:  # a client that died quietly would make the run look clean
            self._problem("broken clients", repr(error))
            raise

    def _converse(self, rng):
        # A salt that is new makes new pages out of a known prompt, which keeps the pool full and evicting.
        new_salt = f"new-{rng.getrandbits(64)}"
        salt = rng.choice([None, None, "tenant", new_salt, new_salt])
        for index, turn in enumerate(rng.choice(self._corpus)):
            if self._stop.wait(rng.expovariate(1 / _MEAN_PAUSE_SECONDS)):
                return
            member, server = rng.choice([(each, server) for each in self._servers if (server := each.live)])
            involved = {each: each.live for each in self._servers} if member.kind == "router" else {member: server}
            try:
                self._ask(server, turn, salt, salt == new_salt and index == 0, rng)
                if rng.random() < _STEERING_CHANCE:
                    self._steer(server, turn, salt, rng)
            except httpx.HTTPError as error:
                if member.live is server and all(each.live is was for each, was in involved.items() if was):
                    self._problem("failed requests", f"{member.name}: {error!r}")
                else:
                    self._count("requests cut off by their server's death")

    def _ask(self, server, turn, salt, must_miss, rng):
        (style,) = rng.choices(list(_STYLES), _STYLES.values())
        self._count(f"requests, {style}")
        if style == "abandoned":
            abandon(server, turn.prompt, rng.uniform(0.001, 0.03), cache_salt=salt)
            return
        wanted = rng.randrange(1, ANSWER_TOKENS) if style == "dropped" else ANSWER_TOKENS
        options = {
            "stream": style != "whole",
            "hang_up": lambda reply: style == "dropped" and len(reply.tokens) >= wanted,
        }
        reply = complete(server, turn.prompt, ANSWER_TOKENS, cache_salt=salt, **options)
        if reply.tokens != turn.answer[: max(wanted, len(reply.tokens))]:
            self._problem("wrong answers", f"{server.process.name}: {reply.tokens} for {turn.answer}, {reply.cached}")
        if style != "dropped":
            self._count("prompt tokens of finished requests", len(turn.prompt))
            self._count("prompt tokens from the pool", reply.cached["pool"])
            self._count("requests with a pool hit", reply.cached["pool"] > 0)
            if must_miss and any(reply.cached.values()):
                self._problem("hits across salts", f"{server.process.name}: {reply.cached}")

    def _steer(self, server, turn, salt, rng):
        """A pool that is failing or full may refuse."""
        action = rng.choice(list(_STEERING))
        named = {} if action == "delete" and salt and rng.random() < 0.5 else {"prompt": turn.prompt}
        status = steer(server, action, cache_salt=salt, **named, **_STEERING[action])
        self._count(f"steering: {action}{'' if named else ' a salt'}, {status}")
        if status not in (200, 429, 503):
            raise httpx.HTTPError(f"{action} got {status}")

    def _count(self, name, amount=1):
        with self._lock:
            self.counts[name] += amount

    def _problem(self, kind, detail):
        self._count(kind)
        if len(self.problems) < _MAX_PROBLEMS:
            self.problems.append(f"{kind}: {detail}")
