import json
import os
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from moe_ft import MoEAdapter, UserError
from moe_ft.publish import export as exporting
from moe_ft.publish.export import export
from moe_ft.storage import writer
from tests.conftest import cli
from tests.tiny import logits, perturb, save_tiny

# One MoE layer's tensors as the published checkpoints name them, which is how vLLM and llama.cpp look them up.
PUBLISHED = {
    "qwen3_moe": [
        "mlp.gate.weight",
        *(f"mlp.experts.{e}.{m}_proj.weight" for e in range(10) for m in ("gate", "up", "down")),
    ],
    "mixtral": [
        "block_sparse_moe.gate.weight",
        *(f"block_sparse_moe.experts.{e}.w{m}.weight" for e in range(10) for m in "123"),
    ],
    "gpt_oss": [
        "mlp.router.weight",
        "mlp.router.bias",
        *(f"mlp.experts.{m}_proj{b}" for m in ("gate_up", "down") for b in ("", "_bias")),
    ],
    "granitemoe": [f"block_sparse_moe.{name}.weight" for name in ("router.layer", "input_linear", "output_linear")],
}


def trained(base, folder, build):
    adapter = perturb(build(MoEAdapter(AutoModelForCausalLM.from_pretrained(base))))
    adapter.save_pretrained(folder)
    return adapter


@pytest.mark.parametrize("family", PUBLISHED)
def test_a_grown_export_has_the_published_names(family, tmp_path):
    base = save_tiny(tmp_path / "base", family)
    trained(base, tmp_path / "run", lambda adapter: adapter.add_experts(2))
    export(tmp_path / "run", tmp_path / "export")
    names = {
        key.removeprefix("model.layers.1.")
        for key in load_file(tmp_path / "export/model.safetensors")
        if "layers.1." in key
    }
    assert {name for name in names if "attn" not in name and "norm" not in name} == set(PUBLISHED[family])
    old, new = (json.loads((folder / "config.json").read_text()) for folder in (base, tmp_path / "export"))
    assert old.keys() == new.keys() and [new[key] for key in old if old[key] != new[key]] == [10]


def test_shards_extra_tensors_and_companion_files(tmp_path, monkeypatch):
    base = save_tiny(tmp_path / "base")
    save_file(
        load_file(base / "model.safetensors") | {"mtp.head": torch.ones(3)},
        base / "model.safetensors",
        {"format": "pt"},
    )
    adapter = trained(base, tmp_path / "run", MoEAdapter.add_lora)
    monkeypatch.setattr(writer, "SHARD_BYTES", 60_000)
    export(tmp_path / "run", tmp_path / "export")
    index = json.loads((tmp_path / "export/model.safetensors.index.json").read_text())["weight_map"]
    assert "mtp.head" in index and len(set(index.values())) > 2
    assert_close(
        logits(AutoModelForCausalLM.from_pretrained(tmp_path / "export")), logits(adapter.model), atol=1e-5, rtol=1e-4
    )
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (base / name).read_bytes() == (tmp_path / "export" / name).read_bytes()
    assert str(tmp_path) not in (tmp_path / "export/README.md").read_text()


def test_a_failed_export_leaves_nothing(finished_run, tmp_path, monkeypatch):
    monkeypatch.delattr(exporting, "write_card")
    with pytest.raises(NameError):
        export(finished_run, tmp_path / "export")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "family, width",
    [("granitemoe", 24), ("mixtral", 16), ("qwen3_moe", 32), ("gpt_oss", 24), ("gpt_oss", 32), ("deepseek_v3", 24)],
)
def test_stock_peft_reproduces_a_lora_run(family, width, tmp_path):
    base = save_tiny(tmp_path / "base", family, intermediate_size=width, moe_intermediate_size=width)
    adapter = trained(base, tmp_path / "run", lambda adapter: adapter.add_lora(rank=3, experts={1: [0, 2, 5]}))
    export(tmp_path / "run", tmp_path / "peft", "peft")
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "peft")
    assert_close(logits(loaded), logits(adapter.model), atol=1e-5, rtol=1e-4)


def test_peft_never_gets_half_an_overlay(base, finished_run, tmp_path):
    with pytest.raises(UserError, match="LoRA alone"):
        export(finished_run, tmp_path / "peft", "peft")
    with pytest.raises((KeyError, ValueError), match="MOE_FT_OVERLAY"):
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), finished_run)


@pytest.mark.parametrize("target_exists", [True, False])
def test_export_through_a_link(target_exists, finished_run, tmp_path):
    if target_exists:
        (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to("disk")
    assert cli("export", finished_run, "--to", tmp_path / "link") == 0
    assert (tmp_path / "link").is_symlink() and sorted(os.listdir(tmp_path)) == ["disk", "link"]
    AutoModelForCausalLM.from_pretrained(tmp_path / "disk")


def test_export_to_the_current_folder(finished_run, tmp_path, monkeypatch, refused):
    monkeypatch.chdir(tmp_path)
    assert cli("export", finished_run, "--to .") == 0
    assert "config.json" in os.listdir() and not [name for name in os.listdir() if name.startswith(".")]
    assert "not empty" in refused("export", finished_run, "--to .")


def test_targets_that_cannot_be_written_are_named(finished_run, tmp_path, refused):
    (tmp_path / "loop").symlink_to("loop")
    assert "not a folder" in refused("export", finished_run, "--to", tmp_path / "loop")
    (tmp_path / "mine").mkdir(), (tmp_path / "mine/download.partial").touch()
    assert "not empty" in refused("export", finished_run, "--to", tmp_path / "mine")
    assert "not a plain file" in refused("compare", finished_run, "--to", tmp_path / "mine")
    assert os.listdir(tmp_path / "mine") == ["download.partial"]


def test_named_templates_are_exported_unless_the_run_has_its_own(base, tmp_path):
    model, named = shutil.copytree(base, tmp_path / "base"), "additional_chat_templates/tool_use.jinja"
    (model / named).parent.mkdir(), (model / named).write_text("tools")
    trained(model, tmp_path / "run", MoEAdapter.add_lora)
    export(tmp_path / "run", tmp_path / "first")
    assert (tmp_path / "first" / named).read_text() == "tools"
    (tmp_path / "run/chat_template.jinja").write_text("trained")
    export(tmp_path / "run", tmp_path / "second")
    assert [file.read_text() for file in (tmp_path / "second").rglob("*.jinja")] == ["trained"]
