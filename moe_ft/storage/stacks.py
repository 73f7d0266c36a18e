"""Frozen expert matrices in few bits or on disk, expanded only while they are used."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import cast

import torch
from torch import Tensor, nn

from moe_ft.errors import UserError

NF4_BLOCK = 64
BYTES_PER_WEIGHT = {"int8": 1.0, "nf4": 0.5 + 4 / NF4_BLOCK, "fp8": 1.0, "mxfp4": 0.5 + 1 / 32}
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SAMPLED_VALUES = 1024


@dataclass(frozen=True, eq=False)
class Coding:
    """Every format here is `values[code] * scale`, so one kernel reads them all. A scale in a byte is an exponent."""

    values: tuple[float, ...]  # 256, or 16 if a byte holds two codes
    block: tuple[int, int]  # the rows and columns that share a scale
    high_half_first: bool = False


MXFP4 = Coding((*_FP4_MAGNITUDES, *(-value for value in _FP4_MAGNITUDES)), (1, 32))


@cache
def _table(coding: Coding, device: torch.device) -> Tensor:
    return torch.tensor(coding.values, dtype=torch.float32, device=device)


@cache
def byte_coding(dtype: torch.dtype, block: tuple[int, int], factor: float = 1.0) -> Coding:
    values = torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float() * factor
    return Coding(tuple(values.tolist()), block)


@cache
def nf4_coding() -> Coding:
    return Coding(tuple(_bitsandbytes().get_4bit_type("nf4", device="cpu").tolist()), (1, NF4_BLOCK), True)


def _bitsandbytes() -> ModuleType:
    try:
        import bitsandbytes.functional
    except ImportError as error:
        raise UserError("--quantize needs bitsandbytes. Install moe_ft with its `quantize` extra.") from error
    return bitsandbytes.functional


def _expand_int8(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return codes.to(dtype).mul_(scales[..., None] / 127)


def expand_nf4(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    _bitsandbytes()
    shape = (scales.numel(), NF4_BLOCK)
    return torch.ops.bitsandbytes.dequantize_4bit(
        codes.reshape(-1, 1), scales.flatten(), NF4_BLOCK, "nf4", shape, dtype
    )


def expand_fp8(codes: Tensor, scales: Tensor, dtype: torch.dtype, block: tuple[int, int]) -> Tensor:
    """One scale for each block of a matrix; blocks at the edges may be partial."""
    rows, columns = codes.shape[-2:]
    scales = scales.float().repeat_interleave(block[0], -2)[..., :rows, :]
    return (codes.float() * scales.repeat_interleave(block[1], -1)[..., :columns]).to(dtype)


@cache
def _fp4_pairs(dtype: torch.dtype, device: torch.device) -> Tensor:
    """The two values in each byte. It is kept, since each copy to a device would stall it."""
    values = torch.tensor(MXFP4.values, dtype=dtype, device=device)
    return torch.stack([values.repeat(16), values.repeat_interleave(16)], -1)


def expand_mxfp4(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Blocks of 32 four-bit floats, low half of each byte first, that share one power of two."""
    blocks = nn.functional.embedding(codes.int(), _fp4_pairs(dtype, codes.device)).flatten(-2)
    return blocks.mul_(torch.exp2(scales.float() - 127)[..., None]).flatten(-2)


