"""Sharing work between processes. With one process, every function here is the identity."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeGuard, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

T = TypeVar("T")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def barrier() -> None:
    if world_size() > 1:
        dist.barrier()


def my_share(items: Sequence[T]) -> list[T]:
    return list(items[rank() :: world_size()])


def from_all(value: T) -> list[T]:
    """Every rank's value, in rank order. Tensors inside it should be on the CPU."""
    if world_size() == 1:
        return [value]
    values = [value] * world_size()  # each is overwritten
    dist.all_gather_object(values, value)
    return values


def join_shares(mine: list[T]) -> list[T]:
    """Undo `my_share`: the results of all ranks, in the original order."""
    shares = from_all(mine)
    return [shares[index % len(shares)][index // len(shares)] for index in range(sum(map(len, shares)))]


def summed(tensor: Tensor) -> Tensor:
    if world_size() > 1:
        tensor = tensor.clone()
        dist.all_reduce(tensor)
    return tensor


def is_sharded(model: nn.Module) -> bool:
    return bool(getattr(model, "is_distributed_loading_by_transformers", False))


def is_sharded_tensor(tensor: Tensor) -> TypeGuard["DTensor"]:
    return hasattr(tensor, "full_tensor")  # unlike isinstance, this needs no slow import


def whole(tensor: Tensor) -> Tensor:
    """A sharded tensor gathered from all ranks, which must all call this; any other tensor as it is."""
    return tensor.full_tensor() if is_sharded_tensor(tensor) else tensor


@torch.no_grad()
def assign(target: Tensor, value: Tensor) -> None:
    """Copy a whole tensor into one that may be sharded."""
    value = value.to(target.device, target.dtype)
    if is_sharded_tensor(target):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(value)
