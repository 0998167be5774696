"""Distils an EAGLE-3 draft head from a chat model's own replies, so it needs no data set.

    python examples/distil_eagle3.py eagle3-smollm2

The defaults suit SmolLM2-135M-Instruct and one CPU core. On a GPU, raise --replies and --draft-vocab-size.
"""

import argparse
import json
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from transformers import AttentionInterface, AutoTokenizer

from kvrelay.checkpoint.files import resolve_model
from kvrelay.config.settings import SpeculativeConfig
from kvrelay.model.drafts.head import DraftHead
from kvrelay.model.drafts.load import load_draft
from kvrelay.model.load import load_module, pick_device

TASKS = (
    "Explain {} to a beginner.",
    "Write a short story about {}.",
    "What are the benefits and drawbacks of {}?",
    "Give me five tips on {}.",
    "Describe the history of {}.",
    "Write an email to a friend about {}.",
    "Why should we care about {}?",
    "Write a Python program about {}.",
    "How do I get started with {}?",
    "Write an essay on {}.",
    "What do people get wrong about {}?",
    "Tell me about {}.",
)
_TOPICS = """
gravity, cooking, the internet, climate change, chess, sleep, machine learning, gardening, ancient Rome, music,
databases, saving money, the ocean, running, democracy, photography, sorting algorithms, vaccines, travel,
the solar system, poetry, electric cars, friendship, prime numbers, job interviews, evolution, coffee,
computer networks, painting, football, dogs, learning a language, renewable energy, the human brain, small businesses,
volcanoes, meditation, cities, trains, statistics, healthy eating, video games, public speaking, farming, passwords,
the weather, libraries, teamwork
"""
TOPICS = [topic.strip() for topic in _TOPICS.split(",")]


@dataclass
class Reply:
    """A prompt and its continuation. Row i of the hidden states is what the target made of token i."""

    tokens: Tensor
    tapped: list[Tensor]
    final: Tensor
    prompt_length: int


@torch.no_grad()
def record(
    target: Any, prompts: Sequence[list[int]], taps: Sequence[int], length: int, temperature: float, stop: int = -1
) -> list[Reply]:
    """Continues the prompts as one batch, padded on the left, and keeps the hidden states as they pass."""
    start = max(map(len, prompts))
    padding = torch.tensor([start - len(prompt) for prompt in prompts], device=target.device)
    tokens = [torch.tensor([[0] * (start - len(prompt)) + prompt for prompt in prompts], device=target.device)]
    states, cache = [], {}
    for end in range(start, start + length):
        positions = torch.arange(end, device=target.device) - padding[:, None]
        inputs = {"attention_mask": positions >= 0, "position_ids": positions[:, -tokens[-1].shape[1] :].clamp(min=0)}
        output = target.model(tokens[-1], **inputs, **cache, use_cache=True, output_hidden_states=True)
        name = "cache" if "cache" in output else "past_key_values"  # as older transformers call it
        cache = {name: output[name]}
        states.append(torch.stack([*(output.hidden_states[tap] for tap in taps), output.last_hidden_state], dim=1))
        tokens.append(choose(target.lm_head(output.last_hidden_state[:, -1]), temperature))
    replies = []
    for first, row, hidden in zip(padding.tolist(), torch.cat(tokens, dim=1), torch.cat(states, dim=2), strict=True):
        last = start + [*row[start:-1].tolist(), stop].index(stop)
        *tapped, final = hidden[:, first:last]
        replies.append(Reply(row[first : last + 1], tapped, final, start - first))
    return replies


def choose(logits: Tensor, temperature: float) -> Tensor:
    if not temperature:
        return logits.argmax(-1, keepdim=True)
    best = logits.topk(20)
    return best.indices.gather(1, (best.values / temperature).softmax(-1).multinomial(1))


