import pytest
import torch

from moe_ft import MoEAdapter, MoETrainer, MoETrainingArguments, load_examples, measure_forgetting
from moe_ft.engine.runner import Runner
from moe_ft.methods.presets import top_experts
from moe_ft.retention import replay as replay_module
from moe_ft.retention.sampling import BroadSample
from moe_ft.routing.usage import measure_usage
from tests.tiny import ROUTING_KINDS, tiny_model

NEW = [str(7**power) for power in range(20, 60)]
WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog"]
OLD = [
    " ".join(word[shift:] + word[:shift] for word in WORDS) + "abcdefgh"[shift] * n
    for shift in range(5)
    for n in range(8)
]


@pytest.fixture(autouse=True)
def replay_is(monkeypatch, tokenizer):
    """A random model writes noise, so ordinary text stands in for its samples."""

    def use(rows):
        monkeypatch.setattr(
            replay_module, "broad_sample", lambda *_: BroadSample(list(load_examples(rows, tokenizer)), [], [])
        )
        monkeypatch.setattr(replay_module, "unlike", lambda replay, _: replay)

    use(OLD)
    return use


def prepared(family):
    return MoEAdapter(tiny_model(family, hidden_size=64)).add_experts(2)


def new_picks(adapter, tokenizer, rows):
    examples = load_examples(rows, tokenizer)
    return measure_usage(Runner(adapter), examples).picks[:, 8:] / examples.lengths.sum()


@pytest.mark.parametrize("family", ROUTING_KINDS)
def test_new_experts_take_new_tokens_and_stay_out_of_the_way(family, tokenizer, tmp_path):
    adapter = prepared(family)
    figures = adapter.warm_up(NEW, tokenizer)
    assert figures["imitate"]["error_after"] < figures["imitate"]["error_before"]
    args = MoETrainingArguments(tmp_path, max_steps=15, learning_rate=3e-3, save_strategy="no", disable_tqdm=True)
    MoETrainer(adapter.model, args, NEW, processing_class=tokenizer).train()
    unseen = new_picks(adapter, tokenizer, [str(3**power) for power in range(60, 70)])
    assert (
        unseen[0].sum() > 0.5 and new_picks(adapter, tokenizer, ["a brown dog jumps over the lazy fox"]).mean() < 0.05
    )
    assert unseen[0].min() > 0.1 and unseen[0].max() < 0.9  # each has its own tokens, so they are not twins


def test_warm_up_forgets_less_than_cloning(tokenizer):
    def moved(**options):
        adapter = prepared("granitemoe")
        adapter.warm_up(NEW, tokenizer, **options)
        return measure_forgetting(adapter, tokenizer, {"old": OLD})["old"]["kl"]

    assert moved() < 0.1 * moved(steps=())


@pytest.mark.parametrize("layers, first_is_used", [(None, False), ("0-4", True)])
def test_the_first_layers_stay_dormant_unless_chosen(layers, first_is_used, tokenizer):
    adapter = MoEAdapter(tiny_model(hidden_size=64, num_hidden_layers=6)).add_experts(2, layers=layers)
    adapter.warm_up(NEW, tokenizer, steps=["rows"])
    assert new_picks(adapter, tokenizer, NEW).sum(1).bool().tolist()[:2] == [first_is_used, True]


def test_layers_that_were_not_chosen_stay_dormant(tokenizer):
    adapter = MoEAdapter(tiny_model("glm4_moe", num_hidden_layers=3)).add_experts(2, layers=2)
    adapter.warm_up(NEW, tokenizer, replay=None)
    assert new_picks(adapter, tokenizer, NEW).sum(1).bool().tolist() == [False, True]


def test_top_p_takes_the_fewest_experts_that_reach_it():
    layers = MoEAdapter(tiny_model()).layers
    scores = torch.tensor([[5.0, 30, 10, 20, 15, 10, 5, 5], [1] * 8])
    assert top_experts(layers, scores, 0.5) == {0: [1, 3], 1: [0, 1, 2, 3]}
