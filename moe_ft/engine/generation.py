"""Continues many prompts at once. A row leaves its batch when it ends, and a start that all share is run once."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from moe_ft import ranks
from moe_ft.engine.runner import Runner
from moe_ft.example import shared_length
from moe_ft.progress import DECODING_WORK, count_work, track

TOP_K, TEMPERATURE = 50, 0.9
_ROWS = {"cpu": 64, "cuda": 256}
_BUDGETS_IN_A_BATCH = 4  # without gradients, a pass can be this many times as long as a training pass
_FREE_PADDING = 48  # tokens a row; up to here, padding is cheaper than the extra steps of one more batch
_MIN_SHARED = 8


@dataclass(frozen=True)
class Request:
    prompt: np.ndarray
    limit: int
    stops: Collection[int]
    seed: int | None = None  # None takes the likeliest token; a seed samples


def generate(runner: Runner, requests: Sequence[Request], vocabulary: int, title: str) -> list[list[int]]:
    """Each request's tokens, ending in its stop token if it came to one. Every rank calls this, and gets them all.

    Tokens from `vocabulary` on are padding in the head, and are never chosen.
    """
    sharded, groups = ranks.is_sharded(runner.model), _groups(runner, requests)
    mine: dict[int, list[int]] = {}
    for group in track(groups if sharded else ranks.my_share(groups), title, "batches"):
        shared = _shared_start(runner, [requests[place] for place in group])
        # The ranks of a sharded model take each step together, so they split a batch's rows instead.
        places = ranks.my_share(group) if sharded else group
        with runner.inference():
            written = _write(runner, [requests[place] for place in places or group[:1]], shared, vocabulary)
        mine.update(zip(places, written, strict=False))
    everyones = {place: tokens for part in ranks.from_all(mine) for place, tokens in part.items()}
    return [everyones[place] for place in range(len(requests))]


def _groups(runner: Runner, requests: Sequence[Request]) -> list[list[int]]:
    """Batches of prompts of about one length."""
    most_rows, most_tokens = _ROWS.get(runner.device.type, 64), _BUDGETS_IN_A_BATCH * runner.token_budget
    lengths = [len(request.prompt) for request in requests]
    groups: list[list[int]] = []
    for place in sorted(range(len(requests)), key=lengths.__getitem__):
        group = groups[-1] if groups else []
        has_room = 0 < len(group) < most_rows and (len(group) + 1) * lengths[place] <= most_tokens
        if has_room and lengths[place] <= max(lengths[group[0]] + _FREE_PADDING, 1.25 * lengths[group[0]]):
            group.append(place)
        else:
            groups.append([place])
    return groups


def _shared_start(runner: Runner, requests: Sequence[Request]) -> int:
    """Padding then lies in the middle of a row, which only plain attention can skip."""
    config = runner.model.config.get_text_config()
    longest = max(len(request.prompt) + request.limit for request in requests)
    if not runner.traits.packs or 0 < (getattr(config, "sliding_window", None) or 0) < 2 * longest:
        return 0
    length = min(shared_length(request.prompt[:-1], requests[0].prompt) for request in requests)
    return length if length >= _MIN_SHARED else 0


def _write(runner: Runner, requests: Sequence[Request], shared: int, vocabulary: int) -> list[list[int]]:
    model, device, cache = runner.model, runner.device, None
    if shared:
        start = torch.tensor(requests[0].prompt[None, :shared], device=device)
        cache = model(input_ids=start, use_cache=True, logits_to_keep=1).cache
        cache.reorder_cache(torch.zeros(len(requests), dtype=torch.long, device=device))
    ids, mask = (part.to(device) for part in _padded(requests, shared))
    count_work(shared + ids.numel())
    draws = [None if request.seed is None else np.random.default_rng(request.seed) for request in requests]
    written: list[list[int]] = [[] for _ in requests]
    rows, ended = list(range(len(requests))), set[int]()
    while True:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = model(
            input_ids=ids, attention_mask=mask, position_ids=positions, cache=cache, use_cache=True, logits_to_keep=1
        )
        count_work(len(rows) * DECODING_WORK)
        cache, tokens = output.cache, _choose(output.logits[:, -1, :vocabulary], [draws[row] for row in rows])
        for row, token in zip(rows, tokens, strict=True):
            if row not in ended:
                written[row].append(token)
            if token in requests[row].stops or len(written[row]) >= requests[row].limit:
                ended.add(row)
        going_on = [place for place, row in enumerate(rows) if row not in ended]
        if not (any(ranks.from_all(bool(going_on))) if ranks.is_sharded(model) else going_on):
            return written
        kept = going_on or [0]  # a rank that is done keeps step with the others
        if len(kept) < len(rows):
            # MiniMax keeps a recurrent state that only its own method selects from.
            select = cache.batch_select_indices if hasattr(cache, "linear_cache") else cache.reorder_cache
            select(torch.tensor(kept, device=device))
            rows, mask = [rows[place] for place in kept], mask[kept]
        ids = torch.tensor([[tokens[place]] for place in kept], device=device)
        mask = torch.cat([mask, torch.ones_like(ids)], 1)


def _padded(requests: Sequence[Request], shared: int) -> tuple[Tensor, Tensor]:
    """The prompts after their shared start, aligned at their ends, and the mask of the whole rows."""
    width = max(len(request.prompt) for request in requests)
    ids, mask = torch.zeros(2, len(requests), width, dtype=torch.long)
    for row, request in enumerate(requests):
        own = torch.tensor(request.prompt[shared:])
        ids[row, -len(own) :], mask[row, -len(own) :] = own, 1
    mask[:, :shared] = 1
    return ids[:, shared:], mask


def _choose(logits: Tensor, draws: Sequence[np.random.Generator | None]) -> list[int]:
    """Each row has its own draws, so its tokens do not depend on its batch."""
    top = logits.float().topk(min(TOP_K, logits.shape[-1]))
    cumulative = (top.values / TEMPERATURE).softmax(-1).cumsum(-1).cpu()
    points = torch.tensor([[draw.random() if draw else 0.0] for draw in draws])
    choice = (cumulative < points).sum(-1, keepdim=True).clamp(max=cumulative.shape[1] - 1)
    return top.indices.cpu().gather(1, choice)[:, 0].tolist()
