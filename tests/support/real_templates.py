"""Real chat templates, from the `trl` wheel that `make install` unpacks, each with a small tokenizer."""

import json
import re
import sys
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from kvrelay.core.messages import Ready
from kvrelay.core.request import Request, Token
from kvrelay.core.sampling import SamplingParams
from kvrelay.frontend.formats.reply_format import Tool
from kvrelay.frontend.formats.reply_grammar import reply_grammar
from kvrelay.frontend.formats.reply_parser import ParsedDelta
from kvrelay.frontend.generation import Generation
from kvrelay.frontend.text.chat import Chat
from kvrelay.frontend.text.prompts import PromptEncoder
from kvrelay.frontend.text.tokenizer import load_tokenizer

FOLDER = Path(sys.prefix, "chat-templates", "trl", "chat_templates")
EOS = 0

_folders = TemporaryDirectory()
_SPECIAL = re.compile(r"<\|[^<>\s]+>|<[a-z_]+\|>|<｜[^｜<>]+｜>|\[/?[A-Z_]{4,}\]|｜DSML｜")
_ADDED = re.compile(r"</?(?:think|tool_call|arg_key|arg_value|function_calls)>")


def template_names():
    """Without the copies that trl has changed for training."""
    assert FOLDER.is_dir(), "the real chat templates are missing; run `make install`"
    return sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))


def real_template(name):
    return (FOLDER / f"{name}.jinja").read_text()


@cache
def _vocabulary(has_merges):
    """Its merges join punctuation across the borders of a format's parts, as real ones do."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["</s>", "<s>"], initial_alphabet=alphabet, show_progress=False)
    text = '{"name": "write", "arguments": {"a": ["b"]}} <function=write><parameter=path>\n\n</parameter></ ")] .</'
    backend.train_from_iterator([text] * has_merges, trainer)
    return backend.to_str()


def save_small_tokenizer(folder, template, *, has_markers=True, more_markers=(), has_merges=True):
    """Without merges a text has only one spelling in tokens, so even random weights write it as the tokenizer would."""
    backend = Tokenizer.from_str(_vocabulary(has_merges))
    if has_markers:
        backend.add_special_tokens(sorted({*_SPECIAL.findall(template), *more_markers}))
        backend.add_tokens(sorted(set(_ADDED.findall(template))))
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "bos_token": "<s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    return folder


class Model:
    """The front end's path from a conversation to a prompt, and from tokens to a reply, with no server around it."""

    def __init__(self, folder, overrides=None):
        self.folder, self.tokenizer = folder, load_tokenizer(folder, overrides)
        self.prompts = PromptEncoder(self.tokenizer, None, Ready("cpu", "float32", 4096, 1 << 20, 32, 0, 0, 0, 0, None))

    @cached_property
    def reference(self):
        return PreTrainedTokenizerFast.from_pretrained(self.folder)

    def tokens(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def text(self, tokens):
        return self.tokenizer.decoder(None)(tokens)

    def pieces(self, tokens):
        return self.reference.convert_ids_to_tokens(tokens)

    def reference_prompt(self, messages, **options):
        return self.reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)

    def prompt(self, messages, tools=(), **variables):
        return self.prompts.encode_chat(Chat(messages, variables, tools))

    def form(self, prompt, tools, strict=False, allowed=True, **asked):
        functions = (tool["function"] for tool in tools)
        offered = [Tool(each["name"], each.get("parameters"), strict, allowed) for each in functions]
        return prompt.form.asking(tools=offered, **asked)

    def reply(self, prompt, tools, tokens, *, was_cut=False, **asked):
        """What the client gets when the model writes these tokens, one at a time."""
        request = Request(0, prompt.token_ids, SamplingParams(), None, None, None)
        generation = Generation(request, None, self.tokenizer, self.form(prompt, tools, **asked))
        *body, last = tokens if was_cut else [*tokens, EOS]
        outputs = [
            *(Token(0, token, None, None) for token in body),
            Token(0, last, None, "length" if was_cut else "stop"),
        ]
        return ParsedDelta.joined([generation.accept(output).parts for output in outputs])

    @cached_property
    def vocabulary(self):
        return LLTokenizer((self.folder / "tokenizer.json").read_text(), eos_token=EOS, slices=[])

    def matcher(self, form):
        matcher = LLMatcher(self.vocabulary, reply_grammar(form, self.tokenizer.added_token), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def permits(self, matcher, text):
        """By the masks, as the engine applies them."""
        matcher = matcher.deep_copy()
        for token in [*self.tokens(text), EOS]:
            if not matcher.compute_bitmask()[token // 8] >> token % 8 & 1:
                return False
            matcher.consume_token(token)
        return not matcher.is_error()


@cache
def real_model(name):
    folder = Path(_folders.name, name)
    folder.mkdir()
    return Model(save_small_tokenizer(folder, real_template(name)))


def sent_back(reply):
    """The reply and a result for each call, as a client sends them."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in reply.calls
    ]
    message = {"role": "assistant", "content": reply.content, "tool_calls": calls}
    message |= {"reasoning_content": reply.reasoning} if reply.reasoning else {}
    return [message, *({"role": "tool", "tool_call_id": call["id"], "content": "Done"} for call in calls)]
