"""Every field of transformers' TrainingArguments acts, asks for what is already so, or is refused."""

import json
import signal
from dataclasses import fields
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from transformers import TrainerCallback, TrainingArguments

from moe_ft import MoEAdapter, MoETrainer, MoETrainingArguments, UserError
from moe_ft.data.examples import Examples
from moe_ft.example import Example
from moe_ft.training import trainer as trainer_module
from moe_ft.training.batches import GlobalBatches
from moe_ft.training.flags.checks import check_data
from tests.conftest import overlay, train_flags
from tests.tiny import chat_rows, tiny_model, tiny_tokenizer

PLAIN = "--replay none --report false --max_steps 3 --per_device_train_batch_size 5"

# Always, or in this combination. The first flag of each is the one that the message must name.
REFUSED = [
    "--accelerator_config missing.json",
    '--accelerator_config {"split_batches":true}',
    '--accelerator_config {"unknown":1}',
    "--activation_checkpointing_kwargs reentrant",
    '--activation_checkpointing_kwargs {"every_n_layers":0}',
    '--activation_checkpointing_kwargs {"offload":true} --use_cpu',
    '--gradient_checkpointing_kwargs {"unknown":1}',
    '--gradient_checkpointing_kwargs {"use_reentrant":true} --gradient_checkpointing false',
    "--gradient_checkpointing true --activation_checkpointing false",
    "--adam_beta1 0.5 --optim sgd",
    "--adam_beta2 0.5 --optim adafactor",
    "--adam_epsilon 0.1 --optim sgd",
    "--auto_find_batch_size",
    "--average_tokens_across_devices false",
    "--batch_eval_metrics",
    "--bf16_full_eval --use_cpu",
    "--data_seed 1 --train_sampling_strategy sequential",
    "--dataloader_in_order false",
    "--dataloader_multiprocessing_context thread --dataloader_num_workers 1",
    "--dataloader_persistent_workers",
    "--dataloader_prefetch_factor 2",
    "--ddp_static_graph true",
    "--debug tpu_metrics_debug",
    "--deepspeed zero.json",
    "--do_eval --report false",
    "--do_predict",
    "--eval_delay 2",
    "--eval_do_concat_batches false",
    "--eval_steps 2",
    "--eval_use_gather_object",
    "--fp16 --use_cpu",
    "--fp16_full_eval",
    "--fsdp",
    "--fsdp_config fsdp.json",
    "--greater_is_better true --eval_strategy epoch",
    "--hub_model_id owner/name",
    "--hub_revision branch",
    "--hub_strategy end",
    "--include_for_metrics loss",
    "--include_num_input_tokens_seen some",
    "--label_names answer",
    "--label_smoothing_factor 0.1",
    "--length_column_name size",
    "--liger_kernel_config {}",
    "--load_best_model_at_end --save_strategy no",
    "--load_best_model_at_end --eval_strategy steps --max_forgetting 1",
    "--logging_steps 2 --logging_strategy epoch",
    "--lr_scheduler_kwargs {broken",
    '--lr_scheduler_kwargs {"unknown":1}',
    '--lr_scheduler_kwargs {"power":2} --lr_scheduler_type constant',
    "--lr_scheduler_type cosine_with_min_lr",
    "--max_steps 0",
    "--metric_for_best_model accuracy --eval_strategy steps",
    "--num_train_epochs 0 --max_steps -1",
    "--optim adamw_torch_xla",
    "--optim galore_adamw",
    "--optim schedule_free_adamw",
    "--optim_args momentum=0.9",
    "--optim_args momentum --optim sgd",
    "--optim_args momentum=0.9,speed=3 --optim sgd",
    "--optim_args weight_decay=0.1 --optim sgd",
    "--optim_target_modules q_proj",
    "--parallelism_config tp",
    "--project mine",
    "--report_to nowhere",
    "--save_on_each_node",
    "--save_steps 2 --save_strategy epoch",
    "--save_strategy best",
    "--seed -1",
    "--torch_compile",
    "--torch_compile_backend eager",
    "--torch_compile_mode default",
    "--trackio_bucket_id bucket",
    "--trackio_space_id space",
    "--trackio_static_space_id space",
    "--train_sampling_strategy batch_rebalance",
    "--use_cache",
    "--use_liger_kernel",
    "--warmup_steps 2 --lr_scheduler_type constant",
    "--weight_decay -1",
]
REFUSED_WITHOUT_A_GPU = ["--bf16", "--tf32 true"]
# The first flag of each changes the trained tensors, compared with the rest of the line alone.
CHANGES_THE_RESULT = [
    ("--adam_beta1 0.1", ""),
    ("--adam_beta2 0.1", ""),
    ("--adam_epsilon 0.1", ""),
    ("--bf16", "--use_cpu"),
    ("--data_seed 1", ""),
    ("--dataloader_drop_last", "--per_device_train_batch_size 20"),
    ("--gradient_accumulation_steps 2", ""),
    ("--learning_rate 0.1", ""),
    ('--lr_scheduler_kwargs {"power":3}', "--lr_scheduler_type polynomial"),
    ("--lr_scheduler_type constant", ""),
    ("--max_grad_norm 1e-9", ""),
    ("--max_steps 2", ""),
    ("--neftune_noise_alpha 5", ""),
    ("--num_train_epochs 0.1", "--max_steps -1 --num_train_epochs 0.2"),
    ("--optim sgd", ""),
    ("--optim_args momentum=0.9", "--optim sgd"),
    ("--per_device_train_batch_size 2", ""),
    ("--seed 1", ""),
    ("--train_sampling_strategy group_by_length", ""),
    ("--train_sampling_strategy sequential", ""),
    ("--warmup_steps 2", ""),
    ("--weight_decay 1", ""),
]
# What scripts for other trainers pass. Each is already so, or changes how the run goes but not its result.
KEEPS_THE_RESULT = """--dataloader_num_workers 1 --dataloader_persistent_workers --dataloader_prefetch_factor 3
--dataloader_pin_memory --remove_unused_columns false --label_names labels --prediction_loss_only --do_train
--eval_accumulation_steps 1 --enable_jit_checkpoint --run_name mine --report_to none --tf32 false --local_rank 0
--ddp_backend gloo --ddp_timeout 60 --ddp_find_unused_parameters false --ddp_bucket_cap_mb 5
--ddp_broadcast_buffers false --per_device_eval_batch_size 2 --torch_empty_cache_steps 1"""
# Tests of their own, below.
OBSERVED = """activation_checkpointing eval_on_start eval_strategy logging_first_step logging_strategy
skip_memory_metrics"""
# Read by parts of Trainer that MoETrainer leaves as they are.
LEFT_TO_TRAINER = """disable_tqdm full_determinism ignore_data_skip log_level log_level_replica log_on_each_node
logging_nan_inf_filter restore_callback_states_from_checkpoint use_cpu"""
# Tested with the run folder and the Hub.
OUTPUT = """output_dir resume_from_checkpoint save_only_model save_total_limit push_to_hub hub_token
hub_private_repo hub_always_push"""


