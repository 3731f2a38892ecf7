"""Train FastInstShadow, FastInst or MISS. With no data given, it generates scenes and trains on those."""

import os
import shlex
import sys
import time
import zlib
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from huggingface_hub import hf_hub_download
from torch.utils.data import DataLoader
from tqdm import tqdm

import cli
import recipe
import run_folder
import synthetic
from court_views import CourtViews
from data import Batch, Batches, Dataset, Record, Sample, augment, find_soba, read_annotations
from evaluate import category_ids, headline, score_model, table
from fis import FIS, VARIANTS, Config, read_checkpoint
from inference import Predictor, pick_device
from miss import grid_mask
from recipe import Settings
from run_folder import Log
from trainer import Trainer

IMAGENET = "timm/resnet50d.ra2_in1k"
SAVE_EVERY = 300  # seconds, besides each evaluation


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
            path = (
                hf_hub_download(IMAGENET, "model.safetensors") if settings.backbone == "imagenet" else settings.backbone
            )
            weights = torch.load(path, map_location="cpu", weights_only=True)
            model.backbone.load_state_dict(
                {k: weights[k] for k in model.backbone.state_dict() if ".offset." not in k}, False
            )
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


def checked(model: FIS, batch: Batch, device: torch.device) -> FIS:
    """The model, if it is fit to replace a checkpoint: weights can be finite and still overflow."""
    with torch.no_grad():
        outputs = model.to(device)(batch.images[:1].to(device)).predictions[-1]
    if not all(tensor.isfinite().all() for tensor in (*outputs, *model.state_dict().values())):
        raise FloatingPointError("the model is no longer finite, and was not saved; try a lower --lr or --clip 1")
    return model.cpu()


def read_data(settings: Settings, train: Path, val: Path | None, images: Path | None) -> tuple[Dataset, Dataset | None]:
    """Check both files before the first step."""
    datasets = [read_annotations(path, images, pairs=settings.task == "shadow") for path in (train, val) if path]
    for path, dataset in zip((train, val), datasets):
        print(f"{path}: {dataset.summary()}")
        if not any(record.instances for record in dataset.records):
            raise ValueError(f"{path} has no {'complete pairs' if dataset.pairs else 'masks'}")
        category_ids(configure(settings, datasets[0]), dataset)
    return datasets[0], datasets[1] if val else None


