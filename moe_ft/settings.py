"""Every setting that moe_ft adds to transformers' own. No torch here, so that `--help` is quick."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from moe_ft.errors import UserError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

METHODS = ("lora", "plugin", "experts", "last", "full", "shared")
EXPORT_FORMATS = ("merged", "peft", "sglang")
ATTENTIONS = ("eager", "sdpa", "flash_attention_2", "flash_attention_3", "flex_attention")
ANCHOR_WEIGHT, SHIELDED_ANCHOR_WEIGHT = 4.0, 1.5
WARM_UP_STEPS = ("rows", "imitate", "task")


def option(default: object, text: str, *choices: str) -> Any:
    metadata: dict[str, object] = {"help": text}
    if choices:
        metadata["choices"] = choices
    if isinstance(default, list):
        return field(default_factory=lambda: list(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def require_range(settings: object, names: Iterable[str], allowed: Callable[[float], bool], wording: str) -> None:
    """Unset values pass, and each number in a list is checked."""
    for name in names:
        given = getattr(settings, name)
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is not None and not allowed(value):
                raise UserError(f"--{name} must be {wording}, not {value}.")


def require_positive(settings: object, *names: str) -> None:
    require_range(settings, names, lambda value: value > 0, "above 0")


def require_not_negative(settings: object, *names: str) -> None:
    require_range(settings, names, lambda value: value >= 0, "0 or more")


def require_choices(settings: DataclassInstance) -> None:
    """The parser's check, for settings that are made in Python."""
    for item in fields(settings):
        choices, value = item.metadata.get("choices"), getattr(settings, item.name)
        if choices and value is not None and value not in choices:
            raise UserError(f"--{item.name} is one of {', '.join(choices)}; not {value}.")


@dataclass
class LoadSettings:
    model: str = option("", "Hub id or folder of an MoE model, or an earlier run.")
    revision: str | None = option(None, "Hub branch, tag or commit of the model.")
    trust_remote_code: bool = option(False, "Let the model's repository run its own code.")
    dtype: str = option(
        "auto", "Type to compute in; auto is bfloat16 where the hardware has it.", "auto", "bfloat16", "float32"
    )
    quantize: str | None = option(None, "Store the frozen experts quantised.", "int8", "nf4")
    attn_implementation: str | None = option(None, "transformers' attention in place of moe_ft's own.", *ATTENTIONS)
    fsdp_size: int = option(1, "Shard the base model over this many processes.")
    ep_size: int = option(1, "Spread the experts over this many processes.")

    def __post_init__(self) -> None:
        require_choices(self)
        require_positive(self, "fsdp_size", "ep_size")
        if self.fsdp_size > self.ep_size and self.fsdp_size % self.ep_size:
            raise UserError(f"--fsdp_size {self.fsdp_size} must be a multiple of --ep_size {self.ep_size}.")

    @property
    def sharded(self) -> bool:
        return max(self.fsdp_size, self.ep_size) > 1


@dataclass
class DataSettings:
    max_length: int | None = option(
        None,
        "Most tokens in an example. By default text is split at 2048, and a conversation is cut only if it must be.",
    )
    chat_template: str | None = option(None, "A Jinja file to use, save and export in place of the model's template.")
    text_column: str | None = option(None, "Column of plain text.")
    prompt_column: str | None = option(None, "Column of prompts.")
    completion_column: str | None = option(None, "Column of answers.")
    messages_column: str | None = option(None, "Column of conversations.")
    ignore_columns: list[str] = option([], "Columns to leave out, whatever they seem to mean.")
    template_date: str | None = option(None, "The date (YYYY-MM-DD) that chat templates see; by default today.")


