"""Two `kvrelay serve` processes that are told where the pool is and nothing else about it, with a real model."""

import pytest
from transformers import AutoTokenizer

from kvrelay.bench.cluster import Cluster
from kvrelay.checkpoint.files import resolve_model
from tests.support.engines import whole_blocks
from tests.support.models import SMOL, reference_tokens
from tests.support.servers import MODEL_NAME, cached, complete, token_ids

BLOCK = 32
ATTEMPTS = 3
STORY = "The keeper of the lighthouse climbed the stairs each evening, lit the lamp and wrote down the weather. "


@pytest.fixture(params=["folder", pytest.param("mooncake", marks=pytest.mark.mooncake)])
def servers(request, tmp_path, start_master):
    pool = f"dir://{tmp_path}/pool" if request.param == "folder" else f"file://{start_master().pool}"
    flags = ("--pool", pool, "--served-model-name", MODEL_NAME)
    settings = {"dtype": "float32", "device": "cpu", "kv_cache_config": {"max_tokens": 2048}}
    with Cluster({"OMP_NUM_THREADS": "1"}) as cluster:  # on busy cores, more would spin waiting for each other
        started = [cluster.start_server(name, SMOL, *flags, **settings) for name in "AB"]
        yield [server.wait_ready() for server in started]


def test_each_server_hits_what_the_other_computed(servers):
    """The second hit is on a server that has timed its model, so its load is raced against computing.

    These settings give up a hit while the host stalls, so a short one is tried again, with a prompt of its own.
    A wrong answer never is.
    """
    folder = resolve_model(SMOL)
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def hit_and_expected(writer, reader, title):
        prompt = title + STORY * 7 + "One night"
        ids = tokenizer.encode(prompt)
        tokens = reference_tokens(folder, ids)
        cold = complete(writer, prompt)
        writer.client.wait_for_saves()
        warm = complete(reader, prompt)
        for reply in (cold, warm):
            assert (reply.choices[0].text, token_ids(reply)) == (tokenizer.decode(tokens), tokens)
        assert cached(cold) == {}
        assert sum(cached(warm).values()) <= whole_blocks(ids, BLOCK)
        return cached(warm), {"pool": whole_blocks(ids, BLOCK)}

    titles = (f"{number}. " for number in range(2 * ATTEMPTS))  # no two prompts begin with the same token
    for writer, reader in (servers, servers[::-1]):
        for _ in range(ATTEMPTS):
            hit, expected = hit_and_expected(writer, reader, next(titles))
            if hit == expected:
                break
        assert hit == expected
