"""moe_ft's own flags are refused where they would have no effect."""

import pytest

from moe_ft.cli.parsing import build
from moe_ft.cli.train import make_parser, parse, training_arguments
from moe_ft.settings import RunSettings
from moe_ft.training.flags.checks import check_flags


@pytest.mark.parametrize(
    "flag, others, cause",
    [
        ("--top_p 0.5", "--method lora", "--method lora"),
        ("--top_p 0.5", "--method experts --experts 1", "--experts"),
        ("--experts 1", "", "--method auto"),
        ("--experts 0:1", "--method experts --layers 1", "--layers 1"),
        ("--expert_score gate", "--method lora", "--lora_top_p"),
        ("--new_experts 4", "--method lora", "--method lora"),
        ("--new_experts 4", "--keep_expert_count", "--keep_expert_count"),
        ("--warm_up rows", "--keep_expert_count", "--keep_expert_count"),
        ("--warm_up_tokens 9", "--method last", "--method last"),
        ("--lora_rank 4", "--method full", "--method full"),
        ("--lora_alpha 4", "--method plugin", "--method plugin"),
        ("--lora_targets dense", "--method shared", "--method shared"),
        ("--lora_top_p 0.5", "--lora_targets attention", "--lora_targets"),
        ("--lora_top_p 2", "", "at most 1"),
        ("--last_layers 1", "--method full", "--method full"),
        ("--replay_tokens 9", "--replay none", "--replay none"),
        ("--anchor_weight 9", "--replay none", "--replay none"),
        ("--metrics rouge", "--report false", "--report false"),
        ("--tasks hellaswag", "--report false", "--report false"),
        ("--original_data a=a.txt", "--report false", "--report false"),
        ("--eval_data a.txt", "--report false", "--eval_strategy"),
        ("--eval_tokens 9", "--report false", "--report false"),
        ("--eval_rows 9", "--report false", "--report false"),
        ("--sample_answers 9", "--report false", "--report false"),
        ("--task_limit 9", "", "--tasks"),
        ("--revision main", "", "Hub id"),
        ("--hub_format peft", "", "--push_to_hub"),
        ("--save_minutes 5", "--save_strategy no", "--save_strategy no"),
        ("--balance_weight 1", "", "--balance"),
        ("--router_z_loss 1", "--method lora", "--router train"),
        ("--router_noise_until 9", "", "--router_noise"),
        ("--router_layers 1", "--router train", "--router_unfreeze_at"),
        ("--router_layers 7", "--router train --router_freeze_at 2", "0-1"),
        ("--router_layers 0", "--router train --router_freeze_at 2 --layers 1", "--layers 1"),
        ("--revive_experts reset", "--router train", "--method experts"),
        ("--expert_threshold 2", "", "between 0 and 1"),
        ("--capacity_factor 1 0", "", "above 0"),
        ("--dead_expert_window 0", "", "above 0"),
    ],
)
def test_a_flag_that_cannot_act_is_refused(flag, others, cause, refused_early):
    message = refused_early(others, flag)
    assert flag.split()[0] in message and cause in message


@pytest.mark.parametrize(
    "flags",
    [
        "--lora_rank 4 --new_experts 4",
        "--method lora+experts --lora_rank 4 --top_p 0.5 --expert_score gate",
        "--method lora --lora_top_p 0.5 --expert_score gate --keep_expert_count",
        "--method full --lora_rank 8 --shield false",
        "--method plugin --balance switch",
        "--new_experts 2 --balance switch --router_z_loss 0.1",
        "--push_to_hub --hub_model_id owner/tuned --hub_format peft",
        "--replay none --anchor_weight 0 --report false --sample_answers 0",
        "--report false --eval_data test.jsonl --eval_strategy epoch",
        "--logging_strategy no --logging_steps 5 --eval_strategy steps",
        '--gradient_checkpointing_kwargs {"use_reentrant":false} --max_steps 2 --num_train_epochs 1',
    ],
)
def test_flags_that_act_or_are_already_so_pass(flags):
    parsed, rest = parse(make_parser("train"), f"--model owner/name {flags}".split())
    check_flags(build(RunSettings, parsed), training_arguments(parsed, rest))


def test_other_spellings_of_a_flag_act():
    args = training_arguments(*parse(make_parser("train"), ["--token-budget=77", "--max-steps", "-1", "--no_shield"]))
    assert (args.token_budget, args.max_steps, args.shield) == (77, -1, False)


@pytest.mark.parametrize(
    "command, cause",
    [
        ("plan --method lora --top_p 0.5", "--top_p has no effect"),
        ("inspect --data a.txt --fsdp_size 2", "--fsdp_size has no effect"),
        ("inspect --data a.txt --ep_size 2", "--ep_size has no effect"),
        ("inspect --data a.txt --revision main", "--revision has no effect"),
        ("inspect --data a=a.txt a=b.txt", "names a twice"),
        ("eval --base . --revision main", "--revision has no effect"),
        ("eval --base . --task_limit 3", "--task_limit has no effect"),
        ("eval --base . --metrics rouge", "--metrics has no effect without --eval_data"),
        ("eval --base . --ep_size 2", "needs 2 processes"),
    ],
)
def test_other_commands_refuse_what_they_would_ignore(command, cause, base, tmp_path, refused):
    assert cause in refused(command, "--model", base, "--output_dir", tmp_path)


def test_eval_does_not_quantise_only_the_base_of_a_peft_adapter(base, tmp_path, refused):
    from peft import LoraConfig

    LoraConfig(base_model_name_or_path=str(base)).save_pretrained(tmp_path)
    assert "--quantize has no effect" in refused("eval --quantize nf4 --model", tmp_path, "--output_dir", tmp_path)
