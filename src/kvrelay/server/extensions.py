"""The fields of vLLM and TensorRT-LLM that clients add to a request in any API: those followed, and those refused."""

from typing import Annotated, Any

from kvrelay.server.fields import Fields, Refusals, Texts, TokenIds, or_else

UNSUPPORTED_EXTENSIONS: Refusals = {
    "use_beam_search": ("beam search", [False]),
    "length_penalty": ("beam search", [0, 0.0, 1, 1.0]),
    "no_repeat_ngram_size": ("banning repeated n-grams", [0]),
    "prompt_ignore_length": ("exempting the prompt from penalties", [0]),
    "prompt_embeds": ("a prompt of embeddings", []),
    "bad": ("banning words other than by bad_words", [[], ""]),
    "bad_token_ids": ("banning tokens other than by logit_bias", [[]]),
    "kv_transfer_params": ("a hand-off other than by disaggregated_params", [{}]),
    "logits_processors": ("custom logits processing", [[]]),
    "guided_whitespace_pattern": ("choosing the whitespace of JSON", []),
    "structured_outputs.whitespace_pattern": ("choosing the whitespace of JSON", []),
    "structured_outputs.disable_any_whitespace": ("choosing the whitespace of JSON", [False]),
    "structured_outputs.disable_additional_properties": ("closing a schema other than in the schema", [False]),
    "chat_template": ("a template in the request", []),
    "mm_processor_kwargs": ("changing the image processor's settings", [{}]),
    "lora_request": ("choosing an adapter other than by model", []),
    "return_tokens_as_token_ids": ("spelling tokens as ids", [False]),
}


class SamplingFields(Fields):
    """The fields that pass to `SamplingParams` as they are. It owns their defaults."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: Annotated[str | Texts | None, or_else("stop", "a string or a list of them")] = None
    stop_token_ids: TokenIds | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    allowed_token_ids: TokenIds | None = None
    bad_words: Texts | None = None
    thinking_token_budget: int | None = None

    def given_sampling(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set.intersection(SamplingFields.model_fields)}
