"""For models that pack: prompts share what they have in common, and new rows take the places of those that end."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from moe_ft.engine import hardware
from moe_ft.engine.batch import make_batch, one_token_each, split_by_budget
from moe_ft.engine.generation.recorded import RecordedStep
from moe_ft.engine.generation.rows import Row, add_tokens
from moe_ft.engine.head import Head
from moe_ft.engine.key_values import KeyValues
from moe_ft.engine.runner import Runner
from moe_ft.example import Example
from moe_ft.progress import DECODING_WORK, count_work

MOST_ROWS = 512
_FEWEST_RECORDED_STEPS = 8  # a recording costs about three
CACHED_BUDGETS = 16  # the keys and values of so many passes' tokens take about the memory of one training pass
_REFILL_SHARE = 0.2  # of the rows; a pass for fewer prompts would mostly read weights
_FREE_SLACK = 192  # tokens a row; up to here, room that stays empty is cheaper than the steps of one more batch


def write(runner: Runner, rows: Sequence[Row]) -> Iterator[Row]:
    """Yields each row as it ends."""
    with runner.packing():
        for group in _of_similar_length(rows):
            yield from _write_group(runner, group)


def _of_similar_length(rows: Sequence[Row]) -> list[list[Row]]:
    groups: list[list[Row]] = []
    for row in sorted(rows, key=lambda row: row.most_length):
        shortest = groups[-1][0].most_length if groups else 0
        if not groups or row.most_length > max(2 * shortest, shortest + _FREE_SLACK):
            groups.append([])
        groups[-1].append(row)
    return groups


def _write_group(runner: Runner, rows: list[Row]) -> Iterator[Row]:
    length = max(row.most_length for row in rows)
    affordable = hardware.free_memory(runner.device) // 2 // runner.traits.cached_bytes
    tokens = min(CACHED_BUDGETS * runner.token_budget, affordable)
    memory = KeyValues(int(np.clip(tokens // length, 1, min(len(rows), MOST_ROWS))), length, runner.device)
    # Long answers start first, so that they do not run on alone. Prompts that begin alike start together.
    waiting = deque(sorted(rows, key=lambda row: (-row.request.limit.bit_length(), row.request.prompt.tolist())))
    repays_recording = hardware.can_record(runner.device) and waiting[0].request.limit >= _FEWEST_RECORDED_STEPS
    step = RecordedStep(runner, memory) if repays_recording else partial(_step, runner, memory)
    active: list[Row] = []
    while waiting or active:
        free = memory.most_rows - len(active)
        if waiting and free >= min(_REFILL_SHARE * memory.most_rows, len(waiting)):
            active += _begin(runner, memory, [waiting.popleft() for _ in range(min(free, len(waiting)))])
        else:
            _choose_tokens(active, *step([row.tokens[-1] for row in active]))
            count_work(len(active) * (DECODING_WORK - 1))
        ended = {place for place, row in enumerate(active) if row.has_ended}
        yield from (active[place] for place in ended)
        active = [active[place] for place in memory.drop(ended)]


def _begin(runner: Runner, memory: KeyValues, rows: list[Row]) -> list[Row]:
    """Read the prompts, and give each row its first token. Returns the rows in the memory's order."""
    prompts = [Example(row.request.prompt, np.zeros(len(row.request.prompt), bool)) for row in rows]
    groups = split_by_budget(prompts, runner.token_budget, packed=True, share_prefixes=True)
    for group in groups:
        batch = make_batch(prompts, group, runner.device, packed=True, share_prefixes=True)
        batch.predictors = torch.tensor([nodes[-1] for nodes in batch.nodes], device=runner.device)
        memory.begin_rows(batch.nodes)
        batch.memory = memory
        _choose_tokens([rows[place] for place in group], *runner.forward(batch, labelled_only=True))
    return [rows[place] for group in groups for place in group]


def _step(runner: Runner, memory: KeyValues, tokens: list[int]) -> tuple[Tensor, Head]:
    memory.extend_rows()
    return runner.forward(one_token_each(hardware.put_on(runner.device, np.array(tokens)), memory))


def _choose_tokens(rows: list[Row], hidden: Tensor, head: Head) -> None:
    for part in head.chunks(len(rows)):
        add_tokens(rows[part], head.logits(hidden[part]))
