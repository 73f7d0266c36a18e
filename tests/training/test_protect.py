import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, set_seed
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, KTOConfig, KTOTrainer
from trl.generation.vllm_generation import VLLMGeneration, select_adapter_sync

from moe_ft import MoEAdapter, UserError, load_model, protect
from moe_ft import callbacks as moe
from moe_ft.retention import replay as replay_module
from tests.callbacks.trainers import SETTINGS, make_trainer
from tests.tiny import chat_rows, logits, perturb, save_tiny, tiny_model, tiny_tokenizer

REPLAY = {"replay_tokens": 700}
PROMPTS = [[{"role": "user", "content": row["prompt"]}] for row in chat_rows(16)]
YES, NO = ([{"role": "assistant", "content": word}] for word in ("yes", "no"))


def trainer_of(kind, model, folder, **settings):
    if kind in ("Trainer", "SFTTrainer"):
        return make_trainer(model, folder, [], kind, **settings)
    settings = SETTINGS | {"bf16": False, "per_device_train_batch_size": 4} | settings
    if kind == "DPO":
        rows, make, args = [{"prompt": p, "chosen": YES, "rejected": NO} for p in PROMPTS], DPOTrainer, DPOConfig
    elif kind == "KTO":
        rows = [{"prompt": p, "completion": (NO, YES)[n % 2], "label": n % 2 == 1} for n, p in enumerate(PROMPTS)]
        make, args = KTOTrainer, KTOConfig
    else:
        rows, args = [{"prompt": prompt} for prompt in PROMPTS], GRPOConfig
        settings |= {"num_generations": 4, "max_completion_length": 4, "beta": 0.1}

        def make(model, **options):
            return GRPOTrainer(model, lambda completion_ids, **_: [ids[0] / 260 for ids in completion_ids], **options)

    data = Dataset.from_list(rows)
    return make(model, args=args(folder, **settings), train_dataset=data, processing_class=tiny_tokenizer())


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def peft_model(**targets):
    set_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", **targets or {"target_modules": ["q_proj", "v_proj", "o_proj"]})
    return get_peft_model(tiny_model(), config)


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer", "DPO", "KTO", "GRPO"])
def test_every_trainer_gets_all_of_retention(kind, tmp_path, recwarn):
    adapter = MoEAdapter(tiny_model()).add_lora().add_experts(2)
    trainer = protect(trainer_of(kind, adapter.model, tmp_path), **REPLAY, warm_up_tokens=200)
    trainer.train()
    installed = {type(callback) for callback in trainer.callback_handler.callbacks}
    assert {moe.AnchorCallback, moe.ShieldCallback, moe.SilenceCallback} <= installed and adapter.config.warmed_up
    assert logged(trainer, "anchor/kl") and logged(trainer, "plugin/replay_firing")
    assert adapter.model.overlay.has_learned("lora_b")
    assert not [warning for warning in recwarn if "no retention" in str(warning.message)]
    if kind in ("DPO", "KTO"):
        assert logged(trainer, "rewards/margins")[0] == pytest.approx(0, abs=1e-5)


def test_a_trainer_without_retention_says_so(tmp_path):
    with pytest.warns(UserWarning, match=r"no retention.*moe_ft.protect\(trainer\)"):
        trainer_of("SFTTrainer", MoEAdapter(tiny_model()).add_lora().model, tmp_path).train()


@pytest.mark.parametrize("make", [lambda: MoEAdapter(tiny_model()).add_lora().model, peft_model, tiny_model])
def test_it_holds_to_the_model_as_the_trainer_finds_it(make, tmp_path):
    model = make()
    second = protect(trainer_of("Trainer", model, tmp_path / "b"), **REPLAY)
    trainer_of("Trainer", model, tmp_path / "a", max_steps=10).train()
    second.train()
    assert logged(second, "anchor/kl")[0] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("protected", [False, True])
@pytest.mark.parametrize("kind, key", [("DPO", "rewards/margins"), ("KTO", "rewards/margins"), ("GRPO", "kl")])
def test_the_reference_is_the_model_after_supervised_training(kind, key, protected, tmp_path):
    adapter = perturb(MoEAdapter(tiny_model()).add_lora().unfreeze_routers(), 0.2)
    trainer = trainer_of(kind, adapter.model, tmp_path)
    (protect(trainer, **REPLAY) if protected else trainer).train()
    figures = logged(trainer, key)
    assert figures[0] == pytest.approx(0, abs=1e-5) and abs(figures[-1]) > 1e-5
    with adapter.disabled():
        assert_close(logits(adapter.model), logits(tiny_model()))


@pytest.mark.parametrize("reloads_checkpoint", [False, True])
def test_a_resumed_run_keeps_its_first_reference(reloads_checkpoint, tmp_path):
    base = save_tiny(tmp_path / "base")
    perturb(MoEAdapter(load_model(base, torch.float32)).add_lora(), 0.2).save_pretrained(tmp_path / "sft")

    def run(start, checkpoint):
        adapter = MoEAdapter.from_pretrained(start, dtype=torch.float32)
        trainer = trainer_of("DPO", adapter.model, tmp_path / "dpo", save_strategy="steps", save_steps=2)
        protect(trainer, **REPLAY).train(checkpoint)
        return adapter.model.overlay.state_dict()

    unbroken, checkpoint = run(tmp_path / "sft", None), str(tmp_path / "dpo/checkpoint-2")
    assert_close(run(checkpoint if reloads_checkpoint else tmp_path / "sft", checkpoint), unbroken, atol=0, rtol=0)


