"""How each family of models writes its thoughts and its tool calls, under the names that vLLM gives its parsers."""

from dataclasses import replace

from kvrelay.frontend.formats.spelling import CallFormat, Channels, LiteralArguments, TaggedArguments, ThoughtFormat

THINK = ThoughtFormat("<think>", "</think>")
MISTRAL_THOUGHT = ThoughtFormat("[THINK]", "[/THINK]")
GEMMA_THOUGHT = ThoughtFormat("<|channel>thought", "<channel|>")
SEED_THOUGHT = ThoughtFormat("<seed:think>", "</seed:think>")
HARMONY_THOUGHT = ThoughtFormat(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    Channels(
        answer="<|channel|>final<|message|>",
        aside="<|channel|>commentary<|message|>",
        header=r"(?:<\|start\|>assistant)?(?P<header>(?: to=|<\|channel\|>)(?s:.){0,512}?<\|message\|>)",
        end="<|end|>",
        thought_sign="<|channel|>analysis",
        recipient=r"\bto=(?:functions\.)?([^\s<]+)",
    ),
)

THOUGHT_FORMATS: dict[str, ThoughtFormat] = {
    "openai_gptoss": HARMONY_THOUGHT,
    "gemma4": GEMMA_THOUGHT,
    "mistral": MISTRAL_THOUGHT,
    "seed_oss": SEED_THOUGHT,
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41", "glm45", "glm47"), THINK),
    **dict.fromkeys(("kimi_k2", "nemotron_v3", "olmo3", "poolside_v1", "qwen3"), THINK),
}

_OBJECT = '{"name": "$name", "arguments": $arguments}'

HERMES = CallFormat("<tool_call>", f"\n{_OBJECT}\n", "</tool_call>\n<tool_call>", "</tool_call>", sign="<tool_call>")

QWEN_XML = CallFormat(
    "<tool_call>",
    "\n<function=$name>\n$arguments</function>\n",
    "</tool_call>\n<tool_call>",
    "</tool_call>",
    TaggedArguments("<parameter=$key>\n$value\n</parameter>\n"),
    sign="<parameter=",
)
SEED = CallFormat(
    "<seed:tool_call>",
    QWEN_XML.call,
    "</seed:tool_call>\n<seed:tool_call>",
    "</seed:tool_call>",
    TaggedArguments("<parameter=$key>$value</parameter>\n"),
)

GLM_45 = CallFormat(
    "<tool_call>",
    "$name\n$arguments",
    "</tool_call>\n<tool_call>",
    "</tool_call>",
    TaggedArguments("<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n"),
    sign="<arg_key>",
)
GLM_47 = CallFormat(
    "<tool_call>",
    "$name$arguments",
    "</tool_call><tool_call>",
    "</tool_call>",
    TaggedArguments("<arg_key>$key</arg_key><arg_value>$value</arg_value>"),
)

DEEPSEEK_V3 = CallFormat(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
    "\n",
    "<｜tool▁calls▁end｜>",
    sign="<｜tool▁calls▁begin｜>",
)
DEEPSEEK_V31 = CallFormat(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
    "",
    "<｜tool▁calls▁end｜>",
)


def _dsml(calls: str, space: str = "") -> CallFormat:
    """DeepSeek's markup, whose tags are named a little differently in each release."""
    begin, end = f"<｜DSML｜{space}", f"</｜DSML｜{space}"
    text = f'{begin}parameter name="$key" string="true">$value{end}parameter>\n'
    call = f'\n{begin}invoke name="$name">\n$arguments{end}invoke>'
    arguments = TaggedArguments(text, other=text.replace('"true"', '"false"'))
    return CallFormat(f"{begin}{calls}>", call, "", f"\n{end}{calls}>", arguments)


KIMI = CallFormat(
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
    "",
    "<|tool_calls_section_end|>",
    id_pattern="[0-9]{1,6}",
    client_id="functions.$name:$id",
)

