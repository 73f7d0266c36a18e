"""What moe_ft relies on in the private parts of transformers, peft and TRL."""

import ast
import inspect
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from trl import DPOTrainer, KTOTrainer
from trl.trainer.utils import is_adapter_zero_initialized

import moe_ft
from moe_ft import MoEAdapter, compat
from moe_ft.anatomy.layers import find_layers
from tests.callbacks.trainers import make_trainer
from tests.tiny import logits, save_tiny, tiny_model

PACKAGE = Path(moe_ft.__file__).parent
TORCH_NAMES = {"_parameters", "_last_lr", "_is_view", "_softmax_backward_data", "_c10d_functional", "_orig_mod"}
TORCH_NAMES |= {"_flash_attention_forward", "_flash_attention_backward", "_foreach_copy_", "_linear_pointwise"}
NAMED_TUPLES = {"_fields", "_replace"}


def private_names(file):
    """Those that a file uses, and those that it defines."""
    nodes = list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = [node for node in attributes if isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self"]
    defined = {node.attr for node in own} | {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    used = {node.attr for node in attributes}
    return [{name for name in names if name[0] == "_" and name[:2] != "__"} for names in (used, defined)]


def test_no_other_module_uses_or_overrides_a_private_name():
    files = [private_names(file) for file in PACKAGE.rglob("*.py") if file.name != "compat.py"]
    used, defined = (set().union(*column) for column in zip(*files, strict=True))
    assert used - defined <= TORCH_NAMES | NAMED_TUPLES
    in_trainers = set().union(*(private_names(file)[1] for file in (PACKAGE / "training").glob("*.py")))
    assert not in_trainers & {*dir(Trainer), *dir(DPOTrainer), *dir(KTOTrainer)}


@pytest.mark.parametrize(
    "ours, theirs", [(compat.OpenTrainer, [Trainer]), (compat.TakesTokenisedRows, [DPOTrainer, KTOTrainer])]
)
def test_each_override_has_something_to_override(ours, theirs):
    for name in (name for name in vars(ours) if name[0] == "_" and name[:2] != "__"):
        for stock in (inspect.signature(getattr(kind, name)) for kind in theirs):
            inspect.signature(getattr(ours, name)).bind(*stock.parameters)


def test_trainer_calls_each_open_step_in_order(tmp_path):
    steps = [
        *("state_loaded", "before_optimizer", "count_items", "count_tokens", "after_step", "save_checkpoint"),
        *("save_model_files", "save_optimizer", "finishing"),
    ]
    calls = []

    def noted(name):
        return lambda self, *arguments: calls.append(name) or getattr(compat.OpenTrainer, name)(self, *arguments)

    trainer = make_trainer(tiny_model(), tmp_path, [], max_steps=2, save_strategy="steps", save_steps=1)
    trainer.__class__ = type(
        "Noting", (compat.OpenTrainer,), {name: noted(name) for name in [*steps, "load_optimizer"]}
    )
    trainer.train()
    assert list(dict.fromkeys(calls)) == steps and (trainer.first_step, trainer.last_logged_step) == (0, 2)
    trainer.train(str(tmp_path / "checkpoint-1"))
    assert "load_optimizer" in calls and trainer.first_step == 1


def test_the_implementations_decide_what_runs():
    model, calls = tiny_model(), []
    compat.ALL_EXPERTS_FUNCTIONS.register("noting", lambda _, hidden, *__: calls.append(1) or hidden)
    compat.set_experts_implementation(model.config, "noting")
    compat.set_attention_implementation(model.config, "eager")
    assert model(torch.tensor([[1, 2]]), output_attentions=True).attentions[0] is not None and len(calls) == 2
    assert compat.attention_implementation(model.config) == "eager"
    assert compat.supports_sdpa(model) and not compat.supports_sdpa(tiny_model("gpt_oss"))


def test_a_layer_checkpoints_through_its_function():
    model, calls = tiny_model().train(), []
    model.activation_checkpointing_enable()
    layer = find_layers(model)[0].decoder
    stock = compat.checkpoint_function(layer)
    compat.set_checkpoint_function(layer, lambda *arguments: calls.append(1) or stock(*arguments))
    model(torch.tensor([[1, 2]]), use_cache=False)
    assert calls == [1]


def test_weight_conversions_give_the_names_on_disk(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path, "mixtral"))
    name = find_layers(model)[0].expert_names[1]
    assert compat.weight_conversions(model)
    assert len(compat.revert_weight_conversion(model, {name: model.get_parameter(name)})) == 8
    compat.set_weight_conversions(model, [])
    assert list(compat.revert_weight_conversion(model, {name: model.get_parameter(name)})) == [name]


def test_the_activation_is_the_one_that_experts_apply():
    experts, hidden = find_layers(tiny_model())[0].experts, torch.randn(1, 32)
    by_hand = compat.expert_activation(experts)(hidden @ experts.gate_up_proj[3].T) @ experts.down_proj[3].T
    torch.testing.assert_close(experts(hidden, torch.tensor([[3]]), torch.ones(1, 1)), by_hand)


def test_selection_biases_stay_in_float32():
    assert "e_score_correction_bias" in compat.names_kept_in_float32(tiny_model("deepseek_v3"), torch.bfloat16)


def test_a_model_is_built_from_its_class_in_the_given_type():
    stock = tiny_model()
    model = compat.model_from_config(type(stock), stock.config, dtype=torch.bfloat16)
    assert type(model) is type(stock) and model.dtype == torch.bfloat16
    compat.set_experts_implementation(model.config, "eager")
    assert compat.experts_implementation(model.config) == "eager"


def test_one_process_drives_one_device(tmp_path):
    args = TrainingArguments(tmp_path)
    args._n_gpu = 4
    compat.use_one_device(args)
    assert args.train_batch_size == args.per_device_train_batch_size


def test_peft_adapts_nothing_and_trl_asks_for_a_reference():
    model = MoEAdapter(tiny_model()).model
    assert not is_adapter_zero_initialized(model)
    torch.testing.assert_close(logits(model), logits(tiny_model()))
    assert not any(tensor.requires_grad for tensor in model.parameters())