def subject(flags):
    return flags.split()[0]


def test_every_field_has_been_looked_at():
    """A field that a later transformers adds fails this: see what it does in MoETrainer, and list it above."""
    flags = [subject(line) for line in [*REFUSED, *REFUSED_WITHOUT_A_GPU, *(line for line, _ in CHANGES_THE_RESULT)]]
    flags += [word for word in KEEPS_THE_RESULT.split() if word.startswith("--")]
    listed = {flag.removeprefix("--") for flag in flags} | set(f"{OBSERVED} {LEFT_TO_TRAINER} {OUTPUT}".split())
    assert listed == {item.name for item in fields(TrainingArguments) if item.init}


@pytest.mark.parametrize("flags", REFUSED + ([] if torch.cuda.is_available() else REFUSED_WITHOUT_A_GPU))
def test_a_flag_that_cannot_act_is_refused(flags, refused_early):
    assert subject(flags) in refused_early(flags)


@pytest.mark.parametrize("flags, package", [("--report_to wandb", "wandb"), ("--optim grokadamw", "grokadamw")])
def test_a_missing_package_is_named(flags, package, refused_early):
    if find_spec(package):
        pytest.skip(f"{package} is installed")
    message = refused_early(flags)
    assert flags in message and f"pip install {package}" in message


@pytest.fixture(scope="module")
def result_of(train, tmp_path_factory):
    results = {}

    def result(*flags):
        if flags not in results:
            folder = tmp_path_factory.mktemp("run")
            train(folder, PLAIN, *flags)
            results[flags] = torch.cat([tensor.flatten() for tensor in overlay(folder).values()])
        return results[flags]

    return result


@pytest.mark.parametrize("flag, others", CHANGES_THE_RESULT)
def test_a_flag_changes_the_result(flag, others, result_of):
    assert not torch.equal(result_of(others, flag), result_of(others))


def test_harmless_flags_keep_the_result(result_of):
    assert torch.equal(result_of(KEEPS_THE_RESULT), result_of(""))


