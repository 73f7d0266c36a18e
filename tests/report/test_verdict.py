import pytest

from moe_ft.evaluation.skills import paired_score
from moe_ft.report.judgement import judge
from moe_ft.report.verdict import verdict

NEW = {"nll_before": 6.2, "nll_after": 1.0, "nll_change_interval": [-5.5, -4.9], "examples": 40}
DOMAIN = {"kl": 0.01, "kl_noise_floor": 0.001, "first_token_kl": 0.05, "top1_agreement": 0.96, "tokens": 4000}
FLAT = {"nll_after": 6.17, "nll_change_interval": [-0.04, -0.02]}
RISEN = {"nll_after": 8.0, "nll_change_interval": [1.5, 2.1]}


def skills(*lost, gained=0):
    """Each has 12 requests that the base gets right."""
    pairs = [[(True, number >= count) for number in range(12)] + [(False, True)] * gained for count in lost]
    return {str(place): paired_score(own) for place, own in enumerate(pairs)}


def report(new=(), domain=(), **more):
    training = {"steps": 40, "final_loss": 0.9, "replay_samples": 100} | more.pop("training", {})
    return {"new": NEW | dict(new), "original": {"chat": DOMAIN | dict(domain)}, "training": training} | more


@pytest.mark.parametrize(
    "given, expected",
    [
        (report(skills=skills(1, 0, 0, 0)), (True, True, True)),
        (report(new={"examples": 2}), (None, True, None)),
        (report(new={"distinct_examples": 2}), (None, True, None)),
        (report(skills=skills(0, gained=3) | {"few": paired_score([(True, False)] * 3)}), (True, None, None)),
        (
            report(new={"exact_match_before_interval": [0.7, 0.9], "exact_match_after_interval": [0.3, 0.5]}),
            (None, True, None),
        ),
        (report(new_by_source={"a": NEW, "b": NEW | RISEN}), (None, True, None)),
        (report(new=FLAT), (False, True, False)),
        (report(new={"nll_change_interval": [-1.0, 0.1]}), (None, True, None)),
        (report() | {"new": None}, (None, True, None)),
        (report(training={"budget": {"met": False, "max_kl": 0.01}}), (True, True, False)),
        (report(domain={"top1_agreement": 0.09}), (True, False, False)),
        (report(domain={"first_token_kl": 5.4}), (True, False, False)),
        (report(domain={"kl": 0.1}), (True, None, None)),
        (report(domain={"tokens": 30}), (True, None, None)),
        (report(skills=skills(2, 2, 2, 2)), (True, False, False)),
        (report(skills=skills(2, 2, 2, 2, gained=2)), (True, True, True)),
        (report(skills=skills(9, *[0] * 20)), (True, False, False)),
        (report(skills=skills(2, 1)), (True, None, None)),
        (report(preference={"count": 8, "accuracy": 1.0, "accuracy_interval": [1, 1]}), (True, True, True)),
        (report(preference={"count": 3, "accuracy": 1.0, "accuracy_interval": [1, 1]}), (None, True, None)),
        (report(preference={"count": 200, "accuracy": 0.5, "accuracy_interval": [0.43, 0.57]}), (False, True, False)),
    ],
)
def test_each_answer_needs_an_effect_and_enough_evidence(given, expected):
    assert tuple(judge(given).values()) == expected
    assert ("ready to export" in " ".join(verdict(given))) == (expected[2] is True)


@pytest.mark.parametrize("new", [{}, FLAT])
@pytest.mark.parametrize("training", [{"final_loss": 0.01}, {"final_loss": 6, "best_step": 8}])
def test_an_overfitted_run_is_not_told_to_train_more(new, training):
    assert "num_train_epochs" in verdict(report(new, training={"final_loss": 6}))[-1]
    assert "more data" in verdict(report(new, training=training))[-1]


@pytest.mark.parametrize("unscaled_loss, advice", [(0.9, "higher --max_forgetting"), (1.4, "more data")])
def test_a_run_that_a_budget_took_back_says_so_and_is_not_told_to_train_more(unscaled_loss, advice):
    budget = {"met": True, "max_kl": 0.1, "loss": 1.0, "unscaled_loss": unscaled_loss}
    *_, training, last = verdict(report(training={"best_step": 8, "budget": budget}))
    assert "step 8" in training and advice in last


@pytest.mark.parametrize("budget", [None, {"met": False, "max_kl": 0.05, "loss": 6.2, "unscaled_loss": 8}])
def test_a_run_that_diverged_is_told_to_lower_its_rate(budget):
    given = report({} if budget else RISEN, {"kl": 1}, training={"final_loss": 8, "budget": budget})
    assert "lower --learning_rate" in verdict(given)[-1]


def test_a_run_that_was_scaled_back_is_not_taken_for_overfitted():
    budget = {"met": True, "max_kl": 0.02, "scale": 0.3, "loss": 4.0, "unscaled_loss": 1.0}
    assert "higher --max_forgetting" in verdict(report({"nll_after": 4.0}, training={"budget": budget}))[-1]


@pytest.mark.parametrize("final_loss", [0.9, 8])
def test_a_budget_of_the_first_release_gets_advice(final_loss):
    training = {"final_loss": final_loss, "budget": {"met": True, "max_kl": 0.1, "loss": 1.0}}
    assert "ready to export" in verdict(report(training=training))[-1]


def test_a_checkpoint_is_not_taken_to_have_trained_without_replay():
    assert "--replay self" not in verdict(report(domain={"kl": 1}) | {"training": {}})[-1]