_MISTRAL = CallFormat("[TOOL_CALLS]", "$name[ARGS]$arguments", "[TOOL_CALLS]", "")
_MISTRAL_WITH_ID = replace(_MISTRAL, call="$name[CALL_ID]$id[ARGS]$arguments")
_MISTRAL_LIST = CallFormat("[TOOL_CALLS][", '{"name": "$name", "arguments": $arguments, "id": "$id"}', ", ", "]")
MISTRAL = (
    replace(_MISTRAL, variants=(_MISTRAL_WITH_ID, _MISTRAL_LIST)),
    replace(_MISTRAL_WITH_ID, variants=(_MISTRAL, _MISTRAL_LIST)),
    replace(_MISTRAL_LIST, sign="[TOOL_CALLS]"),
    replace(_MISTRAL_LIST, opening="[TOOL_CALLS] ["),
)

PHI = CallFormat("<|tool_call|>[", _OBJECT, ", ", "]<|/tool_call|>", sign="<|/tool|>")
FUNCTOOLS = CallFormat("functools[", _OBJECT, ", ", "]", sign="functools[")
GRANITE = CallFormat("<|tool_call|>[", _OBJECT, ", ", "]", sign="<|tool_call|>")

GEMMA_4 = CallFormat(
    "<|tool_call>",
    "call:$name{$arguments}",
    "<tool_call|><|tool_call>",
    "<tool_call|>",
    LiteralArguments(":", ",", raw_quote='<|"|>'),
)

_PYTHON_CALL, _KEYWORDS = "$name($arguments)", LiteralArguments("=", ", ")
PYTHONIC = CallFormat("[", _PYTHON_CALL, ", ", "]", _KEYWORDS, follows_prose=False)
LLAMA_4 = replace(PYTHONIC, variants=(replace(PYTHONIC, opening="<|python_start|>[", closing="]<|python_end|>"),))
LFM = CallFormat(
    "<|tool_call_start|>[", _PYTHON_CALL, ", ", "]<|tool_call_end|>", _KEYWORDS, sign="<|tool_list_start|>"
)
OLMO = CallFormat("<function_calls>", _PYTHON_CALL, "\n", "</function_calls>", _KEYWORDS)

PLAIN_JSON = CallFormat("", '{"name": "$name", "parameters": $arguments}', None, "", follows_prose=False)
"""A grammar can draw this from any model."""
LLAMA_3 = replace(PLAIN_JSON, variants=(replace(PLAIN_JSON, opening="<|python_tag|>"),))
GEMMA_3 = replace(
    PLAIN_JSON, variants=(replace(PLAIN_JSON, opening="```json\n", closing="\n```"),), sign="<start_of_turn>"
)
"""Gemma 2 and 3 have no format of their own, and write the one that the prompt asks for."""


def _message(header: str) -> CallFormat:
    return CallFormat("", f"{header}<|message|>$arguments", None, "", follows_prose=False)


HARMONY = replace(
    _message(" to=functions.$name<|channel|>commentary json"),
    variants=(
        _message("<|channel|>commentary to=functions.$name <|constrain|>json"),
        _message("<|channel|>commentary to=functions.$name<|constrain|>json"),
        _message("<|channel|>commentary to=functions.$name json"),
        _message(" to=functions.$name<|channel|>commentary <|constrain|>json"),
    ),
)

CALL_FORMATS: dict[str, tuple[CallFormat, ...]] = {
    "openai": (HARMONY,),
    "gemma4": (GEMMA_4,),
    "kimi_k2": (KIMI,),
    "deepseek_v41": (_dsml("calls", space=" "),),
    "deepseek_v4": (_dsml("tool_calls"),),
    "deepseek_v32": (_dsml("function_calls"),),
    "deepseek_v31": (DEEPSEEK_V31,),
    "deepseek_v3": (DEEPSEEK_V3,),
    "mistral": MISTRAL,
    "seed_oss": (SEED,),
    "qwen3_coder": (QWEN_XML,),
    "qwen3_xml": (QWEN_XML,),
    "glm45": (GLM_45, GLM_47),
    "glm47": (GLM_47, GLM_45),
    "poolside_v1": (GLM_45, GLM_47),
    "hermes": (HERMES,),
    "qwen3_json": (HERMES,),
    "phi4_mini_json": (FUNCTOOLS, PHI),
    "granite": (GRANITE,),
    "lfm2": (LFM,),
    "olmo3": (OLMO,),
    "pythonic": (PYTHONIC,),
    "llama4_pythonic": (LLAMA_4,),
    "llama3_json": (LLAMA_3, GEMMA_3),
    "llama4_json": (LLAMA_3,),
}
"""The first that fits a template is taken, so a format stands before any whose sign its templates have too."""
