"""A checkpoint's `generation_config.json`."""

import copy
import json
import pickle
from dataclasses import asdict, replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvrelay import LLM, SamplingParams
from kvrelay.bench.cluster import Cluster
from kvrelay.bench.prompts import Prompts
from kvrelay.errors import ConfigError
from tests.support.grpc_server import GrpcServer
from tests.support.models import VOCAB, random_prompt, save_tiny_model
from tests.support.scripted import ScriptedServer
from tests.support.servers import MODEL_NAME, sdk, start_server
from tests.support.templates import PLAIN, TAGGED, save_sentencepiece, save_tokenizer

DRAWS = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.1}
NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
PROMPT = random_prompt(300, seed=7)


@pytest.fixture
def serve(tmp_path):
    def start(config, encoding="utf-8"):
        text = config if isinstance(config, str) else json.dumps(config)
        (tmp_path / "generation_config.json").write_text(text, encoding)
        return ScriptedServer(save_tokenizer(tmp_path, PLAIN))

    return start


def last_draw(server):
    return {name: getattr(server.engine.requests[-1].params, name) for name in DRAWS}


def draw_of(server, **fields):
    server.chat("", extra_body=fields)
    return last_draw(server)


@pytest.fixture(scope="module")
def penalised(tmp_path_factory):
    folder = save_sentencepiece(save_tiny_model(tmp_path_factory.mktemp("penalised")), TAGGED)
    config = {"do_sample": False, "temperature": 0.7, "repetition_penalty": 3.0, "max_new_tokens": 12}
    (folder / "generation_config.json").write_text(json.dumps(config))
    return folder


def reference(folder, prompt=PROMPT, **given):
    """transformers, left to read the checkpoint's defaults itself."""
    ids = torch.tensor([prompt])
    model = AutoModelForCausalLM.from_pretrained(folder)
    return model.generate(ids, attention_mask=torch.ones_like(ids), **given)[0, len(prompt) :].tolist()


def test_http_answers_as_transformers_does_and_benchmarks_stay_plain(penalised):
    plain = reference(penalised, repetition_penalty=1.0)
    assert plain != reference(penalised)
    with Cluster() as cluster:
        server = start_server(cluster, penalised).wait_ready()
        client, ids = sdk(server), {"return_token_ids": True}
        messages = [{"role": "user", "content": "w10 w11"}]
        reply = client.chat.completions.create(model=MODEL_NAME, messages=messages, extra_body=ids)
        assert reply.choices[0].token_ids == reference(penalised, [3, 10, 11, 4])
        for own, expected in (({}, reference(penalised)), ({"repetition_penalty": 1}, plain)):
            reply = client.completions.create(model=MODEL_NAME, prompt=PROMPT, max_tokens=12, extra_body=ids | own)
            assert reply.choices[0].token_ids == expected
        fields = Prompts(VOCAB, 0).fields(server.client, torch.tensor(PROMPT).numpy(), 12)
        assert server.client.stream(**fields, **ids).token_ids == plain


def test_python_answers_as_transformers_does(penalised):
    with LLM(penalised, device="cpu", kv_cache_config={"max_tokens": 2048}) as llm:
        assert llm.generate(PROMPT).token_ids == reference(penalised)
        assert llm.generate(PROMPT, SamplingParams()).token_ids == reference(penalised, max_new_tokens=16)
        short = replace(SamplingParams(), max_tokens=12)
        results = llm.generate([PROMPT] * 2, [short, replace(short, repetition_penalty=1.0)])
    assert [each.token_ids for each in results] == [reference(penalised), reference(penalised, repetition_penalty=1.0)]


def test_grpc_answers_as_transformers_does(penalised):
    with Cluster() as cluster:
        server = GrpcServer(cluster, penalised).wait_ready()
        assert list(server.complete(PROMPT, 12).output_token_ids) == reference(penalised)
        own = server.complete(PROMPT, 12, sampling_config={"repetition_penalty": 1})
        assert list(own.output_token_ids) == reference(penalised, repetition_penalty=1.0)


@pytest.mark.parametrize("switch", [{}, {"do_sample": True}])
def test_a_requests_own_values_win_even_if_they_are_neutral(serve, switch):
    server = serve(DRAWS | switch)
    assert draw_of(server) == draw_of(server, temperature=None) == DRAWS
    assert draw_of(server, **NEUTRAL) == NEUTRAL
    assert draw_of(server, top_k=5) == DRAWS | {"top_k": 5}


def test_do_sample_false_is_greedy_unless_the_request_asks_for_a_draw(serve):
    server = serve(DRAWS | {"do_sample": False})
    assert draw_of(server)["temperature"] == 0
    assert draw_of(server, top_p=0.5) == DRAWS | {"top_p": 0.5}
    assert draw_of(server, temperature=1) == DRAWS | {"temperature": 1}


def test_max_new_tokens_is_a_default_that_never_gets_a_request_refused(serve):
    server = serve({"max_new_tokens": 4000, "max_length": 20})
    server.chat("")
    server.chat("", max_tokens=4050)
    server.chat("", extra_body={"min_tokens": 4010})
    server.chat("", [{"role": "user", "content": "a " * 200}])
    server.sdk.completions.create(model=MODEL_NAME, prompt="a")
    assert [each.params.max_tokens for each in server.engine.requests] == [4000, 4050, 4010, None, 16]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(serve, encoding):
    text = '{\r\n\t"temperature": 1e-06, "top_k": 20.0, "top_p": 1, "min_p": null, "_from_model_config": true}\r\n'
    assert draw_of(serve(text, encoding)) == NEUTRAL | {"temperature": 1e-6, "top_k": 20}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("temperature", "hot"),
        ("top_p", 95),
        ("top_k", 0.5),
        ("min_p", True),
        ("do_sample", "no"),
        ("max_new_tokens", 0),
    ],
)
def test_a_bad_value_is_refused_at_start_up_by_name(serve, key, value):
    with pytest.raises(ConfigError, match=f"generation_config.json: {key} must be"):
        serve({key: value})


def test_a_key_that_is_not_applied_is_named_in_the_log(serve, caplog):
    serve({"num_beams": 1, "typical_p": 1.0, "no_repeat_ngram_size": 3})
    assert "sets no_repeat_ngram_size, which" in caplog.text


def test_the_defaults_of_sampling_params_are_still_plain_to_read():
    params = SamplingParams()
    assert (params.temperature * 2, params.top_k + 1, params.max_tokens, f"{params.top_p:.1f}") == (2, 1, 16, "1.0")
    assert params == SamplingParams(**NEUTRAL) == pickle.loads(pickle.dumps(params)) == copy.deepcopy(params)
    assert json.loads(json.dumps(asdict(params))).items() >= NEUTRAL.items()
    assert "temperature=1.0, top_k=0," in repr(params)