class Unrolled:
    """Runs several draft steps from every position of a reply at once, as the server would run them from one.

    A row's later steps see the first step's KV up to that row, and then only that row's own.
    """

    ATTENTION = "unrolled"

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self._keys: list[Tensor] = []
        self._values: list[Tensor] = []
        AttentionInterface.register(self.ATTENTION, self._attend)

    def fits(self, reply: Reply) -> bool:
        return len(reply.final) >= reply.prompt_length + self.depth

    def steps(self, head: DraftHead, reply: Reply) -> Iterator[tuple[Tensor, Tensor]]:
        """For each step, the head's hidden states in the reply and the target's that predict the same tokens."""
        self._keys, self._values = [], []
        rows, first = len(reply.final) - self.depth, reply.prompt_length - 1
        hidden = head.features([state[:rows] for state in reply.tapped], reply.final[:rows])
        positions = torch.arange(rows, device=hidden.device)
        for step in range(self.depth):
            hidden = head(reply.tokens[positions + step + 1], hidden, positions + step)
            yield hidden[first:], reply.final[positions[first:] + step + 1]

    def _attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Any:
        self._keys.append(key)
        self._values.append(value)
        own = torch.eye(query.shape[2], dtype=torch.bool, device=query.device)
        mask = torch.cat([torch.ones_like(own).tril(), *[own] * (len(self._keys) - 1)], dim=1)
        keys, values = torch.cat(self._keys, dim=2), torch.cat(self._values, dim=2)
        output = scaled_dot_product_attention(query, keys, values, mask, scale=options["scaling"], enable_gqa=True)
        return output.transpose(1, 2), None


def train(head: DraftHead, unrolled: Unrolled, replies: list[Reply], vocabulary: Tensor, epochs: int, rate: float):
    """Teaches the target's distribution over `vocabulary`, one reply to an update."""
    replies = list(filter(unrolled.fits, replies))
    order = [index for _ in range(epochs) for index in torch.randperm(len(replies)).tolist()]
    weights = [weight.requires_grad_() for name, weight in head.named_parameters() if name != "lm_head.weight"]
    optimizer = torch.optim.AdamW(weights, rate, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    teacher = head.target.lm_head.weight[vocabulary]
    for done, index in enumerate(order):
        optimizer.param_groups[0]["lr"] = rate * min((done + 1) / 30, 1 - done / len(order))
        pairs = list(unrolled.steps(head, replies[index]))
        wanted = [(final @ teacher.T).softmax(-1) for _, final in pairs]
        losses = [cross_entropy(head.logits(hidden), goal) for (hidden, _), goal in zip(pairs, wanted, strict=True)]
        sum(loss * 0.7**step for step, loss in enumerate(losses)).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def agreement(head: DraftHead, unrolled: Unrolled, replies: list[Reply]) -> list[float]:
    """For each step, the share of positions from which it and all steps before it pick what the target would."""
    runs = []
    for reply in filter(unrolled.fits, replies):
        steps = unrolled.steps(head, reply)
        right = [head.pick(hidden) == head.target.lm_head(final).argmax(-1) for hidden, final in steps]
        runs.append(torch.stack(right).cumprod(0))
    return torch.cat(runs, dim=1).float().mean(1).tolist()


def head_config(target: Any, taps: Sequence[int], draft_vocab_size: int, intermediate_size: int) -> dict[str, Any]:
    shared = ("hidden_size", "vocab_size", "num_attention_heads", "num_key_value_heads", "max_position_embeddings")
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        **{key: getattr(target.config, key) for key in shared},
        "head_dim": target.model.layers[0].self_attn.head_dim,
        "intermediate_size": intermediate_size,
        "rope_theta": 10000.0,
        "draft_vocab_size": min(draft_vocab_size, target.config.vocab_size),
        "eagle_aux_hidden_state_layer_ids": list(taps),
    }


