"""The model card. It is built from figures and named settings only, never from data or paths."""

import html
import re
from pathlib import Path

import yaml
from huggingface_hub import ModelCard, ModelCardData
from huggingface_hub.repocard_data import EvalResult

from moe_ft.anatomy.classes import is_multimodal
from moe_ft.files import json_or_none, read_json
from moe_ft.overlay.config import OverlayConfig
from moe_ft.report.schema import Report
from moe_ft.report.tables import figure_rows, figures_by_domain
from moe_ft.storage.checkpoint import Checkpoint
from moe_ft.storage.repository import card_metadata

PLOT_FILE = "forgetting.png"
_PUBLIC_SETTINGS = (
    "router", "layers", "lora_rank", "new_experts", "top_p", "quantize", "max_length", "anchor_weight",
    "max_forgetting", "balance", "learning_rate", "per_device_train_batch_size", "gradient_accumulation_steps",
    "num_train_epochs", "seed",
)  # fmt: skip
_LOADERS = {
    "merged": [
        "model = {auto}.from_pretrained({source})",
        "tokenizer = AutoTokenizer.from_pretrained({source}{trust})",
    ],
    "peft": [
        "from peft import PeftModel",
        "model = PeftModel.from_pretrained({auto}.from_pretrained({base}), {source})",
        "tokenizer = AutoTokenizer.from_pretrained({tokenizer}{trust})",
    ],
    "overlay": [
        "from moe_ft import MoEAdapter",
        "model = MoEAdapter.from_pretrained({source}, base={auto}.from_pretrained({base})).model",
        "tokenizer = AutoTokenizer.from_pretrained({base}{trust})",
    ],
}
_ASKING = [
    'turns = [{"role": "user", "content": "Hello"}]',
    'text = "Hello"',
    "if tokenizer.chat_template:",
    "    text = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)",
    'inputs = tokenizer(text, add_special_tokens=False, return_tensors="pt").to(model.device)',
    "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=32)[0]))",
]
_CHAINED = (
    "**Its base is not a published model, but one that an earlier run had tuned.** On the original model this adapter "
    "gives wrong results. It needs that earlier result, which a chained run keeps in its `base/` folder."
)


def public_base_id(config: OverlayConfig) -> str | None:
    """The base's Hub id. A folder on this machine has none."""
    source = config.base_model
    return source if source and not source.startswith(".") and not Path(source).is_absolute() else None


def is_chained(config: OverlayConfig, base: Checkpoint | None) -> bool:
    """Whether the base is an earlier run's result that has no name on the Hub."""
    return base is not None and not public_base_id(config) and "moe_ft" in card_metadata(base.folder).get("tags", ())


def _usage(config: OverlayConfig, folder: Path, format: str, checkpoint: Checkpoint | None, source: str) -> list[str]:
    base = public_base_id(config) or "BASE_MODEL"
    if format == "sglang":
        return ["```sh", f"python -m sglang.launch_server --model-path {base} --lora-paths tuned=ADAPTER", "```", ""]
    auto = "AutoModelForImageTextToText" if checkpoint and is_multimodal(checkpoint.config) else "AutoModelForCausalLM"
    settings = json_or_none(checkpoint.folder / "tokenizer_config.json") if checkpoint else None
    pinned = repr(base) + (f", revision={config.base_revision!r}" if config.base_revision else "")
    names = {
        "auto": auto,
        "source": source,
        "base": pinned,
        "tokenizer": source if (folder / "tokenizer_config.json").exists() else pinned,
        "trust": ", trust_remote_code=True" if "auto_map" in (settings or {}) else "",
    }
    lines = [f"from transformers import {auto}, AutoTokenizer", *(line.format(**names) for line in _LOADERS[format])]
    if format == "overlay":
        lines += ["from moe_ft.loading import as_trained", "tokenizer = as_trained(tokenizer, model.overlay.config)"]
    return ["```python", *lines, *_ASKING, "```", ""]


def _escaped(text: object) -> str:
    return re.sub(r"([\\`*_\[\]|!~$])", r"\\\1", html.escape(" ".join(str(text).split()), quote=False))


def _table(rows: list[list[str]]) -> list[str]:
    lines = ["| " + " | ".join(map(_escaped, row)) + " |" for row in rows]
    return [lines[0], "|" + " --- |" * len(rows[0]), *lines[1:], ""]


def _results(report: Report) -> list[EvalResult]:
    return [
        EvalResult("text-generation", "custom", name, metric, round(value, 5))
        for name, figures in figures_by_domain(report)
        for key, metric in (("nll_after", "loss"), ("exact_match_after", "exact_match"), ("kl", "kl_to_base"))
        if isinstance(value := figures.get(key), int | float)
    ]


def write_card(
    run: Path, folder: Path, format: str, checkpoint: Checkpoint | None, repo_id: str | None, revision: str | None
) -> None:
    config = OverlayConfig.read(run)
    report: Report = read_json(run / "report.json") if (run / "report.json").exists() else {}
    settings = yaml.safe_load((run / "run.yaml").read_text(encoding="utf-8")) if (run / "run.yaml").exists() else {}
    inherited, chained = card_metadata(checkpoint.folder) if checkpoint else {}, is_chained(config, checkpoint)
    base = public_base_id(config)
    source = repr(repo_id or ".") + (f", revision={revision!r}" if revision else "")
    metadata = ModelCardData(
        base_model=inherited.get("base_model") if chained and format == "merged" else base,
        base_model_relation="finetune" if format == "merged" else "adapter",
        library_name={"merged": "transformers", "peft": "peft", "sglang": "sglang", "overlay": "moe_ft"}[format],
        pipeline_tag="image-text-to-text" if checkpoint and is_multimodal(checkpoint.config) else "text-generation",
        tags=["moe_ft", "moe"],
        model_name=(repo_id or "model").rpartition("/")[2],
        eval_results=_results(report) or None,
        license=inherited.get("license"),
        license_name=inherited.get("license_name"),
        license_link=inherited.get("license_link"),
    )
    lines = [
        f"# {_escaped(metadata.model_name)}",
        "",
        f"{_escaped(base or 'A Mixture-of-Experts model')}, fine-tuned with moe_ft.",
    ]
    if config.new_experts:
        lines.append(f"Each MoE layer has {config.new_experts} more experts than in the base.")
    lines += ["", _CHAINED] if chained and format != "merged" else []
    lines += ["", "## Use", "", *_usage(config, folder, format, checkpoint, source)]
    if report.get("original"):
        from moe_ft.report.plots import forgetting_plot

        (folder / PLOT_FILE).write_bytes(forgetting_plot(report))
        lines += ["## Learning and forgetting", "", "Losses and KL(base, tuned) are in nats per token.", ""]
        lines += [*_table(figure_rows(report)), f"![KL to the base on each original domain]({PLOT_FILE})", ""]
    shown = {"method": report.get("training", {}).get("method")} | {key: settings.get(key) for key in _PUBLIC_SETTINGS}
    if rows := [[key, str(value)] for key, value in shown.items() if value is not None]:
        lines += ["## Settings", "", *_table([["Setting", "Value"], *rows])]
    ModelCard(f"---\n{metadata.to_yaml()}\n---\n\n" + "\n".join(lines)).save(folder / "README.md")
