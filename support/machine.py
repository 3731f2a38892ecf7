"""The device, the precision and the processes that a command runs on."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, its default arguments would keep the group alive
from torch import Tensor

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def pick_device(name: str = "auto") -> torch.device:
    """'auto' is CUDA, else Apple's MPS, else the CPU. Under torchrun, the process's own GPU."""
    if name == "auto":
        name = "mps" if torch.backends.mps.is_available() else "cpu"
        name = "cuda" if torch.cuda.is_available() else name
    if name == "cuda" and dist.is_torchelastic_launched():
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        device = torch.device(name)
        torch.ones(1, device=device).add(1).item()  # fails on a card that the wheel lacks
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use device {name!r}: {str(error).splitlines()[0]}") from error
    return device


def current(device: torch.device) -> torch.cuda.device:
    """A context in which graphs, streams and synchronisation mean this GPU."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def pick_dtype(precision: str, device: torch.device, training: bool = False) -> torch.dtype:
    """'auto' is 16 bits where the hardware computes them natively."""
    if precision in PRECISIONS:
        return PRECISIONS[precision]
    if precision != "auto":
        raise ValueError(f"precision must be auto, {', '.join(PRECISIONS)}, not {precision!r}")
    if device.type == "cuda":  # gradients need bf16's range; prediction prefers fp16's digits
        native_bf16 = torch.cuda.get_device_capability(device)[0] >= 8
        return torch.bfloat16 if training and native_bf16 else torch.float16
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return torch.float32


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and faulting it in again is slow."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(-4, 0)  # M_MMAP_MAX
        libc.mallopt(-1, -1)  # M_TRIM_THRESHOLD: never


# Several processes


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the other processes of a torchrun, if there are any.

    Drop any DistributedDataParallel before the end. gloo's threads run until nothing holds the
    group, and one that is still freeing a tensor as Python exits aborts the process.
    """
    if not dist.is_torchelastic_launched() or dist.is_initialized():
        yield
        return
    patience = timedelta(hours=6)  # the others wait while the first generates scenes
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=patience)
    yield
    gc.collect()
    dist.destroy_process_group()


def world() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def summed(value: Tensor, device: torch.device) -> Tensor:
    """Over all processes."""
    if dist.is_initialized():
        value = value.to(device)
        dist.all_reduce(value)
    return value


def gathered(value: Any) -> list[Any]:
    """Every process's value, in the order of their ranks."""
    values = [value] * world()[1]
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values
