"""From a run's settings to what it starts with: data, config, weights and batches."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median_low

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import cli
import synthetic
from court_views import CourtViews
from data import Batch, Batches, Dataset, Record, Sample, augment, find_soba, read_annotations
from evaluate import category_ids
from fis import FIS, VARIANTS, Config, read_checkpoint
from miss import grid_mask
from recipe import Settings

IMAGENET = "timm/resnet50d.ra2_in1k"


def generate_scenes(settings: Settings, folder: Path) -> None:
    print(f"No data given: training on {settings.scenes} generated scenes, written to {folder / 'scenes'}")
    write, val = (synthetic.write_courts, 20) if settings.task == "court" else (synthetic.write_shadows, 100)
    write(folder / "scenes", settings.scenes, val, settings.size or 384, settings.seed)


def data_files(settings: Settings, folder: Path) -> tuple[Path, Path | None, Path | None]:
    """The training file, the validation file and the images."""
    if settings.train:
        val, images = (Path(path) if path else None for path in (settings.val, settings.images))
        return Path(settings.train), val, images
    scenes = folder / "scenes"
    if settings.generated and settings.task == "court":
        return scenes / "train.json", scenes / "val.json", scenes / "images"
    return find_soba(Path(settings.data or scenes))


def read_data(settings: Settings, train: Path, val: Path | None, images: Path | None) -> tuple[Dataset, Dataset | None]:
    """Check both files before the first step."""
    datasets = [read_annotations(path, images, pairs=settings.task == "shadow") for path in (train, val) if path]
    for path, dataset in zip((train, val), datasets):
        print(f"{path}: {dataset.summary()}")
        if not any(record.instances for record in dataset.records):
            raise ValueError(f"{path} has no {'complete pairs' if dataset.pairs else 'masks'}")
        category_ids(configure(settings, datasets[0]), dataset)
    return datasets[0], datasets[1] if val else None


def configure(settings: Settings, dataset: Dataset) -> Config:
    """A court model keeps its frames' own size, up to a short edge of 1280, because people are small in them."""
    short, long = (median_low(edge(record.size) for record in dataset.records) for edge in (min, max))
    size, court = settings.size or min(short, 1280), settings.task == "court"
    return Config(
        layers=VARIANTS[settings.variant],
        task=settings.task,
        classes=tuple(dataset.categories),
        category_ids=tuple(dataset.categories.values()),
        size=size,
        max_size=round(size * (long / short if court else 1333 / 800)),
        window=settings.window,
        crop=court and settings.crop,
    )


def initialise(model: FIS, settings: Settings) -> None:
    if settings.init:
        missing, unused = model.transfer(*read_checkpoint(settings.init)[:2])
        for what, names in (("start afresh", missing), ("were not loaded", unused)):
            parts = sorted({".".join(name.split(".")[:3]) for name in names})
            print(f"{settings.init}: {len(names)} tensors {what}" + (f", in {', '.join(parts)}" if parts else ""))
        if any(name.startswith("backbone") for name in missing):
            raise ValueError(f"{settings.init} has another backbone than ResNet-50-d with deformable convolutions")
    elif settings.backbone != "none":
        try:
            local = settings.backbone != "imagenet"
            weights = load_file(settings.backbone if local else hf_hub_download(IMAGENET, "model.safetensors"))
            wanted = {name: weights[name] for name in model.backbone.state_dict() if ".offset." not in name}
            model.backbone.load_state_dict(wanted, strict=False)
        except Exception as error:  # of the network, the disk or the file's format
            raise ValueError(
                f"cannot load the backbone '{settings.backbone}': {repr(error)[:200]}. "
                f"Pass --backbone FILE with model.safetensors from https://huggingface.co/{IMAGENET}, "
                "or --backbone none to start from random weights"
            ) from error


def with_grid_mask(view: Callable[..., Sample], record: Record, rng: np.random.Generator) -> Sample:
    sample = view(record, rng)
    return sample._replace(image=grid_mask(sample.image, rng)) if rng.random() < 0.5 else sample


@dataclass
class Reported(torch.utils.data.Dataset):
    """Hands a worker's error over as a value: DataLoader would wrap it in the worker's traceback."""

    batches: Batches

    def __getitem__(self, step: int) -> list[Batch] | ValueError:
        try:
            return self.batches[step]
        except ValueError as error:
            return error


def make_batches(settings: Settings, dataset: Dataset, config: Config) -> Batches:
    rank, processes = cli.world()
    if settings.batch % (processes * settings.accumulate):
        raise ValueError(f"--batch {settings.batch} must be a multiple of {processes} processes x --accumulate")
    view: Callable[..., Sample]
    if settings.task == "court":
        view = CourtViews(dataset, config, settings)
        print(view.summary())
    else:
        paste = settings.paste != "none"
        view = partial(augment, paths=config.paths, size=config.size, max_size=config.max_size, paste=paste)
    view = partial(with_grid_mask, view) if settings.gridmask else view
    records = dataset.records * settings.repeat
    return Batches(records, view, settings.batch, settings.seed, settings.accumulate, rank, processes)


def make_loader(batches: Batches, steps: range, device: torch.device, workers: int | None = None) -> DataLoader:
    if workers is None:  # on a CPU, workers would take cores from the network
        workers = 0 if device.type == "cpu" else min(8, os.cpu_count() or 1)
    return DataLoader(Reported(batches), None, sampler=steps, num_workers=workers, pin_memory=device.type == "cuda")
