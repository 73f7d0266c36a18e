from dataclasses import replace

import numpy as np
import pytest
import torch

from moe_ft import MoEAdapter
from moe_ft.engine import hardware, trials
from moe_ft.engine.generation import Request, generate
from moe_ft.engine.runner import Runner
from moe_ft.engine.state import set_token_budget
from tests.tiny import FAMILIES, VOCABULARY, perturb, tiny_model


def requests(count=4):
    """With one start, and prompts and limits of different lengths."""
    rng = np.random.default_rng(0)
    start = rng.integers(3, 250, 9)
    prompts = [np.concatenate([start, rng.integers(3, 250, 1 + 2 * number)]) for number in range(count)]
    return [Request(prompt, 2 + number % 3, stops=()) for number, prompt in enumerate(prompts)]


@torch.no_grad()
def one_at_a_time(model, request):
    ids = request.prompt.tolist()
    for _ in range(request.limit):
        ids.append(int(model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1, :VOCABULARY].argmax()))
    return ids[len(request.prompt) :]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_writes_what_each_row_would_alone(family):
    model = tiny_model(family, initializer_range=0.2).eval()  # large weights, so that a wrong context shows
    assert generate(Runner(model), requests(), VOCABULARY, "") == [one_at_a_time(model, one) for one in requests()]


def test_a_row_ends_at_its_own_stop_token():
    runner, asked = Runner(tiny_model(initializer_range=0.2)), [replace(one, limit=6) for one in requests()]
    free = generate(runner, asked, VOCABULARY, "")
    stopped = generate(runner, [replace(asked[0], stops={free[0][2]}), *asked[1:]], VOCABULARY, "")
    assert stopped == [free[0][: free[0].index(free[0][2]) + 1], *free[1:]]


def test_a_sample_depends_on_its_seed_and_not_on_its_batch():
    runner, asked = Runner(tiny_model()), [replace(requests()[0], limit=8, seed=seed) for seed in range(3)]
    together = generate(runner, [*requests(70), *asked], VOCABULARY, "")[70:]
    assert together == [generate(runner, [one], VOCABULARY, "")[0] for one in asked] and together[0] != together[1]


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("seed", range(3))
def test_rows_that_take_the_place_of_others_write_the_same(family, seed, monkeypatch):
    if seed:  # in steps of one shape, as a GPU records them
        monkeypatch.setattr("moe_ft.engine.generation.continuous._FEWEST_RECORDED_STEPS", 0)
        monkeypatch.setattr(hardware, "can_record", lambda _: True)
        monkeypatch.setattr(hardware, "record", lambda work, _: work)
    monkeypatch.setattr("moe_ft.engine.generation.continuous.MOST_ROWS", 4)
    model, rng = tiny_model(family, initializer_range=0.2).eval(), np.random.default_rng(seed)
    set_token_budget(model, 24)  # so that prompts take several passes
    starts = rng.integers(3, 250, (2, 12))
    prompts = [
        np.append(starts[n % 2, : rng.integers(12)], rng.integers(3, 250, rng.integers(1, 4))) for n in range(10)
    ]
    asked = [Request(prompt, int(rng.integers(1, 7)), stops=()) for prompt in [*prompts, prompts[0], starts[0, :2]]]
    assert generate(Runner(model), asked, VOCABULARY, "") == [one_at_a_time(model, one) for one in asked]
    assert family != "gpt_oss" or any(
        name == "decoding attention" and is_right for (name, _), is_right in trials.verdicts.items()
    )


def test_a_recording_that_differs_gives_way(monkeypatch, capsys):
    monkeypatch.setattr(trials, "verdicts", {})
    monkeypatch.setattr(hardware, "can_record", lambda _: True)
    monkeypatch.setattr(hardware, "record", lambda work, _: lambda: -work())
    model, asked = tiny_model(initializer_range=0.2).eval(), [replace(one, limit=9) for one in requests(2)]
    assert generate(Runner(model), asked, VOCABULARY, "") == [one_at_a_time(model, one) for one in asked]
    assert "Not using CUDA graphs here, since it differs" in capsys.readouterr().err


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("waits", [False, True])
def test_recorded_steps_write_the_same_on_cuda(family, waits, monkeypatch):
    monkeypatch.setattr(trials, "verdicts", {})
    monkeypatch.setattr("moe_ft.engine.generation.continuous.MOST_ROWS", 3)
    adapter = MoEAdapter(tiny_model(family, initializer_range=0.2).cuda()).add_lora().add_experts(2)
    runner, asked = Runner(perturb(adapter, 0.02)), [replace(one, limit=4 * one.limit) for one in requests(5)]
    if waits:
        runner.model.get_input_embeddings().register_forward_pre_hook(
            lambda _, args: (args[0] + 0 * args[0].max().item(),)
        )
    written = generate(runner, asked, VOCABULARY, "")
    assert trials.verdicts["CUDA graphs", type(runner.model)] != waits
    monkeypatch.setattr(hardware, "can_record", lambda _: False)
    assert written == generate(runner, asked, VOCABULARY, "")
