"""Every decision that depends on the device. The rest of the package asks here, and names no kind of device."""

import ctypes
import os
import platform
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from moe_ft import ranks

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class Profile:
    """The sizes that suit a kind of device."""

    is_gpu: bool  # has memory of its own, and runs all of a layer's experts at once
    token_budget: int
    chunk_logits: int
    attention_rows: int  # queries in a block of `blocked_attention`, over the heads that share a key
    attention_scores: int  # in such a block
    padded_rows: int  # in a batch of generation, for models that cannot be packed
    sample_answer_tokens: int
    timed_tokens: int  # enough to show the device's speed
    timed_product: int  # the side of a matrix that does
    usable_share: float  # of its memory; the operating system needs some of the host's
    runtime_bytes: float  # the interpreter and libraries, or the GPU's context and workspaces
    allocator_slack: float  # memory that is held, over memory in use
    training_share: float  # of `product_rate`; an assumption, for the plan's time


HOST = Profile(
    is_gpu=False,
    token_budget=2048,
    chunk_logits=1 << 23,
    attention_rows=256,
    attention_scores=1 << 19,
    padded_rows=64,
    sample_answer_tokens=40,
    timed_tokens=256,
    timed_product=1024,
    usable_share=0.92,
    runtime_bytes=0.75e9,
    allocator_slack=1.15,
    training_share=0.45,
)
GPU = Profile(
    is_gpu=True,
    token_budget=8192,
    chunk_logits=1 << 26,
    attention_rows=4096,
    attention_scores=1 << 26,
    padded_rows=256,
    sample_answer_tokens=256,
    timed_tokens=4096,
    timed_product=8192,
    usable_share=0.98,
    runtime_bytes=0.8e9,
    allocator_slack=1.05,
    training_share=0.35,
)
# Apple's GPU shares the host's memory, of which Metal lets a process have about three quarters.
_PROFILES = {"cpu": HOST, "mps": replace(HOST, attention_rows=4096, attention_scores=1 << 24, usable_share=0.75)}


def profile_of(device: torch.device) -> Profile:
    return _PROFILES.get(device.type, GPU)


def _backend(device: torch.device) -> Any:
    return getattr(torch, device.type, None)


def default_device() -> torch.device:
    kind = torch.accelerator.current_accelerator(check_available=True)
    if kind is None:
        return torch.device("cpu")
    if not profile_of(kind).is_gpu:
        return torch.device(kind.type, 0)
    if (local_rank := int(os.environ.get("LOCAL_RANK", 0))) > 0:  # a script may load its model before Trainer does this
        _backend(kind).set_device(local_rank % _backend(kind).device_count())
    return torch.device(kind.type, _backend(kind).current_device())


def has_gpu() -> bool:
    return profile_of(default_device()).is_gpu


def has_fast_kernels(device: torch.device) -> bool:
    """Triton's bfloat16 products, flash attention and grouped products all start with sm80."""
    capability = getattr(_backend(device), "get_device_capability", None) if profile_of(device).is_gpu else None
    version = capability and capability(device)
    return isinstance(version, tuple) and version >= (8, 0)


@cache
def has_slow_blas(device: torch.device) -> bool:
    """On AMD's CPUs with AVX-512, MKL's float32 products take two to three times as long as oneDNN's."""
    features = torch.cpu.get_capabilities()
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_affected = "AMD" in str(features.get("cpu_name")) and bool(features.get("avx512_f"))
    return device.type == "cpu" and has_both and is_affected


def default_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Emulated, it is ten to a hundred times slower than float32."""
    if profile_of(device).is_gpu:
        has_bfloat16 = _backend(device).is_bf16_supported(including_emulation=False)
    else:
        features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
        has_bfloat16 = any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
    return torch.bfloat16 if has_bfloat16 else torch.float32


def put_on(device: torch.device, values: np.ndarray | Tensor) -> Tensor:
    """Copy from the host without waiting for the device's queue."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if profile_of(device).is_gpu else tensor.to(device)


