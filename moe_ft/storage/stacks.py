"""Frozen expert matrices in few bits or on disk, expanded only while they are used."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor, nn

from moe_ft.errors import UserError

NF4_BLOCK = 64
BYTES_PER_WEIGHT = {"int8": 1.0, "nf4": 0.5 + 4 / NF4_BLOCK, "fp8": 1.0, "mxfp4": 0.5 + 1 / 32}
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _bitsandbytes() -> ModuleType:
    try:
        import bitsandbytes.functional
    except ImportError as error:
        raise UserError("--quantize needs bitsandbytes. Install moe_ft with its `quantize` extra.") from error
    return bitsandbytes.functional


def _expand_int8(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return codes.to(dtype).mul_(scales[..., None] / 127)


def _expand_nf4(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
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


def expand_mxfp4(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Blocks of 32 four-bit floats, low half of each byte first, that share one power of two."""
    magnitudes = torch.tensor(_FP4_MAGNITUDES, dtype=dtype, device=codes.device)
    values = torch.cat([magnitudes, -magnitudes])
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], -1)
    blocks = nn.functional.embedding(codes.int(), pairs).flatten(-2)
    return blocks.mul_(torch.exp2(scales.float() - 127)[..., None]).flatten(-2)


class StoredStack(nn.Module):
    """Stands in for a stack of expert matrices that is not held as a plain tensor."""

    def __init__(self, dense: Tensor, transposed: bool) -> None:
        """`dense` is the tensor that this replaces, in the family's own orientation."""
        super().__init__()
        self.transposed, self.shape, self.sample = transposed, dense.shape, weight_sample(dense)
        self.register_buffer("marker", torch.empty(0, device=dense.device), persistent=False)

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
        super().__init__(read(), transposed)
        self.read = read

    def matrices(self, which: int | slice, dtype: torch.dtype) -> Tensor:
        matrices = self.read()[which].to(self.device, dtype)
        return matrices.mT if self.transposed else matrices


class QuantizedStack(StoredStack):
    codes: Tensor
    scales: Tensor

    def __init__(self, codes: Tensor, scales: Tensor, expand: Callable[..., Tensor], dense: Tensor, transposed: bool):
        super().__init__(dense, transposed)
        # As bytes, so that casting the model to another float type leaves the codes alone.
        self.register_buffer("codes", codes.contiguous().view(torch.uint8), persistent=False)
        self.register_buffer("scales", scales.contiguous().view(torch.uint8), persistent=False)
        self.code_dtype, self.scale_dtype = codes.dtype, scales.dtype
        self.expand = expand
        self.errors: list[float] = []  # relative error of each expert, where moe_ft did the quantising

    def matrices(self, which: int | slice, dtype: torch.dtype) -> Tensor:
        codes, scales = self.codes[which].view(self.code_dtype), self.scales[which].view(self.scale_dtype)
        _, rows, columns = self.shape
        shape = (columns, rows) if self.transposed else (rows, columns)
        values = self.expand(codes, scales, dtype)
        return values.view(shape) if isinstance(which, int) else values.view(-1, *shape)


def weight_sample(tensor: Tensor) -> Tensor:
    """A few values from across a tensor, the same whichever float type it was loaded in."""
    flat = tensor.detach().flatten()
    return flat[:: len(flat) // 1024 + 1].to("cpu", torch.bfloat16, copy=True)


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
    expand = _expand_int8 if scheme == "int8" else _expand_nf4
    stack = QuantizedStack(torch.stack(codes), torch.stack(scales), expand, dense, transposed)
    stack.errors = [
        float((stack.matrices(expert, torch.float32) - matrix).norm() / matrix.float().norm().clamp(min=1e-12))
        for expert, matrix in enumerate(matrices)
    ]
    return stack
