"""Request fields that would change the answer, and that this server does not honour."""

from collections.abc import Mapping

from kvrelay.errors import RequestError

_UNSUPPORTED: Mapping[str, tuple[str, list[object]]] = {
    # field: (the feature that it asks for, the values that ask for nothing)
    "n": ("more than one choice", [1]),
    "best_of": ("more than one choice", [1]),
    "echo": ("echoing the prompt", [False]),
    "suffix": ("filling in the middle", [""]),
    "tools": ("tool calling", [[]]),
    "tool_choice": ("tool calling", ["none", "auto"]),
    "functions": ("tool calling", [[]]),
    "function_call": ("tool calling", ["none", "auto"]),
    "response_format": ("structured output", [{"type": "text"}]),
    "modalities": ("output other than text", [["text"]]),
    "audio": ("output other than text", []),
    "reasoning_effort": ("a reasoning budget", ["none"]),
    "web_search_options": ("web search", []),
    # vLLM's and TensorRT-LLM's
    "use_beam_search": ("beam search", [False]),
    "prompt_logprobs": ("scoring the prompt", [False]),
    "truncate_prompt_tokens": ("truncating the prompt", []),
    "structured_outputs": ("structured output", []),
    "guided_json": ("structured output", []),
    "guided_regex": ("structured output", []),
    "guided_choice": ("structured output", []),
    "guided_grammar": ("structured output", []),
    "chat_template": ("a template in the request", []),
    "add_generation_prompt": ("leaving out the assistant's header", [True]),
    "continue_final_message": ("continuing a message", [False]),
    "include_stop_str_in_output": ("keeping the stop string", [False]),
}


def refuse_unsupported(fields: Mapping[str, object]) -> None:
    for field, (feature, harmless) in _UNSUPPORTED.items():
        value = fields.get(field)
        if value is not None and value not in harmless:
            raise RequestError(field, f"{field}: {feature} is not supported")
