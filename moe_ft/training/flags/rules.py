"""When each flag is idle. Flags that no rule names act in every run, or ask for what is already so."""

from pathlib import Path

from moe_ft.compat import AcceleratorConfig
from moe_ft.settings import EvalSettings, RunSettings
from moe_ft.training.arguments import MoETrainingArguments
from moe_ft.training.configure import method_of
from moe_ft.training.flags.idle import Idle

_SCHEDULES_WITHOUT_WARMUP = ("constant", "reduce_lr_on_plateau", "greedy")
_SCHEDULES_WITHOUT_OPTIONS = ("constant", "constant_with_warmup")


def method_rules(settings: RunSettings) -> list[Idle]:
    methods = method_of(settings).split("+")
    under = f"under --method {settings.method}"
    if settings.method == "auto" and settings.keep_expert_count:
        under += " with --keep_expert_count"
    ranks_experts = "experts" in methods and not settings.experts
    return [
        Idle("lora_rank lora_alpha lora_targets lora_top_p", "lora" not in methods, f"{under}; it is for lora"),
        Idle("lora_top_p", "experts" not in settings.lora_targets, "without experts among --lora_targets"),
        Idle("top_p experts", "experts" not in methods, f"{under}; it is for --method experts"),
        Idle("top_p", bool(settings.experts), "when --experts lists the experts"),
        Idle(
            "expert_score",
            not ranks_experts and settings.lora_top_p == 1,
            "unless experts are chosen by --top_p (--method experts) or by --lora_top_p",
        ),
        Idle(
            "new_experts warm_up warm_up_tokens",
            "plugin" not in methods,
            f"{under}; it is for plugin (or auto with --new_experts)",
        ),
        Idle("last_layers", "last" not in methods, f"{under}; it is for last"),
    ]


def objective_rules(objective: str, args: MoETrainingArguments) -> list[Idle]:
    under = f"under the objective {objective}"
    return [
        Idle("beta", objective == "sft", f"{under}; it is for dpo and kto"),
        Idle("early_stopping_patience", objective != "sft", f"{under}; it is for sft"),
        Idle("train_sampling_strategy data_seed", objective == "kto", f"{under}, which shuffles once by --seed"),
        Idle("train_sampling_strategy", objective == "dpo" and args.train_sampling_strategy != "sequential", under),
    ]


def study_rule(has_documents: bool) -> Idle:
    return Idle(
        "study_questions", not has_documents, "unless documents are studied, and saved material is not studied again"
    )


def revision_rule(source: str) -> Idle:
    return Idle("revision", Path(source).is_dir(), f"on the folder {source}; it is for a Hub id")


def task_rule(settings: EvalSettings) -> Idle:
    return Idle("task_limit run_task_code", not settings.tasks, "without --tasks")


def run_rules(settings: RunSettings, args: MoETrainingArguments) -> list[Idle]:
    """For flags that the `train` command acts on, rather than the trainer."""
    no_report = not settings.report
    return [
        *method_rules(settings),
        revision_rule(settings.model),
        Idle("original_data eval_tokens eval_rows metrics tasks task_limit", no_report, "with --report false"),
        Idle("skill_requests", no_report and bool(settings.skill_requests), "with --report false"),
        Idle("sample_answers", no_report and settings.sample_answers > 0, "with --report false"),
        Idle(
            "eval_data do_eval",
            no_report and not (args.evaluates_in_training or args.early_stopping_patience),
            "with --report false and no --eval_strategy",
        ),
        Idle(
            "early_stopping_patience",
            no_report and not settings.eval_data,
            "with --report false, which holds no rows out",
        ),
        task_rule(settings),
        Idle("hub_model_id hub_revision hub_strategy hub_format", not args.push_to_hub, "without --push_to_hub"),
        Idle("do_predict", True, "here: --eval_data and --sample_answers put answers in the report"),
        Idle(
            "ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers",
            settings.sharded,
            "with --fsdp_size or --ep_size, which do not use DDP",
        ),
    ]


def trainer_rules(args: MoETrainingArguments) -> list[Idle]:
    """For flags that MoETrainer acts on."""
    return [*_control_rules(args), *_schedule_rules(args), *_loading_rules(args), *_replaced_rules(args)]


def device_rules(args: MoETrainingArguments) -> list[Idle]:
    on_cpu = args.device.type == "cpu"
    return [
        Idle("fp16", on_cpu, "on a CPU; --dtype sets the precision"),
        Idle("ddp_timeout", on_cpu and args.world_size > 1, "on CPU processes"),
    ]


