"""What a report's figures mean, in words."""

from math import inf
from typing import Literal, NamedTuple

from moe_ft.report.judgement import got_worse, judge, loss_rose
from moe_ft.report.schema import Budget, Inspection, Learning, Quiz, Report, Skill, Training, Verdict
from moe_ft.report.tables import mean

_STAGES: tuple[Literal["before", "after"], ...] = "before", "after"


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
    if (quiz := report.get("study")) and (accuracy := quiz["accuracy"]):
        return Gain("rise in accuracy", accuracy["after"] - accuracy["before"])
    if matches := _exact_matches(new):
        before, after = matches
        return Gain("rise in exact match", after - before)
    return Gain("fall in loss", new["nll_before"] - new["nll_after"])


def forgetting(report: Report) -> float:
    return mean([domain["kl"] for domain in report["original"].values()])


def verdict(report: Report) -> list[str]:
    if "inspection" in report:
        return _routing_verdict(report["inspection"])
    judged = judge(report)
    parts = _on_learning(report, judged), _on_keeping(report, judged), _on_training(report), _advice(report, judged)
    failures = [f"{name} could not be scored: {error}" for name, error in report.get("failed_scores", {}).items()]
    return [part for part in (*parts, *failures) if part]


def _on_learning(report: Report, judged: Verdict) -> str:
    outcomes = {
        True: "The model learned",
        False: "The model did not measurably learn",
        None: "There is too little evidence that the model learned",
    }
    outcome = outcomes[judged["learned"]]
    if preference := report.get("preference"):
        accuracy, count = preference["accuracy"], preference["count"]
        return f"{outcome} the preference: its accuracy on {count} held-out rows is {accuracy:.0%}."
    if (quiz := report.get("study")) and (accuracy_on_documents := quiz["accuracy"]):
        return f"{outcome} the documents. {_on_questions(quiz, accuracy_on_documents)}"
    if not (new := report.get("new")):
        return "No new data was held out, so learning was not measured."
    change = f"loss went from {new['nll_before']:.3g} to {new['nll_after']:.3g}"
    if matches := _exact_matches(new):
        change += f", and exact match from {matches[0]:.0%} to {matches[1]:.0%}"
    worse = "".join(f" But {what} got worse." for what in got_worse(report))
    return f"{outcome} the new domain: on {new['examples']} held-out examples, {change}.{worse}"


def _on_questions(quiz: Quiz, accuracy: Skill) -> str:
    text = (
        f"It answers {accuracy['after']:.0%} of {accuracy['count']} held-out questions; the base answers "
        f"{accuracy['before']:.0%}, and {quiz['open_book'] or 0:.0%} with the passage in view."
    )
    if quiz["invented_after"] is not None:
        text += f" It invents an answer to {quiz['invented_after']:.0%} of {quiz['unanswerable']} that have none."
    return text


def _on_keeping(report: Report, judged: Verdict) -> str:
    outcomes = {
        True: "It kept what it could do",
        False: "It lost some of what it could do",
        None: "It is unclear whether it kept what it could do",
    }
    domains, sentences = report["original"], [f"{outcomes[judged['kept']]}."]
    if skills := report.get("skills"):
        before, after = (round(sum(s[stage] * s["count"] for s in skills.values())) for stage in _STAGES)
        count = sum(skill["count"] for skill in skills.values())
        sentences.append(f"Of {count} checkable requests it gets {after} right, and the base {before}.")
    name = max(domains, key=lambda name: domains[name]["kl"])
    sentences.append(
        f"Of the domains, {name} moved most, by {domains[name]['kl']:.3g} nats of KL a token, and "
        f"{domains[name]['top1_agreement']:.0%} of its next-token choices are the same."
    )
    if first := {name: kl for name, domain in domains.items() if (kl := domain.get("first_token_kl"))}:
        name = max(first, key=first.__getitem__)
        sentences.append(f"Answers' first tokens moved most in {name}, by {first[name]:.3g}.")
    return " ".join(sentences)


