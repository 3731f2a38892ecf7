"""A run's folder: choosing it, keeping other processes out, and tidying up after a false start."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from support.reading import located, read_json
from support.settings import LOCATIONS, Settings, flag

RUNS = Path("runs")
LOCK = ".lock"
RESULTS = "last.pt", "best.pt", "metrics.csv", "curves.png", "predictions.jpg"
BEGINNINGS = "settings.json", "samples.jpg", "held-out.txt", "scenes"  # all can be made again


def stored_settings(folder: Path) -> Settings:
    content = read_json(folder / "settings.json")
    with located(folder / "settings.json"):
        return Settings(**content)


def was_begun(folder: Path) -> bool:
    """Whether the folder has a settings.json, and it is one of ours."""
    with suppress(OSError, ValueError):
        stored_settings(folder)
        return True
    return False


def in_the_way(folder: Path) -> list[str]:
    """The files that a new run in this folder would replace, and that could not be made again."""
    names = RESULTS if was_begun(folder) else RESULTS + BEGINNINGS
    return [name for name in names if (folder / name).exists()]


def latest_run(given: dict[str, Any]) -> Path | None:
    """The run under runs/ that was written last, of those with the variant and task asked for."""
    folders = []
    for file in RUNS.glob("*/settings.json"):
        with suppress(ValueError):
            stored = asdict(stored_settings(file.parent))
            if all(stored[name] == given.get(name, stored[name]) for name in ("variant", "task")):
                folders.append(file.parent)

    def last_written(folder: Path) -> tuple[bool, float]:
        saved = (folder / "last.pt").exists() or (folder / "best.pt").exists()
        return saved, max(path.stat().st_mtime for path in folder.iterdir() if path.name != LOCK)

    return max(folders, key=last_written, default=None)


def resumed_settings(folder: Path, given: dict[str, Any]) -> Settings:
    """The run's own settings. Files may have moved; anything else must be as it was."""
    if not (folder / "last.pt").exists():
        best = f", such as --init {folder / 'best.pt'}" if (folder / "best.pt").exists() else ""
        raise ValueError(f"cannot resume {folder}, which has no last.pt; start a new run{best}")
    settings = stored_settings(folder)
    stored = asdict(settings)
    changed = {name: value for name, value in given.items() if value != stored[name]}
    moved = {
        name: value
        for name, value in changed.items()
        if name in LOCATIONS and (name.endswith("images") or Path(stored[name] or "").is_absolute())
    }
    differences = [
        f"{flag(name)} was {stored[name]}, not {value}"
        for name, value in changed.items()
        if name not in moved
    ]
    if differences:
        raise ValueError(f"cannot resume {folder} with other settings: {'; '.join(differences)}")
    return replace(settings, **moved)


def write_settings(folder: Path, settings: Settings) -> None:
    partial = folder / "settings.json.partial"
    partial.write_text(json.dumps(asdict(settings), indent=1))
    partial.replace(folder / "settings.json")


@contextmanager
def locked(folder: Path) -> Iterator[Path]:
    """Keep other processes out. If the run fails with nothing to lose, leave nothing behind."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise BlockingIOError(f"another process is training in {folder}") from None
    false_start = False
    try:
        yield folder
    except BaseException:
        false_start = not in_the_way(folder)
        if false_start:
            shutil.rmtree(folder / "scenes", ignore_errors=True)
            for name in BEGINNINGS:
                (folder / name).unlink(missing_ok=True)
        raise
    finally:
        lock.release()
        if false_start:
            with suppress(OSError):
                (folder / LOCK).unlink(missing_ok=True)
                for path in created:
                    path.rmdir()


@contextmanager
def claim(out: Path | None, settings: Settings, resuming: bool) -> Iterator[Path]:
    """Take `out`, or the first free one of runs/NAME, runs/NAME-2 and so on."""
    name = settings.variant if settings.task == "shadow" else f"{settings.task}-{settings.variant}"
    numbered = (RUNS / (name if n == 1 else f"{name}-{n}") for n in count(1))
    with ExitStack() as stack:
        for folder in [out] if out else numbered:
            taken = [] if resuming else in_the_way(folder)
            if taken and out:
                raise ValueError(
                    f"{out} already holds a run, or a file named {taken[0]}: "
                    "continue it with --resume, or choose another --out"
                )
            if taken:
                continue
            try:
                stack.enter_context(locked(folder))
                break
            except BlockingIOError:
                if out:
                    raise
        if not resuming:
            write_settings(folder, settings)
        yield folder