def _control_rules(args: MoETrainingArguments) -> list[Idle]:
    no_replay = args.replay == "none"
    return [
        Idle("replay_tokens", no_replay, "with --replay none"),
        Idle("anchor_weight", no_replay and bool(args.anchor_weight), "with --replay none"),
        Idle("balance_weight", args.balance == "none", "without --balance"),
        Idle("router_noise_until", not args.router_noise, "without --router_noise"),
        Idle(
            "router_layers",
            not args.schedules_routers,
            "without --router_unfreeze_at, --router_freeze_at or --router_learning_rate; --layers limits what trains",
        ),
    ]


def _schedule_rules(args: MoETrainingArguments) -> list[Idle]:
    schedule = args.schedule_name
    logs_set_eval_steps = args.eval_strategy == "steps" and args.eval_steps == args.logging_steps
    return [
        Idle("warmup_steps", schedule in _SCHEDULES_WITHOUT_WARMUP, f"with --lr_scheduler_type {schedule}"),
        Idle("lr_scheduler_kwargs", schedule in _SCHEDULES_WITHOUT_OPTIONS, f"with --lr_scheduler_type {schedule}"),
        Idle(
            "logging_steps",
            args.logging_strategy != "steps" and not logs_set_eval_steps,
            "without --logging_strategy steps",
        ),
        Idle("save_steps", args.save_strategy != "steps", "without --save_strategy steps"),
        Idle("save_minutes", args.save_strategy == "no", "with --save_strategy no"),
        Idle("eval_steps", args.eval_strategy != "steps", "without --eval_strategy steps"),
        Idle(
            "eval_delay load_best_model_at_end metric_for_best_model greater_is_better",
            args.eval_strategy == "no",
            "without --eval_strategy",
        ),
        Idle("greater_is_better", args.metric_for_best_model is None, "without --metric_for_best_model"),
        Idle(
            "load_best_model_at_end", bool(args.max_forgetting), "with --max_forgetting, which picks the step to keep"
        ),
        Idle(
            "project trackio_space_id trackio_bucket_id trackio_static_space_id",
            "trackio" not in (args.report_to or ()),
            "without --report_to trackio",
        ),
        Idle(
            "gradient_checkpointing_kwargs activation_checkpointing_kwargs",
            not (args.activation_checkpointing or args.checkpointing_is_automatic),
            "with activation checkpointing turned off",
        ),
    ]


def _loading_rules(args: MoETrainingArguments) -> list[Idle]:
    strategy = args.train_sampling_strategy
    return [
        Idle("data_seed", strategy == "sequential", "with --train_sampling_strategy sequential"),
        Idle(
            "train_sampling_strategy",
            strategy == "batch_rebalance",
            "as batch_rebalance; use group_by_length to give the ranks similar work",
        ),
        Idle("length_column_name", True, "here: lengths are counted from the tokens"),
        Idle("label_names", args.label_names != ["labels"], "here: the labels are the answers' tokens"),
        Idle(
            "dataloader_persistent_workers dataloader_multiprocessing_context",
            not args.dataloader_num_workers,
            "without --dataloader_num_workers",
        ),
        Idle("dataloader_in_order", True, "here: batches keep their order, so that ranks and resumed runs agree"),
        Idle(
            "accelerator_config",
            args.accelerator_config != AcceleratorConfig(),
            "here: moe_ft deals batches to the ranks and accumulates gradients itself",
        ),
    ]


def _replaced_rules(args: MoETrainingArguments) -> list[Idle]:
    """Parts of transformers' Trainer that MoETrainer does its own way."""
    return [
        Idle("average_tokens_across_devices", True, "here: the loss is always a mean over the tokens of all ranks"),
        Idle("bf16_full_eval fp16_full_eval", True, "here: evaluation computes in --dtype"),
        Idle("use_cache", True, "here: training never uses the cache, and generation follows the model's config"),
        Idle(
            "include_for_metrics batch_eval_metrics eval_do_concat_batches eval_use_gather_object",
            True,
            "here: evaluation in training keeps only the loss; --metrics scores answers in the report",
        ),
        Idle("optim_target_modules", True, "here: --method and --layers choose what trains"),
        Idle("save_on_each_node", True, "here: --output_dir must be on a file system that all ranks see"),
        Idle("liger_kernel_config", True, "here: moe_ft does not use Liger"),
        Idle("fsdp_config", True, "here: moe_ft shards with --fsdp_size and --ep_size"),
        Idle("debug", "tpu_metrics_debug" in args.debug, "as tpu_metrics_debug"),
    ]
