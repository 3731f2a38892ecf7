"""What a run keeps and shows as it goes: checkpoints, scores, curves and pictures."""

import csv
import shlex
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from tqdm import tqdm

from data import Batch
from fis import FIS
from inference import Predictor
from metrics import Figures
from support import draw
from support.images import write_image
from support.machine import world
from support.masks import Patch
from support.scoring import headline, predict_record, score_model, table
from support.sources import HELD_OUT_NAME, Sources

ESTIMATE_AFTER = 5, 20  # the steps between these two give the expected time


class Run:
    """A run's history. It is stored in last.pt, so that it always agrees with the weights.

    Of several processes all score, and the first alone writes.
    """

    def __init__(self, folder: Path, sources: Sources, saved: dict | None, **machine: Any) -> None:
        self.folder = folder
        self.sources = sources
        self.machine = machine  # for the Predictor
        self.writes = world()[0] == 0
        log = saved["log"] if saved else {}
        self.rows: list[Figures] = log.get("rows", [])  # of metrics.csv
        # The losses of each step since the last row. Format 1 kept lists of other terms.
        self.losses: list[dict[str, float]] = [
            step if isinstance(step, dict) else {"loss": sum(step)} for step in log.get("terms", [])
        ]
        self.times: list[float] = []  # of the first steps

    def progress(self, step: int, steps: int) -> tqdm:
        pause = 1 if sys.stderr.isatty() else 30
        return tqdm(
            initial=step, total=steps, disable=not self.writes, mininterval=pause, smoothing=0.05
        )

    def note_step(self, terms: dict[str, float] | None, bar: tqdm) -> None:
        """Count a step. `terms` is None if it was skipped."""
        if terms:
            named = {f"loss_{name}": value for name, value in terms.items()}
            self.losses.append({"loss": sum(terms.values())} | named)
            bar.set_postfix(loss=f"{sum(terms.values()):.2f}", refresh=False)
        bar.update()
        first, last = ESTIMATE_AFTER
        if len(self.times) < last:
            self.times.append(time.monotonic())
            if len(self.times) == last and self.writes:
                pace = (self.times[-1] - self.times[first - 1]) / (last - first)
                minutes = pace * (bar.total - bar.n) / 60
                bar.write(f"Expected time: about {max(minutes, 1):.0f} min, at {pace:.2f} s a step")

    def evaluate(self, model: FIS, **counters: int) -> None:
        """Add a row: the counters, the mean losses since the last row, and the scores."""
        values = defaultdict(list)
        for step in self.losses:
            for name, value in step.items():
                values[name].append(value)
        self.losses.clear()
        row: Figures = {**counters, **{name: fmean(each) for name, each in values.items()}}
        if self.sources.val:
            row |= score_model(Predictor(model, threshold=0, **self.machine), self.sources.val)
            measure = "SOAP" if self.sources.val.pairs else "mask AP"
            tqdm.write(f"step {counters['step']}: {measure} {headline(row):.1f}")
        self.rows.append(row)

    def save(self, model: FIS, state: dict[str, Any]) -> None:
        """Write last.pt, which comes before all else."""
        log = {"fingerprint": self.sources.fingerprint, "rows": self.rows, "terms": self.losses}
        if self.writes:
            model.save(self.folder / "last.pt", state | {"log": log})

    def publish(self, model: FIS) -> None:
        """Write what goes with the last row, which is this model's."""
        if not self.writes:
            return
        if headline(self.rows[-1]) == max(map(headline, self.rows)):
            model.save(self.folder / "best.pt")
        with optional(self.folder / "metrics.csv") as path:
            write_metrics(path, self.rows)
        with optional(self.folder / "curves.png") as path:
            write_curves(path, self.rows)
        with optional(self.folder / "predictions.jpg") as path:
            predictor = Predictor(model, **self.machine)
            predictor.should_warn = False
            records = (self.sources.val or self.sources.train).records[:4]
            pictures = [predict_record(predictor, record).overlay() for record in records]
            write_image(path, draw.sheet(pictures))

    def begin(self, batches: list[Batch]) -> None:
        """Write what the network is trained on, and which images it is kept from."""
        if not self.writes:
            return
        pictures = []
        for batch in batches:
            for image, masks in zip(batch.images, batch.masks.split(batch.counts)):
                instances = [[Patch.of(mask) for mask in parts] for parts in masks.numpy()]
                pictures.append(draw.overlay(image.permute(1, 2, 0).numpy(), instances))
        write_image(self.folder / "samples.jpg", draw.sheet(pictures[:12]))
        if self.sources.val and self.sources.val_name == HELD_OUT_NAME:
            names = [f"{record.path}\n" for record in self.sources.val.records]
            (self.folder / "held-out.txt").write_text("".join(names), encoding="utf-8")

    def resume(self, model: FIS, step: int, steps: int) -> None:
        """Finish the reports if the run was stopped between last.pt and them."""
        print(f"{self.folder} is finished" if step == steps else f"Resuming at step {step}")
        picture = self.folder / "predictions.jpg"  # the last to be written
        saved_at = (self.folder / "last.pt").stat().st_mtime
        published = picture.exists() and picture.stat().st_mtime >= saved_at
        if self.rows and self.rows[-1]["step"] == step and not published:
            self.publish(model)

    def conclude(self, predict_command: str) -> None:
        last = self.folder / "last.pt"
        if self.sources.val:
            print(f"{last} on {self.sources.val_name}:\n{table(self.rows[-1])}")
        image = (self.sources.val or self.sources.train).records[0].path
        print(f"Try next: {predict_command} {shlex.join([str(image), '--weights', str(last)])}")


def require_finite(model: FIS, batch: Batch, device: torch.device) -> None:
    """Only a sound model may replace a checkpoint. Weights can be finite and still overflow."""
    with torch.no_grad():
        outputs = model.to(device)(batch.images[:1].to(device)).predictions[-1]
    model.cpu()
    if not all(tensor.isfinite().all() for tensor in (*outputs, *model.state_dict().values())):
        advice = "try a lower --lr or --clip 1"
        raise FloatingPointError(f"the model is no longer finite, and was not saved; {advice}")


@contextmanager
def optional(path: Path) -> Iterator[Path]:
    """A report that cannot be written, as when a spreadsheet has it open, must not end a run."""
    try:
        yield path
    except OSError as error:
        tqdm.write(f"cannot write {path}, and going on without: {error.strerror}", sys.stderr)


def write_metrics(path: Path, rows: list[Figures]) -> None:
    columns = list({name: None for row in rows for name in row})
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        for row in rows:
            writer.writerow({name: value and round(value, 6) for name, value in row.items()})


def write_curves(path: Path, rows: list[Figures]) -> None:
    from matplotlib.figure import Figure  # here, because it is slow to import

    panels = {
        "loss": [name for name in rows[-1] if name.startswith("loss")],
        "validation AP": ["soap_segm", "association_segm", "instance_segm"],
    }
    figure = Figure((10, 4), layout="constrained")
    for i, (title, names) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(1, 2, i, title=title, xlabel="step")
        for name in names:
            points = [(row["step"], row[name]) for row in rows if row.get(name) is not None]
            if points:
                axes.plot(*zip(*points), ".-", label=name)
                axes.legend()
    figure.savefig(path)
