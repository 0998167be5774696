"""The heads by themselves: each published layout is read, and drafts what its reference drafts."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from examples import distil_eagle3 as example
from kvrelay.config.settings import SpeculativeConfig
from kvrelay.model.drafts.eagle3 import read_eagle3_config
from kvrelay.model.drafts.load import load_draft
from tests.model.drafts.checkpoints import drafts_of, load, logits_of, read_config
from tests.model.drafts.references import PlainEagle3
from tests.support.drafts import KNOWN_PROMPTS, TAPS, eagle3
from tests.support.models import VOCAB, edited_copy, random_prompt, reference_model, reference_tokens

PROMPTS = [random_prompt(length, seed=length) for length in (2, 5, 9, 20, 33, 90)]
TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
EXAMPLES = Path(example.__file__).parent


def drafts(head):
    return [drafts_of(head, prompt, 4) for prompt in PROMPTS]


def expected(reference):
    return [reference.drafts(prompt, 4) for prompt in PROMPTS]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_a_head_drafts_what_its_reference_drafts(pair):
    assert drafts(load(pair.model, pair.config)) == expected(pair.reference)


@pytest.mark.parametrize(
    ("config", "tensors"),
    [
        ({"norm_before_residual": True}, {}),
        ({"norm_output": True}, {}),
        ({"norm_before_fc": True}, {"input_norm.weight": noise(192)}),
        ({"fc_norm": True}, {f"fc_norm.{index}.weight": noise(64) + index for index in range(3)}),
        ({"rope_theta": 50.0}, {}),
        ({"rms_norm_eps": 0.5}, {}),
        ({TAPS_KEY: [1, 0]}, {"fc.weight": noise(64, 128)}),
        ({"model_type": "qwen2"}, {"midlayer.self_attn.v_proj.bias": 5 * noise(32)}),
        ({}, {"fc.bias": noise(64)}),
        ({}, {"embed_tokens.weight": noise(VOCAB, 64)}),
        ({"draft_vocab_size": None}, {"d2t": None, "t2d": None, "lm_head.weight": noise(VOCAB, 64)}),
        ({"draft_vocab_size": VOCAB}, {"d2t": torch.zeros(VOCAB).long(), "t2d": None, "lm_head.weight": None}),
    ],
    ids=lambda changes: "+".join(changes),
)
def test_each_variant_of_eagle3_is_followed(config, tensors, dense, tmp_path):
    folder = edited_copy(dense.head, tmp_path, tensors, **config)
    head, plain = load(dense.model, eagle3(folder)), load(dense.model, dense.config)

    assert drafts(head) == expected(PlainEagle3(dense.model, folder))
    assert drafts(head) != drafts(plain)
    assert tensors or head.identity != plain.identity


@pytest.mark.parametrize("label", ["phi3", "qwen2", "qwen3"])
def test_a_head_may_carry_its_targets_label(label, dense, tmp_path):
    folder = edited_copy(dense.head, tmp_path, model_type=label, sliding_window=32768, use_sliding_window=False)
    head = load(dense.model, eagle3(folder))
    assert drafts(head) == expected(dense.reference)
    assert head.identity == load(dense.model, dense.config).identity


def test_a_heads_width_need_not_be_a_multiple_of_its_heads(dense, tmp_path):
    shapes = {"q": (6 * 16, 128), "o": (64, 6 * 16)}
    tensors = {f"midlayer.self_attn.{name}_proj.weight": 0.2 * noise(*shape) for name, shape in shapes.items()}
    folder = edited_copy(dense.head, tmp_path, tensors, num_attention_heads=6)
    assert drafts(load(dense.model, eagle3(folder))) == expected(PlainEagle3(dense.model, folder))


def test_a_heads_rope_is_read_like_a_models(dense, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "attn_factor": 0.5}
    folder = edited_copy(dense.head, tmp_path, rope_theta=None, rope_parameters={"rope_theta": 50.0}, rope_scaling=yarn)
    head = load(dense.model, eagle3(folder))
    assert head.rotary_emb.attention_scaling == pytest.approx(0.5 * 1.138629)
    assert json.loads(head.identity)["rope_parameters"]["rope_theta"] == 50


def test_the_layout_of_eagles_authors_is_read(dense, tmp_path):
    """A pickle in half precision, whose config does not say EAGLE."""
    halves = {
        name: tensor.half() if tensor.is_floating_point() else tensor
        for name, tensor in load_file(dense.head / "model.safetensors").items()
    }
    rounded = edited_copy(dense.head, tmp_path / "rounded", {name: tensor.float() for name, tensor in halves.items()})
    folder = edited_copy(dense.head, tmp_path, architectures=["LlamaForCausalLM"], torch_dtype="float16", head_dim=None)
    (folder / "model.safetensors").unlink()
    torch.save(halves, folder / "pytorch_model.bin")

    assert drafts(load(dense.model, eagle3(folder, decoding_type="Eagle"))) == expected(
        PlainEagle3(dense.model, rounded)
    )


def test_specforge_counts_the_outputs_of_layers(dense, tmp_path):
    folder = edited_copy(dense.head, tmp_path, **{TAPS_KEY: None, "eagle_config": {TAPS_KEY: [0, 0, 0]}})
    assert load(dense.model, eagle3(folder)).tapped_layers == (1, 1, 1)


def test_the_layout_of_speculators_is_read(dense, tmp_path):
    same = edited_copy(dense.head, tmp_path / "same", norm_before_residual=True)
    layer, tensors = read_config(dense.head), load_file(dense.head / "model.safetensors")
    config = {key: layer.pop(key) for key in (TAPS_KEY, "draft_vocab_size", "architectures")}
    config |= {"speculators_model_type": "eagle3", "target_hidden_size": None, "transformer_layer_config": layer}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = {name.replace("midlayer.", "layers.0."): tensor for name, tensor in tensors.items()}
    save_file(tensors, tmp_path / "model.safetensors")

    assert drafts(load(dense.model, eagle3(tmp_path))) == expected(PlainEagle3(dense.model, same))


def test_an_mtp_layer_is_found_across_shards(mtp, tmp_path):
    tensors = load_file(edited_copy(mtp.model, tmp_path) / "model.safetensors")
    files = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, tmp_path / file, {"format": "pt"})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (tmp_path / "model.safetensors").unlink()

    assert drafts(load(tmp_path, mtp.config | {"speculative_model": str(tmp_path)})) == expected(mtp.reference)


def test_a_head_does_not_own_what_the_target_lends(pair):
    head = load(pair.model, pair.config)
    assert not {*head.parameters()} & {*head.target.parameters()}
    assert not any(len(tensor) == VOCAB for tensor in head.state_dict().values())


def test_half_precision_rounds_the_weights_and_not_the_frequencies(dense, mtp):
    eagle, layer = load(dense.model, dense.config, dtype="bfloat16"), load(mtp.model, mtp.config, dtype="bfloat16")

    assert (eagle.fc.weight.dtype, layer.eh_proj.weight.dtype) == (torch.bfloat16, torch.bfloat16)
    assert eagle.rotary_emb.inv_freq.equal(load(dense.model, dense.config).rotary_emb.inv_freq)
    assert layer.layers[0].mlp.gate.e_score_correction_bias.dtype == torch.float32
    for head, pair in ((eagle, dense), (layer, mtp)):
        rounded, exact = (logits_of(each, PROMPTS[1]) for each in (head, load(pair.model, pair.config)))
        errors = (rounded - exact).norm(dim=-1) / exact.norm(dim=-1)
        assert errors.isfinite().all()
        assert errors.median() < 0.05  # not the largest, since rounding may send a token to another expert


def test_dummy_weights_need_only_a_config_and_are_the_same_each_time(pair, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(read_config(pair.head) | {"attention_bias": True}))
    config = SpeculativeConfig(**pair.config | {"speculative_model": str(tmp_path)})
    a, b = (load_draft(config, tmp_path, reference_model(pair.model), "eager", dummy=True) for _ in range(2))

    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)
    assert all(weight.std() > 0 for weight in a.parameters() if weight.ndim > 1)


def test_the_example_shape_fits_its_target_and_taps_the_usual_layers():
    target = AutoConfig.from_pretrained(EXAMPLES / "qwen3-8b-shape")
    config = read_eagle3_config(read_config(EXAMPLES / "qwen3-8b-eagle3-shape"), target, "eager")

    assert (config.tapped_layers, config.draft_vocab_size) == ((2, 18, 33), 32000)


def test_the_example_trains_the_steps_that_are_served(dense):
    """Its attention runs all rows' steps at once, and its replies are recorded in a padded batch."""
    target, unrolled, prompt = reference_model(dense.model), example.Unrolled(3), KNOWN_PROMPTS[1]
    head = load_draft(SpeculativeConfig(**dense.config), dense.model, target, unrolled.ATTENTION, dummy=False)
    reply = example.record(target, [KNOWN_PROMPTS[4], prompt], TAPS, length=30, temperature=0)[1]
    tokens = reply.tokens.tolist()
    assert tokens == prompt + reference_tokens(dense.model, prompt, 30)

    ends = range(len(prompt) + 1, len(tokens) - 2)
    served = [(dense.reference.drafts(tokens[:end], 3), tokens[end : end + 3]) for end in ends]
    shares = [sum(got[:step] == right[:step] for got, right in served) / len(served) for step in (1, 2, 3)]
    assert example.agreement(head, unrolled, [reply]) == pytest.approx(shares)
    assert shares[2] > 0


@pytest.mark.slow
def test_the_example_saves_a_head_in_the_published_layout(tmp_path, monkeypatch, capsys):
    sizes = "--replies 2 --held-out 1 --reply-tokens 5 --epochs 1 --draft-vocab-size 64 --device cpu"
    monkeypatch.setattr("sys.argv", ["distil_eagle3.py", str(tmp_path), *sizes.split()])
    example.main()

    tensors = load_file(tmp_path / "model.safetensors")
    assert {name.partition(".")[0] for name in tensors} == {"midlayer", "fc", "norm", "lm_head", "d2t", "t2d"}
    assert (torch.arange(64) + tensors["d2t"]).equal(tensors["t2d"].nonzero()[:, 0])
    assert "drafts right up to each step" in capsys.readouterr().out
