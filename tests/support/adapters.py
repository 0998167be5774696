"""Random LoRA adapters as PEFT saves them, and PEFT's own answers with them."""

import json

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

ON_EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def _base(model, loader):
    return loader.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")


def save_adapter(folder, model, seed=0, loader=AutoModelForCausalLM, **settings):
    """Its weights are large enough to change the greedy answer."""
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", **settings})
    adapted = get_peft_model(_base(model, loader), config)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data = 0.1 * torch.randn(parameter.shape, generator=generator)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def peft_model(model, adapter, loader=AutoModelForCausalLM):
    """With no adapter, the base model."""
    base = _base(model, loader)
    return (PeftModel.from_pretrained(base, adapter) if adapter else base).eval().requires_grad_(False)


def peft_tokens(model, adapter, prompt, count=8):
    ids = torch.tensor([prompt])
    out = peft_model(model, adapter).generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, eos_token_id=None
    )
    return out[0, len(prompt) :].tolist()
