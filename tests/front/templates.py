"""SmolLM2's tokenizer, with chat templates in the manner of models that call tools and think."""

import json

from tokenizers import Tokenizer

from kvrelay.model.files import resolve_model
from tests.support.models import SMOL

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
