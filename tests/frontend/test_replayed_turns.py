"""Real servers with real templates: the turn after a call hits all of the call."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from kvrelay.bench.cluster import Cluster
from tests.support.models import save_tiny_model
from tests.support.real_templates import EOS, FOLDER, Model, real_template, save_small_tokenizer
from tests.support.servers import QUESTION, cached, chat, start_server
from tests.support.templates import PLAIN


class Note(BaseModel):
    sizes: list[Literal[1, 20]] = Field(min_length=6, max_length=6)
    text: str = Field(min_length=40, max_length=40)


@pytest.mark.parametrize(("name", "model_type"), [("qwen3_coder", "qwen3_moe"), ("gptoss", "gpt_oss")])
def test_a_call_that_is_sent_back_hits(tmp_path, name, model_type):
    """Random weights choose their own spacing and header. The template comes by its flag."""
    save_small_tokenizer(tmp_path, real_template(name), has_merges=False, more_markers=["<|constrain|>"])
    model, tools = Model(tmp_path), [openai.pydantic_function_tool(Note)]
    thought_end = model.tokenizer.added_token("<|end|>")
    num_prompt_tokens = len(model.prompt(QUESTION, json.loads(json.dumps(tools))).token_ids)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": PLAIN}))
    save_tiny_model(tmp_path, model_type, vocab_size=320, eos_token_id=EOS, max_position_embeddings=4096)
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    sampling = {"temperature": 1, "max_tokens": 1000, "logit_bias": {thought_end: 2} if thought_end else {}}

    with Cluster(environment={"OMP_NUM_THREADS": "1"}) as cluster:
        server = start_server(cluster, tmp_path, "--chat-template", FOLDER / f"{name}.jinja").wait_ready()
        for seed in range(3):
            salt = {"cache_salt": f"seed {seed}"}
            reply = chat(server, seed=seed, extra_body=salt, **fields, **sampling)
            [call] = (message := reply.choices[0].message).tool_calls
            Note.model_validate_json(call.function.arguments)
            result = {"role": "tool", "tool_call_id": call.id, "content": "Done"}
            again = chat(server, [*QUESTION, message, result], max_tokens=1, extra_body=salt, **fields)

            assert (reply.usage.prompt_tokens, reply.usage.completion_tokens > 64) == (num_prompt_tokens, True)
            assert cached(again) == {"device": reply.usage.total_tokens - 1}  # the last token was never computed
