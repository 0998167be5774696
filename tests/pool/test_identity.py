"""Who hits and who must not. A and B are engines on one pool; B is always fresh, so a hit can only be the pool's."""

import copy
import json
import os
import shutil
import subprocess
import sys
from array import array

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.connector import CacheSpec, ConnectorContext, LayerGroup
from kvrelay.core.hashing import BlockHashes, digest
from kvrelay.core.request import CachedTokens
from kvrelay.kernels import checksum
from kvrelay.model.fingerprint import fingerprint
from kvrelay.pool.keys import KeySpace, checksum_seed
from tests.support.engines import BLOCK, whole_blocks
from tests.support.models import random_prompt, reference_model, reference_tokens

PROMPT = random_prompt(70)
HIT, MISS = CachedTokens(pool=64), CachedTokens()


def test_every_length_is_right_and_the_last_token_is_always_computed(pool, llama, start_engine):
    prompts = [random_prompt(length, seed=length) for length in (1, BLOCK - 1, BLOCK, BLOCK + 1, 20 * BLOCK)]
    start_engine(llama, **pool).generate_all(prompts)
    b = start_engine(llama, **pool)

    answers = b.generate_all(prompts)

    assert [answer.tokens for answer in answers] == [reference_tokens(llama, prompt) for prompt in prompts]
    assert [answer.cached for answer in answers] == [CachedTokens(pool=n) for n in (0, 0, 0, BLOCK, 19 * BLOCK)]
    assert b.metric("prompt_tokens_computed_total") == 1 + (BLOCK - 1) + BLOCK + 1 + BLOCK


def test_five_turns_on_alternating_servers_reuse_the_whole_history(pool, llama, start_engine):
    servers, history = [start_engine(llama, **pool) for _ in range(2)], []
    for turn in range(5):
        prompt = history + random_prompt(25, seed=turn)
        answer = servers[turn % 2].generate(prompt, max_tokens=20)
        assert answer.tokens == reference_tokens(llama, prompt, 20)
        assert answer.cached.total == (whole_blocks(history) if history else 0)
        assert answer.cached.pool >= (2 * BLOCK if history else 0)
        history = prompt + answer.tokens


def test_a_copy_at_another_path_with_its_dtype_named_hits(pool, llama, start_engine, tmp_path):
    start_engine(llama, dtype="auto", **pool).generate(PROMPT)
    answer = start_engine(shutil.copytree(llama, tmp_path / "copy"), dtype="float32", **pool).generate(PROMPT)
    assert (answer.tokens, answer.cached) == (reference_tokens(llama, PROMPT), HIT)


def test_a_process_with_another_hash_seed_writes_the_same_keys(llama, start_engine, tmp_path):
    script = (
        f"from tests.support.engines import *; LocalEngine({str(llama)!r}, pool={str(tmp_path)!r}).generate({PROMPT})"
    )
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "12345"}, check=True)
    answer = start_engine(llama, pool=tmp_path).generate(PROMPT)
    assert (answer.tokens, answer.cached) == (reference_tokens(llama, PROMPT), HIT)


def change_one_weight(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.self_attn.k_proj.weight"][3, 5] += 1
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def change_the_rope(folder):
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] *= 2
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("change", [change_one_weight, change_the_rope])
def test_a_changed_model_in_the_same_folder_misses(change, pool, llama, start_engine, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    start_engine(folder, **pool).generate(PROMPT)
    change(folder)
    answer = start_engine(folder, **pool).generate(PROMPT)
    assert (answer.tokens, answer.cached) == (reference_tokens(folder, PROMPT), MISS)


def folder_store(**settings):
    return {"kv_connector_config": {"folder_store": settings}}


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ({"dtype": "float16"}, {"dtype": "bfloat16"}),
        ({}, {"cache": {"tokens_per_block": 2 * BLOCK}}),
        ({}, folder_store(namespace="other")),
        (folder_store(model_key="one"), folder_store(model_key="two")),
    ],
)
def test_another_dtype_block_size_or_namespace_misses(a, b, llama, start_engine, tmp_path):
    start_engine(llama, pool=tmp_path, **a).generate(PROMPT)
    other, same = (start_engine(llama, pool=tmp_path, **settings) for settings in (b, a))
    assert (other.generate(PROMPT).cached, same.generate(PROMPT).cached) == (MISS, HIT)
    assert other.metric("pool_hits_total") == 0, "the key must differ, not merely the checksum"


def test_only_the_same_salt_hits_in_the_pool_and_on_the_device(pool, llama, start_engine):
    a, b, c = (start_engine(llama, **pool) for _ in range(3))
    a.generate(PROMPT, cache_salt="one")
    assert [b.generate(PROMPT, cache_salt=salt).cached for salt in ("two", None, "one")] == [MISS, MISS, HIT]
    assert [a.generate(PROMPT, cache_salt=salt).cached for salt in ("", "one")] == [MISS, CachedTokens(device=64)]
    assert c.generate(PROMPT).cached == HIT


