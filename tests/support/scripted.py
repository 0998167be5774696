"""The real front and the real SDK, around an engine that says what a test tells it to.

No small model chooses to think or to call a tool, so this is how those replies are made.
"""

from functools import cached_property
from unittest.mock import patch

import openai
from llguidance import LLMatcher, LLTokenizer
from starlette.testclient import TestClient

from kvrelay.config.settings import Settings
from kvrelay.core.adapters import Adapter
from kvrelay.core.messages import Ready
from kvrelay.core.request import CachedTokens, Token
from kvrelay.core.stats import Stats
from kvrelay.frontend.frontend import Frontend
from kvrelay.server.app import create_app
from tests.support.servers import MODEL_NAME, QUESTION

EOS = 2


class ScriptedEngine:
    def __init__(self, settings, log_level, events):
        self.script, self.requests, self.released = [], [], []
        self.stats = Stats("none", {})
        self.cached = []
        """What the next requests find."""
        self._adapters = {name: Adapter(slot, name.encode()) for slot, name in enumerate(settings.lora_adapters, 1)}

    def wait_ready(self):
        return Ready("cpu", "float32", 49160, 4096, 32, 4096, 0, 0, 0, None, adapters=self._adapters)

    def submit(self, request, deliver):
        self.requests.append(request)
        tokens = [*self.script, EOS][: 1 if request.hands_off else request.params.max_tokens]
        cached = self.cached.pop(0) if self.cached else CachedTokens()
        for count, token in enumerate(tokens, 1):
            reason = "stop" if token == EOS else "length" if count == len(tokens) else None
            ticket = "the ticket" if request.hands_off else None
            deliver(Token(request.id, token, cached if count == 1 else None, reason, ticket=ticket))

    def release_handoff(self, ticket):
        self.released.append(ticket)

    def abort(self, request_id):
        pass

    def end_requests(self, reason):
        pass

    def close(self):
        pass


class ScriptedServer:
    def __init__(self, folder):
        (folder / "config.json").write_text('{"model_type": "llama"}')
        with patch("kvrelay.frontend.frontend.EngineClient", ScriptedEngine):
            frontend = Frontend(Settings(model=str(folder), lora_adapters={"pirate": folder / "pirate"}))
        self.frontend = frontend
        self.engine, self.tokenizer = frontend.engine, frontend.tokenizer
        self.http = TestClient(create_app(frontend, MODEL_NAME, None))
        self.sdk = openai.OpenAI(base_url="http://testserver/v1", api_key="none", http_client=self.http, max_retries=0)
        self._folder = folder

    @cached_property
    def _vocabulary(self):
        return LLTokenizer((self._folder / "tokenizer.json").read_text(), eos_token=EOS, slices=[])

    def tokens(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def chat(self, text, messages=QUESTION, **fields):
        """The reply when the model writes `text`."""
        self.engine.script = self.tokens(text)
        return self.sdk.chat.completions.create(messages=messages, **{"model": MODEL_NAME} | fields)

    def joined_stream(self, text, **fields):
        self.engine.script = self.tokens(text)
        with self.sdk.chat.completions.stream(model=MODEL_NAME, messages=QUESTION, **fields) as stream:
            return stream.until_done().current_completion_snapshot

    def permits(self, text):
        """Whether the last request's grammar would let the model write just this."""
        matcher = LLMatcher(self._vocabulary, self.engine.requests[-1].params.grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        tokens = self.tokens(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()