def test_flags_for_logs_and_evaluation_show_in_the_metrics(train, unseen, tmp_path):
    flags = "--logging_strategy no --logging_first_step --include_num_input_tokens_seen --skip_memory_metrics false"
    train(
        tmp_path,
        PLAIN,
        flags,
        "--eval_on_start --eval_strategy steps --eval_steps 1 --eval_delay 2 --eval_data",
        unseen,
    )
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines if "eval_loss" in line] == [0, 2, 3]
    assert next(line["step"] for line in lines if "loss" in line) == 1
    assert lines[-1]["num_input_tokens_seen"] > 0 and "train_mem_cpu_peaked_delta" in lines[-1]


def test_the_best_checkpoint_is_by_loss_unless_told(train, unseen, tmp_path):
    train(tmp_path, PLAIN, "--save_strategy best --eval_strategy steps --eval_steps 3 --eval_data", unseen)
    assert (tmp_path / "checkpoint-3").is_dir()


def make_trainer(folder, eval_rows=None, callbacks=None, **settings):
    args = MoETrainingArguments(folder, replay="none", save_strategy="no", disable_tqdm=True, **settings)
    model = MoEAdapter(tiny_model()).add_lora().model
    return MoETrainer(model, args, chat_rows(), eval_rows, tiny_tokenizer(), callbacks)


def test_flags_for_memory_and_loading_act(tmp_path, monkeypatch):
    emptied = []
    monkeypatch.setattr(trainer_module, "clear_device_cache", lambda: emptied.append(trainer.state.global_step))
    trainer = make_trainer(tmp_path, max_steps=3, torch_empty_cache_steps=2, activation_checkpointing=True)
    trainer.train()
    assert emptied == [0, 2] and trainer.model.is_activation_checkpointing
    workers = {"num_workers": 2, "prefetch_factor": 3, "persistent_workers": True}
    loader = make_trainer(tmp_path, **{f"dataloader_{key}": workers[key] for key in workers}).get_train_dataloader()
    assert {key: getattr(loader, key) for key in workers} == workers


def test_the_evaluation_batch_size_limits_a_pass(tmp_path):
    trainer, passes = make_trainer(tmp_path, chat_rows(7, seed=1), per_device_eval_batch_size=3), []
    whole = trainer.runner.mean_loss(trainer.eval_dataset)
    trainer.model.overlay.layers[0].decoder.register_forward_hook(lambda *_: passes.append(1))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(whole) and len(passes) == 3


def test_sigterm_still_stops_a_run_with_jit_checkpoints(tmp_path):
    class Terminate(TrainerCallback):
        def on_step_begin(self, *_, **__):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt, match="after step 1"):
        make_trainer(tmp_path, callbacks=[Terminate()], enable_jit_checkpoint=True, max_steps=2).train()


def test_grouping_by_length_makes_even_steps_of_every_example(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 1000, 803)
    examples = Examples.store(Example.of(range(length)) for length in lengths)

    def steps(batch_size, accumulation, epoch=0):
        args = MoETrainingArguments(
            tmp_path,
            train_sampling_strategy="group_by_length",
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=accumulation,
        )
        batches = GlobalBatches(examples, args)
        batches.set_epoch(epoch)
        return list(batches)

    assert sorted(sum(steps(8, 1), [])) == list(range(803))
    assert np.median([np.ptp(lengths[step]) for step in steps(8, 1)]) < 60  # about 800 when shuffled
    assert sum(steps(4, 2), []) == sum(steps(8, 1), []) != sum(steps(8, 1, epoch=1), [])


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"eval_strategy": "epoch"}, "--eval_strategy epoch needs evaluation data"),
        ({"eval_on_start": True}, "--eval_on_start needs evaluation data"),
        ({"dataloader_drop_last": True, "per_device_train_batch_size": 49}, "drops all 48 examples"),
        ({"dataloader_drop_last": True, "per_device_train_batch_size": 49, "max_steps": 2}, "drops all 48 examples"),
        ({"use_cache": True}, "--use_cache"),
        ({"optim": "lomo"}, "--optim lomo"),
        ({"balance": "even"}, "--balance is one of"),
    ],
)
def test_the_trainer_makes_the_same_checks(settings, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        make_trainer(tmp_path, **settings)


def test_one_whole_batch_is_enough(tmp_path):
    check_data(MoETrainingArguments(tmp_path, dataloader_drop_last=True), row_count=8, has_eval_data=False)


def test_evaluation_uses_the_held_out_rows_and_needs_some(train, base, data, tmp_path, refused):
    report = train(tmp_path / "a", "--replay none --max_steps 1 --eval_strategy steps")
    assert any("eval_loss" in entry for entry in report["history"])
    assert "--eval_data" in refused(train_flags(base, data, tmp_path / "b", PLAIN, "--eval_strategy steps"))