@dataclass
class EvalSettings:
    eval_data: str | None = option(None, "New-domain test data. Without it, training holds some rows out.")
    original_data: list[str] = option(
        [], "NAME=FILE for each domain to measure forgetting on; by default a built-in suite."
    )
    eval_tokens: int = option(8192, "Most labelled tokens to measure in each original domain.")
    eval_rows: int = option(1000, "Most new-domain examples to measure.")
    sample_answers: int = option(4, "Answers to generate before and after, from the new domain and from chat.")
    skill_requests: int | None = option(
        None, "Checkable requests to ask before and after, for each skill; by default this grows with the run."
    )
    metrics: list[str] = option([], "`evaluate` metrics (names or paths) over answers generated for the new domain.")
    tasks: list[str] = option([], "lm-evaluation-harness tasks (names or YAML files) to run before and after.")
    run_task_code: bool = option(False, "Let tasks such as humaneval run the code that the model writes.")
    task_limit: int | None = option(None, "Most documents of each task.")

    def __post_init__(self) -> None:
        require_positive(self, "eval_tokens", "eval_rows", "task_limit")
        require_not_negative(self, "sample_answers")
        require_range(self, ["skill_requests"], lambda count: 0 <= count <= 200, "from 0 to 200")

    def original_sources(self) -> dict[str, str]:
        sources: dict[str, str] = {}
        for entry in self.original_data:
            name, separator, source = entry.partition("=")
            if not (name and separator and source):
                raise UserError(f"--original_data takes NAME=FILE, such as wiki=wiki.jsonl; not {entry}.")
            if name in sources:
                raise UserError(f"--original_data names {name} twice.")
            sources[name] = source
        return sources


@dataclass
class SourceSettings:
    data: list[str] = option([], "Training data: one or more files, folders or Hub ids.")
    data_weights: list[float] = option(
        [], "Each source's share of the rows, reached by repeating; by default its size."
    )
    objective: str = option(
        "auto", "Imitate answers, or learn from pairs or ratings; auto goes by the data.", "auto", "sft", "dpo", "kto"
    )


@dataclass
class RunSettings(EvalSettings, SourceSettings, LoadSettings):
    method: str = option("auto", f"auto (lora, and any --new_experts), or some of {', '.join(METHODS)} joined by +.")
    router: str = option("frozen", "Whether the existing routers train.", "frozen", "train")
    layers: str | None = option(None, "Limit the method to some layers, such as 0-3,20-23 or last:8.")
    lora_rank: int = option(8, "Rank of LoRA updates.")
    lora_alpha: float | None = option(None, "LoRA updates are scaled by alpha / rank; by default twice the rank.")
    lora_targets: list[str] = option(["attention", "shared", "experts"], "Any of attention, shared, experts and dense.")
    lora_top_p: float = option(1.0, "Below 1, LoRA adapts only the busiest experts, which make up this share.")
    top_p: float = option(0.2, "`experts` trains the experts that make up this share in each layer.")
    expert_score: str = option("picks", "What that share is of.", "picks", "gate")
    experts: list[str] = option([], "The experts to train instead, as LAYER:ID,ID, or ID,ID for every layer.")
    new_experts: int | None = option(
        None, "Plug-in experts to add to each layer; by default 2, or more to make the total a multiple of 4."
    )
    last_layers: int = option(2, "How many layers `last` trains.")
    keep_expert_count: bool = option(False, "Refuse a method that would add experts.")
    domain_name: str | None = option(None, "This domain's name in later runs' reports; by default the run folder's.")
    earlier_runs: list[str] = option([], "Runs whose domains to keep, when --model is an export.")
    report: bool = option(True, "Evaluate after training. With false, every row trains.")

    def __post_init__(self) -> None:
        require_positive(self, "lora_rank", "lora_alpha", "new_experts", "last_layers")
        require_range(self, ("top_p", "lora_top_p"), lambda share: 0 < share <= 1, "above 0 and at most 1")
        LoadSettings.__post_init__(self)
        EvalSettings.__post_init__(self)
        if self.method != "auto" and not set(self.method.split("+")) <= set(METHODS):
            raise UserError(f"--method is auto, or some of {', '.join(METHODS)} joined by +; not {self.method}.")
        if self.keep_expert_count and "plugin" in self.method:
            raise UserError("--keep_expert_count rules out --method plugin, which adds experts.")

    @property
    def trains_whole_layers(self) -> bool:
        return bool({"full", "last"} & set(self.method.split("+")))


