"""The fields of a `GenerateRequest` that we cannot honour, which are refused and never ignored."""

from typing import Any

from kvrelay.errors import RequestError

_BEAMS = "beam search"
_DECAY = "top-p decay"

# By full name: the feature that each asks for, and the values that leave it off.
_FIELDS: dict[str, tuple[str, tuple[object, ...]]] = {
    "bad": ("banning words, other than by bad_token_ids,", ()),
    "lookahead_config": ("lookahead decoding", ()),
    "prompt_tuning_config": ("prompt tuning", ()),
    "disaggregated_params.request_type": ("a hand-off over gRPC", ()),
    "disaggregated_params.context_phase_params": ("a hand-off over gRPC", ()),
    "kv_cache_retention.policy": ("a named retention policy", ()),
    "lora_config.weights": ("sending an adapter with a request", ()),
    "lora_config.config_json": ("sending an adapter with a request", ()),
    "multimodal_input.image_data": ("an image over gRPC", ()),
    "output_config.return_context_logits": ("returning logits", ()),
    "output_config.return_generation_logits": ("returning logits", ()),
    "output_config.return_encoder_output": ("returning an encoder's output", ()),
    "sampling_config.beam_width": (_BEAMS, (1,)),
    "sampling_config.beam_width_array": (_BEAMS, ()),
    "sampling_config.beam_search_diversity_rate": (_BEAMS, (0,)),
    "sampling_config.early_stopping": (_BEAMS, (0, 1)),
    "sampling_config.length_penalty": (_BEAMS, (0, 1)),
    "sampling_config.no_repeat_ngram_size": ("banning repeated n-grams", (0,)),
    "sampling_config.prompt_ignore_length": ("exempting the prompt from penalties", (0,)),
    "sampling_config.top_p_decay": (_DECAY, (1,)),
    "sampling_config.top_p_min": (_DECAY, ()),
    "sampling_config.top_p_reset_ids": (_DECAY, (-1,)),
    "tokenized.query_token_ids": ("star attention", ()),
}


def refuse_unsupported(message: Any, prefix: str = "") -> None:
    for field, value in message.ListFields():  # only those that were set
        name = prefix + field.name
        if name in _FIELDS and value not in _FIELDS[name][1]:
            raise RequestError(name, f"{_FIELDS[name][0]} is not supported")
        if field.message_type:
            refuse_unsupported(value, f"{name}.")
