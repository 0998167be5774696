"""Turns a body into the engine's requests, one for each choice. This tokenises and compiles, so it blocks."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from kvrelay.core.sampling import SamplingParams
from kvrelay.errors import RequestError
from kvrelay.frontend.choices import check_prompt_scores, expand_choices
from kvrelay.frontend.formats.grammars import lark_grammar
from kvrelay.frontend.frontend import CacheOptions, Extras, Frontend, Job
from kvrelay.frontend.truncation import Truncator
from kvrelay.server.conversation import chat_job
from kvrelay.server.openai.body import MAX_CHOICES, CompletionBody
from kvrelay.server.openai.chat_body import ChatBody
from kvrelay.server.openai.choices import ChatChoice, Choice, CompletionChoice, echo_of

MAX_PROMPT_TOKENS = 1 << 23
"""Over all of a request's choices, since the engine keeps a copy for each."""
MAX_ATTACHED_BYTES = 128 << 20
"""The same for the images, the grammar, the ticket, and the lists of words and tokens."""
BYTES_PER_LISTED_TOKEN = 64
"""About what a stop token or a bias takes as Python objects."""


class Jobs:
    """A request's jobs, within the limits on all of them together."""

    def __init__(self, n: int) -> None:
        self.by_prompt: list[list[Job]] = []
        self.choices: list[Choice] = []
        """What formats each job's reply, in the same order."""
        self._n = n
        self._tokens = 0
        self._bytes = 0

    def add(self, job: Job, new_choice: Callable[[], Choice]) -> None:
        n = 1 if job.extras.hands_off else self._n
        self._tokens += n * len(job.prompt)
        self._bytes += n * _attached_bytes(job.params, job.extras)
        if self._tokens > MAX_PROMPT_TOKENS or (self._bytes > MAX_ATTACHED_BYTES and (n > 1 or self.choices)):
            attached = f"{MAX_ATTACHED_BYTES} bytes of images, grammars, and lists of words and tokens"
            message = f"the choices together have more than {MAX_PROMPT_TOKENS} prompt tokens or {attached}"
            raise RequestError("n" if n > 1 else "prompt", message)
        check_prompt_scores(self._tokens, job.params)
        self.by_prompt.append(expand_choices(job, n))
        self.choices += (new_choice() for _ in range(n))


def chat_jobs(body: ChatBody, frontend: Frontend, cache: CacheOptions, extras: Extras) -> Jobs:
    answer = partial(body.answer_lark, frontend.tokenizer.added_token)
    conversation = replace(body.conversation(), answer=answer, truncation=body.truncation)
    job = chat_job(conversation, body.sampling_params(), frontend, cache, extras)
    jobs = Jobs(body.n)
    hides_thought = not body.include_reasoning and job.extras.form is not None and job.extras.form.thinking != "no"
    jobs.add(job, partial(ChatChoice, frontend.tokenizer, is_streamed=body.stream, hides_thought=hides_thought))
    return jobs


def completion_jobs(body: CompletionBody, frontend: Frontend, cache: CacheOptions, extras: Extras) -> Jobs:
    prompts, params = body.prompts, body.sampling_params()
    if len(prompts) * body.n > MAX_CHOICES:
        raise RequestError("n", f"{len(prompts)} prompts with n of {body.n} make more than {MAX_CHOICES} choices")
    if len(prompts) > 1 and (extras.hands_off or extras.ticket):
        raise RequestError("disaggregated_params", "a hand-off takes one prompt; send a request for each")
    if len(prompts) > 1 and cache.explain:
        raise RequestError("explain_cache", "explain_cache takes one prompt; send a request for each")
    if (answer := body.answer_lark(frontend.tokenizer.added_token)) is not None:
        params = replace(params, grammar=lark_grammar(answer))
    jobs, truncator = Jobs(body.n), frontend.truncator(body.truncation, params)
    for prompt in prompts:
        tokens, text = _tokens_and_text(prompt, body, truncator)
        _check_tokens(tokens, body, frontend, is_alone=prompt is body.prompt)
        if len(prompts) > 1:  # the engine would refuse it only once the others' stream had begun
            frontend.prompts.check_room(tokens, params.max_tokens or 1)
        echo = echo_of(text, tokens, frontend.tokenizer, is_all=body.only_echoes) if body.echo else None
        jobs.add(Job(tokens, params, cache, extras), partial(CompletionChoice, frontend.tokenizer, echo))
    return jobs


def _tokens_and_text(prompt: str | list[int], body: CompletionBody, cut: Truncator) -> tuple[list[int], str | None]:
    """The text is the client's own, if the tokens stand for all of it."""
    if not isinstance(prompt, str):
        return cut.token_ids(prompt), None
    tokens, is_whole = cut.text(prompt, add_special_tokens=body.add_special_tokens)
    return tokens, prompt if is_whole else None


def _check_tokens(tokens: list[int], body: CompletionBody, frontend: Frontend, *, is_alone: bool) -> None:
    encoder = frontend.prompts
    if not tokens:
        raise RequestError("prompt", "the prompt is empty")
    encoder.check_length(tokens)
    # Else it is left to the engine. But an echo is decoded first, and a batch should be refused before it begins.
    if body.echo or not is_alone:
        encoder.check_ids("prompt", tokens)


def _attached_bytes(params: SamplingParams, extras: Extras) -> int:
    strings = [params.grammar or "", extras.ticket or "", *params.stop, *(image.data for image in extras.images)]
    # A bad word has two spellings, and at worst a token for each character.
    listed = sum(map(len, params.token_lists.values())) + 2 * sum(map(len, params.bad_words))
    return sum(map(len, strings)) + BYTES_PER_LISTED_TOKEN * listed
