"""The request fields that come from vLLM, through the SDK and against transformers."""

import json

import openai
import pytest
import torch
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from kvrelay import LLM, SamplingParams
from kvrelay.checkpoint.files import resolve_model
from kvrelay.core.request import CacheMiss, ThoughtBudget, Token
from kvrelay.errors import RequestError
from tests.support.models import SMOL, random_prompt, reference_model, reference_tokens
from tests.support.scripted import ScriptedEngine, ScriptedServer
from tests.support.servers import MODEL_NAME, QUESTION, chat, complete, token_ids
from tests.support.templates import HERMES, PLAIN, save_tokenizer

THINK, END_THOUGHT = 49152, 49153
THOUGHT = "<think>\nA secret.\n</think>\n\nParis."


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(resolve_model(SMOL))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its tokenizer puts token 1 before a text."""
    folder = save_tokenizer(tmp_path_factory.mktemp("thinker"), HERMES, "added")
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = processors.TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def scripted(folder):
    return ScriptedServer(folder)


def refused_field(call, *arguments, **fields):
    with pytest.raises(openai.BadRequestError) as raised:
        call(*arguments, **fields)
    return raised.value.param


def check_scores(given, model, prompt, count):
    logprobs = reference_model(model)(torch.tensor([prompt])).logits[0].log_softmax(-1)
    assert given[0] is None
    for scores, token, row in zip(given[1:], prompt[1:], logprobs[:-1], strict=True):
        order = row.argsort(descending=True).tolist()
        assert list(map(int, scores)) == list(dict.fromkeys([token, *order[:count]]))
        for key, score in scores.items():
            assert score["logprob"] == pytest.approx(row[int(key)].item(), abs=2e-3)
            assert score["rank"] == pytest.approx(order.index(int(key)) + 1, rel=0.01)


@pytest.mark.parametrize("count", [0, 2])
def test_prompt_logprobs_of_each_choice(tiny, model, count):
    prompts = [random_prompt(40, seed=700), [5]]
    reply = complete(tiny, prompts, n=2, prompt_logprobs=count)
    for choice in reply.choices:
        check_scores(choice.prompt_logprobs, model, prompts[choice.index // 2], count)
    assert [choice.logprobs for choice in reply.choices] == [None] * 4


@pytest.mark.parametrize(("echoed", "listed"), [(1, 3), (3, 1)])
def test_prompt_logprobs_and_an_echo_each_have_their_count(tiny, model, echoed, listed):
    prompt = random_prompt(10, seed=701)
    [choice] = complete(tiny, prompt, echo=True, logprobs=echoed, prompt_logprobs=listed).choices
    check_scores(choice.prompt_logprobs, model, prompt, listed)
    assert max(map(len, choice.logprobs.top_logprobs[1:])) == echoed + 1


def test_prompt_logprobs_of_a_chat(smol, tokenizer):
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    scores = chat(smol, max_tokens=1, extra_body={"prompt_logprobs": 1}).prompt_logprobs
    check_scores(scores, resolve_model(SMOL), prompt, 1)
    spelt = [each[str(token)]["decoded_token"] for token, each in zip(prompt[1:], scores[1:], strict=True)]
    assert "".join(spelt) == tokenizer.decode(prompt[1:])


def test_a_stream_has_no_prompt_logprobs(tiny):
    assert refused_field(complete, tiny, [5, 6], stream=True, prompt_logprobs=1) == "prompt_logprobs"
    assert len(list(complete(tiny, [5, 6], stream=True, prompt_logprobs=0))) == 8


@pytest.mark.parametrize(("side", "kept"), [(None, slice(-30, None)), ("right", slice(30))])
def test_a_truncated_prompt_is_what_the_model_sees(tiny, model, side, kept):
    prompt = random_prompt(90, seed=702)
    reply = complete(tiny, prompt, truncate_prompt_tokens=30, truncation_side=side)
    assert (token_ids(reply), reply.usage.prompt_tokens) == (reference_tokens(model, prompt[kept]), 30)


@pytest.mark.parametrize("limit", [2, 5, 500])
def test_a_text_is_truncated_as_its_tokenizer_does_it(scripted, folder, limit):
    text, reference = "One two three four five six seven", AutoTokenizer.from_pretrained(folder, truncation_side="left")
    fields = {"model": MODEL_NAME, "prompt": text, "echo": True, "max_tokens": 0}
    reply = scripted.sdk.completions.create(**fields, extra_body={"truncate_prompt_tokens": limit})
    expected = reference.encode(text, truncation=True, max_length=limit)
    assert (scripted.engine.requests[-1].prompt, expected[0]) == (expected, 1)
    assert reply.choices[0].text == (text if limit == 500 else reference.decode(expected))

    scripted.sdk.completions.create(**fields, extra_body={"truncate_prompt_tokens": limit, "truncation_side": "left"})
    assert scripted.engine.requests[-1].prompt == reference.encode(text)[-limit:]


def test_prompts_far_beyond_the_context_are_cut_to_fit(scripted, folder):
    fields, reference = (
        {"max_tokens": 96, "extra_body": {"truncate_prompt_tokens": -1}},
        AutoTokenizer.from_pretrained(folder),
    )
    scripted.sdk.completions.create(model=MODEL_NAME, prompt=(text := "word " * 40000 + "end"), **fields)
    assert scripted.engine.requests[-1].prompt == [1, *reference.encode(text)[-3999:]]

    scripted.chat("Yes", messages := [{"role": "user", "content": "word " * 9000}], **fields)
    whole = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert scripted.engine.requests[-1].prompt == whole[-4000:]


def test_allowed_tokens_and_bad_words_equal_transformers(smol, tokenizer):
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")

    def both(fields, **options):
        reply = chat(smol, max_tokens=8, extra_body={"return_token_ids": True, **fields})
        tokens = reference_model(resolve_model(SMOL)).generate(**prompt, max_new_tokens=8, do_sample=False, **options)
        assert token_ids(reply) == tokens[0, prompt["input_ids"].shape[1] :].tolist()
        return reply.choices[0].message.content

    assert both({}).startswith("The capital of France is Paris")
    for word in ("Paris", "capital of France", "The"):
        assert word not in both({"bad_words": [word]}, bad_words_ids=tokenizer([word, f" {word}"]).input_ids)
    allowed = tokenizer.encode("Rome Paris Bern<|im_end|>")
    assert "Paris" in both({"allowed_token_ids": allowed}, prefix_allowed_tokens_fn=lambda *_: allowed)


@pytest.mark.parametrize("budget", [0, 4])
def test_a_thought_ends_at_its_budget_and_a_schema_follows(agent, budget):
    fields = {"thinking_token_budget": budget, "return_token_ids": True, "guided_choice": ["yes", "no"]}
    bias = {THINK: 100, 1000: 50}  # it thinks, and would never stop
    reply = chat(agent, max_tokens=30, logit_bias=bias, extra_body=fields)
    assert token_ids(reply)[: budget + 2] == [THINK, *[1000] * budget, END_THOUGHT]
    assert (reply.choices[0].message.content in ("yes", "no"), reply.choices[0].finish_reason) == (True, "stop")


def test_a_budget_counts_only_a_thought_that_is_open(agent):
    def end_of_thought(content, **variables):
        fields = {"thinking_token_budget": 3, "return_token_ids": True, "chat_template_kwargs": variables}
        messages = [{"role": "user", "content": content}]
        tokens = token_ids(chat(agent, messages, max_tokens=5, logit_bias={1000: 100}, extra_body=fields))
        return tokens.index(END_THOUGHT) if END_THOUGHT in tokens else None

    assert end_of_thought("Hello", must_think=True) == 2  # the template's line break is the first of the three
    assert end_of_thought("What does <think> mean?") is end_of_thought("Hello", enable_thinking=False) is None
    for prompt, reply in (([5, THINK, 6], [1000, 1000, END_THOUGHT]), ([THINK, END_THOUGHT, 6], [1000] * 3)):
        assert token_ids(complete(agent, prompt, 3, thinking_token_budget=3, logit_bias={1000: 100})) == reply


def test_a_budget_needs_a_marker_that_is_a_token(tmp_path):
    server = ScriptedServer(save_tokenizer(tmp_path, HERMES, "text"))
    assert refused_field(server.chat, THOUGHT, extra_body={"thinking_token_budget": 5}) == "thinking_token_budget"
    assert server.chat(THOUGHT, extra_body={"thinking_token_budget": -1}).choices[0].message.content == "Paris."


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_hidden_thought_is_counted_and_appears_nowhere(scripted, is_streamed):
    shown = scripted.chat(THOUGHT)
    fields = {"extra_body": {"include_reasoning": False, "return_token_ids": True}}
    if is_streamed:
        hidden = scripted.joined_stream(THOUGHT, stream_options={"include_usage": True}, **fields)
    else:
        hidden = scripted.chat(THOUGHT, **fields)
    assert (hidden.choices[0].message.content, hidden.usage) == ("Paris.", shown.usage)
    assert shown.usage.completion_tokens_details.reasoning_tokens > 0
    assert [word in hidden.to_json() for word in ("secret", "token_ids")] == [False, False]
    assert "secret" in shown.to_json()


def test_logprobs_do_not_spell_out_a_hidden_thought(agent):
    def logprobs(**fields):
        return (
            chat(agent, max_tokens=2, logprobs=True, extra_body={"include_reasoning": False, **fields})
            .choices[0]
            .logprobs
        )

    assert logprobs() is None
    assert logprobs(chat_template_kwargs={"enable_thinking": False}).content


def test_the_usage_explains_a_miss_only_on_request(tiny):
    prompt = random_prompt(100, seed=703)

    def details(tokens, **fields):
        return complete(
            tiny, tokens, headers={"x-session-id": "misses"}, **fields
        ).usage.prompt_tokens_details.to_dict()

    assert "cache_miss" not in details(prompt)
    assert details(prompt, explain_cache=True)["cache_miss"] is None
    assert details([*prompt[:50], *prompt], explain_cache=True, n=3)["cache_miss"] == {
        "reason": "diverged",
        "at_token": 50,
    }
    options = {"explain_cache": True, "stream_options": {"include_usage": True}}
    *_, last = complete(tiny, [*prompt[:40], *prompt], stream=True, **options)
    assert last.usage.prompt_tokens_details.cache_miss == {"reason": "diverged", "at_token": 40}
    assert refused_field(complete, tiny, [prompt, prompt], explain_cache=True) == "explain_cache"


def test_what_the_engine_saw_of_a_load_reaches_the_usage(scripted, monkeypatch):
    def submit(request, deliver):
        deliver(Token(request.id, 5, finish_reason="length", miss=CacheMiss("outrun", 32)))

    monkeypatch.setattr(scripted.engine, "submit", submit)
    reply = scripted.sdk.completions.create(model=MODEL_NAME, prompt=[5] * 99, extra_body={"explain_cache": True})
    assert reply.usage.prompt_tokens_details.cache_miss == {"reason": "outrun", "at_token": 32}


SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Bern"]}},
    "required": ["city"],
    "additionalProperties": False,
}
OLDER_TAG = {"structures": [{"begin": "<call=go>", "schema": SCHEMA, "end": "</call>"}], "triggers": ["<call="]}
CONTENT = {"type": "json_schema", "json_schema": SCHEMA}
TAG = {"type": "tag", "begin": "<call=go>", "content": CONTENT, "end": "</call>"}
NEWER_TAG = {"format": {"type": "triggered_tags", "triggers": ["<call="], "tags": [TAG]}}


@pytest.mark.parametrize("tag", [OLDER_TAG, NEWER_TAG], ids=["older", "newer"])
def test_a_structural_tag_in_each_of_its_places(scripted, tag):
    whole = {"type": "structural_tag", **tag}
    good = 'Well. <call=go>{"city": "Bern"}</call> Done.'
    for fields in (
        {"response_format": whole},
        {"structured_outputs": {"structural_tag": json.dumps(whole)}},
        {"structural_tag": json.dumps(whole)},
    ):
        assert scripted.chat(good, extra_body=fields).choices[0].message.content == good
        assert scripted.permits(good) and scripted.permits(f"<think>\n<call=\n</think>\n\n{good}")
        assert not scripted.permits(good.replace("Bern", "Rome"))
        scripted.sdk.completions.create(model=MODEL_NAME, prompt="Go", extra_body=fields)
        assert scripted.permits(good) and not scripted.permits(good.replace("=go", "=stay"))


def test_a_structural_tag_binds_a_real_model(agent):
    fields = {"response_format": {"type": "structural_tag", "format": TAG}}
    text = complete(agent, "Go", 200, **fields).choices[0].text
    assert (text[:9], json.loads(text[9:-7])["city"], text[-7:]) == ("<call=go>", "Bern", "</call>")


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "structural_tag"}},
        {"structural_tag": "{"},
        {"structured_outputs": {"structural_tag": '{"format": {"type": "unheard of"}}'}},
        {"documents": [{"text": 5}]},
        {"documents": ["text"]},
    ],
)
def test_a_bad_tag_or_document_is_named(scripted, fields):
    assert [refused_field(scripted.chat, "Yes", extra_body=fields)] == list(fields)


def test_documents_reach_the_template_or_else_are_shown_as_text(scripted, tmp_path):
    documents = [{"title": "Atlas", "text": "Paris is on the Seine."}]
    template = "{% for each in documents or [] %}[{{ each.title }}: {{ each.text }}]{% endfor %}" + PLAIN
    reader = ScriptedServer(save_tokenizer(tmp_path, template))
    reader.chat("Yes", extra_body={"documents": documents})
    options = {"documents": documents, "add_generation_prompt": True, "return_dict": False}
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(QUESTION, **options)
    tokenized = reader.http.post("/tokenize", json={"messages": QUESTION, "documents": documents}).json()
    assert reader.engine.requests[-1].prompt == tokenized["tokens"] == expected

    scripted.chat("Yes", extra_body={"documents": documents})
    assert "Paris is on the Seine." in scripted.tokenizer.decode(scripted.engine.requests[-1].prompt)


def test_the_python_api_takes_the_same(folder, monkeypatch):
    (folder / "config.json").write_text('{"model_type": "llama"}')
    monkeypatch.setattr("kvrelay.frontend.frontend.EngineClient", ScriptedEngine)
    with LLM(folder) as llm:
        params = SamplingParams(bad_words="Rome", thinking_token_budget=7)
        result = llm.chat(QUESTION, params, documents=[{"text": "On the Seine"}], structural_tag=OLDER_TAG)
        [request], tokenizer = llm._frontend.engine.requests, llm._frontend.tokenizer
        assert "On the Seine" in tokenizer.decode(result.prompt_token_ids) and "Bern" in request.params.grammar
        assert [tokenizer.decode(list(each)) for each in request.bad_sequences] == ["Rome", " Rome"]
        assert request.thought_budget == ThoughtBudget(7, (THINK,), END_THOUGHT)
        for field, options in (("documents", [{"text": 5}]), ("structural_tag", "{")):
            with pytest.raises(RequestError) as raised:
                llm.chat(QUESTION, **{field: options})
            assert raised.value.field == field