class StoredStack(nn.Module):
    """Stands in for a stack of expert matrices that is not held as a plain tensor."""

    sample: Tensor  # the `weight_sample` of the tensor that this replaces

    def __init__(self, shape: torch.Size, transposed: bool, device: torch.device) -> None:
        """`shape` is that tensor's, in the family's own orientation."""
        super().__init__()
        self.transposed, self.shape = transposed, shape
        self.register_buffer("marker", torch.empty(0, device=device), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.get_buffer("marker").device

    def matrices(self, which: int | slice, dtype: torch.dtype) -> Tensor:
        """One expert or several, outputs before inputs."""
        raise NotImplementedError

    def dense(self, dtype: torch.dtype) -> Tensor:
        matrices = self.matrices(slice(None), dtype)
        return matrices.mT.contiguous() if self.transposed else matrices


class DiskStack(StoredStack):
    """Read when used. With a reader that caches one layer, a model of any size can be evaluated."""

    def __init__(self, read: Callable[[], Tensor], transposed: bool) -> None:
        dense = read()
        super().__init__(dense.shape, transposed, dense.device)
        self.read, self.sample = read, weight_sample(dense)

    def matrices(self, which: int | slice, dtype: torch.dtype) -> Tensor:
        matrices = self.read()[which].to(self.device, dtype)
        return matrices.mT if self.transposed else matrices


class QuantizedStack(StoredStack):
    codes: Tensor
    scales: Tensor

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor,
        expand: Callable[..., Tensor],
        coding: Coding | None,
        shape: torch.Size,
        transposed: bool,
    ) -> None:
        super().__init__(shape, transposed, codes.device)
        # As bytes, so that casting the model to another float type leaves them alone.
        for name, tensor in (("codes", codes), ("scales", scales)):
            self.register_buffer(name, tensor.contiguous().view(torch.uint8), persistent=False)
        self.code_dtype, self.scale_dtype = codes.dtype, scales.dtype
        self.expand, self.coding = expand, coding
        self.matrix_shape = (shape[2], shape[1]) if transposed else (shape[1], shape[2])
        self.errors: list[float] = []  # relative error of each expert, where moe_ft did the quantising

    @property
    def table(self) -> Tensor:
        return _table(self.coding, self.device)

    def matrices(self, which: int | slice, dtype: torch.dtype) -> Tensor:
        codes, scales = self.codes[which].view(self.code_dtype), self.scales[which].view(self.scale_dtype)
        values = self.expand(codes, scales, dtype)
        return values.view(self.matrix_shape) if isinstance(which, int) else values.view(-1, *self.matrix_shape)

    def coded_matrices(self) -> tuple[Tensor, Tensor]:
        """Bytes as (experts, outputs, bytes), and scales as (experts, blocks down, blocks across)."""
        assert self.coding
        count, outputs = len(self.codes), self.matrix_shape[0]
        scales = self.scales.view(self.scale_dtype).view(count, -(-outputs // self.coding.block[0]), -1)
        return self.codes.view(count, outputs, -1), scales

    def first(self, count: int) -> QuantizedStack:
        codes, scales = self.codes[:count].view(self.code_dtype), self.scales[:count].view(self.scale_dtype)
        shape = torch.Size((len(codes), *self.shape[1:]))
        return QuantizedStack(codes, scales, self.expand, self.coding, shape, self.transposed)

    def decoded_sample(self) -> Tensor:
        """The `weight_sample` of its expansion, from the few codes that it takes."""
        assert self.coding
        (codes, scales), size = self.coded_matrices(), self.shape.numel()
        experts, *place = torch.unravel_index(torch.arange(0, size, size // _SAMPLED_VALUES + 1), self.shape)
        rows, columns = reversed(place) if self.transposed else place
        if len(self.table) == 16:
            is_high = columns % 2 != self.coding.high_half_first
            picked = (codes[experts, rows, columns // 2] >> 4 * is_high) & 15
        else:
            picked = codes[experts, rows, columns]
        factors = scales[experts, rows // self.coding.block[0], columns // self.coding.block[1]].float()
        factors = torch.exp2(factors - 127) if scales.dtype == torch.uint8 else factors
        return (self.table[picked.long()] * factors).bfloat16()


def weight_sample(tensor: Tensor) -> Tensor:
    """A few values from across a tensor, the same whichever float type it was loaded in."""
    flat = tensor.detach().flatten()
    return flat[:: len(flat) // _SAMPLED_VALUES + 1].to("cpu", torch.bfloat16, copy=True)


def quantize(dense: Tensor, scheme: str, transposed: bool) -> QuantizedStack:
    functional = _bitsandbytes()
    matrices = dense.mT if transposed else dense
    if scheme == "nf4" and matrices[0].numel() % NF4_BLOCK:
        raise UserError(f"nf4 needs expert matrices whose size is a multiple of {NF4_BLOCK}. Use --quantize int8.")
    codes, scales = [], []
    for matrix in matrices:
        if scheme == "int8":
            code, scale, _ = functional.int8_vectorwise_quant(matrix.contiguous().half())
        else:
            code, state = functional.quantize_4bit(matrix.contiguous(), blocksize=NF4_BLOCK, quant_type="nf4")
            scale = state.absmax
        codes.append(code)
        scales.append(scale)
    columns = matrices.shape[2]
    if scheme == "int8":
        expand, coding = _expand_int8, cast(Coding | None, byte_coding(torch.int8, (1, columns), 1 / 127))
    else:  # nf4's blocks run on from one row into the next, unless rows are whole blocks
        expand, coding = expand_nf4, None if columns % NF4_BLOCK else nf4_coding()
    stack = QuantizedStack(torch.stack(codes), torch.stack(scales), expand, coding, dense.shape, transposed)
    stack.sample = weight_sample(dense)
    stack.errors = [
        float((stack.matrices(expert, torch.float32) - matrix).norm() / matrix.float().norm().clamp(min=1e-12))
        for expert, matrix in enumerate(matrices)
    ]
    return stack
