"""A tiny random Gemma 3 and Qwen3.5 with their real chat templates, and transformers' own answers about images."""

import json
from functools import cached_property

import torch
from transformers import PreTrainedTokenizerFast
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma3.processing_gemma3 import Gemma3Processor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.qwen3_vl.processing_qwen3_vl import Qwen3VLProcessor

from kvrelay.core.messages import Ready
from kvrelay.frontend.images.prompter import load_image_prompter
from kvrelay.frontend.text.chat import Chat
from kvrelay.frontend.text.prompts import PromptEncoder
from kvrelay.frontend.text.tokenizer import load_tokenizer
from tests.support.models import reference_model, save_tiny_model
from tests.support.real_templates import real_template, save_small_tokenizer

GEMMA_IMAGE_TOKENS = 64
"""More than the window, and several blocks."""
_GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_GEMMA_PROCESSOR = {"size": {"height": 32, "width": 32}, "do_pan_and_scan": None, "resample": 2, **_HALVES}
_QWEN_PROCESSOR = {"size": {"shortest_edge": 256, "longest_edge": 6400}, "patch_size": 4, "merge_size": 2, **_HALVES}
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}


class _QwenProcessor(Qwen3VLProcessor):
    def check_argument_for_proper_class(self, name, argument):
        """It has no processor for videos, which would need torchvision."""


class ImageModel:
    def __init__(self, folder, model_type, **changes):
        self.folder, self._is_gemma = folder, model_type == "gemma3"
        self._template = real_template("gemma3" if self._is_gemma else "qwen3_5_nothink")
        save_small_tokenizer(folder, self._template, more_markers=_GEMMA_TOKENS.values())
        if self._is_gemma:
            token = self._tokenizer.image_token_id
            whole = {"image_token_index": token, "mm_tokens_per_image": GEMMA_IMAGE_TOKENS}
            (folder / "processor_config.json").write_text(json.dumps({"image_seq_length": GEMMA_IMAGE_TOKENS}))
        else:
            whole = {"image_token_id": self._tokenizer.convert_tokens_to_ids("<|image_pad|>")}
            changes = {"rope_parameters": _QWEN_ROPE, "partial_rotary_factor": 0.5, **changes}
        save_tiny_model(folder, model_type, whole=whole, **changes)
        processor = _GEMMA_PROCESSOR if self._is_gemma else _QWEN_PROCESSOR
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))

    @cached_property
    def _tokenizer(self):
        named = _GEMMA_TOKENS if self._is_gemma else {}
        return PreTrainedTokenizerFast.from_pretrained(self.folder, extra_special_tokens=named)

    @cached_property
    def processor(self):
        """Built by hand, since AutoProcessor needs torchvision."""
        if self._is_gemma:
            images = Gemma3ImageProcessorPil.from_pretrained(self.folder)
            return Gemma3Processor(images, self._tokenizer, image_seq_length=GEMMA_IMAGE_TOKENS)
        return _QwenProcessor(Qwen2VLImageProcessorPil.from_pretrained(self.folder), self._tokenizer)

    @cached_property
    def prompts(self):
        ready = Ready("cpu", "float32", 4096, 1 << 20, 32, 0, 0, 0, 0, None)
        return PromptEncoder(load_tokenizer(self.folder), load_image_prompter(self.folder, ()), ready)

    def prompt(self, *turns):
        return self.prompts.encode_chat(Chat(messages_of(turns)))

    def reference_inputs(self, *turns):
        text = self._tokenizer.apply_chat_template(messages_of(turns), tokenize=False, add_generation_prompt=True)
        images = [part for turn in turns for part in turn if not isinstance(part, str)]
        return self.processor(text=[text], images=[images] if images else None, return_tensors="pt")

    def reference_reply(self, *turns, count=8):
        """Its tokens, and their logprobs."""
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "output_logits": True}
        model = reference_model(self.folder)
        model.model.rope_deltas = None  # Qwen3.5's are left from the last call
        out = model.generate(**self.reference_inputs(*turns), **options, return_dict_in_generate=True)
        return out.sequences[0, -count:].tolist(), torch.cat(out.logits).log_softmax(-1).amax(-1).tolist()


def messages_of(turns, image_part=lambda image: {"type": "image", "image": image}):
    """Each turn is a list of strings and images. The user speaks first."""
    return [
        {
            "role": ("user", "assistant")[index % 2],
            "content": [{"type": "text", "text": part} if isinstance(part, str) else image_part(part) for part in turn],
        }
        for index, turn in enumerate(turns)
    ]
