"""Gives untrained special tokens output rows with which the model can write them.

Checkpoints often hold tokens that were added and never trained, such as Granite 3.1's `<|tool_call|>` or the end of
turn in a model without chat tuning. Their rows are nearly equal, so no change below the head can single one out.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from moe_ft import ranks
from moe_ft.engine.head import Head
from moe_ft.engine.runner import Runner
from moe_ft.example import Example, take_tokens
from moe_ft.overlay.model import OverlayModel

_TWIN_DISTANCE = 0.2  # of a typical row's distance from the mean row; Granite's `<|tool_call|>` is at 0.12
_EXAMPLES_A_TOKEN, _MOST_TOKENS = 24, 8192
_OTHER_STATES = 2048
_STEPS, _RATE = 200, 0.02
_ROWS_AT_ONCE = 8192


def _head_weight(model: OverlayModel) -> Tensor:
    copy = model.overlay.get("copy", model.overlay.head_name)
    return model.overlay.base_tensor(model.overlay.head_name) if copy is None else ranks.whole(copy.detach())


def _distances_from_the_mean(weight: Tensor) -> Tensor:
    some = weight[:: len(weight) // _ROWS_AT_ONCE + 1].float()
    return (some - some.mean(0)).norm(dim=1)


@torch.no_grad()
def untrained_tokens(model: OverlayModel, examples: Sequence[Example], added: Sequence[int]) -> list[int]:
    """The `added` tokens that the examples teach, and whose output row has a near twin."""
    labels = np.concatenate([example.ids[example.labelled] for example in examples])
    taught, weight = np.intersect1d(labels, added).tolist(), _head_weight(model)
    if not taught:
        return []
    distances = torch.cat(
        [torch.cdist(weight[taught].float(), part.float()) for part in weight.split(_ROWS_AT_ONCE)], 1
    )
    nearest_other = distances.topk(2, largest=False).values[:, 1]
    has_twin = (nearest_other < _TWIN_DISTANCE * _distances_from_the_mean(weight).median()).tolist()
    return [token for token, untrained in zip(taught, has_twin, strict=True) if untrained]


def copy_head(model: OverlayModel) -> None:
    """Give the overlay an output matrix of its own. Unless the method trains it, only the fit changes it."""
    config, name = model.overlay.config, model.overlay.head_name
    if name not in config.copies:
        config.copies.append(name)
        config.frozen.append(name)
        model.rebuild()


def fit_rows(model: OverlayModel, tokens: list[int], examples: Sequence[Example], replay: Sequence[Tensor]) -> None:
    """Fit the rows to win where the examples have their token, and to lose elsewhere and on `replay` hidden states."""
    chosen: list[Example] = []
    for token in tokens:
        with_token = [example for example in examples if token in example.ids[example.labelled]]
        chosen += take_tokens(with_token[:_EXAMPLES_A_TOKEN], _MOST_TOKENS // len(tokens))
    mine = []
    for batch, hidden, head in Runner(model, model.reference.as_teacher).sweep(chosen, "Fitting new tokens"):  # noqa: B007
        mine.append((hidden.float().cpu(), batch.targets.cpu()) if batch.members else None)
    states, targets = map(torch.cat, zip(*filter(None, ranks.join_shares(mine)), strict=True))
    # An answer's start is where a call or a thought would begin, so every sample gives its first states.
    others = [own[: max(_OTHER_STATES // len(replay), 1)].float() for own in replay[:_OTHER_STATES]]
    states = torch.cat([states, *others]).to(head.weight.device)
    classes = torch.zeros(len(states), dtype=torch.long, device=states.device)
    for number, token in enumerate(tokens):
        classes[: len(targets)][targets == token] = number + 1
    weight = _head_weight(model).to(torch.float32, copy=True)
    weight[tokens] = _fitted(head, states, classes, tokens, float(_distances_from_the_mean(weight).max()))
    ranks.assign(model.overlay.tensor("copy", model.overlay.head_name), weight)


@torch.enable_grad()
def _fitted(head: Head, states: Tensor, classes: Tensor, tokens: list[int], reach: float) -> Tensor:
    """A softmax regression in which class 0 is all other tokens. No row moves further than `reach`."""
    with torch.no_grad():
        ids = torch.tensor(tokens, device=states.device)
        logits = (head.logits(states[rows]).index_fill(1, ids, -torch.inf) for rows in head.chunks(len(states)))
        rest = torch.cat([part.logsumexp(1, keepdim=True) for part in logits])
    start, bias = (
        head.weight[tokens].detach().float(),
        None if head.bias is None else head.bias[tokens].detach().float(),
    )
    move = torch.zeros_like(start, requires_grad=True)
    optimizer = torch.optim.Adam([move], _RATE * reach / start.shape[1] ** 0.5)
    for _ in range(_STEPS):
        own = Head(start + move, bias, head.scale, head.cap).logits(states)
        torch.nn.functional.cross_entropy(torch.cat([rest, own], 1), classes).backward()
        optimizer.step()
        optimizer.zero_grad()
        move.data = move.data.renorm(2, 0, reach)
    return (start + move).detach()
