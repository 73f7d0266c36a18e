import json
import os
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_ft import MoEAdapter, MoETrainer, MoETrainingArguments, UserError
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


@pytest.mark.parametrize(
    "file, content, cause",
    [("config.json", {"rms_norm_eps": 0.5}, "rms_norm_eps was"), ("chat_template.jinja", None, "template differs")],
)
def test_a_base_that_has_changed_is_refused(file, content, cause, base, tmp_path):
    own = shutil.copytree(base, tmp_path / "base")
    MoEAdapter(AutoModelForCausalLM.from_pretrained(own)).add_lora().save_pretrained(tmp_path / "run")
    settings = json.loads((own / "config.json").read_text())
    (own / "config.json").write_text(json.dumps(settings | {"use_cache": False, "transformers_version": "9"}))
    export(tmp_path / "run", tmp_path / "harmless")
    (own / file).write_text(json.dumps(settings | content) if content else "{{ messages }}")
    with pytest.raises(UserError, match=cause):
        export(tmp_path / "run", tmp_path / "export")
    export(tmp_path / "run", tmp_path / "export", base=base)


@pytest.mark.parametrize("tied, more_tokens", [(False, 8), (True, 8), (False, 1)])
def test_added_tokens_and_resized_embeddings_reach_the_export(tied, more_tokens, tokenizer, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "base", tie_word_embeddings=tied))
    tokenizer.add_tokens([f"<new{number}>" for number in range(more_tokens)], special_tokens=True)
    tokenizer.chat_template = "Note. " + tokenizer.chat_template
    model.resize_token_embeddings(len(tokenizer))
    adapter, rows = MoEAdapter(model).add_lora(), [{"prompt": str(n), "completion": "<new0>"} for n in range(8)]
    args = MoETrainingArguments(tmp_path / "run", max_steps=2, replay="none", save_strategy="no")
    MoETrainer(adapter.model, args, rows, processing_class=tokenizer).train()
    adapter.save_pretrained(tmp_path / "run")
    export(tmp_path / "run", tmp_path / "export")
    served = AutoTokenizer.from_pretrained(tmp_path / "export")
    assert served.get_vocab() == tokenizer.get_vocab() and served.chat_template == tokenizer.chat_template
    ids = torch.tensor([served("a<new0>b").input_ids])
    reopened = MoEAdapter.from_pretrained(tmp_path / "run", dtype=torch.float32)
    for other in (AutoModelForCausalLM.from_pretrained(tmp_path / "export"), reopened.model):
        assert_close(logits(other, ids), logits(adapter.model, ids), atol=1e-5, rtol=1e-4)
    with reopened.disabled(), adapter.disabled():
        assert_close(logits(reopened.model, ids), logits(adapter.model, ids))


def test_a_smaller_dtype_is_obeyed_and_other_code_stays_behind(tmp_path):
    base = save_tiny(tmp_path / "base", "deepseek_v3")
    (base / "my_script.py").write_text("secret = 1")
    MoEAdapter(AutoModelForCausalLM.from_pretrained(base)).add_lora().save_pretrained(tmp_path / "run")
    for format, file in (("merged", "model"), ("peft", "adapter_model")):
        export(tmp_path / "run", tmp_path / format, format, dtype=torch.bfloat16)
        for key, tensor in load_file(tmp_path / format / f"{file}.safetensors").items():
            is_router = ".mlp.gate." in key  # which transformers keeps in float32 for this family
            assert tensor.dtype == (torch.float32 if is_router else torch.bfloat16), key
        assert not list((tmp_path / format).glob("*.py"))
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "merged").dtype == torch.bfloat16


@pytest.mark.parametrize("family, block", [("qwen3_moe", "mlp"), ("mixtral", "block_sparse_moe"), ("gpt_oss", "mlp")])
def test_servers_read_the_trained_update_from_their_adapters(family, block, tmp_path):
    """By the names and the reshaping in vLLM 0.36's lora/model_manager.py and SGLang 1.0.1's lora/mem_pool.py."""
    model = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "base", family))
    adapter = perturb(MoEAdapter(model).add_lora(rank=3, alpha=3))
    adapter.save_pretrained(tmp_path / "run")
    layer, merged, stem = adapter.layers[1], adapter.merge(), f"base_model.model.model.layers.1.{block}.experts"
    up, down = (merged.get_parameter(name) - model.get_parameter(name) for name in layer.expert_names[:2])
    up, down = (up.mT, down.mT) if family == "gpt_oss" else (up, down)
    for format in ("peft", "sglang"):
        export(tmp_path / "run", tmp_path / format, format)
    fused, separate = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("peft", "sglang"))
    for path, update in ((".base_layer", up), ("", down)):
        a, b = fused[f"{stem}{path}.lora_A.weight"], fused[f"{stem}{path}.lora_B.weight"]
        assert_close(b.reshape(len(b), -1, 8).permute(2, 0, 1) @ a.reshape(8, -1, a.shape[-1]), update)
    halves = (up[:, ::2], up[:, 1::2]) if family == "gpt_oss" else up.chunk(2, 1)
    for name, update in zip(("gate_proj", "up_proj", "down_proj"), (*halves, down), strict=True):
        assert_close(separate[f"{stem}.5.{name}.lora_B.weight"] @ separate[f"{stem}.5.{name}.lora_A.weight"], update[5])
    targets = json.loads((tmp_path / "sglang/adapter_config.json").read_text())["target_modules"]
    assert set(targets) == {key.split(".")[-3] for key in separate}


def test_an_adapter_on_a_chained_base_says_so(finished_run, train, tmp_path, capsys):
    train(tmp_path / "run", "--replay none --report false", model=finished_run)
    export(tmp_path / "run", tmp_path / "adapter", "peft")
    assert "right only on" in capsys.readouterr().err
    assert "earlier run had tuned" in (tmp_path / "adapter/README.md").read_text()
    export(tmp_path / "run", tmp_path / "merged")
    assert "earlier run had tuned" not in (tmp_path / "merged/README.md").read_text()


@pytest.mark.parametrize("format", ["merged", "peft"])
def test_weights_are_as_readable_as_the_other_files(format, train, tmp_path):
    train(tmp_path / "run", "--max_steps 1 --replay none --report false")
    assert cli("export", tmp_path / "run", "--to", tmp_path / "out", "--format", format) == 0
    assert len({file.stat().st_mode for file in (tmp_path / "out").iterdir()}) == 1
