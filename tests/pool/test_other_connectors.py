"""Connectors loaded by module and class, under a real model."""

from typing import ClassVar

import pytest
import torch

from examples.file_connector import FileScheduler, FileWorker, path_of
from kvrelay.connector import KvCacheConnectorScheduler, KvCacheConnectorWorker
from kvrelay.core.request import CachedTokens
from kvrelay.errors import ConfigError
from tests.support.models import random_prompt, reference_tokens

PROMPT = random_prompt(150)


def connector(folder, scheduler="FileScheduler", worker="FileWorker", module=__name__):
    names = {"connector_module": module, "connector_scheduler_class": scheduler, "connector_worker_class": worker}
    return {"kv_connector_config": {**names, "connector_options": {"folder": str(folder)}}}


class QueryScheduler(KvCacheConnectorScheduler):
    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return FileScheduler.reserve_prefix(self, request, num_computed_tokens, 0)


class LayerWorker(FileWorker):
    """Brings each layer of a load only when the model is about to need it."""

    calls: ClassVar = []

    def start_load_kv(self, meta):
        self._loads = meta.prefix_loads
        self._reports += [load.report(load.pages) for load in self._loads]

    def wait_for_layer_load(self, layer):
        self.calls.append(("load", layer))
        for ref in (ref for load in self._loads for ref in load.pages):
            stored = bytearray(path_of(self.context, ref.group, ref.block_hash).read_bytes())
            self._layer(self._pages[ref.page], layer).copy_(
                self._layer(torch.frombuffer(stored, dtype=torch.uint8), layer)
            )

    def save_kv_layer(self, layer):
        self.calls.append(("save", layer))

    def wait_for_save(self):
        self.calls.append("end")

    def _layer(self, page, layer):
        spec = self.context.spec
        return page[: spec.kv_bytes].view(spec.num_kv_heads, spec.layers_per_page, -1)[:, layer]


class LoadOnlyScheduler(FileScheduler):
    save_when = "never"


class CapacityWorker(KvCacheConnectorWorker):
    capacity_only = True

    def register_kv_cache_layout(self, layout):
        raise AssertionError("a capacity worker registers no KV")

    def start_load_kv(self, meta):
        raise AssertionError("a capacity worker costs nothing in a step")

    get_finished = get_finished_prefix_loads = wait_for_save = start_load_kv


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
@pytest.mark.parametrize("names", [{"module": "examples.file_connector"}, {"scheduler": "QueryScheduler"}])
def test_the_example_connector_shares_a_prefix_in_both_styles(model_type, names, tiny_model, start_engine, tmp_path):
    model = tiny_model(model_type)
    cold, hit = (start_engine(model, **connector(tmp_path, **names)).generate(PROMPT) for _ in range(2))
    assert cold.tokens == hit.tokens == reference_tokens(model, PROMPT)
    assert (cold.cached, hit.cached) == (CachedTokens(), CachedTokens(pool=144))


@pytest.mark.parametrize("overlap", [False, True])
def test_a_synchronous_load_that_fails_voids_the_step_that_ran_on_it(overlap, llama, start_engine, tmp_path):
    start_engine(llama, **connector(tmp_path)).generate(PROMPT)
    for page in tmp_path.iterdir():
        page.write_bytes(b"short")
    prompts = [PROMPT, random_prompt(20, seed=1)]
    answers = start_engine(llama, overlap=overlap, **connector(tmp_path)).generate_all(prompts)
    assert [answer.tokens for answer in answers] == [reference_tokens(llama, prompt) for prompt in prompts]
    assert answers[0].cached == CachedTokens()


def test_the_per_layer_hooks_surround_each_layer(llama, start_engine, tmp_path):
    start_engine(llama, **connector(tmp_path)).generate(PROMPT)
    answer = start_engine(llama, **connector(tmp_path, "LoadOnlyScheduler", "LayerWorker")).generate(PROMPT)
    assert (answer.tokens, answer.cached) == (reference_tokens(llama, PROMPT), CachedTokens(pool=144))
    assert LayerWorker.calls == [("load", 0), ("save", 0), ("load", 1), ("save", 1), "end"] * 8


def test_a_connector_that_only_lends_is_never_called_and_partial_reuse_stays(llama, start_engine, tmp_path):
    engine = start_engine(llama, **connector(tmp_path, worker="CapacityWorker"))
    assert [engine.generate(PROMPT).cached for _ in range(2)] == [CachedTokens(), CachedTokens(device=149)]


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ({"module": "no_such_module"}, "cannot import connector_module 'no_such_module'"),
        ({"worker": "FileScheduler"}, "no subclass of KvCacheConnectorWorker named 'FileScheduler'"),
        ({"worker": "KvCacheConnectorWorker"}, "lacks KvCacheConnectorWorker.start_load_kv"),
    ],
)
def test_a_connector_that_cannot_work_is_refused_at_start_up(names, words, llama, start_engine, tmp_path):
    with pytest.raises(ConfigError, match=words):
        start_engine(llama, **connector(tmp_path, **names))
