import json

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from moe_ft import MoEAdapter, reshape
from moe_ft.anatomy.layers import find_layers
from moe_ft.data.encoder import load_examples
from moe_ft.reshape.observed import observe
from tests.conftest import cli
from tests.tiny import chat_rows, logits, save_tiny, tiny_model, tiny_tokenizer, write_rows

ROWS = chat_rows(120)
DIGITS = [str(7**power) for power in range(20, 60)]


def stock(folder):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    return model


def assert_same_function(first, second):
    assert_close(logits(stock(first)), logits(stock(second)), atol=2e-5, rtol=1e-4)


def saved(model, folder):
    model.save_pretrained(folder), tiny_tokenizer().save_pretrained(folder)
    return folder


def picks(folder, rows):
    model = MoEAdapter(stock(folder)).model
    return [seen.picks for seen in observe(model, load_examples(rows, tiny_tokenizer()))]


@pytest.mark.parametrize(
    "family, layers, target",
    [
        ("llama", None, "mixtral"),
        ("mistral", None, "mixtral"),
        ("llama", "1", "qwen2_moe"),
        ("qwen2", None, "qwen2_moe"),
        ("qwen3", "0", "qwen3_moe"),
        ("granite", None, "granitemoe"),
    ],
)
def test_upcycling_keeps_the_function(family, layers, target, tmp_path):
    dense = save_tiny(tmp_path / "dense", family)
    figures = reshape.upcycle(dense, tmp_path / "moe", experts=4, layers=layers, tokens=64)
    assert_same_function(dense, tmp_path / "moe")
    model = stock(tmp_path / "moe")
    assert (model.config.model_type, len(find_layers(model))) == (target, 1 if layers else 2)
    assert figures["parameters_after"] == model.num_parameters() > figures["parameters_before"]
    if layers:
        reshape.upcycle(tmp_path / "moe", tmp_path / "rest", tokens=64)
        assert len(find_layers(stock(tmp_path / "rest"))) == 2
        assert_same_function(dense, tmp_path / "rest")


def test_upcycled_copies_diverge_in_training(train, tmp_path):
    reshape.upcycle(save_tiny(tmp_path / "dense", "llama"), tmp_path / "moe", experts=4, tokens=64)
    train(
        tmp_path / "run",
        "--method last --router train --replay none --report false --learning_rate 1e-2",
        model=tmp_path / "moe",
    )
    down = find_layers(MoEAdapter.from_pretrained(tmp_path / "run", dtype=torch.float32).merge())[0].experts.down_proj
    assert torch.pdist(down.flatten(1)).min() > 0.01


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_each_domain_starts_in_its_own_group(family, tmp_path):
    dense = save_tiny(tmp_path / "dense", family)
    letters = [row["prompt"].split()[0] * 4 for row in ROWS]
    reshape.upcycle(dense, tmp_path / "moe", experts=8, grouped=True, data=(letters, DIGITS), tokens=1000)
    assert_same_function(dense, tmp_path / "moe")
    for group, rows in enumerate((["qwzyx" * 9], [str(3**90)])):
        assert all((own // 4 == group).float().mean() > 0.85 for own in picks(tmp_path / "moe", rows))


@pytest.mark.parametrize(
    "family", ["granitemoe", "mixtral", "olmoe", "qwen3_moe", "gpt_oss", "glm4_moe", "nemotron_h", "gemma4_text"]
)
def test_finer_experts_keep_the_function(family, tmp_path):
    base = save_tiny(tmp_path / "base", family)
    reshape.split(base, tmp_path / "fine", factor=2, tokens=64)
    assert_same_function(base, tmp_path / "fine")
    layer = find_layers(stock(tmp_path / "fine"))[0]
    assert (layer.num_experts, layer.top_k) == (16, 4)


def test_an_overloaded_expert_becomes_twins_that_are_not_picked_together(base, tmp_path):
    reshape.split(base, tmp_path / "twins", overloaded=1, data=ROWS)
    unseen = chat_rows(60, seed=5)
    layers = find_layers(stock(tmp_path / "twins"))
    for layer, before, after in zip(layers, picks(base, unseen), picks(tmp_path / "twins", unseen), strict=True):
        busiest = int(layer.experts.down_proj.diff(dim=0).flatten(1).norm(dim=1).argmin())
        assert (before == busiest).sum() > 0.9 * before.flatten().bincount().max()
        first, second = (after == busiest).any(1), (after == busiest + 1).any(1)
        load = (before == busiest).sum()
        assert (first & second).sum() < 0.1 * load
        assert 0.1 * load < min(first.sum(), second.sum()) <= max(first.sum(), second.sum()) < 0.9 * load


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "gpt_oss", "nemotron_h"])
@pytest.mark.parametrize("operation", [reshape.prune, reshape.merge])
def test_a_grown_model_returns_to_its_size(operation, family, tmp_path):
    grown = saved(MoEAdapter(tiny_model(family)).add_experts(2).merge(), tmp_path / "grown")
    figures = operation(grown, tmp_path / "back", experts=8, data=ROWS, tokens=1000)
    assert (
        figures["parameters_after"] == tiny_model(family).num_parameters() == stock(tmp_path / "back").num_parameters()
    )
    assert figures["kl"] < 1e-5  # the dormant experts are the ones to go


