"""Fused layers join quantized projections, and take their products in parts."""

import pytest
import torch

from kvrelay.kernels import native
from kvrelay.model import hook
from kvrelay.model.load import load_module
from kvrelay.model.paged_model import Attachments, PagedModel
from tests.model.test_fused import causal
from tests.support.models import random_prompt
from tests.support.quantized import save_quantized
from tests.support.triton_kernels import DEVICE, error_of, needs_triton

pytestmark = needs_triton


@pytest.mark.parametrize(("name", "count"), [("awq", 1), ("gptq-reordered", 3)])
def test_they_equal_the_reference(name, count, tmp_path, monkeypatch):
    monkeypatch.setattr(native, "library", lambda: None)
    saved = save_quantized(tmp_path, name, attention_bias=True, mlp_bias=True, hidden_size=128, intermediate_size=512)
    module = load_module(saved.folder, "float32", DEVICE, "auto", hook.register())
    model = PagedModel(module, frozenset(), saved.folder, Attachments())
    model.fuse()
    tokens, positions = torch.tensor(random_prompt(19)), torch.arange(19, device=DEVICE)

    assert len(module.model.layers[0].self_attn.fused_qkv) == count
    got = model.forward(tokens.to(DEVICE), positions, causal, positions).cpu()
    assert error_of(got, saved.reference.model(tokens[None]).last_hidden_state[0]) < 2e-4
