"""A real checkpoint that thinks, calls a tool three times, and then answers, whatever it is asked.

No small trained model does that of its own accord. This one's weights give each token of its script one successor, and
its chat template begins each of its turns with a token that says which part of the script is due.
"""

import json
from itertools import pairwise

import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer

from tests.support.models import save_tiny_model
from tests.support.templates import save_tokenizer

NUM_CALLS = 3
ANSWER = "It is sunny."
HIDDEN = 64

_THOUGHT = [f"(step {number})" for number in range(36)]
"""Longer than a block, so that a hit can only be whole if the reply is sent back as it came."""
_TEMPLATE = r"""
{%- for tool in tools or [] %}{{ "Tool: " ~ (tool | tojson) ~ "\n" }}{% endfor %}
{%- set seen = namespace(results=0) %}
{%- macro cue() %}{{ "<|im_start|>assistant\n" ~ ("[call]" if seen.results < NUM_CALLS else "[answer]") }}{% endmacro %}
{%- for message in messages %}
  {{- cue() if message.role == "assistant" else "<|im_start|>" ~ message.role ~ "\n" }}
  {%- if message.role == "tool" %}{% set seen.results = seen.results + 1 %}{% endif %}
  {%- if message.reasoning_content %}{{ "<think>\n" ~ message.reasoning_content ~ "\n</think>\n\n" }}{% endif %}
  {{- message.content }}
  {%- for call in message.tool_calls or [] %}
    {{- "<tool_call>\n" ~ (call.function | tojson) ~ "\n</tool_call>" }}
  {%- endfor %}
  {{- "<|im_end|>\n" }}
{%- endfor %}
{{- cue() if add_generation_prompt }}""".replace("NUM_CALLS", str(NUM_CALLS))


def save_tool_user(folder, name, arguments, context=4096):
    call = ["<tool_call>", f'\n{{"name": "{name}", "arguments": ', json.dumps(arguments) + "}\n", "</tool_call>"]
    thought = ["<think>", f"\n{_THOUGHT[0]}", *_THOUGHT[1:], "(done)\n", "</think>"]
    scripts = [["[call]", *thought, "\n\n", *call], ["[answer]", ANSWER]]
    save_tokenizer(folder, _TEMPLATE, markers="added")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    pieces = [piece for script in scripts for piece in script if len(tokenizer.encode(piece).ids) > 1]
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in pieces])
    tokenizer.save(str(folder / "tokenizer.json"))
    save_tiny_model(folder, vocab_size=tokenizer.get_vocab_size(), hidden_size=HIDDEN, max_position_embeddings=context)
    _teach(folder, [tokenizer.encode("".join([*script, "<|im_end|>"])).ids for script in scripts])
    return folder


def _teach(folder, scripts):
    weights = load_file(folder / "model.safetensors")
    embeddings, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    weights["model.norm.weight"] = torch.ones(HIDDEN)
    head.zero_()
    for dimension, (token, successor) in enumerate(pair for script in scripts for pair in pairwise(script)):
        embeddings[token, dimension] = 1000  # far more than the layers add
        head[successor, dimension] = 10
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
