"""The changes that a model needs while it runs packed batches. Each is undone when its block ends."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from transformers import PreTrainedConfig

from moe_ft import compat
from moe_ft.engine.batch import BATCH_KWARG


@contextmanager
def own_attention(config: PreTrainedConfig, names: dict[str, str]) -> Iterator[None]:
    stock = compat.attention_implementation(config)
    compat.set_attention_implementation(config, names[stock])
    try:
        yield
    finally:
        compat.set_attention_implementation(config, stock)


@contextmanager
def skipping_unread_tokens(model: nn.Module, decoder_name: str, experts_name: str) -> Iterator[None]:
    """Nothing reads the last layer's output at unlabelled positions, so their experts need not run.

    Enter this after all other hooks are on the experts, so that those that count or steer routing see every token.
    """
    needed: Tensor | None = None

    def enter_layer(_: nn.Module, __: object, kwargs: dict[str, object]) -> None:
        nonlocal needed
        needed = getattr(kwargs.get(BATCH_KWARG), "needed", None)

    def skip(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if needed is None:
            return args
        hidden, picks, weights = args
        return hidden, picks, weights * needed

    with (
        model.get_submodule(decoder_name).register_forward_pre_hook(enter_layer, with_kwargs=True),
        model.get_submodule(experts_name).register_forward_pre_hook(skip),
    ):
        yield
