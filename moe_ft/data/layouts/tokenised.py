"""Rows that are already token ids."""

import numpy as np

from moe_ft.data.layouts.fields import Fields, is_blank
from moe_ft.errors import UserError
from moe_ft.example import IGNORE, Example

_LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_tokens_mask", "loss_mask")


def read_tokenised(row: Fields) -> Example:
    ids = _integers(row, "input_ids")
    labelled = np.ones(len(ids), bool)
    if row.peek("labels") is not None:
        labels = _integers(row, "labels", len(ids))
        labelled = labels != IGNORE
        if (labels != ids)[labelled].any():
            raise UserError(f"each of `labels` must be {IGNORE} or equal its input id. Do not shift them.")
    for name in _LOSS_MASKS:
        if row.peek(name) is not None:
            labelled &= _integers(row, name, len(ids)) != 0
    real = np.ones(len(ids), bool)
    if row.peek("attention_mask") is not None:
        real = _integers(row, "attention_mask", len(ids)) != 0
    positions = None if row.peek("position_ids") is None else _integers(row, "position_ids", len(ids))[real]
    if not is_blank(row.take("seq_lengths")) or (positions is not None and (np.diff(positions) != 1).any()):
        raise UserError("this row packs several examples. Give one to a row; moe_ft packs them itself.")
    ids, labelled = ids[real], labelled[real]
    labelled[:1] = False
    return Example(ids, labelled)


def _integers(row: Fields, name: str, count: int | None = None) -> np.ndarray:
    try:
        array = np.asarray(row.take(name))
    except ValueError:  # lists of different depths
        array = np.asarray(None)
    whole = array.dtype.kind in "iub" or (array.dtype.kind == "f" and (array == array.round()).all())
    if array.ndim != 1 or not whole or count not in (None, len(array)):
        raise UserError(f"`{name}` must be a list of integers" + (", one for each input id." if count else "."))
    return array.astype(np.int64)
