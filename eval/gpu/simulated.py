"""A second device, named `gpu`, whose tensors hold real numbers on the CPU. It shows what a GPU would refuse.

It raises on mixed devices, fills undefined memory with NaN, and counts launches and waits. `install` changes the
whole process, so tests call it in one of their own.
"""

import os
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import transformers.trainer  # noqa: F401 - some of its imports ask for the accelerator, and must not find this one
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from eval.gpu import stand_ins
from eval.gpu.card import Card, launches, name_of, waits
from moe_ft.engine import hardware, trials

NAME = "gpu"
counts = Counter[str]()  # of launches, of waits, and of each operator
card, missing = Card(), set[object]()  # `missing` has the operators and types that the device lacks
_CPU = torch.device("cpu")
_TAKES_HOST_TENSORS = ("copy_", "index", "index_put", "index_put_", "_index_put_impl_")
_library = torch.library.Library("aten", "IMPL")


def _grouped_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    assert left.dtype == right.dtype, "grouped_mm takes one type"
    if card.capability[0] not in (9, 10) or left.dtype != torch.bfloat16:
        counts["waits"] += 1  # torch then reads the ends on the host, and loops
    result = torch.ops.aten._grouped_mm(left, right, ends)
    is_undefined = ends.diff(prepend=ends.new_zeros(1)) == 0 if right.ndim == 2 else torch.arange(len(left)) >= ends[-1]
    result[is_undefined] = torch.nan
    return result


KERNELS: dict[str, Any] = {
    "product": stand_ins.product,
    "outer": stand_ins.outer,
    "_flash_attention_forward": stand_ins.flash_forward,
    "_flash_attention_backward": stand_ins.flash_backward,
    "_grouped_mm": _grouped_product,
}


class DeviceTensor(Tensor):
    values_on_host: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values: Tensor) -> DeviceTensor:
        if values.dtype in missing:
            raise TypeError(f"This device has no {values.dtype}.")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = Tensor._make_wrapper_subclass(cls, values.shape, device=f"{NAME}:0", **layout)
        tensor.values_on_host = values
        return tensor

    def __repr__(self) -> str:
        return f"{NAME}:{self.values_on_host!r}"

    def __format__(self, spec: str) -> str:
        return format(self.cpu(), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().cpu().__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: object, arguments: Any = (), options: Any = None) -> Any:
        options, name = options or {}, name_of(operator)
        tensors = _tensors_in([*arguments, *options.values()])
        _require_support(name, tensors, arguments, options)
        counts.update({name: 1, "launches": launches(operator), "waits": waits(operator, arguments, options)})
        host_options = {key: _mapped(_on_host, value) for key, value in options.items()}
        result = KERNELS.get(name, operator)(*_mapped(_on_host, arguments), **host_options)
        if options.get("device") == _CPU:
            return result
        changed = {id(_on_host(tensor)): tensor for tensor in tensors} if operator._schema.is_mutable else {}
        return _mapped(lambda value: _on_device(value, name, changed), result)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """torch's own `tree_map` would take most of the simulation's time."""
    return (
        type(value)([_mapped(function, part) for part in value]) if isinstance(value, list | tuple) else function(value)
    )


def _tensors_in(values: list[Any]) -> list[Tensor]:
    flat = [part for value in values for part in (value if isinstance(value, list | tuple) else [value])]
    return [value for value in flat if isinstance(value, Tensor)]


def _require_support(name: str, tensors: list[Tensor], arguments: Any, options: dict[str, Any]) -> None:
    if name in missing:
        raise NotImplementedError(f"This device has no {name}.")
    if options.get("generator") is not None:
        raise RuntimeError(f"{name} got a CPU's generator.")
    on_host = [tensor for tensor in tensors if tensor.is_cpu and tensor.ndim]
    if name in _TAKES_HOST_TENSORS:  # as a source, or as an index
        on_host = [] if name == "copy_" else [t for t in (arguments[0], *arguments[2:3]) if t.is_cpu and t.ndim]
    elif name.endswith("_") and tensors[0].is_cpu:
        on_host = tensors[:1]
    if on_host:
        raise RuntimeError(f"{name} got tensors on two devices.")


def _on_host(value: Any) -> Any:
    return _CPU if isinstance(value, torch.device) else getattr(value, "values_on_host", value)


def _on_device(value: Any, name: str, changed: dict[int, Tensor]) -> Any:
    if not isinstance(value, Tensor):
        return value
    if (own := changed.get(id(value))) is not None:
        if (own.shape, own.stride()) != (value.shape, value.stride()):
            own.data = DeviceTensor(value)
        return own
    return DeviceTensor(value.fill_(torch.nan) if "empty" in name and value.is_floating_point() else value)


def _add_factory(operator: Any) -> None:
    def make(*arguments: Any, **options: Any) -> Tensor:
        return _on_device(operator(*arguments, **options | {"device": _CPU, "pin_memory": None}), operator.name(), {})

    _library.impl(operator, make, "PrivateUse1")


def _copy(source: Tensor, target: Tensor, _: bool = False) -> Tensor:
    counts["waits"] += 1  # `torch.tensor(..., device=...)` comes here
    _on_host(target).copy_(_on_host(source))
    return target


def install() -> None:
    aten = torch.ops.aten
    _setup_privateuseone_for_python_backend(NAME, card)
    factories = aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.linspace.default
    for operator in (*factories, aten.arange.default, aten.arange.start, aten.arange.start_step):
        _add_factory(operator)
    _library.impl("_copy_from", _copy, "PrivateUse1")
    os.environ["ACCELERATE_TORCH_DEVICE"] = f"{NAME}:0"
    Tensor.pin_memory = lambda tensor: tensor
    torch.accelerator.empty_cache = card.empty_cache
    trials.compile_once = lambda function: function


def become(kind: str) -> None:
    """`ampere` has every fast kernel. `turing` has none and no bfloat16. `apple` also lacks float64 and `linalg`."""
    card.capability = (8, 0) if kind == "ampere" else (7, 5)
    hardware._PROFILES[NAME] = hardware._PROFILES["mps"] if kind == "apple" else hardware.GPU
    missing.clear()
    if kind == "apple":
        missing.update([torch.float64, "_linalg_eigh", "_linalg_svd", "linalg_qr", "_linalg_solve_ex", "_grouped_mm"])
    trials.verdicts.clear()
    counts.clear()
