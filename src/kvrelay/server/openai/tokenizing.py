"""`/tokenize` and `/detokenize`, in vLLM's shapes."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Self

from pydantic import Field, model_validator
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from kvrelay.errors import RequestError
from kvrelay.frontend.frontend import Frontend
from kvrelay.frontend.text.tokenizer import NoTokenizer
from kvrelay.server.conversation import MAX_MESSAGES
from kvrelay.server.fields import Fields, TokenIds
from kvrelay.server.logprobs import spell
from kvrelay.server.models import ServedModel
from kvrelay.server.openai.chat_body import ConversationFields, Message
from kvrelay.web.request import body_limit, read_body

THREADS = 4
MAX_CONTEXTS = 8
"""How many times the context's length `/detokenize` takes."""


class TokenizeBody(ConversationFields):
    model: str | None = None
    prompt: str | None = None
    messages: Annotated[list[Message], Field(max_length=MAX_MESSAGES, fail_fast=True)] = Field(default_factory=list)
    add_special_tokens: bool = True
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _has_one_text(self) -> Self:
        if (self.prompt is None) == (not self.messages):
            raise RequestError("prompt", "send either prompt or messages")
        return self


class DetokenizeBody(Fields):
    model: str | None = None
    tokens: TokenIds


class Tokenizing:
    def __init__(self, frontend: Frontend, model: ServedModel) -> None:
        self._frontend = frontend
        self._model = model
        # Of its own, since a text here may be far longer than the context, and completions should not wait for it.
        self._threads = ThreadPoolExecutor(THREADS, "kvrelay-tokenize")

    async def tokenize(self, request: Request) -> Response:
        """The tokens that a prompt or a conversation would be given to the model as."""
        body = await read_body(request, TokenizeBody, body_limit(self._frontend.prompts.reads_images))
        self._model.require(body.model)
        return await asyncio.wrap_future(self._threads.submit(self._tokenize, body))

    async def detokenize(self, request: Request) -> Response:
        """The text of some tokens, special ones included."""
        body = await read_body(request, DetokenizeBody)
        self._model.require(body.model)
        return await asyncio.wrap_future(self._threads.submit(self._detokenize, body.tokens))

    def _tokenize(self, body: TokenizeBody) -> Response:
        prompts, tokenizer = self._frontend.prompts, self._frontend.tokenizer
        if body.prompt is None:
            tokens = prompts.encode_chat(body.conversation().chat(tokenizer.dialect), must_fit=False).token_ids
        else:
            tokens = prompts.encode(body.prompt, add_special_tokens=body.add_special_tokens, must_fit=False)
        spelt = [spell(tokenizer, token) for token in tokens] if body.return_token_strs else None
        context = self._frontend.info.max_seq_len
        return JSONResponse({"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": spelt})

    def _detokenize(self, tokens: list[int]) -> Response:
        if isinstance(self._frontend.tokenizer, NoTokenizer):
            raise RequestError("tokens", "this model has no tokenizer")
        if len(tokens) > (limit := MAX_CONTEXTS * self._frontend.info.max_seq_len):
            raise RequestError("tokens", f"tokens takes at most {limit} ids")
        self._frontend.prompts.check_ids("tokens", tokens)
        return JSONResponse({"prompt": self._frontend.tokenizer.decoder(None)(tokens)})
