import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from moe_ft import MoEAdapter, load_model
from moe_ft.anatomy.layers import find_layers, named_tensors
from moe_ft.engine import tiles
from moe_ft.overlay.identity import fingerprint, samples_of, samples_on_disk
from moe_ft.publish.export import export
from moe_ft.storage.checkpoint import Checkpoint
from tests.conftest import cli
from tests.tiny import logits, perturb, save_tiny, use_tiles


def expert_bytes(model):
    return sum(
        t.nbytes for layer in find_layers(model) for name, t in named_tensors(layer.experts) if "bias" not in name
    )


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
@pytest.mark.parametrize("scheme, size, error", [("int8", 0.58, 0.02), ("nf4", 0.30, 0.15)])
def test_quantised_experts_are_small_and_compute_their_expansion(family, scheme, size, error, tmp_path, monkeypatch):
    plain = load_model(save_tiny(tmp_path, family), torch.float32)
    model = load_model(tmp_path, torch.float32, quantize=scheme)
    assert expert_bytes(model) <= size * expert_bytes(plain) / 2
    ours, theirs = find_layers(model)[0], find_layers(plain)[0]
    assert torch.equal(ours.router.weight, theirs.router.weight)
    difference = ours.experts.down_proj.dense(torch.float32) - theirs.experts.down_proj
    assert 0 < difference.norm() < error * theirs.experts.down_proj.norm()
    adapter = perturb(MoEAdapter(model).add_lora().add_experts(1).select_experts(experts={0: [2]}))
    for kind in (tiles.ExpertTile, tiles.GroupedTile):
        use_tiles(monkeypatch, kind)
        assert_close(logits(adapter.model), logits(adapter.merge()), atol=1e-4, rtol=1e-4)


def test_a_quantised_run_reports_its_cost_and_exports_the_original_weights(train, base, tmp_path, capsys):
    report = train(tmp_path / "run", "--method lora+experts+plugin --quantize nf4 --layers 1")
    assert report["quantization"]["kl"] > 0 and report["quantization"]["worst_experts"]
    assert "Quantisation alone" in (tmp_path / "run/report.html").read_text()
    assert cli("export", tmp_path / "run", "--to", tmp_path / "out") == 0
    assert "KL(trained || export)" in capsys.readouterr().out
    key = "model.layers.0.block_sparse_moe.input_linear.weight"
    assert torch.equal(
        load_file(tmp_path / "out/model.safetensors")[key][:8], load_file(base / "model.safetensors")[key]
    )


def publish_quantised(folder, method):
    """Rewrite a checkpoint as FP8 or MXFP4 releases are laid out, and return the weights that this encodes."""
    tensors, dense = load_file(folder / "model.safetensors"), {}
    for key in [key for key in tensors if ".experts." in key and "bias" not in key]:
        weight = tensors.pop(key)
        if method == "fp8":
            scales = torch.rand(weight.shape[0] // 8, weight.shape[1] // 8) + 0.5
            tensors[key], tensors[f"{key}_scale_inv"] = weight.to(torch.float8_e4m3fn), scales
            dense[key] = tensors[key].float() * torch.kron(scales, torch.ones(8, 8))
        else:
            shape = (8, weight.shape[2], weight.shape[1] // 32)
            blocks, scales = torch.randint(256, (*shape, 16)).byte(), torch.randint(121, 124, shape).byte()
            tensors[f"{key}_blocks"], tensors[f"{key}_scales"] = blocks, scales
            dense[key] = convert_moe_packed_tensors(blocks, scales).float()
    save_file(load_file(folder / "model.safetensors") | dense, folder / "dense", {"format": "pt"})
    (folder / "dense").rename(folder / "model.safetensors")
    expected = logits(AutoModelForCausalLM.from_pretrained(folder))
    save_file(tensors, folder / "quantised")
    (folder / "quantised").rename(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method, "weight_block_size": [8, 8]}
    (folder / "config.json").write_text(json.dumps(config))
    return expected


@pytest.mark.parametrize("family, method, bytes_per_weight", [("qwen3_moe", "fp8", 1.07), ("gpt_oss", "mxfp4", 0.54)])
def test_published_formats_stay_small_train_and_export(family, method, bytes_per_weight, train, tmp_path):
    base = save_tiny(
        tmp_path / "base", family, intermediate_size=32, **({"moe_intermediate_size": 32} if method == "fp8" else {})
    )
    expected = publish_quantised(base, method)
    model = load_model(base, torch.float32)
    assert expert_bytes(model) <= bytes_per_weight * 2 * 8 * 3 * 32 * 32
    assert_close(logits(model), expected, atol=1e-4, rtol=1e-4)
    assert fingerprint(samples_of(model)) == fingerprint(samples_on_disk(Checkpoint(base)))
    train(tmp_path / "run", "--method lora+plugin --replay none --report false", model=base)
    export(tmp_path / "run", tmp_path / "out")
    trained = MoEAdapter.from_pretrained(tmp_path / "run", dtype=torch.float32).model
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()
    assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out")), logits(trained), atol=0.02, rtol=0.02)
