"""lm-eval scores a task through the server as it does through transformers.

lm-eval is large, so its own test runs only after `.venv/bin/pip install 'lm-eval[api,hf]'`.
The other tests send the same requests.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
import yaml
from transformers import AutoTokenizer

from kvrelay.checkpoint.files import resolve_model
from tests.support.models import SMOL, reference_model
from tests.support.servers import MODEL_NAME, sdk

QUESTIONS = [
    {"question": "What is the capital of France?", "choices": ["Paris", "Rome", "the city of Bern"], "label": 0},
    {"question": "What colour is the sky on a clear day?", "choices": ["Green", "Blue", "Zürich 🦀"], "label": 1},
    {"question": "How many legs has a spider?", "choices": ["2", "6", "8"], "label": 2},
    {"question": "Which planet is the largest?", "choices": ["Mars", "Jupiter", "Earth"], "label": 1},
    {"question": "What do bees make?", "choices": ["Milk", "Silk", "Honey"], "label": 2},
    {"question": "What is the capital of Japan?", "choices": ["Tokyo", "Kyoto", "Osaka"], "label": 0},
]
INTRODUCTION = "Answer each of the questions below with as few words as you can, and do not explain your answer.\n\n"
ASKING = {"doc_to_text": "Question: {{question}}\nAnswer:", "description": INTRODUCTION, "num_fewshot": 2}
ANSWER = {"doc_to_target": " {{choices[label]}}", "target_delimiter": ""}
UNTIL = {"until": ["\n"], "max_gen_toks": 8}
TASKS = {
    "choose": ASKING | {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "score": ASKING | ANSWER | {"output_type": "loglikelihood"},
    "write": ASKING | ANSWER | {"output_type": "generate_until", "generation_kwargs": UNTIL},
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"},
}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(resolve_model(SMOL))


def context(item):
    return f"{INTRODUCTION}Question: What is two and two?\nAnswer: Four\n\nQuestion: {item['question']}\nAnswer:"


def test_its_request_for_log_likelihoods(smol, tokenizer):
    prompts = [tokenizer.encode(f"{context(QUESTIONS[0])} {choice}") for choice in QUESTIONS[0]["choices"]]
    fields = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    reply = sdk(smol).completions.create(model=MODEL_NAME, prompt=prompts, **fields)

    for prompt, choice in zip(prompts, reply.choices, strict=True):
        rows = reference_model(resolve_model(SMOL))(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
        following = torch.tensor(prompt[1:])
        scores, tops = choice.logprobs.token_logprobs[1:-1], choice.logprobs.top_logprobs[1:-1]
        assert scores == pytest.approx(rows.gather(1, following[:, None])[:, 0].tolist(), abs=2e-3)
        is_greedy = [score == max(top.values()) for score, top in zip(scores, tops, strict=True)]
        assert is_greedy == (rows.argmax(-1) == following).tolist()
        assert set(is_greedy) == {True, False}


def test_its_request_for_generations(smol, tokenizer):
    prompts = [tokenizer.encode(context(item)) for item in QUESTIONS[:2]]
    fields = {"temperature": 0, "max_tokens": 6, "stop": [".", "\n", tokenizer.eos_token], "seed": 1234}
    reply = sdk(smol).completions.create(model=MODEL_NAME, prompt=prompts, **fields)

    for prompt, choice in zip(prompts, reply.choices, strict=True):
        tokens = reference_model(resolve_model(SMOL)).generate(
            torch.tensor([prompt]), max_new_tokens=6, do_sample=False
        )
        text = tokenizer.decode(tokens[0, len(prompt) :], skip_special_tokens=True)
        assert choice.text == text.split(".")[0].split("\n")[0] != ""


def write_tasks(folder):
    (folder / "data.json").write_text(json.dumps(QUESTIONS))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / "data.json")}}}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, "test_split": "test", **data, **task}))


def evaluate(folder, backend, arguments):
    """The scores of each task, and its answers to each question."""
    options = {"--model": backend, "--model_args": arguments, "--tasks": ",".join(TASKS), "--include_path": folder}
    options |= {"--batch_size": "4", "--device": "cpu", "--output_path": folder / backend}
    command = [sys.executable, "-m", "lm_eval", "--log_samples", *(part for pair in options.items() for part in pair)]
    subprocess.run(command, env=os.environ | OFFLINE | {"HF_DATASETS_CACHE": str(folder)}, check=True, timeout=900)
    [results] = (folder / backend).rglob("results_*.json")
    samples = {name: next(results.parent.glob(f"samples_{name}_*")).read_text().splitlines() for name in TASKS}
    answers = {name: [json.loads(line)["filtered_resps"] for line in lines] for name, lines in samples.items()}
    return json.loads(results.read_text())["results"], answers


def leaves(value):
    """lm-eval writes numbers as text."""
    if isinstance(value, list):
        return [leaf for each in value for leaf in leaves(each)]
    return [value if value in ("True", "False") else float(value)]


@pytest.mark.skipif(find_spec("lm_eval") is None, reason="needs lm-eval")
@pytest.mark.timeout(1800)
def test_lm_eval_itself(smol, tmp_path):
    write_tasks(tmp_path)
    model = resolve_model(SMOL)
    server = f"model={MODEL_NAME},tokenizer={model},base_url={smol.url}/v1/completions"
    scores, answers = evaluate(tmp_path, "local-completions", server)
    expected_scores, expected = evaluate(tmp_path, "hf", f"pretrained={model},dtype=float32")

    for name in TASKS:
        assert len(answers[name]) == len(QUESTIONS)
        numbers = {key: value for key, value in expected_scores[name].items() if isinstance(value, float)}
        assert {key: scores[name][key] for key in numbers} == pytest.approx(numbers, rel=1e-3)
        assert any(numbers.values())
    for name in ("choose", "score", "read"):
        assert leaves(answers[name]) == pytest.approx(leaves(expected[name]), abs=2e-3)
    assert answers["write"] == expected["write"]
    assert all(text.strip() for [text] in answers["write"])
