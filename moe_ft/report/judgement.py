"""Whether a run learned, kept what the model could do, and is ready. None means too little evidence either way."""

from collections.abc import Iterable
from math import comb

from moe_ft.report.schema import Forgetting, Learning, PreferenceFigures, Quiz, Report, Skill, Verdict

ENOUGH_ROWS, ENOUGH_TOKENS = 8, 256
_REAL_FALL = 0.02  # of the loss
_CHANCE = 0.05
_CLEAR_PREFERENCE = 0.65
_SHARE_OF_OPEN_BOOK = 0.4, 0.7
# A domain is kept within the first of each pair, and lost beyond the second.
_KL, _FIRST_TOKEN_KL, _CHANGED_CHOICES = (0.05, 0.15), (0.25, 1.0), (0.15, 0.3)
_TOLERATED_LOSS = 0.05  # of the requests that the base gets right


def judge(report: Report) -> Verdict:
    preference, new = report.get("preference"), report.get("new")
    learned = _learned_preference(preference) if preference else _learned(new) if new else None
    if quiz := report.get("study"):  # a lower loss does not show that questions get answered
        learned = _learned_facts(quiz)
    if learned and not preference and got_worse(report):
        learned = None
    kept = _all_of([_kept_domains(report["original"].values()), kept_skills(report.get("skills", {}).values())])
    budget = report.get("training", {}).get("budget")
    return {"learned": learned, "kept": kept, "ready": _all_of([learned, kept, not budget or budget["met"]])}


def got_worse(report: Report) -> list[str]:
    """What is clearly worse on the new data, whatever its pooled loss does."""
    sources = report.get("new_by_source") or {}
    worse = [f"the loss on {name}" for name, source in sources.items() if loss_rose(source)]
    if new := report.get("new"):
        before, after = new.get("exact_match_before_interval"), new.get("exact_match_after_interval")
        worse += ["exact match"] if before and after and after[1] < before[0] else []
    return worse


def loss_rose(new: Learning) -> bool:
    return new["examples"] >= ENOUGH_ROWS and new["nll_change_interval"][0] > _REAL_FALL * new["nll_before"]


def _all_of(answers: Iterable[bool | None]) -> bool | None:
    answers = list(answers)
    return False if False in answers else None if None in answers else True


def _chance_of(at_least: int, tosses: int) -> float:
    """That a fair coin shows heads so often."""
    return sum(comb(tosses, heads) for heads in range(at_least, tosses + 1)) / 2**tosses


def _learned(new: Learning) -> bool | None:
    if new.get("distinct_examples", new["examples"]) < ENOUGH_ROWS:
        return None
    before, after = new.get("exact_match_before_interval"), new.get("exact_match_after_interval")
    if before and after and after[0] > before[1]:
        return True
    largest_fall, smallest_fall = (-change for change in new["nll_change_interval"])
    if smallest_fall > _REAL_FALL * new["nll_before"]:
        return True
    return False if largest_fall <= _REAL_FALL * new["nll_before"] else None


def _learned_facts(quiz: Quiz) -> bool | None:
    accuracy, (too_little, enough) = quiz["accuracy"], _SHARE_OF_OPEN_BOOK
    if not accuracy:
        return None
    ceiling, gained, lost = quiz["open_book"] or 0.0, accuracy["gained"], accuracy["lost"]
    if accuracy["after"] >= enough * ceiling and _chance_of(gained, gained + lost) < _CHANCE:
        return True
    falls_short = gained <= lost or accuracy["after"] < too_little * ceiling
    return False if falls_short and accuracy["count"] >= ENOUGH_ROWS / 2 else None


def _learned_preference(preference: PreferenceFigures) -> bool | None:
    count = preference["count"]
    if count < ENOUGH_ROWS:
        return None
    if _chance_of(round(preference["accuracy"] * count), count) < _CHANCE:
        return True
    return False if preference["accuracy_interval"][1] < _CLEAR_PREFERENCE else None


def _kept_domains(domains: Iterable[Forgetting]) -> bool | None:
    domains = list(domains)
    has_evidence = sum(domain["tokens"] for domain in domains) >= ENOUGH_TOKENS
    return _all_of([*map(_kept_domain, domains), has_evidence or None])


def _kept_domain(domain: Forgetting) -> bool | None:
    floor = domain["kl_noise_floor"]
    figures = [
        (domain["kl"] - floor, _KL),
        ((domain.get("first_token_kl") or 0.0) - floor, _FIRST_TOKEN_KL),
        (1 - domain["top1_agreement"], _CHANGED_CHOICES),
    ]
    return _all_of(True if value < kept else False if value > lost else None for value, (kept, lost) in figures)


def kept_skills(skills: Iterable[Skill]) -> bool | None:
    """A sign test on the answers that changed, over all skills and then within each."""
    skills = list(skills)
    lost, gained = sum(skill["lost"] for skill in skills), sum(skill["gained"] for skill in skills)
    net_share = (lost - gained) / max(sum(skill["before"] * skill["count"] for skill in skills), 1)
    chances = [_chance_of(skill["lost"], skill["lost"] + skill["gained"]) for skill in skills]
    one_collapsed = min(chances, default=1) < _CHANCE / max(len(skills), 1)
    if one_collapsed or (net_share > _TOLERATED_LOSS and _chance_of(lost, lost + gained) < _CHANCE):
        return False
    is_in_doubt = min(chances, default=1) <= 2 * _CHANCE or any(map(_has_halved, skills))
    return True if net_share <= _TOLERATED_LOSS and not is_in_doubt else None


def _has_halved(skill: Skill) -> bool:
    """Too few requests can never pass a sign test, however many are lost."""
    return skill["lost"] - skill["gained"] > 1 and skill["after"] <= skill["before"] / 2
