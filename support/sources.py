"""A run's data: finding it, checking it, holding some out, and loading it in the background."""

import os
import shutil
import zlib
from collections.abc import Generator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from data import Batch, BatchDataset
from support import scenes
from support.images import read_image, write_image
from support.interrupts import ignore_signals
from support.labelme import label_files
from support.labels import Labels, read_annotations
from support.layouts import find_split, require_split, soba_file
from support.scoring import category_ids

HELD_OUT = 0.15  # of the labelled images,
MOST_HELD_OUT = 200
FEWEST_TO_SPLIT = 5
HELD_OUT_NAME = "the held-out images"


class Sources(NamedTuple):
    """The labels that a run trains on and is scored on."""

    train: Labels
    val: Labels | None
    val_name: str
    fingerprint: int  # of the training file


def is_soba(options: dict[str, Any]) -> bool:
    return bool(options.get("data") and soba_file(Path(options["data"]), "train"))


def generate(task: str, count: int, size: int, seed: int, folder: Path) -> None:
    print(f"No data given: training on {count} generated scenes, written to {folder}")
    if task == "court":
        scenes.write_courts(folder, count, 20, size, seed)
    else:
        scenes.write_shadows(folder, count, 100, size, seed)


def label_paths(options: dict[str, Any], run: Path | None) -> tuple[Path, Path | None]:
    """The training labels and the validation labels. With none given, the run's scenes."""
    if options.get("data") and options.get("train"):
        raise ValueError("give either --data or --train")
    val = Path(options["val"]) if options.get("val") else None
    if options.get("train"):
        return Path(options["train"]), val
    folder = Path(options.get("data") or Path(run or "", "scenes"))
    return require_split(folder, "train"), val or find_split(folder, "val")


def read_sources(options: dict[str, Any], run: Path | None = None, quiet: bool = False) -> Sources:
    """Read and check all labels and images, before the first step."""
    train_path, val_path = label_paths(options, run)

    def read(path: Path, images: str | None) -> Labels:
        labels = read_annotations(path, images, pairs=options.get("task", "shadow") == "shadow")
        if not quiet:
            print(f"{path}: {labels.summary()}")
        if not any(record.instances for record in labels.records):
            raise ValueError(f"{path} has no {'complete pairs' if labels.pairs else 'masks'}")
        return labels

    train = read(train_path, options.get("images"))
    fingerprint = 0
    for file in label_files(train_path):
        fingerprint = zlib.crc32(file.read_bytes(), fingerprint)
    if val_path:
        val = read(val_path, options.get("val_images") or options.get("images"))
        category_ids(list(train.categories), list(train.categories.values()), val)
        check_own_images(train, val)
        return Sources(train, val, str(val_path), fingerprint)
    if options.get("holdout", True):
        return Sources(*hold_out(train, quiet), HELD_OUT_NAME, fingerprint)
    return Sources(train, None, "", fingerprint)


def check_own_images(train: Labels, val: Labels) -> None:
    """Splits often use equal file names, so the wrong folder would go unnoticed."""
    masks = {(r.path, r.frame): [i.masks for i in r.instances] for r in train.records}
    for record in val.records:
        own = [instance.masks for instance in record.instances]
        if masks.get((record.path, record.frame), own) != own:
            raise ValueError(
                f"the training and validation files give different labels to {record.path}; "
                "if the validation images are in another folder, name it with --val-images"
            )


def hold_out(labels: Labels, quiet: bool) -> tuple[Labels, Labels | None]:
    """Split off some labelled images: the same ones for every seed, so that runs compare."""
    labelled = [i for i, record in enumerate(labels.records) if record.instances]
    if len(labelled) < FEWEST_TO_SPLIT:
        print(f"No --val, and only {len(labelled)} labelled images: training on all, with no score")
        return labels, None
    count = min(round(HELD_OUT * len(labelled)), MOST_HELD_OUT)
    chosen = set(np.random.default_rng(0).permutation(labelled)[:count].tolist())
    if not quiet:
        print(f"No --val: holding out {count} images to score on; --no-holdout trains on all")
    train = [record for i, record in enumerate(labels.records) if i not in chosen]
    val = [record for i, record in enumerate(labels.records) if i in chosen]
    return replace(labels, records=train), replace(labels, records=val)


def unpack_frames(labels: Labels, folder: Path) -> None:
    """Turn a video's labelled frames into files: training reads them in random order."""
    for i, record in enumerate(labels.records):
        if record.frame is not None:
            write_image(folder / f"{i}.jpg", read_image(record.path, record.frame))
            labels.records[i] = replace(record, path=folder / f"{i}.jpg", frame=None)


@dataclass
class ErrorsAsValues(torch.utils.data.Dataset):
    """DataLoader would wrap a worker's one-line error in that worker's traceback."""

    batches: BatchDataset

    def __getitem__(self, step: int) -> list[Batch] | ValueError:
        try:
            return self.batches[step]
        except ValueError as error:
            return error


def default_workers(batches: BatchDataset, device: torch.device) -> int:
    """As many as the cores and the shared memory allow. A container may have only 64 MB of it."""
    if device.type == "cpu":
        return 0  # they would take cores from the network
    workers = min(8, (os.cpu_count() or 1) // batches.processes)
    if os.path.isdir("/dev/shm"):
        batch_bytes = sum(chunk.images.nbytes + chunk.masks.nbytes for chunk in batches[0])
        worker_bytes = 8 * batch_bytes * batches.processes  # two batches ahead, of varying size
        workers = min(workers, shutil.disk_usage("/dev/shm").free // worker_bytes)
    return workers


def load(
    batches: BatchDataset, steps: range, device: torch.device, workers: int | None = None
) -> Generator[list[Batch], None, None]:
    """The batches of these steps."""
    loader = DataLoader(
        ErrorsAsValues(batches),
        batch_size=None,
        sampler=steps,
        num_workers=default_workers(batches, device) if workers is None else workers,
        pin_memory=device.type == "cuda",
        worker_init_fn=ignore_signals,
    )
    for chunks in loader:
        if isinstance(chunks, ValueError):
            raise chunks
        yield chunks
