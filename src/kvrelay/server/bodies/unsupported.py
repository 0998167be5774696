"""Request fields that would change the answer, and that this server does not honour."""

from collections.abc import Mapping

from kvrelay.errors import RequestError

Refusals = Mapping[str, tuple[str, list[object]]]
"""For each field, the feature that it asks for, and the values that ask for nothing."""

_EVERYWHERE: Refusals = {
    "suffix": ("filling in the middle", [""]),
    "functions": ("the older form of tools", [[]]),
    "function_call": ("the older form of tool_choice", ["none", "auto"]),
    "modalities": ("output other than text", [["text"]]),
    "audio": ("output other than text", []),
    "verbosity": ("setting the reply's verbosity", ["medium"]),
    "web_search_options": ("web search", []),
    # vLLM's and TensorRT-LLM's
    "use_beam_search": ("beam search", [False]),
    "prompt_logprobs": ("scoring the prompt other than by echo with logprobs", [False]),
    "truncate_prompt_tokens": ("truncating the prompt", []),
    "prompt_embeds": ("a prompt of embeddings", []),
    "allowed_token_ids": ("a list of allowed tokens", []),
    "bad_words": ("a list of banned words", [[]]),
    "logits_processors": ("custom logits processing", [[]]),
    "structural_tag": ("a structural tag", []),
    "guided_whitespace_pattern": ("choosing the whitespace of JSON", []),
    "chat_template": ("a template in the request", []),
    "documents": ("passing documents to the template", [[]]),
    "mm_processor_kwargs": ("changing the image processor's settings", [{}]),
    "lora_request": ("choosing an adapter other than by model", []),
    "include_reasoning": ("hiding the reasoning", [True]),
    "thinking_token_budget": ("a budget for reasoning", []),
    "return_tokens_as_token_ids": ("spelling tokens as ids", [False]),
}
UNSUPPORTED: Refusals = {
    **_EVERYWHERE,
    "tools": ("tool calling outside chat", [[]]),
    "tool_choice": ("tool calling outside chat", ["none", "auto"]),
}
UNSUPPORTED_IN_CHAT: Refusals = {
    **_EVERYWHERE,
    "echo": ("echoing in chat", [False]),
    "add_special_tokens": ("adding special tokens to the template's own", [False]),
}


def refuse_unsupported(fields: Mapping[str, object], refusals: Refusals) -> None:
    for field, (feature, harmless) in refusals.items():
        value = fields.get(field)
        if value is not None and not any(value == each and type(value) is type(each) for each in harmless):
            raise RequestError(field, f"{field}: {feature} is not supported")
