"""SmolLM2's tokenizer, with chat templates in the manner of models that call tools and think."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from kvrelay.checkpoint.files import resolve_model
from tests.support.models import SMOL, VOCAB

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"]

HERMES = r"""
{%- for tool in tools or [] %}{{ "Tool: " ~ (tool | tojson) ~ "\n" }}{% endfor %}
{%- for message in messages %}
  {{- "<|im_start|>" ~ message.role ~ "\n" }}
  {%- if message.reasoning_content %}{{ "<think>\n" ~ message.reasoning_content ~ "\n</think>\n\n" }}{% endif %}
  {{- message.content }}
  {%- for call in message.tool_calls or [] %}
    {{- ("\n" if message.content or not loop.first else "") ~ "<tool_call>\n" }}
    {{- (call.function | tojson) ~ "\n</tool_call>" }}
  {%- endfor %}
  {{- "<|im_end|>\n" }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- "<|im_start|>assistant\n" }}
  {%- if enable_thinking is false %}{{ "<think>\n\n</think>\n\n" }}{% elif must_think %}{{ "<think>\n" }}{% endif %}
{%- endif %}"""

LLAMA3 = r"""
{%- for tool in tools or [] %}{{ "Tool: " ~ (tool | tojson) ~ "\n" }}{% endfor %}
{%- for message in messages %}
  {{- "<|im_start|>" ~ ("ipython" if message.role == "tool" else message.role) ~ "\n" }}
  {%- if "tool_calls" in message %}
    {%- set function = message.tool_calls[0].function %}
    {{- {"name": function.name, "parameters": function.arguments} | tojson }}
  {%- else %}{{ message.content }}{% endif %}
  {{- "<|im_end|>\n" }}
{%- endfor %}
{{- "<|im_start|>assistant\n" if add_generation_prompt }}"""


def save_tokenizer(folder, template, markers="text"):
    """`markers` are `text`, which takes several tokens, or `added` or `special` tokens of their own."""
    backend = Tokenizer.from_file(str(resolve_model(SMOL, weights=False) / "tokenizer.json"))
    if markers != "text":
        (backend.add_tokens if markers == "added" else backend.add_special_tokens)(MARKERS)
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


NINE_CHARACTER_IDS = r"""
{%- macro checked(id) %}{{ id if id | length == 9 else raise_exception("an id has 9 characters") }}{% endmacro %}
{%- set system = messages[0].content ~ "\n\n" if messages[0].role == "system" else "" %}
{%- for tool in tools or [] %}{{ "Tool: " ~ (tool | tojson) ~ "\n" }}{% endfor %}
{%- for message in messages if message.role != "system" %}
  {%- if message.role == "user" %}{{ "[ASK]" ~ (system if loop.last else "") ~ message.content ~ "[/ASK]" }}
  {%- elif message.role == "tool" %}{{ "[RESULT " ~ checked(message.tool_call_id) ~ "]" ~ message.content }}
  {%- else %}{{ message.content }}
    {%- for call in message.tool_calls or [] %}
      {{- "[CALL " ~ checked(call.id) ~ "]" ~ call.function.name }}
      {%- for name, value in call.function.arguments | items %} {{ name }}={{ value }}{% endfor %}
    {%- endfor %}
  {%- endif %}
{%- endfor %}"""
"""As Mistral's do, it also shows the system message only while the user has the last word."""

TOOLS_IN_SYSTEM_MESSAGE = r"""
{%- for message in messages %}
  {{- "<|im_start|>" ~ message.role ~ "\n" ~ message.content }}
  {%- if message.role == "system" and message.tools %}{{ "<tools>" + message.tools + "</tools>" }}{% endif %}
  {{- "<|im_end|>\n" }}
{%- endfor %}
{{- "<|im_start|>assistant\n" if add_generation_prompt }}"""

PLAIN = r"""
{%- for message in messages %}{{ "<|im_start|>" ~ message.role ~ "\n" ~ message.content ~ "<|im_end|>\n" }}{% endfor %}
{{- "<|im_start|>assistant\n" if add_generation_prompt }}"""

SPACED = r"""
{%- for message in messages %}{{ message.role ~ ": " ~ message.content ~ " " }}{% endfor %}
{{- "assistant:" if add_generation_prompt }}"""

TAGGED = r"""
{%- for message in messages %}{{ "<" ~ message.role ~ ">" ~ message.content }}{% endfor %}
{{- "<assistant>" if add_generation_prompt }}"""

FIRST_WORD = 8
"""Of `save_sentencepiece`'s vocabulary. Token `n` from there on is the word `wn`."""


def save_sentencepiece(folder, template):
    """It treats spaces as Llama 2's does: one is put before each text, and taken off again by the decoder."""
    special = ["<unk>", "<s>", "</s>", "<user>", "<assistant>"]
    pieces = [*special, "▁", "▁user:", "▁assistant:", *(f"▁w{token}" for token in range(FIRST_WORD, VOCAB))]
    backend = Tokenizer(models.WordLevel({piece: token for token, piece in enumerate(pieces)}, "<unk>"))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", left=1)])
    backend.add_special_tokens(special)
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
