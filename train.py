"""Train FastInstShadow, FastInst or MISS. With no data given, it generates scenes and trains on those."""

import os
import shlex
import sys
import time
import zlib
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

import cli
import prepare
import recipe
import run_folder
from data import Batch, Batches, Dataset
from evaluate import headline, score_model, table
from fis import FIS, read_checkpoint
from inference import Predictor, pick_device
from recipe import Settings
from run_folder import Log
from trainer import Trainer

SAVE_EVERY = 300  # seconds, besides each evaluation


def checked(model: FIS, batch: Batch, device: torch.device) -> FIS:
    """The model, if it is fit to replace a checkpoint: weights can be finite and still overflow."""
    with torch.no_grad():
        outputs = model.to(device)(batch.images[:1].to(device)).predictions[-1]
    if not all(tensor.isfinite().all() for tensor in (*outputs, *model.state_dict().values())):
        raise FloatingPointError("the model is no longer finite, and was not saved; try a lower --lr or --clip 1")
    return model.cpu()


def fit(
    trainer: Trainer, batches: Batches, val: Dataset | None, log: Log, folder: Path, args: Namespace, writer: bool
) -> None:
    """The loop: update, and now and then evaluate and save. Of several processes, one is the `writer`."""
    predictor = partial(Predictor, device=str(trainer.device), precision=trainer.settings.precision)
    evaluate_every = batches.steps_per_epoch * (args.eval_every or -(-trainer.settings.epochs // 6))
    loader = prepare.make_loader(batches, range(trainer.step, trainer.steps), trainer.device, args.workers)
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
        prepare.generate_scenes(settings, folder)
    if processes > 1:
        dist.barrier()

    train_file, val_file, images = prepare.data_files(settings, folder)
    dataset, val = prepare.read_data(settings, train_file, val_file, images)
    fingerprint = zlib.crc32(train_file.read_bytes())
    log = Log(**saved["log"]) if saved else Log(fingerprint)
    if log.fingerprint != fingerprint:
        raise ValueError(f"cannot resume {folder}: {train_file} has changed; start a new run with --init {last}")
    config = prepare.configure(settings, dataset)
    batches = prepare.make_batches(settings, dataset, config)
    steps = settings.epochs * batches.steps_per_epoch

    torch.manual_seed(settings.seed)
    model = FIS(config)
    if not saved:
        prepare.initialise(model, settings)
    trainer = Trainer(model, settings, steps, device, args.compile)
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