@dataclass
class RetentionSettings:
    """What preparation takes, and so the options of `protect`."""

    replay: str = option("self", "What retention trains on: self, none, or a file to add to the self-written samples.")
    replay_tokens: int | None = option(None, "How many tokens to sample; by default this grows with the run.")
    anchor_weight: float | None = option(
        None, f"Weight of the KL loss on replay: {SHIELDED_ANCHOR_WEIGHT} for shielded LoRA, else {ANCHOR_WEIGHT:g}."
    )
    shield: bool = option(True, "Keep LoRA updates out of the directions that replay uses most.")
    max_forgetting: float | None = option(None, "Steer the anchor and keep the best checkpoint within this KL.")
    warm_up: str = option("+".join(WARM_UP_STEPS), "Warm-up steps for plug-in experts, or none.")
    warm_up_tokens: int = option(2048, "New-domain tokens that warm-up fits on.")
    token_budget: int | None = option(None, "Most tokens in one pass. Larger steps are split, with the same gradient.")

    @property
    def retains(self) -> bool:
        return self.replay != "none"

    def retention(self) -> RetentionSettings:
        """These settings alone, out of a larger set."""
        return RetentionSettings(**{item.name: getattr(self, item.name) for item in fields(RetentionSettings)})

    def check(self) -> None:
        require_positive(self, "replay_tokens", "max_forgetting", "warm_up_tokens", "token_budget")
        require_not_negative(self, "anchor_weight")
        require_range(self, ("anchor_weight", "max_forgetting"), math.isfinite, "finite")
        if self.max_forgetting and not (self.retains and self.anchor_weight != 0):
            raise UserError("--max_forgetting steers the anchor, so it needs replay and an --anchor_weight above 0.")
        if not set(self.warm_up_steps) <= set(WARM_UP_STEPS):
            raise UserError(
                f"--warm_up is none, or some of {', '.join(WARM_UP_STEPS)} joined by +; not {self.warm_up}."
            )

    @property
    def warm_up_steps(self) -> list[str]:
        return [] if self.warm_up == "none" else self.warm_up.split("+")


@dataclass
class StudySettings:
    study: str = option(
        "auto", "Have the model write questions on documents, and train on those too.", "auto", "true", "false"
    )
    study_questions: int = option(20_000, "Most questions to write.")


@dataclass
class TrainerOptions(RetentionSettings, StudySettings, DataSettings):
    beta: float = option(0.1, "For dpo and kto: how closely the model is held to its reference.")
    keep_best_step: bool = option(True, "End on the step with the lowest held-out loss, if the last is clearly worse.")
    early_stopping_patience: int | None = option(None, "Stop after this many checks without a lower held-out loss.")
    overwrite: bool = option(False, "Replace an earlier run in --output_dir.")
    save_minutes: float = option(14.0, "Also save a checkpoint when this many minutes have passed since the last.")
    forgetting_steps: int | None = option(None, "Measure and log forgetting every this many steps.")
    stop_at_forgetting: float | None = option(None, "Stop when that measure passes this KL.")
    router_unfreeze_at: float = option(0, "Step, or share of the run, at which routers start to train.")
    router_freeze_at: float | None = option(None, "Step or share at which they stop.")
    router_layers: str | None = option(None, "The layers whose routers follow that schedule.")
    router_learning_rate: float | None = option(None, "The routers' own learning rate.")
    balance: str = option("none", "Load balancing.", "none", "switch", "kl", "dynamic", "bias")
    balance_weight: float | None = option(None, "Its weight (0.01), or the bias step (0.001).")
    router_z_loss: float = option(0.0, "Weight of the router z-loss.")
    capacity_factor: list[float] = option([], "Drop experts' overflow. Several factors form a schedule: 1.25 1.1 1.0.")
    top_1_until: float | None = option(None, "Route to one expert until this step or share.")
    router_noise: float = option(0.0, "Starting deviation of noise on router logits.")
    router_noise_until: float = option(0.5, "Step or share at which the noise reaches zero.")
    expert_threshold: float | None = option(None, "Skip experts with less than this share of a token's weight.")
    dead_expert_window: int | None = option(None, "Look for dead experts over this many steps.")
    revive_experts: str | None = option(None, "How to revive them.", "noise", "reset")
    monitor_routing: bool = option(True, "Log routing imbalance, entropy and idle experts.")
    hub_format: str = option("merged", "What --push_to_hub publishes at the end.", "merged", "peft", "overlay")
