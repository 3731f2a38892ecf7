"""What the commands share: their options for running the network, and errors in one line."""

import ctypes
import gc
import math
import platform
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fis import FIS
from inference import DETECTIONS, PRECISIONS, Predictor


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """An argparse type for a number within a range."""

    def parse(text: str) -> Any:
        if not low <= (value := kind(text)) <= high:
            raise ArgumentTypeError(f"must be at least {low}" + (f" and at most {high}" if high < math.inf else ""))
        return value

    parse.__name__ = kind.__name__  # for argparse's message about text that is no number
    return parse


def add_machine_options(parser: ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:1, ... (default: a GPU if there is one)")
    parser.add_argument("--precision", choices=["auto", *PRECISIONS], default="auto", help="auto: 16 bits if native")
    parser.add_argument("--compile", action="store_true", help="use torch.compile: slow to start, then faster")


def add_predictor_options(parser: ArgumentParser) -> None:
    parser.add_argument("--weights", type=Path, action="append", help="a checkpoint; repeat it for an ensemble")
    parser.add_argument("--limit", type=number(int, 1), default=DETECTIONS, help="most detections in an image")
    parser.add_argument("--size", type=number(int, 32), help="short edge (default: the checkpoint's)")
    parser.add_argument("--flip", action="store_true", help="also look at the mirror image")
    parser.add_argument(
        "--scales", type=number(float, 0.1, 8), nargs="+", default=[1.0], help="sizes to look at: 1 1.25"
    )
    parser.add_argument("--no-crop", action="store_true", help="run a court model on the whole frame")
    add_machine_options(parser)


def predictor_from(args: Namespace, threshold: float) -> Predictor:
    if not args.weights:
        raise ValueError("--weights is required")
    names = "limit", "size", "flip", "scales", "device", "precision", "compile"
    return Predictor(*map(FIS.load, args.weights), threshold=threshold, **{name: getattr(args, name) for name in names})


def world() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def keep_freed_memory() -> None:
    """glibc hands every large tensor back to the kernel; faulting it in again takes a quarter of a step on a CPU."""
    if platform.libc_ver()[0] == "glibc":
        mmap_max, trim_threshold, libc = -4, -1, ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def run(main: Callable[[], int | None]) -> None:
    keep_freed_memory()
    gc.freeze()  # or each full collection, while a large file is read, walks all that the imports made
    try:
        sys.exit(main())
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    except torch.OutOfMemoryError:
        sys.exit("error: the GPU is out of memory; lower --size or, in training, raise --accumulate")
    except KeyboardInterrupt:
        sys.exit(130)
