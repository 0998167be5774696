"""The room that a benchmark says a hybrid model's snapshots take."""

from pathlib import Path
from types import SimpleNamespace

import msgspec

from kvrelay.bench.load.snapshots import SnapshotBytes
from kvrelay.bench.model_shape import ModelShape
from tests.support.engines import BLOCK
from tests.support.models import random_prompt


def test_only_what_a_workload_leaves_in_the_pool_is_counted(tiny_model, start_engine, pool):
    engine = start_engine(tiny_model("qwen3_5_text"), **pool)
    ready, prompt = engine.ready, random_prompt(9 * BLOCK + 10, seed=1)
    snapshots = SnapshotBytes(pool["pool"], SimpleNamespace(engine=msgspec.structs.asdict(ready), block_tokens=BLOCK))
    engine.generate(random_prompt(40), max_tokens=1)
    with snapshots:
        engine.generate(prompt[: 4 * BLOCK + 10], max_tokens=1)
        engine.generate(prompt, max_tokens=1)

    page_bytes = ready.kv_bytes_per_token * BLOCK
    assert snapshots.over_attention() == (ready.snapshot_bytes + page_bytes) / (9 * page_bytes)


def test_the_tiny_hybrid_has_the_proportions_of_the_9b():
    examples = Path(__file__).parents[2] / "examples"
    shapes = (ModelShape.read(str(examples / f"{name}-shape"), "auto") for name in ("tiny-qwen3.5", "qwen3.5-9b"))
    assert [shape.state_bytes / shape.kv_bytes_per_token for shape in shapes] == [1608, 1608]