@cache
def constant(device: torch.device, values: tuple[int, ...]) -> Tensor:
    """Copied once, since each copy would stall the device, and a recording could not repeat it."""
    with torch.inference_mode(False):
        return put_on(device, torch.tensor(values))


def for_linear_algebra(tensor: Tensor) -> Tensor:
    """On a device that has float64 and factorisations, which Apple's lacks."""
    return tensor if profile_of(tensor.device).is_gpu else tensor.cpu()


def without_cudnn_attention(device: torch.device) -> AbstractContextManager[object]:
    """cuDNN builds a plan for each new shape, and nearly every pass has one."""
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(others) if profile_of(device).is_gpu else nullcontext()


def can_record(device: torch.device) -> bool:
    return has_fast_kernels(device) and hasattr(_backend(device), "CUDAGraph")


@cache
def _recording_stream(device: torch.device) -> Any:
    """Always the same, since cuBLAS keeps a workspace for each."""
    return _backend(device).Stream(device)


def record(work: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Returns a function that launches the same kernels on the same memory. `work` must not wait for the device."""
    backend = _backend(device)
    graph, stream = backend.CUDAGraph(), _recording_stream(device)
    backend.empty_cache()  # a recording has memory of its own, and cannot free any while it runs
    stream.wait_stream(backend.current_stream(device))
    with backend.stream(stream), warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        graph.capture_begin(capture_error_mode="thread_local")
        stack.callback(graph.capture_end)
        # A wait that reached the driver would leave it unable to end the recording.
        stack.callback(backend.set_sync_debug_mode, backend.get_sync_debug_mode())
        backend.set_sync_debug_mode("error")
        output = work()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


def synchronize(device: torch.device) -> None:
    _backend(device).synchronize()


def product_rate(dtype: torch.dtype, device: torch.device) -> float:
    """The best FLOP/s of a large square product."""
    size, times = profile_of(device).timed_product, []
    matrix = torch.arange(size * size, device=device).sin().to(dtype).view(size, size)  # equal values would run faster
    for _ in range(5):
        synchronize(device)
        start = time.perf_counter()
        matrix @ matrix
        synchronize(device)
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def without_autocast(like: Tensor) -> AbstractContextManager[object]:
    kind = like.device.type
    return torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else nullcontext()


def idle_gpus(device: torch.device) -> int:
    """Those that are visible, if this process is the only one."""
    is_alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
    return _backend(device).device_count() - 1 if is_alone and profile_of(device).is_gpu else 0


def total_memory(device: torch.device) -> int:
    """For one process: the least that any rank has, so that all plan alike. Every rank must call this."""
    if (profile := profile_of(device)).is_gpu:  # a desktop or another program may hold some of it
        free, total = _backend(device).mem_get_info(device)
        own = min(total, free + _backend(device).memory_reserved(device) + int(profile.runtime_bytes))
    else:
        own = psutil.virtual_memory().total // _local_processes()
    return min(ranks.from_all(own))


def free_memory(device: torch.device) -> int:
    if profile_of(device).is_gpu:
        backend = _backend(device)
        return backend.mem_get_info(device)[0] + backend.memory_reserved(device) - backend.memory_allocated(device)
    return psutil.virtual_memory().available // _local_processes()


def _local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE", "1"))


def peak_memory(device: torch.device) -> int:
    if profile_of(device).is_gpu:
        return _backend(device).max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reuse_freed_memory() -> None:
    """Call this before the first use of a GPU, when torch reads its allocator's settings."""
    if sys.platform == "linux" and "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        # Nearly every pass has new shapes, which would fragment a GPU's memory.
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    # Have glibc keep freed activations for the next step: touching fresh pages costs as much as computing them.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def prepare_process() -> None:
    """For commands, which own their process. Under a launcher this joins the other ranks, also on CPUs."""
    reuse_freed_memory()
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        from accelerate import PartialState

        if not has_gpu():
            os.environ["ACCELERATE_USE_CPU"] = "true"
        PartialState(cpu=not has_gpu())
        ranks.barrier()  # a rank that refused its flags at once would cut off those that are still joining
