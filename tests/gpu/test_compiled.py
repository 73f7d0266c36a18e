"""The fast path on the CPU, with what the simulated device lacks: torch's real tracer, and CUDA's autocast rules."""

from functools import cache, partial

import pytest
import torch
from torch.nn import functional as F

from eval.gpu import stand_ins
from moe_ft import MoEAdapter
from moe_ft.engine import hardware, trials
from moe_ft.engine.runner import Runner
from moe_ft.engine.state import state_of
from moe_ft.engine.tiles import operators
from tests.tiny import random_examples, tiny_model


@pytest.fixture(autouse=True)
def fast_kernels(monkeypatch):
    monkeypatch.setattr(hardware, "has_fast_kernels", lambda _: True)
    monkeypatch.setattr(operators, "product", stand_ins.product)
    monkeypatch.setattr(operators, "outer", stand_ins.outer)
    monkeypatch.setattr(trials, "verdicts", {})


def runner_for(family):
    model = MoEAdapter(tiny_model(family).bfloat16()).add_lora(rank=4).model.train()
    state_of(model).keeps_stock_attention = True  # flash attention needs a GPU
    return Runner(model)


def test_no_kernel_gives_way_when_it_is_really_traced(monkeypatch):
    monkeypatch.setattr(trials, "compile_once", cache(partial(torch.compile, dynamic=True, backend="aot_eager")))
    monkeypatch.setattr(torch._dynamo.config, "fail_on_recompile_limit_hit", True)
    torch.compiler.reset()
    runner = runner_for("qwen3_moe")
    runner.model.activation_checkpointing_enable()
    batch = runner.batch(random_examples(6))
    with runner.packing():
        hidden, head = runner.forward(batch)
        head.cross_entropy(hidden, batch.targets).backward()
    assert {name for (name, _), is_right in trials.verdicts.items() if not is_right} <= {"flash attention"}
    assert {"the Triton experts", "fused RoPE", "a fused norm"} <= {name for name, _ in trials.verdicts}


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text"])
def test_autocast_leaves_the_states_in_bfloat16(family, monkeypatch):
    def as_on_cuda(states, shape, weight, epsilon, stock=F.rms_norm):
        dtype = torch.float32 if torch.is_autocast_enabled("cpu") else states.dtype
        return stock(states.to(dtype), shape, None if weight is None else weight.to(dtype), epsilon)

    monkeypatch.setattr(trials, "compile_once", lambda function: function)
    monkeypatch.setattr(F, "rms_norm", as_on_cuda)
    runner = runner_for(family)
    with torch.autocast("cpu"):
        hidden, _ = runner.forward(runner.batch(random_examples(6)))
    assert hidden.dtype == torch.bfloat16