def test_the_exported_callbacks_need_no_arguments_and_filter_their_replay(tmp_path, monkeypatch):
    filtered = []
    for name in ("unlike", "without_overlap"):
        monkeypatch.setattr(replay_module, name, lambda replay, _, name=name: filtered.append(name) or replay[:20])
    monkeypatch.setattr("moe_ft.retention.job.MIN_REPLAY_TOKENS", 600)
    adapter = MoEAdapter(tiny_model()).add_lora().add_experts(2)
    adapter.warm_up(chat_rows(), tiny_tokenizer(), tokens=200)
    filtered.clear()
    trainer = make_trainer(adapter.model, tmp_path, [moe.AnchorCallback(), moe.ShieldCallback(), moe.SilenceCallback()])
    trainer.train()
    assert filtered == ["unlike", "without_overlap"]
    assert logged(trainer, "anchor/kl") and logged(trainer, "plugin/replay_firing")


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "gpt_oss"])
def test_vllm_gets_the_trained_weights(family, tmp_path):
    adapter = perturb(MoEAdapter(load_model(save_tiny(tmp_path / "base", family))).add_lora().unfreeze_routers())
    adapter.merge().save_pretrained(tmp_path / "merged")
    generation = VLLMGeneration.__new__(VLLMGeneration)
    generation.model = adapter.model
    assert_close(dict(generation._iter_named_params()), load_file(tmp_path / "merged/model.safetensors"))
    takes_adapters = {
        "lora_config": {"max_lora_rank": 64, "max_loras": 4},
        "parallel_config": {"data_parallel_size": 1},
    }
    assert not select_adapter_sync(takes_adapters, adapter.model, max_staleness=0)  # PEFT's adapter would be empty
    adapter.add_experts(2)
    with pytest.raises(UserError, match="changes the number of experts, so vLLM"):
        next(generation._iter_named_params())


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"replay_token": 5}, "no option replay_token"),
        ({"anchor_weight": -1}, "0 or more"),
        ({"max_forgetting": 1}, "MoEAdapter"),
    ],
)
def test_mistakes_are_named_at_once(options, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        protect(trainer_of("Trainer", peft_model(), tmp_path), **options)


def test_evaluating_first_does_not_fix_the_reference_before_warm_up(tmp_path):
    trainer = protect(trainer_of("DPO", MoEAdapter(tiny_model()).add_experts(2).model, tmp_path, max_steps=1), **REPLAY)
    trainer.evaluate(trainer.train_dataset)
    trainer.train()
    assert logged(trainer, "rewards/margins") == pytest.approx([0], abs=1e-5)


@pytest.mark.parametrize("count", [8, 2100])
def test_a_stream_that_runs_only_once_loses_no_row(count, tmp_path):
    class Once(torch.utils.data.IterableDataset):
        rows = ({"input_ids": [3 + n // 200, 3 + n % 200, 5], "labels": [-100, -100, 5]} for n in range(count))

        def __iter__(self):
            return (row for row in self.rows)

    trainer, seen = make_trainer(MoEAdapter(tiny_model()).add_lora().model, tmp_path, [], max_steps=1), []
    trainer.train_dataset = Once()
    trainer.compute_loss = lambda model, inputs, **_: seen.append(inputs["input_ids"]) or model(**inputs).loss
    protect(trainer, replay=None, **REPLAY).train()
    assert seen[0][:, :2].tolist() == [[3, 3 + n] for n in range(8)]


def test_what_would_silently_go_wrong_is_refused(base, tmp_path):
    own = make_trainer(MoEAdapter(tiny_model()).add_lora().model, tmp_path, [moe.AnchorCallback()])
    with pytest.raises(UserError, match="adds its own AnchorCallback"):
        protect(own, anchor_weight=7).train()
    with pytest.raises(UserError, match="cannot resume a full fine-tune"):
        protect(make_trainer(AutoModelForCausalLM.from_pretrained(base), tmp_path, [])).train(str(tmp_path))


def test_a_merged_overlay_is_not_applied_twice_and_still_trains(tmp_path):
    adapter = perturb(MoEAdapter(tiny_model()).add_lora())
    expected = logits(adapter.model)
    adapter.model.merge_adapter()
    assert_close(logits(adapter.merge()), expected, atol=1e-5, rtol=1e-4)
    with pytest.raises(UserError, match="drop what their LoRA learned"):
        adapter.train_layers("last:1")
    assert_close(logits(adapter.unfreeze_routers().model), expected)
    adapter.model.merge_adapter()
    trainer = protect(make_trainer(adapter.model, tmp_path, [], max_steps=1), replay="none")
    trainer.train()
    assert logged(trainer, "grad_norm")[0] > 0
