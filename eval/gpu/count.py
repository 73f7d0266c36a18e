"""Counts each phase of a default run on a published model's shapes, beside what `moe-ft plan` says. Needs no GPU."""

import argparse
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from eval.common import markdown
from eval.gpu.card import Card
from eval.gpu.counter import Meter, counting
from eval.shapes import PUBLISHED, SHAPES, config_of, quantised_like
from moe_ft import MoEAdapter, MoETrainingArguments
from moe_ft.anatomy.classes import build_model
from moe_ft.anatomy.layers import find_layers, named_tensors
from moe_ft.callbacks import RoutingMonitorCallback, ShieldCallback
from moe_ft.callbacks.anchor import Draw
from moe_ft.callbacks.shield import AIMING_TOKENS
from moe_ft.engine.generation import Request, generate
from moe_ft.engine.runner import Runner
from moe_ft.engine.state import Traits, set_token_budget, state_of
from moe_ft.evaluation.comparison import compare
from moe_ft.example import Example
from moe_ft.retention.lora_pairs import lora_pairs
from moe_ft.retention.readings import read_replay
from moe_ft.settings import RunSettings
from moe_ft.training.memory_plan import GB, optimizer_bytes
from moe_ft.training.planning import Plan, Planner

META = torch.device("meta")
_REPLAY_LENGTH, _ANCHOR_SAMPLES = 100, 3


class Count(NamedTuple):
    peak: float  # with the plan's allowance for the GPU's context, which no count can see
    operators: Counter[str]


def plan_for(shape: str, layers: int | None, quantize: str | None, length: int, memory: float) -> Plan:
    config, published = config_of(shape, layers), SHAPES[shape][2]
    if published:
        config.quantization_config = {"quant_method": published}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        settings = RunSettings(model=folder, quantize=quantize, dtype="bfloat16")
        args = MoETrainingArguments(folder)
        args.open_flags = frozenset({"optim", "lora_rank"})
        return Planner(settings, args, torch.device("cuda"), memory).plan(length)


def _weightless(shape: str, layers: int | None, quantize: str | None) -> PreTrainedModel:
    with META:
        model = build_model(config_of(shape, layers), dtype=torch.bfloat16)
    quantised_like(model, quantize or SHAPES[shape][2])
    config, is_hybrid = model.config, "linear_attention" in (getattr(model.config, "layer_types", None) or ())
    last = find_layers(model)[-1]
    # What the engine's probes find, given values.
    state_of(model).traits[config._attn_implementation, config.vocab_size] = Traits(
        logit_scale=1.0,
        logit_cap=None,
        vocabulary=config.vocab_size,
        packs=not is_hybrid,
        pads_without_mask=is_hybrid,
        last_layer=None if is_hybrid else (last.block_name.rpartition(".")[0], last.experts_name),
        cached_bytes=4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim,
    )
    return model


def _rows(count: int, length: int, start: int = 1) -> list[Example]:
    return [Example.of(row, start) for row in np.random.default_rng(length).integers(1, 9999, (count, length))]


def _phases(model: PreTrainedModel, plan: Plan, meter: Meter) -> Iterator[str]:
    """Runs each phase's largest pass, and yields its name."""
    work, adapter = plan.footprint.work, MoEAdapter(model).add_lora(rank=plan.settings.lora_rank)
    set_token_budget(adapter, work.tokens)
    base, runner, pairs = Runner.base_of(adapter), Runner(adapter), lora_pairs(adapter)
    meter.restart()
    prompts = _rows(work.tokens // _REPLAY_LENGTH + 1, _REPLAY_LENGTH, _REPLAY_LENGTH // 2)
    requests = [Request(prompt.ids[:56], 200, stops=[0]) for prompt in prompts]
    generate(base, (requests * 512)[:512], model.config.vocab_size, None)
    yield "sampling"
    readings = read_replay(base, prompts + _rows(len(prompts) // 8, 60), pairs, new=prompts[:1])
    rows = _rows(max(work.tokens // work.longest, 1), work.longest)
    shield, monitor = ShieldCallback(readings.dampers, [rows[0].cut(AIMING_TOKENS)]), RoutingMonitorCallback()
    for callback in (shield, monitor):
        callback.begin(adapter.model)
    yield "reading replay"
    held = set(shield.held)
    trained = [tensor for tensor in adapter.model.parameters() if tensor.requires_grad and tensor not in held]
    state = [torch.empty(t.numel() * optimizer_bytes(work.optimizer), dtype=torch.uint8, device=META) for t in trained]
    if work.checkpointing:
        adapter.model.activation_checkpointing_enable()
        model.disable_input_require_grads()
    adapter.model.train()
    draw = Draw(readings.anchor, list(range(_ANCHOR_SAMPLES)), 1.0, META)
    with runner.packing():  # first, so that the gradients exist during the large pass, as in any step of several
        batch = runner.batch(draw.examples)
        draw.loss(batch, *runner.forward(batch, labelled_only=True)).backward()
        meter.counts.clear()
        batch = runner.batch(rows)
        hidden, head = runner.forward(batch, labelled_only=True)
        replay = hidden[next(head.chunks(len(hidden)))]  # as much as the anchor can add to the peak
        (head.cross_entropy(hidden, batch.targets) + head.divergence(replay, head, replay.detach())).backward()
    one_pass = meter.counts.copy()
    del hidden, replay
    shield.on_pre_optimizer_step()
    shield.on_optimizer_step()
    meter.counts = one_pass
    yield "training"
    del state
    adapter.model.zero_grad()
    meter.restart()
    compare(base, runner, rows)
    yield "report"


def count(shape: str, plan: Plan, layers: int | None = None) -> dict[str, Count]:
    model, counts = _weightless(shape, layers, plan.settings.quantize), {}
    with counting(Card(memory=plan.memory - plan.footprint.work.profile.runtime_bytes)) as meter:
        meter.hold([tensor for _, tensor in named_tensors(model)])
        for phase in _phases(model, plan, meter):
            counts[phase] = Count(meter.peak + plan.footprint.work.profile.runtime_bytes, meter.counts.copy())
            meter.restart()
    return counts


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="+", metavar="SHAPE:TOKENS:GIB[:QUANTIZE]", help=f"Shapes: {', '.join(PUBLISHED)}."
    )
    parser.add_argument("--layers", type=int, help="Fewer than the model has.")
    options = parser.parse_args(arguments)
    phases = "sampling", "reading replay", "training", "report"
    print(markdown([["Case", "Pass", "Fits", *(f"{name}, GB" for name in phases), "Launches", "Waits"]]), end="")
    for case in options.cases:
        shape, length, memory, quantize = [*case.split(":"), None][:4]
        plan = plan_for(shape, options.layers, quantize, int(length), float(memory) * 2**30)
        counts, planned, work = (
            count(shape, plan, options.layers),
            plan.footprint.peaks(plan.memory),
            plan.footprint.work,
        )
        cells = [case, f"{work.tokens}{', checkpointed' * work.checkpointing}", "yes" if plan.fits else "no"]
        cells += [f"{planned[name] / GB:.1f} / {counts[name].peak / GB:.1f}" for name in phases]
        cells += [counts["training"].operators[name] for name in ("launches", "waits")]
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main()
