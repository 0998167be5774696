"""Compare a model's perplexity with its KV in FP8 and in its own dtype.

The text is the Python language reference, which comes with Python, unless a file is given. The engine scores it in
passages of one length.
"""

import math
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean, stdev

from transformers import AutoTokenizer

from kvrelay.checkpoint.files import resolve_model
from tests.support.engines import LocalEngine
from tests.support.models import SMOL


def add_options(parser):
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--text", type=Path, help="a file of plain text")
    parser.add_argument("--passages", type=int, default=16)
    parser.add_argument("--length", type=int, default=1024, help="of a passage, in tokens")


def passages_of(text, folder, count, length):
    """Spread evenly over the text."""
    tokens = AutoTokenizer.from_pretrained(folder)(text, verbose=False).input_ids
    if count < 2 or len(tokens) < count * length:
        raise SystemExit(f"error: {len(tokens):,} tokens do not make {max(2, count)} passages of {length:,}")
    starts = [number * (len(tokens) // count) for number in range(count)]
    return [tokens[start : start + length] for start in starts]


def score(folder, passages, options, kv_dtype):
    """Each passage's mean loss, and the model's first choice at every position."""
    cache = {"dtype": kv_dtype, "tokens_per_block": 32, "max_tokens": 2 * options.length + 64}
    settings = {"dtype": options.dtype, "device": options.device, "max_batch_size": 1, "max_num_tokens": options.length}
    with closing(LocalEngine(folder, cache, **settings)) as engine:
        scores = [engine.generate(each, max_tokens=1, prompt_logprobs=1).prompt_logprobs for each in passages]
        losses = [-mean(token.chosen for token in passage) for passage in scores]
        print(
            f"{kv_dtype:9} {engine.ready.kv_bytes_per_token:,} bytes a token, perplexity {math.exp(mean(losses)):.3f}"
        )
    return losses, [token.top[0][0] for passage in scores for token in passage]


def main(options, stack):
    folder = resolve_model(options.model)
    text = options.text.read_text(encoding="utf-8") if options.text else "\n".join(topics.values())
    passages = passages_of(text, folder, options.passages, options.length)
    losses, choices = zip(*(score(folder, passages, options, each) for each in (options.dtype, "fp8")), strict=True)
    added = [rounded - plain for plain, rounded in zip(*losses, strict=True)]
    same = mean(plain == rounded for plain, rounded in zip(*choices, strict=True))
    print(f"ratio {math.exp(mean(added)):.4f}, with a standard error of {stdev(added) / len(added) ** 0.5:.4f}")
    print(f"the first choice is the same at {same:.1%} of {len(choices[0]):,} positions")
