"""Request fields that would change the answer, and that this server does not honour."""

from collections.abc import Mapping

from kvrelay.errors import RequestError

Refusals = Mapping[str, tuple[str, list[object]]]
"""For each field, by its dotted name, the feature that it asks for, and the values that ask for nothing."""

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
    "length_penalty": ("beam search", [0, 0.0, 1, 1.0]),
    "no_repeat_ngram_size": ("banning repeated n-grams", [0]),
    "prompt_ignore_length": ("exempting the prompt from penalties", [0]),
    "prompt_logprobs": ("scoring the prompt other than by echo with logprobs", [False]),
    "truncate_prompt_tokens": ("truncating the prompt", []),
    "prompt_embeds": ("a prompt of embeddings", []),
    "allowed_token_ids": ("a list of allowed tokens", []),
    "bad_words": ("a list of banned words", [[]]),
    "bad": ("a list of banned words", [[], ""]),
    "bad_token_ids": ("banning tokens other than by logit_bias", [[]]),
    "kv_transfer_params": ("a hand-off other than by disaggregated_params", [{}]),
    "logits_processors": ("custom logits processing", [[]]),
    "structural_tag": ("a structural tag", []),
    "guided_whitespace_pattern": ("choosing the whitespace of JSON", []),
    "structured_outputs.whitespace_pattern": ("choosing the whitespace of JSON", []),
    "structured_outputs.disable_any_whitespace": ("choosing the whitespace of JSON", [False]),
    "structured_outputs.disable_additional_properties": ("closing a schema other than in the schema", [False]),
    "structured_outputs.structural_tag": ("a structural tag", []),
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
    for name, (feature, harmless) in refusals.items():
        field, _, inner = name.partition(".")
        value = fields.get(field)
        if inner:
            value = value.get(inner) if isinstance(value, dict) else None
        if value is not None and not any(value == each and type(value) is type(each) for each in harmless):
            raise RequestError(field, f"{name}: {feature} is not supported")
