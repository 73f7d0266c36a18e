"""The shape of report.json, for the code that makes it and the code that reads it.

Losses and KL are in nats per labelled token. A list of floats that is "by layer" follows the report's `layers`.
"""

from typing import NotRequired, TypedDict

Interval = list[float]  # the two ends of a 95% bootstrap interval
HitRates = list[list[float]]  # (layers, experts): each expert's share of its layer's picks
LogEntry = dict[str, float]  # a line of metrics.jsonl
WarmUpFigures = dict[str, dict[str, float]]  # by step of the warm-up


class Losses(TypedDict):
    nll_before: float
    nll_before_interval: Interval
    nll_after: float
    nll_after_interval: Interval
    nll_change: float
    nll_change_interval: Interval
    tokens: int
    examples: int
    distinct_examples: NotRequired[int]


class Learning(Losses):
    """On the new domain. Plain text has no answers, and so no exact match."""

    exact_match_before: float | None
    exact_match_before_interval: NotRequired[Interval]
    exact_match_after: float | None
    exact_match_after_interval: NotRequired[Interval]


class Forgetting(Losses):
    """On one original domain."""

    kl: float
    kl_interval: Interval
    first_token_kl: float | None  # of answers; plain text has none
    first_token_kl_interval: Interval | None
    top1_agreement: float
    top1_agreement_interval: Interval
    routing_overlap: float | None  # None if the two models' experts do not correspond
    routing_overlap_interval: Interval | None
    kl_noise_floor: float


class PreferenceFigures(TypedDict):
    """Only pairs have the `likelier` figures."""

    accuracy: float
    accuracy_interval: Interval
    margin: float
    margin_interval: Interval
    likelier_before: NotRequired[float]
    likelier_before_interval: NotRequired[Interval]
    likelier_after: NotRequired[float]
    likelier_after_interval: NotRequired[Interval]
    count: int


class Routing(TypedDict, total=False):
    before: HitRates
    after: HitRates
    drift: list[float]  # by layer: the share of picks that changed
    plugin_firing: list[float]  # by layer: the share of tokens that picked a new expert


class DifficultyBucket(TypedDict):
    name: str
    tokens: int
    nll_before: float
    nll_after: float
    entropy: float
    effective: float


class Difficulty(TypedDict):
    buckets: list[DifficultyBucket]
    correlation: float
    verdict: str


class WorstExample(TypedDict):
    domain: str
    text: str
    nll_before: float
    nll_after: float


class Habits(TypedDict):
    """Shares of the generated answers."""

    stops: float
    repeats: float
    broken_tool_calls: float | None  # of those that make a call


class AnswerRow(TypedDict):
    domain: str
    prompt: str
    reference: str
    before: str
    after: str


class Answers(TypedDict, total=False):
    """Empty if there was no prompt to answer."""

    limit: int
    before: Habits
    after: Habits
    rows: list[AnswerRow]


class Skill(TypedDict):
    """Shares of `count` checkable requests that are answered rightly."""

    before: float
    after: float
    count: int
    lost: int  # right before, and wrong now
    gained: int
    error: float  # the standard error of the change


class WorseAnswer(TypedDict):
    skill: str
    request: str
    before: str
    after: str


class QuizAnswer(TypedDict):
    file: str
    question: str
    reference: str
    before: str
    after: str
    is_right: bool  # after


class Quiz(TypedDict):
    """On questions that study held out. A share is None where there is no such question."""

    accuracy: Skill | None
    open_book: float | None  # of the base, with the passage in view
    unanswerable: int
    invented_before: float | None  # the share of those that got an answer all the same
    invented_after: float | None
    answers: list[QuizAnswer]


class Verdict(TypedDict):
    """None where there is too little evidence."""

    learned: bool | None
    kept: bool | None
    ready: bool | None


class Score(TypedDict):
    before: float
    after: float


class QuantizedExpert(TypedDict):
    layer: int
    expert: int
    error: float
    share: float


class Quantization(TypedDict):
    scheme: str | None
    kl: float
    top1_agreement: float
    routing_overlap: float
    worst_experts: list[QuantizedExpert]


class ReliedOnExpert(TypedDict):
    layer: int
    expert: int
    share: float
    elsewhere: float


class ExpertPair(TypedDict):
    layer: int
    experts: list[int]
    share: float


class InspectedDomain(TypedDict):
    tokens: int
    nll: float
    hit_rate: HitRates
    imbalance: list[float]  # by layer
    entropy: list[float]  # by layer
    idle_experts: int
    relies_on: list[ReliedOnExpert]
    capacity_drops: dict[str, float]  # by capacity factor


class Inspection(TypedDict):
    layers: list[int]
    domains: dict[str, InspectedDomain]
    dead_experts: list[list[int]]  # each is a layer and an expert
    overlap: dict[str, dict[str, float]]  # of each two domains' picks
    co_activation: list[ExpertPair]
    difficulty: Difficulty | None


class SourceFigures(TypedDict):
    rows: int
    examples: int
    tokens: int
    evaluation_rows: int
    notes: dict[str, int]


class Candidate(TypedDict):
    """An overlay that a run with --max_forgetting could end on."""

    step: int
    kl: float
    loss: float
    scale: NotRequired[float]  # of the update


class Budget(Candidate):
    """The outcome of --max_forgetting. It is `met` unless holding it left nothing learned."""

    max_kl: float
    met: bool
    unscaled_loss: float


class Training(TypedDict, total=False):
    """Runs of earlier releases lack some of these."""

    method: str
    objective: str
    examples: int
    tokens: int
    first_step: int
    steps: int
    best_step: int | None  # the one that the run ends on, if it watched the held-out loss
    final_loss: float | None
    peak_memory_bytes: int
    trainable_parameters: int
    learning_rate: float | None
    replay_samples: int
    data_notes: dict[str, int]
    sources: dict[str, SourceFigures]
    warm_up: WarmUpFigures | None
    budget: Budget | None
    seconds: float
    preparation_seconds: float


class Report(TypedDict, total=False):
    model: str

    # From training
    training: Training
    history: list[LogEntry]
    training_hit_rate: HitRates

    # From evaluation
    new: Learning | None
    new_by_source: dict[str, Learning]
    original: dict[str, Forgetting]
    preference: PreferenceFigures
    routing: dict[str, Routing]
    layers: list[int]
    difficulty: Difficulty | None
    worst_examples: list[WorstExample]
    answers: Answers
    study: Quiz
    skills: dict[str, Skill]
    worse_answers: list[WorseAnswer]
    verdict: Verdict
    scores: dict[str, Score]
    failed_scores: dict[str, str]  # the error of each task or metric that failed
    quantization: Quantization

    # From `moe-ft inspect`
    inspection: Inspection