def fit(
    trainer: Trainer, batches: Batches, val: Dataset | None, log: Log, folder: Path, args: Namespace, writer: bool
) -> None:
    """The loop: update, and now and then evaluate and save. Of several processes, one is the `writer`."""
    predictor = partial(Predictor, device=str(trainer.device), precision=args.precision)
    evaluate_every = batches.steps_per_epoch * (args.eval_every or -(-trainer.settings.epochs // 6))
    loader = make_loader(batches, range(trainer.step, trainer.steps), trainer.device, args.workers)
    pause = 1 if sys.stderr.isatty() else 30
    bar = tqdm(loader, total=trainer.steps, initial=trainer.step, disable=not writer, mininterval=pause, smoothing=0.05)
    saved_at = time.monotonic()
    for parts in bar:
        if isinstance(parts, ValueError):
            raise parts
        if (terms := trainer.update(parts)) is not None:
            log.terms.append(terms.tolist())
            bar.set_postfix(loss=f"{terms.sum():.2f}", skipped=trainer.skipped, refresh=False)
        evaluating = trainer.step == trainer.steps or trainer.step % evaluate_every == 0
        if not (evaluating or (writer and time.monotonic() - saved_at >= args.save_every)):
            continue

        model = checked(trainer.result(), parts[0], trainer.device)
        if evaluating:
            figures = score_model(predictor(model, threshold=0), val) if val else {}
            log.add_row(trainer.step // batches.steps_per_epoch, trainer.step, trainer.skipped, figures)
            if val and writer:
                bar.write(f"step {trainer.step}: {'SOAP' if val.pairs else 'mask AP'} {headline(figures):.1f}")
        if writer and evaluating:
            run_folder.write_metrics(folder, log.rows)
            run_folder.write_predictions(folder, predictor(model), val.records if val else batches.records)
            if headline(figures) == max(map(headline, log.rows)):
                model.save(folder / "best.pt")
        if writer:  # last.pt comes last, so that a resumed run redoes whatever is missing
            model.save(folder / "last.pt", trainer.state() | {"log": asdict(log)})
        saved_at = time.monotonic()


def train(folder: Path, settings: Settings, args: Namespace, device: torch.device) -> None:
    rank, processes = cli.world()
    last = folder / "last.pt"
    _, weights, saved = read_checkpoint(last) if last.exists() else (None, {}, None)
    if last.exists() and not saved:
        raise ValueError(f"{last} holds no training state; start a new run from it with --init")
    if settings.generated and not saved and rank == 0:
        generate_scenes(settings, folder)
    if processes > 1:
        dist.barrier()

    train_file, val_file, images = data_files(settings, folder)
    dataset, val = read_data(settings, train_file, val_file, images)
    fingerprint = zlib.crc32(train_file.read_bytes())
    log = Log(**saved["log"]) if saved else Log(fingerprint)
    if log.fingerprint != fingerprint:
        raise ValueError(f"cannot resume {folder}: {train_file} has changed; start a new run with --init {last}")
    config = configure(settings, dataset)
    batches = make_batches(settings, dataset, config)
    steps = settings.epochs * batches.steps_per_epoch

    torch.manual_seed(settings.seed)
    model = FIS(config)
    if not saved:
        initialise(model, settings)
    trainer = Trainer(model, settings, steps, device, args.precision, args.compile)
    if saved:
        trainer.restore(weights, saved)
        print(f"{folder} is finished" if trainer.step == steps else f"Resuming {folder} at step {trainer.step}")
    elif rank == 0:
        run_folder.write_samples(folder, [part for step in range(3) for part in batches[step]])
        print(f"Training {settings.variant} on {device} for {steps} steps, into {folder}")
    fit(trainer, batches, val, log, folder, args, writer=rank == 0)

    if val:
        print(f"{last} on {val_file}:\n{table(log.rows[-1])}")
    example = shlex.join([str((val or dataset).records[0].path), "--weights", str(last)])
    print(f"Try next: {'fis predict' if 'fastinstshadow.launcher' in sys.modules else 'python predict.py'} {example}")


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__, epilog="docs/training.md lists each task's defaults.")
    recipe.add_options(parser)
    parser.add_argument("--out", type=Path, help="the run's folder (default: a new one under runs/)")
    parser.add_argument("--resume", action="store_true", help="continue the run in --out, or else the latest")
    parser.add_argument("--eval-every", type=cli.number(int, 1), help="epochs (default: a sixth of the run)")
    parser.add_argument("--save-every", type=cli.number(float, 0), default=SAVE_EVERY, help="seconds")
    parser.add_argument("--workers", type=cli.number(int, 0), help="loader processes (default: 8 on a GPU, else 0)")
    cli.add_machine_options(parser)
    args = parser.parse_args(argv)

    device = pick_device(args.device)
    if dist.is_torchelastic_launched():
        if device.type == "cuda":
            torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, processes = cli.world()

    given = {f.name: value for f in fields(Settings) if (value := getattr(args, f.name)) is not None}
    claimed: list[Any] = [None, None] if rank else list(run_folder.claim(args.out, given, args.resume))
    if processes > 1:
        dist.broadcast_object_list(claimed)
    folder, settings = claimed
    try:
        with redirect_stdout(None if rank else sys.stdout):
            train(folder, settings, args, device)
    except (ValueError, FloatingPointError, torch.OutOfMemoryError):
        run_folder.release(folder)
        raise
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    cli.run(main)
