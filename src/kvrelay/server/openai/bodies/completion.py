"""The body of `/v1/completions`."""

from typing import Annotated, Any

from pydantic import Field

from kvrelay.server.fields import TokenIds, or_else
from kvrelay.server.openai.bodies.generation import GenerationBody
from kvrelay.server.openai.bodies.unsupported import UNSUPPORTED

MAX_CHOICES = 2048
"""Prompts times `n`."""

_BATCH = Field(max_length=MAX_CHOICES, fail_fast=True)


class CompletionBody(GenerationBody):
    prompt: Annotated[
        str | TokenIds | Annotated[list[str], _BATCH] | Annotated[list[TokenIds], _BATCH],
        Field(union_mode="left_to_right"),
        or_else("prompt", f"a string, a list of token ids, or a list of at most {MAX_CHOICES} of either"),
    ]
    logprobs: Annotated[int | bool, or_else("logprobs", "an integer or a boolean")] = False
    echo: bool = False
    add_special_tokens: bool = True

    default_max_tokens = 16
    unsupported = UNSUPPORTED

    @property
    def prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt
        return list(given) if isinstance(given, list) and given and not isinstance(given[0], int) else [given]

    @property
    def only_echoes(self) -> bool:
        return self.echo and self.reply_limit == 0

    def _own_params(self) -> dict[str, Any]:
        count = (0 if self.logprobs else None) if isinstance(self.logprobs, bool) else self.logprobs
        params = {"logprobs": count, "prompt_logprobs": count if self.echo else None}
        # The prompt's scores come with the engine's first token, which the reply then leaves out.
        return params | {"max_tokens": 1} if self.only_echoes else params

    def _own_names(self) -> dict[str, str]:
        return {"prompt_logprobs": "logprobs"}
