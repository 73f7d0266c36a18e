"""What a report's figures mean, in words."""

from typing import NamedTuple

from moe_ft.report.schema import Inspection, Learning, Report, Training
from moe_ft.report.tables import mean

SLIGHT_KL, HEAVY_KL = 0.02, 0.15


class Gain(NamedTuple):
    name: str
    value: float


def _exact_matches(new: Learning) -> tuple[float, float] | None:
    """Before and after, unless no answer ever matched."""
    before, after = new.get("exact_match_before") or 0.0, new.get("exact_match_after") or 0.0
    return (before, after) if before or after else None


def gain(report: Report) -> Gain:
    """The rise in exact match where answers can match, and otherwise the fall in loss."""
    new = report["new"]
    assert new, "the report has no new domain"
    if matches := _exact_matches(new):
        before, after = matches
        return Gain("rise in exact match", after - before)
    return Gain("fall in loss", new["nll_before"] - new["nll_after"])


def forgetting(report: Report) -> float:
    return mean([domain["kl"] for domain in report["original"].values()])


def verdict(report: Report) -> list[str]:
    if "inspection" in report:
        return _routing_verdict(report["inspection"])
    new, training = report.get("new"), report.get("training", {})
    sentences = []
    learned = bool(new and new["nll_change_interval"][1] < 0)
    if preference := report.get("preference"):
        learned = preference["accuracy_interval"][0] > 0.5
        outcome = "learned" if learned else "did not measurably learn"
        sentences.append(
            f"The model {outcome} the preference: its accuracy on held-out rows is {preference['accuracy']:.0%}."
        )
    elif new:
        change = f"loss went from {new['nll_before']:.3g} to {new['nll_after']:.3g}"
        if matches := _exact_matches(new):
            before, after = matches
            change += f", and exact match from {before:.0%} to {after:.0%}"
        sentences.append(f"The model {'learned' if learned else 'did not measurably learn'} the new domain: {change}.")
    name, worst = max(report["original"].items(), key=lambda item: item[1]["kl"])
    excess = worst["kl"] - worst["kl_noise_floor"]
    if excess < SLIGHT_KL:
        amount = "kept what it knew"
    elif excess < HEAVY_KL:
        amount = "changed somewhat"
    else:
        amount = "forgot a good deal"
    sentences.append(
        f"It {amount}: {name} moved most, by {worst['kl']:.3g} nats of KL a token, and "
        f"{worst['top1_agreement']:.0%} of its next-token choices are the same."
    )
    budget = training.get("budget")
    if budget and not budget["met"]:
        sentences.append(f"No checkpoint that learned something stayed within the budget of {budget['max_kl']}.")
    answers = report.get("answers")
    if answers and answers["after"]["stops"] < answers["before"]["stops"] - 0.25:
        sentences.append("Its answers run on more often than before.")
    mastered = bool(new and new.get("exact_match_after") == 1)
    return [*sentences, _advice(training, learned or not new, excess, mastered)]


def _advice(training: Training, learned: bool, excess: float, mastered: bool) -> str:
    if not learned:
        if training.get("method") == "plugin":
            return "Next, try --method lora: new experts only learn data that routers can tell from ordinary text."
        return "Next, try more --num_train_epochs, or a higher --learning_rate."
    if excess < SLIGHT_KL:
        return "It is ready to export." + ("" if mastered else " To learn more, try more --num_train_epochs.")
    if not training.get("replay_samples"):
        return "Next, try training with --replay self, which holds the model to what it knew."
    return f"To forget less, try --max_forgetting {excess / 2:.2g}, or add text of that kind with --replay FILE."


def _routing_verdict(inspection: Inspection) -> list[str]:
    name, domain = max(inspection["domains"].items(), key=lambda item: mean(item[1]["imbalance"]))
    dead = len(inspection["dead_experts"])
    sentences = [
        f"On {name}, a layer's busiest expert gets {mean(domain['imbalance']):.1f} times an even share, and a capacity "
        f"factor of 1.25 would drop {domain['capacity_drops']['1.25']:.0%} of picks.",
        f"{dead} experts are idle in every domain given." if dead else "No expert is idle in every domain given.",
    ]
    if inspection["difficulty"]:
        sentences.append(inspection["difficulty"]["verdict"])
    if dead:
        return [*sentences, "If they are also idle on broad text, try `moe-ft reshape prune`, or --revive_experts."]
    return [*sentences, "To train only the experts that a domain relies on, try --method experts."]
