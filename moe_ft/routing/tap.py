"""Reads or changes a router's logits between its linear map and its own scoring rule."""

from collections.abc import Callable
from contextlib import ExitStack

from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from moe_ft.anatomy.layers import MoELayer

# (features, logits) -> logits, each (tokens, ...), with logits in the router's own column order
Edit = Callable[[Tensor, Tensor], Tensor]


class LogitTap(TorchFunctionMode):
    """Routers differ in all but one step, `F.linear` with the router's weight, so that call is intercepted."""

    def __init__(self, layer: MoELayer, edit: Edit) -> None:
        super().__init__()
        self.shape, self.edit = layer.tensor(layer.router_weight_name).shape, edit

    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: object,
        args: tuple[Tensor, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if func is not F.linear or args[1].shape != self.shape:
            return result
        experts, hidden = self.shape
        features, logits = args[0].reshape(-1, hidden), result.reshape(-1, experts)
        return self.edit(features, logits).view_as(result)


def tap_router(stack: ExitStack, layer: MoELayer, edit: Edit) -> None:
    """Apply `edit` in every call of the layer's router, until `stack` closes."""
    open_taps: list[LogitTap] = []

    def enter(*_: object) -> None:
        open_taps.append(LogitTap(layer, edit).__enter__())

    def leave(*_: object) -> None:
        if open_taps:
            open_taps.pop().__exit__(None, None, None)

    stack.enter_context(layer.router.register_forward_pre_hook(enter))
    stack.enter_context(layer.router.register_forward_hook(leave, prepend=True, always_call=True))
