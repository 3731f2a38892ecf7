"""How the benchmark measures time and memory."""

import io
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from statistics import median
from typing import Any

import numpy as np
import torch

# A child inherits its parent's peak memory, so a small process starts the one that is measured.
WATCHER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""

Work = Callable[[], Any]


def once(work: Work) -> float:
    """In milliseconds, until the device has finished."""
    start = time.perf_counter()
    with redirect_stdout(io.StringIO()):
        work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start)


def in_turns(works: Mapping[str, Work], runs: int = 5, warm_up: int = 1) -> dict[str, float]:
    """Each one's median in milliseconds. They take turns, so a machine's drift hits all alike."""
    rounds = [[once(work) for work in works.values()] for _ in range(warm_up + runs)]
    return dict(zip(works, map(median, zip(*rounds[warm_up:]))))


def timed(work: Work, runs: int = 5, warm_up: int = 1) -> float:
    """The median, in milliseconds."""
    return in_turns({"alone": work}, runs, warm_up)["alone"]


def process_cost(line: list[Any]) -> tuple[float, float]:
    """The seconds and the peak MiB of a command in a new process."""
    watched = [sys.executable, "-c", WATCHER, *map(str, line)]
    start = time.perf_counter()
    printed = subprocess.run(watched, check=True, capture_output=True).stdout
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return time.perf_counter() - start, int(printed.split()[-1]) / unit


def tensor_memory(work: Work, device: torch.device) -> float:
    """The most that the work's tensors take at once, without the weights, in MiB."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]  # type: ignore[union-attr]
    events.sort(key=lambda event: event.start_ns())
    return np.cumsum([event.nbytes() for event in events]).max() / 2**20
