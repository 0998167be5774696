"""Every real template that can write a call: what it writes is parsed, enforced, and rendered again as it was."""

import json
import re

import pytest

from tests.support.real_templates import real_model, sent_back, template_names


def tool(name, **properties):
    described = {key: {**schema, "description": key} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}


TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
OPTIONS = {"type": "object", "properties": {"a": {"type": "array", "items": NUMBER}, "b": TEXT}}
TOOLS = [
    tool("write_file", body=TEXT, count=NUMBER, force={"type": "boolean"}, options=OPTIONS, path=TEXT),
    tool("write", path=TEXT),
]
ARGUMENTS = {
    "body": "  if a < b:\n\té 🦀}\n",
    "count": -3,
    "force": True,
    "options": {"a": [1, 2], "b": "c"},
    "path": "123",
}
CALLS = [("write_file", ARGUMENTS), ("write", {"path": "null"})]
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Save it."}]
THINKING = {"enable_thinking": True, "thinking": True}

END_OF_TURN = re.compile(
    r"<\|(im_end|eot_id|observation|call)\|>|</s>|<｜end▁of▁sentence｜>|<\|tool_response>|<turn\|>|</assistant>"
)

WRITES_CALLS = re.compile(
    r"deepseekv3(_v[2456])?$|deepseekv4|diffusion_gemma|gemma4|glm|gptoss|laguna|lfm2_2_5|lfm2_v2|lfm3|llama3_[12]$"
    r"|minicpmv|mistral_(7b|large|medium|nemo)|nemotron|olmo3_instruct|qwen2_5(_base|_v2)?$|qwen3"
)
NAMES = list(filter(WRITES_CALLS.match, template_names()))
REVISION = re.compile(r"(gemma4|glm5|lfm2_2_5|laguna|olmo3_instruct|qwen2_5|qwen3_[68])_")
"""These repeat another's spelling, and a grammar takes long to compile."""


class Turn:
    """A reply in the template's own spelling, cut from what transformers renders."""

    def __init__(self, model, name):
        self.model, self.name, self._as_text = model, name, name.startswith("deepseekv3")
        self.calls = CALLS[:1] if name.startswith(("llama3", "gptoss")) else CALLS
        self.question = QUESTION[1:] if name in ("mistral_7b_v0_3", "mistral_nemo") else QUESTION  # they drop a system
        self.variables = {} if name in ("deepseekv3_v5", "deepseekv3_v6") else THINKING  # they call without thought
        self.prompt = self.next_prompt([])

    def next_prompt(self, history, tools=TOOLS):
        return self.model.prompt([*self.question, *history], tools, **self.variables)

    def history(self, content="", thought=None, ids=("abcdefgh1", "abcdefgh2"), as_text=None):
        as_text = self._as_text if as_text is None else as_text
        spell = (lambda value: json.dumps(value, ensure_ascii=False)) if as_text else dict
        calls = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": spell(arguments)}}
            for call_id, (name, arguments) in zip(ids, self.calls, strict=False)
        ]
        message = {"role": "assistant", "content": content, "tool_calls": calls}
        message |= {"reasoning_content": thought, "thinking": thought} if thought else {}
        return [message, *({"role": "tool", "tool_call_id": call["id"], "content": "Done"} for call in calls)]

    def render(self, history, tools=TOOLS):
        options = {"tools": tools, "add_generation_prompt": True, "tokenize": False, **self.variables}
        return self.model.reference.apply_chat_template([*self.question, *history], **options)

    def written(self, content="", thought=None):
        if self.name == "deepseekv3":  # R1's has no field for a thought
            content, thought = f"<think>\n{thought}\n</think>\n\n{content}", None
        content = "" if self.name == "gptoss" else content  # it refuses to have both
        before, after = self.render([]), self.render(self.history(content, thought))
        assert after.startswith(before)
        return END_OF_TURN.split(after.removeprefix(before))[0]


@pytest.fixture(scope="module", params=NAMES)
def turn(request):
    return Turn(real_model(request.param), request.param)


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.calls if call.is_whole]


@pytest.mark.parametrize("content", ["", "One moment."])
def test_a_reply_is_parsed_and_comes_back_with_the_same_tokens(turn, content):
    model, text = turn.model, turn.written(content, "Hm.\n\nSo.")
    reply = model.reply(turn.prompt, TOOLS, model.tokens(text))

    assert calls_of(reply) == turn.calls
    assert (reply.reasoning, reply.content) == tuple(each * (each in text) for each in ("Hm.\n\nSo.", content))
    this_turn = turn.prompt.token_ids + model.tokens(text)
    assert turn.next_prompt(sent_back(reply)).token_ids[: len(this_turn)] == this_turn


def test_our_prompt_is_that_of_transformers(turn):
    """DeepSeek-V3's templates would drop tools, and R1's a thought, so there we show more."""
    tools, thought = ([], None) if turn.name.startswith("deepseekv3") else (TOOLS, "Hm.")
    ours = turn.next_prompt(turn.history(thought=thought, as_text=True), tools)
    assert ours.token_ids == turn.model.tokens(turn.render(turn.history(thought=thought), tools or None))


@pytest.mark.parametrize("name", [name for name in NAMES if not REVISION.match(name)])
def test_the_grammar_permits_the_templates_spelling_and_no_wrong_value(name):
    turn = Turn(real_model(name), name)
    model, text = turn.model, turn.written(thought="Hm.").rstrip("\n")
    if turn.name.startswith(("qwen3_coder_v2", "lfm3")):  # they print a Python dict, or a blank line between calls
        text = text.replace("'", '"').replace("\n\n<tool_call>", "\n<tool_call>")
    matcher = model.matcher(model.form(turn.prompt, TOOLS, strict=True, must_call=True))
    wrong = [text.replace("-3", "1.5"), text.replace("count", "sum"), text.replace("[1,", "[true,")]
    assert [model.permits(matcher, each) for each in (text, *wrong)] == [True, False, False, False]
