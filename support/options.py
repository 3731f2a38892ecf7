"""What the commands share: their options, and errors in one line."""

import gc
import math
import sys
import warnings
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import cv2
import torch

from support.candidates import DETECTIONS
from support.interrupts import Interrupted
from support.machine import PRECISIONS, keep_freed_memory
from support.settings import Settings, flag

PREDICTOR_OPTIONS = "limit", "size", "flip", "scales", "keep_repeats", "court"
MACHINE_OPTIONS = "device", "precision", "compile"


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """An argparse type for a finite number within a range."""

    def parse(text: str) -> Any:
        value = kind(text)
        if not (math.isfinite(value) and low <= value <= high):
            most = f" and at most {high}" if high < math.inf else ""
            raise ArgumentTypeError(f"must be at least {low}{most}")
        return value

    parse.__name__ = kind.__name__  # for argparse's message about text that is no number
    return parse


def add_settings(parser: ArgumentParser) -> None:
    """An option that is not given stays None, for the recipe or the resumed run to fill in."""
    for setting in fields(Settings):
        about = setting.metadata
        how: dict[str, Any] = {"type": about["kind"], "choices": about.get("choices")}
        if about["kind"] is bool:
            how = {"action": BooleanOptionalAction}
        parser.add_argument(flag(setting.name), help=about["help"], **how)


def add_machine_options(parser: ArgumentParser, precision: bool = True) -> None:
    add = parser.add_argument
    add("--device", default="auto", help="cpu, cuda, cuda:1, mps (default: a GPU if any)")
    add("--compile", action="store_true", help="use torch.compile, for long runs at few sizes")
    if precision:
        add("--precision", choices=["auto", *PRECISIONS], default="auto", help="of the network")


def add_predictor_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--weights", type=Path, action="append", help="a checkpoint; repeat it for an ensemble")
    add("--limit", type=number(int, 1), default=DETECTIONS, help="most detections in an image")
    add("--size", type=number(int, 32, 2**14), help="short edge (default: the checkpoint's)")
    add("--flip", action="store_true", help="also look at the mirror image")
    add("--scales", type=number(float, 0.1, 8), nargs="+", default=[1.0], help="such as: 1 1.25")
    add("--keep-repeats", action="store_true", default=None, help="the default for d1 to d3")
    add("--drop-repeats", action="store_false", dest="keep_repeats", help="the default for plus")
    add("--no-crop", action="store_false", dest="court", help="a court model sees whole frames")
    add_machine_options(parser)


def add_overwrite(parser: ArgumentParser) -> None:
    text = "also replace files that are not unchanged output of these commands"
    parser.add_argument("--overwrite", action="store_true", help=text)


def predictor_options(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in PREDICTOR_OPTIONS + MACHINE_OPTIONS}


def command(name: str) -> str:
    """How this user runs a command: installed, or in a clone."""
    return f"fis {name}" if __name__.startswith("fastinstshadow") else f"python {name}.py"


def out_of_memory(error: Exception) -> bool:
    """Only a GPU's has a type of its own."""
    words = "can't allocate memory", "not enough memory", "insufficient memory", "bad_alloc"
    by_type = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return by_type or any(word in str(error).lower() for word in words)


def run(main: Callable[[], int | None]) -> None:
    """Run a command as the whole of this process."""
    keep_freed_memory()
    gc.freeze()  # or each full collection walks all that the imports made
    warnings.formatwarning = lambda message, *_: f"warning: {message}\n"  # type: ignore[assignment]
    try:
        sys.exit(main())
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        sys.exit(128 + stop.signal)
    except KeyboardInterrupt:
        sys.exit(130)
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError, cv2.error) as error:
        if "InvalidCxxCompiler" in str(error):
            sys.exit("error: --compile needs a C++ compiler; install g++, or leave the option out")
        if not out_of_memory(error):
            raise
        sys.exit("error: out of memory; lower --size or, in training, raise --accumulate")
