"""For recurrent and sharded models: padded batches on the model's own cache, which a row leaves when it ends."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from moe_ft import ranks
from moe_ft.engine import hardware
from moe_ft.engine.generation.rows import Row, add_tokens
from moe_ft.engine.runner import Runner
from moe_ft.progress import DECODING_WORK, count_work

BUDGETS_IN_A_BATCH = 2  # without gradients, a pass can be this many times as long as a training pass
_SHARE_OF_FREE = 3  # the rows' states take a third
_FREE_PADDING = 48  # tokens a row; up to here, padding is cheaper than the extra steps of one more batch


def write(runner: Runner, rows: Sequence[Row]) -> Iterator[Row]:
    """Yields each row once its batch has ended."""
    for group in _groups(runner, rows):
        _write_group(runner, group)
        yield from group


def write_in_step(runner: Runner, rows: Sequence[Row]) -> Iterator[Row]:
    """The ranks of a sharded model take each step together, so they split each batch's rows."""
    for group in _groups(runner, rows):
        mine = ranks.my_share(group)
        _write_group(runner, mine or [Row(group[0].request, group[0].vocabulary)])
        yield from mine


def _most_rows(runner: Runner) -> int:
    """A recurrent layer keeps megabytes for each row, however short it is."""
    ids = torch.ones(1, 2, dtype=torch.long, device=runner.device)
    cache = runner.model(input_ids=ids, use_cache=True, logits_to_keep=1, output_router_logits=False).cache
    kept = tree_leaves([vars(layer) for layer in getattr(cache, "layers", ())])
    row_bytes = sum(tensor.nbytes for tensor in kept if isinstance(tensor, Tensor))
    affordable = hardware.free_memory(runner.device) // _SHARE_OF_FREE // max(row_bytes, 1)
    return max(min(affordable, hardware.profile_of(runner.device).padded_rows), 1)


def _groups(runner: Runner, rows: Sequence[Row]) -> list[list[Row]]:
    """Batches of prompts of about one length."""
    most_rows, most_tokens = _most_rows(runner), BUDGETS_IN_A_BATCH * runner.token_budget
    if ranks.is_sharded(runner.model):  # each step gathers the whole base, so each rank should have a full batch
        most_rows, most_tokens = min(ranks.from_all(most_rows)) * ranks.world_size(), most_tokens * ranks.world_size()
    groups: list[list[Row]] = []
    for row in sorted(rows, key=lambda row: len(row.request.prompt)):
        group, length = groups[-1] if groups else [], len(row.request.prompt)
        has_room = 0 < len(group) < most_rows and (len(group) + 1) * length <= most_tokens
        shortest = len(group[0].request.prompt) if group else 0
        if has_room and length <= max(shortest + _FREE_PADDING, 1.25 * shortest):
            group.append(row)
        else:
            groups.append([row])
    return groups


def _write_group(runner: Runner, rows: list[Row]) -> None:
    model, device, cache = runner.model, runner.device, None
    ids, mask = (part.to(device) for part in _padded(rows))
    count_work(ids.numel())
    while True:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions, "cache": cache}
        with hardware.without_cudnn_attention(device):
            output = model(**inputs, use_cache=True, logits_to_keep=1, output_router_logits=False)
        count_work(len(rows) * DECODING_WORK)
        cache = output.cache
        add_tokens(rows, output.logits[:, -1])
        going_on = [place for place, row in enumerate(rows) if not row.has_ended]
        if not (any(ranks.from_all(bool(going_on))) if ranks.is_sharded(model) else going_on):
            return
        kept = going_on or [0]  # a rank that is done keeps step with the others
        if len(kept) < len(rows):
            # MiniMax keeps a recurrent state that only its own method selects from.
            select = cache.batch_select_indices if hasattr(cache, "linear_cache") else cache.reorder_cache
            select(torch.tensor(kept, device=device))
            rows, mask = [rows[place] for place in kept], mask[kept]
        ids = torch.tensor([row.tokens[-1:] for row in rows], device=device)
        mask = torch.cat([mask, torch.ones_like(ids)], 1)


def _padded(rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
    """The prompts, aligned at their ends, and their mask."""
    prompts = [torch.tensor(row.request.prompt) for row in rows]
    ids, mask = torch.zeros(2, len(rows), max(map(len, prompts)), dtype=torch.long)
    for place, prompt in enumerate(prompts):
        ids[place, -len(prompt) :], mask[place, -len(prompt) :] = prompt, 1
    return ids, mask