def distil(
    target: Any,
    folder: Path,
    config: dict[str, Any],
    replies: list[Reply],
    unrolled: Unrolled,
    epochs: int,
    rate: float,
) -> DraftHead:
    """Trains a head and saves it in the layout that EAGLE's authors publish."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    settings = SpeculativeConfig(decoding_type="Eagle3", speculative_model=str(folder))
    head = load_draft(settings, folder, target, Unrolled.ATTENTION, dummy=True)

    vocabulary = commonest_tokens(replies, config["vocab_size"], config["draft_vocab_size"])
    initialise(head, vocabulary, replies[0])
    # Hidden states grow by orders of magnitude with depth. The head trains on them at one size, and `fc` takes that in.
    sizes = [torch.cat(states).abs().mean() for states in zip(*(reply.tapped for reply in replies), strict=True)]
    scale = torch.stack(sizes).reciprocal().repeat_interleave(config["hidden_size"])
    scaling = head.fc.register_forward_pre_hook(lambda _, inputs: inputs[0] * scale)
    train(head, unrolled, replies, vocabulary, epochs, rate)
    scaling.remove()
    head.requires_grad_(False).fc.weight.mul_(scale)

    tensors = {name.replace("layers.0.", "midlayer."): tensor.cpu() for name, tensor in head.state_dict().items()}
    tensors["t2d"] = torch.isin(torch.arange(config["vocab_size"]), vocabulary.cpu())
    save_file(tensors, folder / "model.safetensors")
    return head


def initialise(head: DraftHead, vocabulary: Tensor, sample: Reply) -> None:
    """Spares the head what would take it most of a short training to find."""
    if head.d2t is not None:
        head.d2t.copy_(vocabulary - torch.arange(len(vocabulary), device=vocabulary.device))
        head.lm_head.weight.copy_(head.target.lm_head.weight[vocabulary])
    head.norm.weight.fill_(sample.final.std())
    # The next token enters through attention alone. With queries like its keys, a row starts by attending to itself.
    attention = head.layers[0].self_attn
    keys = attention.k_proj.weight.unflatten(0, (-1, attention.head_dim))
    attention.q_proj.weight.copy_(keys.repeat_interleave(attention.num_key_value_groups, dim=0).flatten(0, 1))


def commonest_tokens(replies: list[Reply], vocab_size: int, count: int) -> Tensor:
    """In order of id. Ties go to lower ids, which tokenizers give to commoner tokens."""
    seen = torch.cat([reply.tokens[reply.prompt_length :] for reply in replies]).bincount(minlength=vocab_size)
    return seen.argsort(descending=True, stable=True)[:count].sort().values


def make_prompts(tokenizer: Any, topics: Sequence[str], count: int) -> list[list[int]]:
    questions = [task.format(topic) for task in TASKS for topic in topics]
    random.Random(0).shuffle(questions)
    chats = [[{"role": "user", "content": question}] for question in islice(cycle(questions), count)]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where to save the head")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    for flag, default, meaning in (
        ("--replies", 320, "replies to train on"),
        ("--held-out", 16, "greedy replies on other topics, to measure agreement on"),
        ("--reply-tokens", 128, "the longest reply"),
        ("--batch-size", 64, "replies generated at once"),
        ("--epochs", 3, "passes over the replies"),
        ("--depth", 3, "draft steps to train"),
        ("--draft-vocab-size", 4096, "tokens that the head can propose"),
        ("--intermediate-size", 768, "width of the head's MLP"),
    ):
        parser.add_argument(flag, type=positive, default=default, help=f"{meaning} (%(default)s)")
    args = parser.parse_args()
    if args.reply_tokens <= args.depth:
        parser.error("--reply-tokens must be more than --depth")
    return args


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    args, started = parse_arguments(), time.monotonic()
    model = resolve_model(args.model)
    target = load_module(model, "float32", pick_device(args.device), "auto", "sdpa")
    tokenizer, layers = AutoTokenizer.from_pretrained(model), target.config.num_hidden_layers
    taps = (2, layers // 2, layers - 3)
    torch.manual_seed(0)

    def replies_on(topics: Sequence[str], count: int, temperature: float) -> list[Reply]:
        prompts, replies = make_prompts(tokenizer, topics, count), []
        while batch := prompts[len(replies) : len(replies) + args.batch_size]:
            replies += record(target, batch, taps, args.reply_tokens, temperature, tokenizer.eos_token_id)
            print(f"{time.monotonic() - started:5.0f} s  {len(replies)} of {count} replies", flush=True)
        return replies

    replies, held_out = replies_on(TOPICS[4:], args.replies, 0.7), replies_on(TOPICS[:4], args.held_out, 0)
    config, unrolled = head_config(target, taps, args.draft_vocab_size, args.intermediate_size), Unrolled(args.depth)
    head = distil(target, args.folder, config, replies, unrolled, args.epochs, args.learning_rate)
    shares = ", ".join(f"{share:.1%}" for share in agreement(head, unrolled, held_out))
    print(
        f"{time.monotonic() - started:5.0f} s  saved in {args.folder}. Held out, drafts right up to each step: {shares}"
    )


if __name__ == "__main__":
    main()
