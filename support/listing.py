"""The photos and videos that a command is pointed at."""

import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from support.images import IMAGE_SUFFIXES
from support.outputs import LEDGER, read_ledger
from support.run_folder import was_begun
from support.video import VIDEO_SUFFIXES


class Listing(NamedTuple):
    root: Path  # the folder that holds all sources
    files: list[Path]
    passed_over: Counter[str]  # the other files, by the reason


def is_output_folder(folder: Path) -> bool:
    """Whether this is a run, or predict.py's overlays or masks."""
    marks = folder.parent / "predictions.json", folder.parent / LEDGER
    predicted = folder.name in ("overlays", "masks") and any(mark.exists() for mark in marks)
    return predicted or was_begun(folder)


def walk(source: Path, passed_over: Counter[str]) -> list[Path]:
    """The media below a folder, without hidden ones and the output of our commands."""
    files = []
    written: set[Path] = set()
    for parent, children, names in os.walk(source):
        folder = Path(parent)
        written |= {folder / name for name in read_ledger(folder)}
        for child in list(children):
            if child.startswith("."):
                passed_over["hidden"] += 1
            elif (folder / child).is_symlink():
                passed_over["linked folders"] += 1
            elif is_output_folder(folder / child):
                passed_over["earlier output"] += sum(len(n) for _, _, n in os.walk(folder / child))
            else:
                continue
            children.remove(child)
        for path in (folder / name for name in names if name != LEDGER):
            if path.name.startswith("."):
                passed_over["hidden"] += 1
            elif path in written or path.match("*.court.jpg"):
                passed_over["earlier output"] += 1
            elif path.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES:
                files.append(path)
            else:
                passed_over[path.suffix.lower() or "without a suffix"] += 1
    return sorted(files)


def list_media(sources: list[Path]) -> Listing:
    """A file that is named is taken, whatever it is."""
    sources = [Path(os.path.abspath(source)) for source in sources]
    files = []
    passed_over: Counter[str] = Counter()
    for source in sources:
        if not source.exists():
            raise ValueError(f"{source} does not exist")
        files += walk(source, passed_over) if source.is_dir() else [source]
    if not files:
        raise ValueError(f"no images or videos in {', '.join(map(str, sources))}")
    root = os.path.commonpath([source if source.is_dir() else source.parent for source in sources])
    return Listing(Path(root), list(dict.fromkeys(files)), passed_over)
