"""What torch reports of a GPU, for the two devices that stand in for one, and how they tell a launch from a wait."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch

_READS_VALUES = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "is_nonzero", "_unique2"}
_READS_VALUES |= {"_linalg_eigh", "_linalg_svd", "_linalg_check_errors", "repeat_interleave"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


@dataclass
class Card:
    """Stands where `torch.cuda` does."""

    capability: tuple[int, int] = (8, 0)
    memory: float = 80e9
    count: int = 1
    allocated: int = 0
    __name__, _initialized = "card", False

    def get_device_capability(self, _: object = None) -> tuple[int, int]:
        return self.capability

    def is_bf16_supported(self, **_: object) -> bool:
        return self.capability >= (8, 0)

    def get_device_properties(self, _: object) -> SimpleNamespace:
        return SimpleNamespace(total_memory=int(self.memory))

    def mem_get_info(self, _: object = None) -> tuple[int, int]:
        return int(self.memory - self.allocated), int(self.memory)

    def memory_allocated(self, _: object = None) -> int:
        return self.allocated

    memory_reserved = max_memory_allocated = memory_allocated

    def device_count(self) -> int:
        return self.count

    def current_device(self) -> int:
        return 0

    def is_available(self) -> bool:
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self) -> bool:
        return False

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, _: object = None) -> torch.Tensor:
        return torch.get_rng_state()

    def device(self, _: object) -> nullcontext:
        return nullcontext()

    def synchronize(self, *_: object) -> None:
        """Like the methods that share this one, it has nothing to do here."""

    manual_seed_all = set_rng_state = empty_cache = synchronize


@cache
def name_of(operator: Any) -> str:
    return operator.name().partition("::")[2].partition(".")[0]


@cache
def launches(operator: Any) -> bool:
    name = name_of(operator)
    return not (operator.is_view or "empty" in name or name in ("_unsafe_view", "_local_scalar_dense", "lift_fresh"))


def waits(operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Whether the host would wait for a GPU's queue, in a call that involves the device."""
    name = name_of(operator)
    if name in _INDEXING:
        return any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in arguments[1])
    if name == "_to_copy":
        crosses = "device" in options and (options["device"].type == "cpu") != arguments[0].is_cpu
        return crosses and not (arguments[0].is_cpu and options.get("non_blocking"))
    if name == "copy_":
        return arguments[0].is_cpu != arguments[1].is_cpu and not any(arguments[2:])
    return name in _READS_VALUES
