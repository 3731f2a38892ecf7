"""From the options that were given to an open run: its folder, settings, data and checkpoint."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from fis import Config, Weights, read_checkpoint
from support import run_folder, sources
from support.machine import gathered, world
from support.settings import Settings
from support.sources import Sources

Recipe = Callable[[dict[str, Any], int], Settings]  # from the options and the number of images


class OpenRun(NamedTuple):
    folder: Path
    settings: Settings
    sources: Sources
    checkpoint: tuple[Config, Weights, dict[str, Any] | None] | None  # if it resumes


@contextmanager
def open_run(
    out: str | Path | None, given: dict[str, Any], resume: bool, recipe: Recipe
) -> Iterator[OpenRun]:
    """Labels are checked before a folder is made, and the folder is locked while the run lasts."""
    leads = world()[0] == 0
    folder = Path(out) if out else run_folder.latest_run(given) if resume else None
    resuming = bool(resume and folder and run_folder.in_the_way(folder))
    if folder and resuming:
        settings = run_folder.resumed_settings(folder, given)
        given = asdict(settings)
    elif folder and resume and not given and run_folder.was_begun(folder):
        given = asdict(run_folder.stored_settings(folder))  # it was killed before its first save
    generated = not (given.get("data") or given.get("train"))
    if generated and any(given.get(name) for name in ("val", "images", "val_images")):
        raise ValueError("--val and --images need --train or --data")
    labelled = None if generated else sources.read_sources(given)
    if not resuming:
        settings = recipe(given, len(labelled.train.records) if labelled else 0)
    gathered(None)  # all processes have looked at the folder before the first one changes it

    with ExitStack() as stack:
        if leads:
            folder = stack.enter_context(run_folder.claim(folder, settings, resuming))
        if leads and folder and generated and not resuming:
            size = settings.size or 384
            sources.generate(settings.task, settings.scenes, size, settings.seed, folder / "scenes")
        folder = Path(gathered(folder)[0])
        labelled = labelled or sources.read_sources(given, folder)

        checkpoint = read_saved(folder, labelled) if resuming else None
        if leads and resuming and settings != run_folder.stored_settings(folder):
            run_folder.write_settings(folder, settings)  # the data has moved
        sources.unpack_frames(labelled.train, Path(stack.enter_context(TemporaryDirectory())))
        yield OpenRun(folder, settings, labelled, checkpoint)


def read_saved(folder: Path, labelled: Sources) -> tuple[Config, Weights, dict[str, Any]]:
    last = folder / "last.pt"
    config, weights, saved = read_checkpoint(last)
    advice = f"start a new run with --init {last}"
    if not saved:
        raise ValueError(f"{last} holds no training state; {advice}")
    if saved["log"]["fingerprint"] != labelled.fingerprint:
        raise ValueError(f"cannot resume {folder}: its training labels have changed; {advice}")
    return config, weights, saved