@torch.no_grad()
def test_pruning_drops_weak_experts_and_beats_chance(tmp_path):
    model = tiny_model()
    for layer in find_layers(model):
        layer.experts.down_proj[[1, 4]] *= 0.1
    base = saved(model, tmp_path / "base")
    chance = [reshape.prune(base, tmp_path / str(seed), 6, ROWS, random_seed=seed)["kl"] for seed in range(3)]
    assert reshape.prune(base, tmp_path / "pruned", 6, ROWS)["kl"] < sum(chance) / 3
    for old, new in zip(find_layers(model), find_layers(stock(tmp_path / "pruned")), strict=True):
        assert torch.equal(new.experts.down_proj, old.experts.down_proj[[0, 2, 3, 5, 6, 7]])


@torch.no_grad()
def test_merging_fuses_twins(tmp_path):
    model = tiny_model()
    for layer in find_layers(model):
        for name in layer.expert_names:
            layer.tensor(name)[[5, 7]] = layer.tensor(name)[[0, 2]]
    reshape.merge(saved(model, tmp_path / "base"), tmp_path / "merged", 6, ROWS)
    for old, new in zip(find_layers(model), find_layers(stock(tmp_path / "merged")), strict=True):
        for name in old.expert_names:
            assert_close(new.tensor(name), old.tensor(name)[[0, 1, 2, 3, 4, 6]], atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["granitemoe", "granitemoeshared", "qwen2_moe", "deepseek_v3", "nemotron_h"])
def test_a_shared_expert_starts_as_a_no_op_and_trains_alone(family, train, tmp_path):
    base = save_tiny(tmp_path / "base", family)
    figures = reshape.share(base, tmp_path / "shared", tokens=64)
    assert figures["parameters_after"] > figures["parameters_before"]
    assert_same_function(base, tmp_path / "shared")
    train(tmp_path / "run", "--method shared --replay none --report false", model=tmp_path / "shared")
    before, after = (
        stock(tmp_path / "shared").state_dict(),
        MoEAdapter.from_pretrained(tmp_path / "run", dtype=torch.float32).merge().state_dict(),
    )
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed and all("shared" in name for name in changed)


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "ernie4_5_moe"])
def test_placing_keeps_the_function_and_reaches_fewer_devices(family, tmp_path):
    base = save_tiny(tmp_path / "base", family, num_experts_per_tok=2)
    figures = reshape.place(base, tmp_path / "placed", devices=4, data=ROWS)
    assert_same_function(base, tmp_path / "placed")
    unseen = chat_rows(60, seed=5)
    reached = [
        sum(float((own[:, 0] // 2 != own[:, 1] // 2).float().mean()) for own in picks(f, unseen))
        for f in (base, tmp_path / "placed")
    ]
    assert reached[1] < reached[0] or figures["device_imbalance_after"] < figures["device_imbalance_before"]
    assert 1 <= figures["devices_per_token_after"] <= 2


def test_the_command(base, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    assert cli("reshape prune --experts 6 --model", base, "--data", data, data, "--to", tmp_path / "out") == 0
    assert "parameters after" in capsys.readouterr().out
    assert json.loads((tmp_path / "out/config.json").read_text())["num_local_experts"] == 6


@pytest.mark.parametrize(
    "family, flags, cause",
    [
        ("granitemoe", "prune --experts 1", "from 2 to 7"),
        ("granitemoe", "merge --experts 6", "--data"),
        ("deepseek_v3", "prune --experts 7", "multiple of 2"),
        ("deepseek_v3", "split --factor 2", "ranks groups"),
        ("deepseek_v4", "place --devices 2", "more than a row"),
        ("granitemoe", "split --factor 5", "width of 24"),
        ("granitemoe", "split", "either"),
        ("jamba", "split --factor 2", "cannot express"),
        ("mixtral", "share", "no place"),
        ("granitemoe", "place --devices 3", "divide"),
        ("granitemoe", "upcycle", "already an MoE"),
        ("granite", "upcycle --layers 0", "neither dense layers"),
        ("gemma", "upcycle", "not gemma"),
        ("llama", "upcycle --grouped", "two or more"),
        ("llama", "prune --experts 2", "dense"),
    ],
)
def test_shapes_that_cannot_be_are_refused(family, flags, cause, tmp_path, refused):
    assert cause in refused("reshape", flags, "--model", save_tiny(tmp_path / "base", family), "--to", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["base"]
