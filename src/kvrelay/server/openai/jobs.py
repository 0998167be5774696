"""Turns a body into the engine's requests, one for each choice. This tokenises and compiles, so it blocks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from kvrelay.core.sampling import SamplingParams
from kvrelay.errors import RequestError
from kvrelay.frontend.choices import check_prompt_scores, params_of_choice
from kvrelay.frontend.formats.grammars import lark_grammar
from kvrelay.frontend.formats.reply_grammar import reply_grammar
from kvrelay.frontend.frontend import Extras, Frontend
from kvrelay.server.openai.bodies.chat import ChatBody
from kvrelay.server.openai.bodies.completion import MAX_CHOICES, CompletionBody
from kvrelay.server.openai.choices import ChatChoice, Choice, CompletionChoice, echo_of

MAX_PROMPT_TOKENS = 1 << 23
"""Over all of a request's choices, since the engine keeps a copy for each."""
MAX_ATTACHED_BYTES = 128 << 20
"""The same for the images, the grammar, the ticket, the stops and the biases."""
BYTES_PER_LISTED_TOKEN = 64
"""About what a stop token or a bias takes as Python objects."""


@dataclass(frozen=True, slots=True)
class Job:
    prompt: list[int]
    params: SamplingParams
    extras: Extras
    choice: Choice
    is_first: bool
    """Of the choices for its prompt."""
    after: int | None
    """The job that scores the prompt for this one."""


def chat_jobs(body: ChatBody, frontend: Frontend, extras: Extras) -> list[Job]:
    tokenizer, params = frontend.tokenizer, body.sampling_params()
    form = replace(body.call_format(tokenizer.dialect), answer=body.answer_lark())
    prompt = frontend.prompts.encode_chat(body.chat(tokenizer.dialect))
    form = replace(form, thinking=prompt.thinking, opening=prompt.opening)
    if body.reply_limit is None:
        params = frontend.with_default_limit(params, prompt.token_ids)
    params = replace(params, grammar=reply_grammar(form, tokenizer.added_token))
    extras = replace(extras, images=prompt.images, form=form)
    new_choice = partial(ChatChoice, tokenizer, is_streamed=body.stream)
    jobs = _Jobs(body.n)
    jobs.add(prompt.token_ids, params, extras, new_choice)
    return jobs.all


def completion_jobs(body: CompletionBody, frontend: Frontend, extras: Extras) -> list[Job]:
    prompts, params = body.prompts, body.sampling_params()
    if len(prompts) * body.n > MAX_CHOICES:
        raise RequestError("n", f"{len(prompts)} prompts with n of {body.n} make more than {MAX_CHOICES} choices")
    if len(prompts) > 1 and (extras.hands_off or extras.ticket):
        raise RequestError("disaggregated_params", "a hand-off takes one prompt; send a request for each")
    if (answer := body.answer_lark()) is not None:
        params = replace(params, grammar=lark_grammar(answer))
    jobs = _Jobs(body.n)
    for prompt in prompts:
        tokens = _token_ids(prompt, body, frontend)
        if len(prompts) > 1:  # the engine would refuse it only once the others' stream had begun
            frontend.prompts.check_room(tokens, params.max_tokens or 1)
        echo = echo_of(prompt, tokens, frontend.tokenizer, is_all=body.only_echoes) if body.echo else None
        jobs.add(tokens, params, extras, partial(CompletionChoice, frontend.tokenizer, echo))
    return jobs.all


def _token_ids(prompt: str | list[int], body: CompletionBody, frontend: Frontend) -> list[int]:
    encoder = frontend.prompts
    tokens = encoder.encode(prompt, add_special_tokens=body.add_special_tokens) if isinstance(prompt, str) else prompt
    if not tokens:
        raise RequestError("prompt", "the prompt is empty")
    encoder.check_length(tokens)
    # Else it is left to the engine. But an echo is decoded first, and a batch should be refused before it begins.
    if body.echo or prompt is not body.prompt:
        encoder.check_ids("prompt", tokens)
    return tokens


class _Jobs:
    def __init__(self, n: int) -> None:
        self.all: list[Job] = []
        self._n = n
        self._tokens = 0
        self._bytes = 0

    def add(self, prompt: list[int], params: SamplingParams, extras: Extras, new_choice: Callable[[], Choice]) -> None:
        n = 1 if extras.hands_off else self._n
        self._tokens += n * len(prompt)
        self._bytes += n * _attached_bytes(params, extras)
        if self._tokens > MAX_PROMPT_TOKENS or (self._bytes > MAX_ATTACHED_BYTES and (n > 1 or self.all)):
            attached = f"{MAX_ATTACHED_BYTES} bytes of images, grammars, stops and biases"
            message = f"the choices together have more than {MAX_PROMPT_TOKENS} prompt tokens or {attached}"
            raise RequestError("n" if n > 1 else "prompt", message)
        check_prompt_scores(self._tokens, params)
        scorer = None if params.prompt_logprobs is None else len(self.all)
        for index in range(n):
            own = params_of_choice(params, index)
            self.all.append(Job(prompt, own, extras, new_choice(), index == 0, scorer if index else None))


def _attached_bytes(params: SamplingParams, extras: Extras) -> int:
    strings = [params.grammar or "", extras.ticket or "", *params.stop, *(image.data for image in extras.images)]
    return sum(map(len, strings)) + BYTES_PER_LISTED_TOKEN * (len(params.stop_token_ids) + len(params.logit_bias))
