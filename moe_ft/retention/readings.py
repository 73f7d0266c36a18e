"""What one pass of the reference model over the replay leaves for the rest of the run."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from moe_ft import ranks
from moe_ft.anatomy.layers import dtype_of
from moe_ft.data.encoder import Encoder
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.example import Example
from moe_ft.overlay.model import OverlayModel
from moe_ft.retention.lora_pairs import LoraPair
from moe_ft.retention.reading_cache import load_reading, reading_path, save_reading
from moe_ft.retention.sampling import is_a_start, kind_of
from moe_ft.retention.shield import Damper, InputMoments
from moe_ft.retention.starts import answer_starts
from moe_ft.retention.teacher import Teacher
from moe_ft.retention.token_weights import Rule, TokenWeights, at_answers, importance_for
from moe_ft.routing.capture import RouterInputs, capture_router_inputs

_HELD_OUT_SHARE = 0.08
_MAX_HELD_OUT = 48  # of a group
_ANCHORED_CUTS = 2  # the anchor takes one in so many, since neighbouring cuts of a text say much the same
_FEWEST_FOR_A_BUDGET = 4  # one or two samples may not move at all, or jump when a pick changes


@dataclass(frozen=True)
class ReplayReadings:
    anchor: Teacher
    held_out: Teacher  # never trained on: it judges forgetting during training
    router_inputs: dict[int, RouterInputs] = field(default_factory=dict)
    dampers: dict[str, Damper] = field(default_factory=dict)


def read_replay(
    teacher: Runner,
    replay: Sequence[Example],
    shielded: Sequence[LoraPair] = (),
    grown: OverlayModel | None = None,
    has_budget: bool = False,
    new: Sequence[Example] = (),
    identity: str | None = None,
    encoder: Encoder | None = None,
) -> ReplayReadings:
    """`grown` is the teacher's model, if its routers' inputs are wanted for plug-in experts. `new` is a sample of the
    new data. Given the `identity` of the teacher's weights, its reading of its own samples is cached. Given an
    `encoder`, the shield and the anchor also learn from `answer_starts`."""
    if len(replay) < 2:
        raise UserError("Fewer than two replay samples are left. Raise --replay_tokens, or pass --replay FILE or none.")
    held_out, (own, given, near) = _hold_out(replay, _FEWEST_FOR_A_BUDGET if has_budget else 1)
    # Without ordinary requests in the replay, their answers are meant to change.
    guards_answers = any(one.has_prompt for one in new) and any(kind_of(one) == "request" for one in own)
    reader = _Reader(teacher, shielded, importance_for(new), encoder if shielded and guards_answers else None)
    router_inputs: dict[int, RouterInputs] = {}
    if grown:
        # Near replay holds the new data's own inputs, which new router rows must stay free to read.
        broad, near = (own + given, near) if own or given else (near, [])
        tokens = sum(int((batch.uses > 0).sum()) for batch in teacher.batches(broad))
        with capture_router_inputs(grown, tokens) as router_inputs:
            if grown.reference.anchors_to_base:  # the capture gives the base's function, so one pass serves both
                reader.read(broad, "Reading replay", Runner(grown))
            else:
                Runner(grown).run(broad, "Reading routers")
        given = [] if grown.reference.anchors_to_base else broad
        reader.read_starts(own)
    elif identity and own and ranks.world_size() == 1:
        reader.read_first_or_recall(own, identity)
    else:
        reader.read_own(own)
    reader.read(given + near, "Reading replay")
    judge = Teacher.record(teacher, held_out)
    anchor = Teacher(reader.examples, reader.states, judge.head)
    return ReplayReadings(anchor, judge, router_inputs, reader.inputs.pop_dampers())


def _hold_out(replay: Sequence[Example], fewest: int) -> tuple[list[Example], list[list[Example]]]:
    """The held-out samples, and what is left of the base's own, the given and the near ones.

    The groups are split apart from each other, so that the new data does not change which own samples are read.
    """
    starts = [example for example in replay if is_a_start(example)]  # their KL is not that of whole answers
    replay = [example for example in replay if not is_a_start(example)]
    groups: dict[str, list[Example]] = {"own": [], "given": [], "near": []}
    for example in sorted(replay, key=lambda example: zlib.crc32(example.ids.tobytes())):
        groups.get(kind_of(example), groups["own"]).append(example)
    counts = [min(round(len(group) * _HELD_OUT_SHARE), _MAX_HELD_OUT) for group in groups.values()]
    largest = int(np.argmax([len(group) for group in groups.values()]))
    counts[largest] += max(min(fewest, len(replay) // 2) - sum(counts), 0)
    splits = list(zip(groups.values(), counts, strict=True))
    own, given, near = (group[count:] for group, count in splits)
    return [one for group, count in splits for one in group[:count]], [own, given, near + starts]


class _Reader:
    """Adds up the teacher's states, and the moments of LoRA's inputs, over several sweeps."""

    def __init__(self, teacher: Runner, shielded: Sequence[LoraPair], rule: Rule, encoder: Encoder | None) -> None:
        self.teacher, self.shielded, self.rule, self.encoder = teacher, shielded, rule, encoder
        self.examples: list[Example] = []
        self.states: list[Tensor] = []
        self.inputs = InputMoments()

    def read(self, examples: Sequence[Example], title: str, runner: Runner | None = None) -> None:
        if examples:
            with self.inputs.adding(self.shielded, TokenWeights(examples, self.rule)):
                self.states += Teacher.record(runner or self.teacher, examples, title).states
            self.examples += examples

    def starts_of(self, examples: Sequence[Example]) -> list[Example]:
        return answer_starts(examples, self.encoder) if self.encoder else []

    def read_starts(self, examples: Sequence[Example]) -> None:
        if starts := self.starts_of(examples):
            with self.inputs.adding(self.shielded, TokenWeights(starts, at_answers)):
                self.states += Teacher.record(self.teacher, starts, "Reading answers' starts").states[::_ANCHORED_CUTS]
            self.examples += starts[::_ANCHORED_CUTS]

    def read_own(self, examples: Sequence[Example]) -> None:
        """In one order with and without the cache, since the anchor draws samples by their places."""
        self.read(examples, "Reading replay")
        self.read_starts(examples)

    def read_first_or_recall(self, examples: Sequence[Example], identity: str) -> None:
        weights = [self.rule(example, 1).tolist() for example in examples]
        machine = dtype_of(self.teacher.model), self.teacher.device.type
        anchored = [*examples, *self.starts_of(examples)[::_ANCHORED_CUTS]]
        path = reading_path(anchored, identity, machine, [pair.name for pair in self.shielded], weights)
        if saved := load_reading(path, anchored, self.teacher.device):
            self.examples, (self.states, self.inputs) = anchored, saved
        else:
            self.read_own(examples)
            save_reading(path, self.states, self.inputs)
