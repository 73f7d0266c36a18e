from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open
from torch.testing import assert_close
from transformers import AutoModelForCausalLM
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from moe_ft import MoEAdapter, MoETrainer, MoETrainingArguments, UserError
from moe_ft.anatomy.classes import weightless_model
from moe_ft.engine.runner import Runner
from moe_ft.publish.export import export
from tests.tiny import (
    FAMILIES,
    chat_rows,
    logits,
    perturb,
    plain_loss,
    random_examples,
    save_tiny,
    tiny_config,
    tiny_model,
)

# Tokens reach each other in these by other ways than plain attention. Every other family must pack.
PADDED = """axk2 bailing_hybrid deepseek_v32 deepseek_v4 dots3_note_text glm_moe_dsa granitemoehybrid hy_v4
inkling2_loop_text inkling2_text inkling_text jamba kimi_linear lara_mini lfm2_moe llama4_text minimax nemotron_h
qwen3_5_moe qwen3_5_moe_text qwen3_next qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text zaya"""
CLOSE = {"atol": 2e-4, "rtol": 1e-3}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.thinned(5)
def test_train_save_reload_merge_and_export_agree(family, tmp_path, tokenizer):
    base = save_tiny(tmp_path / "base", family)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    before = logits(model)
    adapter = MoEAdapter(model).add_lora(rank=3).add_experts(2).unfreeze_routers()
    adapter.select_experts(experts={adapter.layers[-1].index: [1, 6]})
    adapter.warm_up(chat_rows(8), tokenizer, replay=None, tokens=100)
    args = MoETrainingArguments(tmp_path / "run", max_steps=2, replay="none", save_strategy="no", disable_tqdm=True)
    MoETrainer(adapter.model, args, chat_rows(8), processing_class=tokenizer).train()
    tuned = logits(perturb(adapter).model)
    assert (tuned - before).abs().max() > 5 * CLOSE["atol"]
    with adapter.disabled():
        assert_close(logits(adapter.model), before, **CLOSE)

    adapter.save_pretrained(tmp_path / "run")
    assert_close(logits(MoEAdapter.from_pretrained(tmp_path / "run", dtype=torch.float32).model), tuned, **CLOSE)
    assert_close(logits(adapter.merge()), tuned, **CLOSE)

    export(tmp_path / "run", tmp_path / "export")
    stock, info = AutoModelForCausalLM.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(info.values())
    assert_close(logits(stock), tuned, **CLOSE)
    names = [set(safe_open(folder / "model.safetensors", "pt").keys()) for folder in (base, tmp_path / "export")]
    assert names[0] <= names[1]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_gives_each_example_its_loss_alone(family):
    window = {"sliding_window": 6} if getattr(tiny_config(family).get_text_config(), "sliding_window", None) else {}
    model, examples = tiny_model(family, **window), random_examples()
    expected = plain_loss(model, examples).detach()
    adapter = MoEAdapter(model).add_lora()
    runner = Runner(adapter)
    assert runner.traits.packs == (family not in PADDED.split())
    batch = runner.batch(examples)
    hidden, head = runner.forward(batch, labelled_only=True)
    loss = head.cross_entropy(hidden, batch.targets)
    assert_close(loss, expected, atol=2e-4, rtol=1e-6)
    loss.backward()
    assert not [name for _, name, tensor in adapter.model.overlay.items() if tensor.grad is None]


def test_every_family_with_the_experts_interface_is_tested():
    sources = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    with_interface = {file.parent.name for file in sources if "@use_experts_implementation" in file.read_text()}
    causal = {model_type_to_module_name(kind) for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
    assert with_interface & causal | {"llama4"} == {model_type_to_module_name(family) for family in FAMILIES}


@pytest.mark.parametrize("family, cause", [("llama", "dense"), *((f, "cannot wrap") for f in ("jetmoe", "doge"))])
def test_other_models_are_refused(family, cause):
    with pytest.raises(UserError, match=cause):
        MoEAdapter(weightless_model(tiny_config(family, **({"num_experts": 16} if family == "doge" else {}))))
