"""`moe-ft plan` against counts on published models' shapes. `python -m eval.gpu.count` does this at full depth."""

import pytest
import torch

from eval.gpu.card import Card
from eval.gpu.count import count, plan_for
from eval.gpu.counter import counting
from moe_ft.engine import hardware, trials
from moe_ft.engine.expert_bank import _activate
from moe_ft.engine.tiles.grouped import _by_token


def test_the_counter_follows_memory_launches_and_waits():
    with counting(Card()) as meter:
        kept = torch.ones(1024, device="meta")
        for _ in range(3):
            (kept * 2).view(2, -1)
        float(kept.sum())
        assert (meter.peak, meter.card.allocated) == (8192, 4096)
        assert (meter.counts["launches"], meter.counts["waits"]) == (5, 1)


def test_what_other_programs_hold_of_a_card_is_not_planned_for(monkeypatch):
    card = Card()
    with counting(card):
        whole = hardware.total_memory(torch.device("meta"))
        monkeypatch.setattr(card, "mem_get_info", lambda _: (whole - 2_800_000_000, whole))
        assert whole - hardware.total_memory(torch.device("meta")) == 2_000_000_000  # the rest is its own context


@pytest.mark.parametrize(
    "shape, layers, quantize, length, gib",
    [("qwen3-30b", 3, "nf4", 1024, 5.5), ("gpt-oss-20b", 2, None, 32768, 80), ("qwen3.5-35b", 4, None, 256, 13)],
)
def test_the_plan_covers_each_phase_closely_and_a_pass_never_waits(shape, layers, quantize, length, gib):
    plan = plan_for(shape, layers, quantize, length, gib * 2**30)
    planned, counts = plan.footprint.peaks(plan.memory), count(shape, plan, layers)
    assert plan.fits and max(counted.peak for counted in counts.values()) < plan.memory
    assert planned["training"] >= counts["training"].peak and not counts["training"].operators["waits"]
    for phase in ("reading replay", "training", "report"):
        assert planned[phase] == pytest.approx(counts[phase].peak, rel=0.1), phase


def test_a_new_shape_compiles_nothing():
    graphs = []

    def compiled(function):
        return torch.compile(function, dynamic=True, fullgraph=True, backend=lambda graph, _: graphs.append(1) or graph)

    functions = [compiled(function) for function in (_activate, _by_token)]
    for tokens in (37, 50, 129):
        rows, activation = torch.randn(2 * tokens, 24), torch.nn.SiLU()  # each layer has its own module
        weights, ends = torch.rand(2 * tokens, 1), torch.tensor([3, tokens], dtype=torch.int32)
        functions[0](activation, rows, weights)
        functions[0](activation, rows.clone().requires_grad_(), weights.clone().requires_grad_())
        functions[1](rows, torch.arange(2 * tokens).view(-1, 2), ends)
    assert len(graphs) == 3 and trials.compile_once(_activate) is trials.compile_once(_activate)