def _on_training(report: Report) -> str:
    training, sentences = report.get("training", {}), []
    budget = training.get("budget")
    if _went_back(training):
        lowest = "Within the budget, the loss was lowest" if budget else "Held-out loss was lowest"
        sentences.append(f"{lowest} at step {training['best_step']}, so the run went back to it.")
    if budget and not budget["met"]:
        sentences.append(f"Nothing that it learned fits within the budget of {budget['max_kl']}.")
    elif budget and budget.get("scale", 1) < 1:
        sentences.append(
            f"To hold the budget of {budget['max_kl']}, the update was scaled to {budget['scale']:.0%}, which "
            f"took the new data's loss from {budget['unscaled_loss']:.3g} to {budget['loss']:.3g}."
        )
    return " ".join(sentences)


def _went_back(training: Training) -> bool:
    return (training.get("best_step") or inf) < training.get("steps", 0)


def _scalable_budget(training: Training) -> Budget | None:
    """Runs of release 0.1 did not record the loss before scaling."""
    budget = training.get("budget")
    return budget if budget and "unscaled_loss" in budget else None


def _is_overfitted(report: Report) -> bool:
    training, new = report.get("training", {}), report.get("new")
    trained_loss = training.get("final_loss") if training.get("objective", "sft") == "sft" else None
    budget = _scalable_budget(training)
    went_back = budget["unscaled_loss"] > budget["loss"] if budget else _went_back(training)
    held_out_loss = budget["unscaled_loss"] if budget else new and new["nll_after"]
    return went_back or bool(held_out_loss and trained_loss is not None and trained_loss < 0.5 * held_out_loss)


def _diverged(report: Report) -> bool:
    """Both the held-out loss and the training loss ended above where they began."""
    training, new = report.get("training", {}), report.get("new")
    if not new or training.get("objective", "sft") != "sft" or (training.get("final_loss") or 0) <= new["nll_before"]:
        return False
    budget = _scalable_budget(training)
    return budget["unscaled_loss"] > new["nll_before"] if budget else loss_rose(new)


def _advice(report: Report, judged: Verdict) -> str:
    training, new = report.get("training", {}), report.get("new")
    budget = training.get("budget")
    if _diverged(report):
        return "Training raised the loss. Next, try a lower --learning_rate."
    if budget and not budget["met"]:
        return "Next, raise --max_forgetting."
    if judged["kept"] is False:
        if training and not training.get("replay_samples"):
            return "Next, try training with --replay self, which holds the model to what it knew."
        return "To forget less, add what got worse with --replay FILE, raise --anchor_weight, or set --max_forgetting."
    if not judged["learned"] and report.get("study"):
        return "Read the wrong answers, and the material in private/study.jsonl. Then try more --num_train_epochs."
    if judged["learned"] is False:
        if _is_overfitted(report):
            return "It fits its training rows and not new ones. Next, try more data, or a lower --learning_rate."
        if training.get("method") == "plugin":
            return "Next, try --method lora: new experts only learn data that routers can tell from ordinary text."
        return "Next, try more --num_train_epochs, or a higher --learning_rate."
    if judged["learned"] is None and got_worse(report):
        return "Read its answers. Then try a lower --learning_rate, or other --data_weights."
    if judged["learned"] is None:
        return "To be sure that it learned, give more held-out rows with --eval_data."
    if judged["kept"] is None:
        return "Read the answers that got worse. `moe-ft eval` with more --skill_requests and --eval_tokens tells more."
    if new and new.get("exact_match_after") == 1:
        return "It is ready to export."
    if _is_overfitted(report):
        return "It is ready to export. To learn more, try more data."
    is_held_back = budget and (budget.get("scale", 1) < 1 or _went_back(training))
    more = "a higher --max_forgetting" if is_held_back else "more --num_train_epochs"
    return f"It is ready to export. To learn more, try {more}."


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
