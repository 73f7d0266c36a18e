"""What one pass of the reference model over the replay leaves for the rest of the run."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.example import Example
from moe_ft.overlay.model import OverlayModel
from moe_ft.retention.lora_pairs import LoraPair
from moe_ft.retention.sampling import kind_of
from moe_ft.retention.shield import Damper, fit_dampers
from moe_ft.retention.teacher import Teacher
from moe_ft.routing.capture import RouterInputs, capture_router_inputs

_HELD_OUT_SHARE = 0.08
_MAX_HELD_OUT = 64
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
) -> ReplayReadings:
    """`grown` is the teacher's model, if its routers' inputs are wanted for plug-in experts. `new` is a
    sample of the new data."""
    if len(replay) < 2:
        raise UserError("Fewer than two replay samples are left. Raise --replay_tokens, or pass --replay FILE or none.")
    shuffled = [replay[place] for place in np.random.default_rng(0).permutation(len(replay))]
    fewest = min(_FEWEST_FOR_A_BUDGET, len(replay) // 2) if has_budget else 1
    held = min(max(round(len(replay) * _HELD_OUT_SHARE), fewest), _MAX_HELD_OUT)
    held_out, trained = Teacher.record(teacher, shuffled[:held]), shuffled[held:]
    # Near replay holds the new data's own inputs, which new router rows must stay free to read.
    trained.sort(key=lambda example: kind_of(example) == "near")
    broad = max(sum(kind_of(example) != "near" for example in trained), 1)
    trained, near = trained[:broad], trained[broad:]
    tokens = sum(int((batch.uses > 0).sum()) for batch in teacher.batches(trained))
    router_inputs: dict[int, RouterInputs] = {}
    if grown and not grown.reference.anchors_to_base:
        with capture_router_inputs(grown, tokens) as router_inputs:
            Runner(grown).run(trained, "Reading routers")
    with fit_dampers(shielded, trained + near, new) as dampers:
        if grown and grown.reference.anchors_to_base:
            # The capture has its own way of giving the base's function, so one pass serves both.
            with capture_router_inputs(grown, tokens) as router_inputs:
                anchor = Teacher.record(Runner(grown), trained, "Reading replay")
        else:
            anchor = Teacher.record(teacher, trained, "Reading replay")
        if near:
            more = Teacher.record(teacher, near, "Reading near replay")
            anchor = Teacher(anchor.examples + more.examples, anchor.states + more.states, anchor.head)
    return ReplayReadings(anchor, held_out, router_inputs, dampers)
