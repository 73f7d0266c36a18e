"""What the engine knows of each model. It is kept here, so that nothing is set on the user's model."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakKeyDictionary

from torch import nn

from moe_ft.anatomy.layers import ModelLike, device_of, stock_model
from moe_ft.engine.batch import Batch
from moe_ft.engine.hardware import profile_of


@dataclass(frozen=True)
class Traits:
    """What probing found out about a model."""

    logit_scale: float
    logit_cap: float | None
    vocabulary: int
    packs: bool = False
    pads_without_mask: bool = False  # it cannot be packed, but takes the engine's attention on padded rows
    last_layer: tuple[str, str] | None = None  # the last decoder layer and its experts, if they run once and last
    cached_bytes: int = 0  # of a token's keys and values, if the model packs


@dataclass
class ModelState:
    token_budget: int | None = None
    keeps_stock_attention: bool = False  # the user named an implementation
    is_packing: bool = False  # inside `Runner.packing`
    folder: Path | None = None  # that `load_model` read it from
    traits: dict[tuple[str, int], Traits] = field(default_factory=dict)  # by attention and by the head's size


_states = WeakKeyDictionary[nn.Module, ModelState]()
_running_batch: ContextVar[Batch | None] = ContextVar("running_batch", default=None)


def state_of(model: ModelLike) -> ModelState:
    return _states.setdefault(stock_model(model), ModelState())


def token_budget_of(model: ModelLike) -> int:
    """Most tokens in one pass through this model, whoever runs it."""
    return state_of(model).token_budget or profile_of(device_of(model)).token_budget


def set_token_budget(model: ModelLike, tokens: int | None) -> None:
    state_of(model).token_budget = tokens


@contextmanager
def as_running_batch(batch: Batch) -> Iterator[None]:
    token = _running_batch.set(batch)
    try:
        yield
    finally:
        _running_batch.reset(token)


def batch_if_any() -> Batch | None:
    """For hooks: the batch of the forward pass that is under way, unless another trainer laid it out."""
    return _running_batch.get()


def running_batch() -> Batch:
    batch = batch_if_any()
    assert batch, "this hook only works inside Runner.forward"
    return batch