# Stored pools depend on the values below. A change to any of them needs a new format version.


def test_golden_keys():
    hashes = BlockHashes(4, "tenant")
    hashes.extend(array("i", range(9)), 9)
    spec = CacheSpec((LayerGroup((0, 2), window=16), LayerGroup((1, 3))), 4, 2, 8, "bfloat16")
    keys = KeySpace(ConnectorContext(spec, "f" * 64), "namespace", None)

    assert hashes.whole[1] == digest(parent=hashes.whole[0], tokens=np.arange(4, 8, dtype="<i4").tobytes())
    assert keys.key(0, hashes.whole[1]) == (
        "kv1-3689c94eb14cd348fe816a7579f8c981-c9493ff1a6d14df1de42560b41430bb914c7fb968fafb7fa98938e54f9bd81e3"
    )
    assert checksum_seed(keys.key(1, hashes.whole[0])) == 0xE7D1901E443E8DCD


def test_adapters_images_drafts_and_ranks_enter_keys_as_defined():
    """Written again from docs/format.md."""
    hashes, ids = BlockHashes(4, None, b"adapter", [(5, b"one"), (7, b"two")], True), np.arange(9, dtype="<i4")
    hashes.extend(array("i", range(9)), 9)
    first = digest(parent=digest(adapter=b"adapter"), tokens=ids[:5].tobytes())
    images = digest(start=5, image=b"one") + digest(start=7, image=b"two")
    assert hashes.whole == [first, digest(block=digest(parent=first, tokens=ids[4:].tobytes()), images=images)]

    spec = CacheSpec((LayerGroup((0, 1)),), 4, 2, 8, "float16")
    model = digest(format=1, epoch=1, model="f", dtype="float16", tokens_per_block=4)
    group = digest(model=model, layers="0,1", layers_per_page=2, sink_tokens=0, heads="2:4")
    keys = KeySpace(ConnectorContext(spec, "f", rank=1, tensor_parallel_size=4), None, None)
    assert keys.key(0, first) == f"kv1-{group[:16].hex()}-{first.hex()}"


def test_a_stored_buffer_is_part_of_the_fingerprint(tiny_model):
    model = copy.deepcopy(reference_model(tiny_model("glm4_moe")))
    before = fingerprint(model)
    model.model.layers[1].mlp.gate.e_score_correction_bias[0] += 1
    assert fingerprint(model) != before


def test_golden_fingerprint(llama):
    model = type(reference_model(llama))(reference_model(llama).config)
    for parameter in model.parameters():
        parameter.data = torch.arange(parameter.numel(), dtype=torch.float32).view_as(parameter)
    assert fingerprint(model) == "36d9bde9bf34a314faf258e81c557adb147ffbcc006ee9952d6c497c4d1a6fde"


def test_the_checksum_follows_its_definition():
    """Written again from docs/format.md, in Python's own integers."""
    kv, mask, golden = bytes(range(256)), 2**64 - 1, 0x9E3779B97F4A7C15

    def multiplier(position):
        z = (position + 1) * golden & mask
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & mask
        z = (z ^ z >> 27) * 0x94D049BB133111EB & mask
        return z ^ z >> 31 | 1

    def of_head(head):
        words = [int.from_bytes(kv[at : at + 4], "little") for at in range(128 * head, 128 * head + 128, 4)]
        return sum(word * multiplier(i) for i, word in enumerate(words)) + (2**63 + 5) + head * golden & mask

    got = checksum.weighted_sums(np.frombuffer(kv, np.uint8), 2) + checksum.bindings([2**63 + 5], 2)[0]
    assert got.tolist() == [of_head(0), of_head(1)] == [13202075696056435205, 6807032436025912090]
    assert multiplier(0) == 0xE220A8397B1DCDAF  # SplitMix64's published first output


def test_the_checksum_notices_swapped_shifted_zeroed_and_flipped_ranges():
    rng = np.random.default_rng(0)
    page = rng.integers(1, 256, 4096, dtype=np.uint8)
    sums = {checksum.weighted_sums(page, 1).item()}
    for start in range(0, 2000, 8):
        swapped, shifted, zeroed, signs = (page.copy() for _ in range(4))
        swapped[start : start + 64], swapped[-64:] = page[-64:], page[start : start + 64]
        shifted[start:] = np.roll(page[start:], 4)
        zeroed[start : start + 4] = 0
        signs[[start + 7, start + 15]] ^= 0x80
        sums |= {checksum.weighted_sums(damaged, 1).item() for damaged in (swapped, shifted, zeroed, signs)}
    assert len(sums) == 1 + 4 * 250
