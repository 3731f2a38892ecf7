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
from evaluate import category_ids, ground_truth, predict_dataset, table
from fis import FIS, VARIANTS, Config, read_checkpoint
from inference import Predictor, pick_device
from metrics import score
from miss import grid_mask
from recipe import Settings
from trainer import TERMS, Trainer

IMAGENET = "timm/resnet50d.ra2_in1k"
SAVE_EVERY = 300  # seconds, besides each evaluation


def data_files(settings: Settings, folder: Path, generate: bool) -> tuple[Path, Path | None, Path | None]:
    """The training file, the validation file and the images."""
    if settings.train:
        val, images = (Path(path) if path else None for path in (settings.val, settings.images))
        return Path(settings.train), val, images
    if settings.data:
        return find_soba(Path(settings.data))
    scenes, court = folder / "scenes", settings.task == "court"
    print(f"No data given: training on {settings.scenes} generated scenes, written to {scenes}")
    if generate:
        write = synthetic.write_courts if court else synthetic.write_shadows
        write(scenes, settings.scenes, 20 if court else 100, settings.size or 384, settings.seed)
    if dist.is_initialized():
        dist.barrier()
    return (scenes / "train.json", scenes / "val.json", scenes / "images") if court else find_soba(scenes)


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
                f"cannot load the backbone '{settings.backbone}' ({type(error).__name__}: {str(error).partition(chr(10))[0]}). "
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


def make_batches(settings: Settings, dataset: Dataset, config: Config, rank: int = 0, processes: int = 1) -> Batches:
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


def train(args: Namespace, device: torch.device, rank: int, processes: int) -> None:
    given = {f.name: value for f in fields(Settings) if (value := getattr(args, f.name)) is not None}
    folder, settings = run_folder.choose(args.out, given, args.resume)
    last = folder / "last.pt"
    _, weights, saved = read_checkpoint(last) if last.exists() else (None, {}, None)
    if last.exists() and not saved:
        raise ValueError(f"{last} holds no training state; start a new run from it with --init")
    if processes > 1:
        dist.barrier()  # every process has chosen the folder before one writes to it

    train_file, val_file, images = data_files(settings, folder, generate=rank == 0 and not saved)
    dataset = read_annotations(train_file, images, pairs=settings.task == "shadow")
    print(f"{train_file}: {dataset.summary()}")
    if not any(record.instances for record in dataset.records):
        raise ValueError(f"{train_file} has no {'complete pairs' if dataset.pairs else 'masks'} to train on")
    config, val = configure(settings, dataset), None
    if val_file:
        val = read_annotations(val_file, images, pairs=dataset.pairs)
        print(f"{val_file}: {val.summary()}")
        category_ids(config, val)  # fail now, not at the first evaluation
    batches = make_batches(settings, dataset, config, rank, processes)
    steps = settings.epochs * batches.steps_per_epoch

    torch.manual_seed(settings.seed)
    model = FIS(config)
    if not saved:
        initialise(model, settings)
    trainer = Trainer(model, settings, steps, device, args.precision, args.compile)
    fingerprint = zlib.crc32(train_file.read_bytes())
    log = {"settings": asdict(settings), "data": fingerprint, "rows": [], "terms": []}
    if saved:
        if saved["log"]["data"] != fingerprint:
            raise ValueError(f"cannot resume {folder}: {train_file} has changed; start a new run with --init {last}")
        trainer.restore(weights, saved)
        log = saved["log"]
        print(f"{folder} is finished" if trainer.step == steps else f"Resuming {folder} at step {trainer.step}")
    elif rank == 0:
        run_folder.write_settings(folder, settings)
        run_folder.write_samples(folder, [part for step in range(3) for part in batches[step]])
        print(f"Training {settings.variant} on {device} for {steps} steps, into {folder}")

    predictor = partial(Predictor, device=str(device), precision=args.precision)
    headline = "soap_segm" if dataset.pairs else "instance_segm"
    evaluate_every = batches.steps_per_epoch * (args.eval_every or -(-settings.epochs // 10))
    loader = make_loader(batches, range(trainer.step, steps), device, args.workers)
    bar = tqdm(
        loader, total=steps, initial=trainer.step, disable=rank > 0, mininterval=1 if sys.stderr.isatty() else 30
    )
    saved_at = time.monotonic()
    for parts in bar:
        if isinstance(parts, ValueError):
            raise parts
        if (terms := trainer.update(parts)) is not None:
            log["terms"].append(terms.tolist())
            bar.set_postfix(loss=f"{terms.sum():.2f}", skipped=trainer.skipped, refresh=False)
        evaluating = trainer.step % evaluate_every == 0 or trainer.step == steps
        if not evaluating and (rank or time.monotonic() - saved_at < args.save_every):
            continue
        result = checked(trainer.result(), parts[0], device)
        if evaluating:
            means = torch.tensor(log["terms"]).view(-1, len(TERMS)).mean(0).tolist()
            row = {"epoch": trainer.step // batches.steps_per_epoch, "step": trainer.step, "skipped": trainer.skipped}
            row |= {"loss": sum(means)} | {f"loss_{name}": mean for name, mean in zip(TERMS, means)}
            if val:
                row |= score(ground_truth(val), predict_dataset(predictor(result, threshold=0), val))
                bar.write(f"epoch {row['epoch']}: loss {row['loss']:.2f}, {headline} {row.get(headline) or 0:.1f}")
            best = all((row.get(headline) or 0) >= (earlier.get(headline) or 0) for earlier in log["rows"])
            log["rows"], log["terms"] = [*log["rows"], row], []
            if rank == 0:
                run_folder.write_metrics(folder, log["rows"])
                if best:
                    result.save(folder / "best.pt")
                if trainer.step == steps:
                    run_folder.write_predictions(folder, predictor(result), val or dataset)
        if rank == 0:
            result.save(last, trainer.state() | {"log": log})  # last, so that a resumed run redoes what is missing
        saved_at = time.monotonic()

    if val:
        print(f"{last} on {val_file}:\n{table(log['rows'][-1])}")
    command = "fis predict" if Path(sys.argv[0]).parent.name == "fastinstshadow" else "python predict.py"
    example = (val or dataset).records[0].path
    print(f"Try next: {command} {shlex.join([str(example), '--weights', str(last)])}")


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__, epilog="docs/training.md lists each task's defaults.")
    recipe.add_options(parser)
    parser.add_argument("--out", type=Path, help="the run's folder (default: a new one under runs/)")
    parser.add_argument("--resume", action="store_true", help="continue the run in --out, or else the latest")
    parser.add_argument("--eval-every", type=cli.number(int, 1), help="epochs (default: a tenth of the run)")
    parser.add_argument("--save-every", type=cli.number(float, 0), default=SAVE_EVERY, help="seconds")
    parser.add_argument("--workers", type=cli.number(int, 0), help="loader processes (default: 8 on a GPU, else 0)")
    cli.add_machine_options(parser)
    args = parser.parse_args(argv)

    device = pick_device(args.device)
    if not dist.is_torchelastic_launched():
        train(args, device, 0, 1)
        return
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    with open(os.devnull, "w") as silence, redirect_stdout(silence if dist.get_rank() else sys.stdout):
        train(args, device, dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()


if __name__ == "__main__":
    cli.run(main)
