"""Sharing work between processes. With one process, every function here is the identity."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, TypeGuard, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_BUCKET_VALUES = 1 << 26
_LONGEST_WAIT = timedelta(hours=24)


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def barrier() -> None:
    if world_size() > 1:
        dist.barrier()


def my_share[T](items: Sequence[T]) -> list[T]:
    return list(items[rank() :: world_size()])


def from_all[T](value: T) -> list[T]:
    """Every rank's value, in rank order. Tensors inside it should be on the CPU."""
    if world_size() == 1:
        return [value]
    values = [value] * world_size()  # each is overwritten
    dist.all_gather_object(values, value)
    return values


@cache
def _patient_group() -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=_LONGEST_WAIT))


def from_first[T](compute: Callable[[], T]) -> T:
    """The first rank computes, and all get its value. It may take longer than the GPUs' own group would wait."""
    group, values = _patient_group(), list[T | None]([None])
    if rank() == 0:
        values = [compute()]
    dist.broadcast_object_list(values, 0, group, torch.device("cpu"))
    return cast(T, values[0])


def join_shares[T](mine: list[T]) -> list[T]:
    """Undo `my_share`: the results of all ranks, in the original order."""
    shares = from_all(mine)
    return [shares[index % len(shares)][index // len(shares)] for index in range(sum(map(len, shares)))]


def summed(tensor: Tensor) -> Tensor:
    if world_size() > 1:
        tensor = tensor.clone()
        dist.all_reduce(tensor)
    return tensor


@torch.no_grad()
def average(tensors: Sequence[Tensor]) -> None:
    """In place, in a few large messages."""
    buckets, size = list[list[Tensor]](), _BUCKET_VALUES
    for tensor in tensors:
        if size >= _BUCKET_VALUES:
            buckets, size = [*buckets, []], 0
        buckets[-1].append(tensor)
        size += tensor.numel()
    for bucket in buckets:
        flat = torch.cat([tensor.flatten() for tensor in bucket]) / world_size()
        dist.all_reduce(flat)
        for tensor, values in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(values.view_as(tensor))


def is_sharded(model: nn.Module) -> bool:
    return bool(getattr(model, "is_distributed_loading_by_transformers", False))


def is_sharded_tensor(tensor: Tensor) -> TypeGuard[DTensor]:
    return hasattr(tensor, "full_tensor")  # unlike isinstance, this needs no slow import


def whole(tensor: Tensor) -> Tensor:
    """A sharded tensor gathered from all ranks, which must all call this; any other tensor as it is."""
    return tensor.full_tensor() if is_sharded_tensor(tensor) else tensor


def own_part(tensor: Tensor) -> Tensor:
    """The values that this rank holds, outside autograd. Writing to them changes the tensor."""
    tensor = tensor.detach()
    return tensor.to_local() if is_sharded_tensor(tensor) else tensor


@torch.no_grad()
def assign(target: Tensor, value: Tensor) -> None:
    """Copy a whole tensor into one that may be sharded."""
    value = value.to(target.device, target.dtype)
    if is_sharded_tensor(target):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(value)
