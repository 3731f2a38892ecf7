"""A run's folder: claiming it, its settings, its table of metrics and its pictures."""

import csv
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import count, filterfalse, takewhile
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

import roi
from data import Batch, Record, naming, read_image, read_json
from draw import captions, overlay, sheet, write_image
from inference import Patch, Predictor
from recipe import Settings, resolve
from trainer import TERMS

Row = dict[str, float | None]


@dataclass
class Log:
    """A run's history. It is stored in last.pt, so that it always agrees with the weights."""

    fingerprint: int  # of the training file
    rows: list[Row] = field(default_factory=list)  # of metrics.csv
    terms: list[list[float]] = field(default_factory=list)  # the losses of each step since the last row

    def add_row(self, epoch: int, step: int, skipped: int, figures: Row) -> None:
        means = torch.tensor(self.terms).view(-1, len(TERMS)).mean(0).tolist()
        losses = {"loss": sum(means)} | {f"loss_{name}": mean for name, mean in zip(TERMS, means)}
        self.rows.append({"epoch": epoch, "step": step, "skipped": skipped, **losses, **figures})
        self.terms.clear()


def holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("settings.json", "last.pt", "best.pt"))


def claim(out: Path | None, given: dict[str, Any], resume: bool) -> tuple[Path, Settings]:
    """The folder and the settings of the run to resume, or of a new one, which takes its folder at once."""
    asked = Settings(**given)
    name = asked.variant if asked.task == "shadow" else f"{asked.task}-{asked.variant}"

    def numbered() -> Iterable[Path]:
        return [out] if out else (Path("runs", name if n == 1 else f"{name}-{n}") for n in count(1))

    if resume and (earlier := list(takewhile(holds_run, numbered()))):
        return earlier[-1], stored_settings(earlier[-1], given)
    settings = resolve(given)
    for folder in filterfalse(holds_run, numbered()):
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError), (folder / "settings.json").open("x") as file:  # another run may be starting
            json.dump(asdict(settings), file, indent=1)
            return folder, settings
    raise ValueError(f"{out} already holds a run: continue it with --resume, or choose another --out")


def stored_settings(folder: Path, given: dict[str, Any]) -> Settings:
    with naming(str(folder / "settings.json")):
        settings = Settings(**read_json(folder / "settings.json"))
    stored = asdict(settings)
    if differ := [f"--{k.replace('_', '-')} was {stored[k]}, not {v}" for k, v in given.items() if v != stored[k]]:
        raise ValueError(f"cannot resume {folder} with other settings: {'; '.join(differ)}")
    return settings


def release(folder: Path) -> None:
    """Free the folder of a run that failed before it had anything to lose, for the corrected command."""
    if not any(folder.glob("*.pt")):
        (folder / "settings.json").unlink(missing_ok=True)


def write_metrics(folder: Path, rows: list[Row]) -> None:
    """metrics.csv, and its plot."""
    with (folder / "metrics.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[-1]))
        writer.writeheader()
        writer.writerows({k: v and round(v, 6) for k, v in row.items()} for row in rows)

    figure = Figure((10, 4), layout="constrained")
    panels = {
        "loss": [name for name in rows[-1] if name.startswith("loss")],
        "validation AP": [name for name in rows[-1] if name.endswith("_segm") and name.split("_")[0].isalpha()],
    }
    for i, (title, names) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(1, 2, i, title=title, xlabel="step")
        for name in names:
            axes.plot([row["step"] or 0 for row in rows], [row[name] or 0 for row in rows], ".-", label=name)
        if names:
            axes.legend()
    figure.savefig(folder / "curves.png")


def write_samples(folder: Path, batches: list[Batch]) -> None:
    """What the network is trained on."""
    pictures = [
        overlay(image.permute(1, 2, 0).numpy(), ([Patch.of(mask) for mask in own] for own in masks.numpy()))
        for batch in batches
        for image, masks in zip(batch.images, batch.masks.split(batch.counts))
    ]
    write_image(folder / "samples.jpg", sheet(pictures[:12]))


def write_predictions(folder: Path, predictor: Predictor, records: list[Record]) -> None:
    pictures = []
    for record in records[:4]:
        rgb = read_image(record.path, record.frame)
        found = roi.detect(predictor, rgb).distinct()
        pictures.append(overlay(rgb, found.patches(), captions(found, predictor.config)))
    write_image(folder / "predictions.jpg", sheet(pictures))
