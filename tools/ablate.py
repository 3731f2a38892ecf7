"""Rerun the papers' ablations, or ours. Other options, such as --data, go to train.py.

shadow: FastInstShadow's Tables 1 to 4. court: MISS's Table 1. plus: each part of our variant.
An interrupted study continues where it stopped.
"""

import os
import subprocess
from argparse import ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from statistics import mean, stdev
from typing import NamedTuple

from fis import FIS, Weights, read_checkpoint
from inference import Predictor
from metrics import Figures
from miss import uniform_soup
from support import options, run_folder
from support.labels import Labels, read_annotations
from support.launcher import python_line
from support.layouts import require_split
from support.scoring import score_model
from support.sources import read_sources


class Row(NamedTuple):
    title: str
    run: str  # rows with one name share their training
    options: str = ""
    without: str = ""  # a part of `plus`, for tools/knock_out.py
    test: str = ""  # any of: whole (no crop), swa, tta, repeats; or soup, ensemble (of the seeds)


STUDIES = {
    "shadow": [
        Row("d1", "d1", "--variant d1 --box-aware"),
        Row("d2", "d2", "--variant d2 --box-aware"),
        Row("d3, neither strategy", "neither", "--variant d3 --no-direction --no-box-aware"),
        Row("d3, direction learning", "direction", "--variant d3 --no-box-aware"),
        Row("d3, box-aware loss", "box", "--variant d3 --no-direction --box-aware"),
        Row("d3, both", "d3", "--variant d3 --box-aware"),
    ],
    "court": [
        Row("plain", "plain", "--no-crop --no-style --paste none"),
        Row("simple copy-paste", "simple", "--no-crop --no-style --paste simple"),
        Row("full pipeline, tested on whole frames", "full", "--swa", test="whole"),
        Row("full pipeline", "full", "--swa"),
        Row("with SWA", "full", "--swa", test="swa"),
        Row("with SWA and test-time augmentation", "full", "--swa", test="swa tta"),
        Row("soup of the seeds", "full", "--swa", test="soup"),
        Row("ensemble of the seeds", "full", "--swa", test="ensemble"),
        Row("with GridMask", "gridmask", "--gridmask"),
        Row("DINOv2", "dinov2", "--backbone dinov2 --backbone-lr 0.125 --size 768"),
        Row("composite backbone", "composite", "--composite"),
        Row("no pretrained weights", "scratch", "--backbone none"),
    ],
    "plus": [
        Row("plus", "plus", "--variant plus"),
        Row("without Muon", "adamw", "--variant plus --no-muon"),
        Row("without anchors and votes", "anchors", "--variant plus", without="anchors"),
        Row("without votes", "votes", "--variant plus", without="votes"),
        Row("without fine masks", "fine", "--variant plus", without="fine"),
        Row("one query an object", "one", "--variant plus", without="queries"),
        Row("class score in place of quality", "class", "--variant plus", without="quality"),
        Row("with repeats kept", "plus", "--variant plus", test="repeats"),
    ],
}
COLUMNS = {
    "shadow": [f"{n}_{k}" for n in ("soap", "association", "instance") for k in ("segm", "bbox")],
    "court": ["instance_segm", "instance50_segm", "instance75_segm"],
    "plus": ["soap_segm", "soap50_segm", "soap_bbox"],
}


def train(folder: Path, row: Row, arguments: list[str], threads: int) -> None:
    """Train in another process, whose output goes to a log beside the folder."""
    start = [*python_line("knock_out"), row.without] if row.without else python_line("train")
    command = [*start, *arguments, "--out", str(folder), "--resume"]
    folder.parent.mkdir(parents=True, exist_ok=True)
    print(f"training {folder}", flush=True)
    with Path(f"{folder}.log").open("a") as log:
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        if subprocess.call(command, stdout=log, stderr=log, env=environment):
            raise ValueError(f"training failed: see {log.name}")


def test_labels(folder: Path, split: str | None) -> Labels:
    settings = run_folder.stored_settings(folder)
    if split and settings.data:
        path = require_split(Path(settings.data), split)
        return read_annotations(path, pairs=settings.task == "shadow")
    labels = read_sources(asdict(settings), folder, quiet=True).val
    if labels is None or split:
        raise ValueError("a study needs --val, and --split needs --data")
    return labels


def measure(folders: list[Path], row: Row, args: Namespace) -> Figures:
    """Score the last weights of one run, or of several together, as the row asks."""
    test = row.test.split()
    all_weights: list[Weights] = []
    for folder in folders:
        config, weights, training = read_checkpoint(folder / "last.pt")
        unaveraged = training["unaveraged"] if training and "swa" not in test else None
        all_weights.append(unaveraged or weights)
    models = []
    for weights in [uniform_soup(all_weights)] if "soup" in test else all_weights:
        models.append(FIS(config))
        models[-1].load_state_dict(weights)
    predictor = Predictor(
        *models,
        threshold=0,
        flip="tta" in test,
        scales=[1, 1.25] if "tta" in test else [1],
        keep_repeats="repeats" in test or None,
        court="whole" not in test,
        device=args.device,
        precision=args.precision,
    )
    return score_model(predictor, test_labels(folders[0], args.split))


def cell(values: list[float]) -> str:
    return f"{mean(values):.1f}" + (f" ± {stdev(values):.1f}" if len(values) > 1 else "")


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("study", choices=list(STUDIES))
    add("--seeds", type=options.number(int, 1), default=2, help="runs of each row")
    add("--jobs", type=options.number(int, 1), default=1, help="runs at a time")
    add("--only", nargs="+", metavar="RUN", help="a part of the study, such as: d1 d3")
    add("--split", help="score on this split of --data, such as challenge")
    add("--out", type=Path, default=Path("runs/ablations"), help="default: %(default)s")
    options.add_machine_options(parser)
    args, shared = parser.parse_known_args(argv)
    shared += ["--task", "court" if args.study == "court" else "shadow", "--eval-every", "1000000"]
    shared += ["--device", args.device, "--precision", args.precision]
    shared += ["--compile"] if args.compile else []
    rows = [row for row in STUDIES[args.study] if not args.only or row.run in args.only]
    if not rows:
        parser.error(f"--only takes any of {sorted({row.run for row in STUDIES[args.study]})}")

    def folders(row: Row) -> list[Path]:
        return [args.out / args.study / f"{row.run}-{seed}" for seed in range(args.seeds)]

    cores = max((os.cpu_count() or 1) // args.jobs, 1)
    threads = int(os.environ.get("OMP_NUM_THREADS", cores))
    with ThreadPoolExecutor(args.jobs) as pool:
        jobs = []
        for row in {row.run: row for row in rows}.values():
            for seed, folder in enumerate(folders(row)):
                arguments = [*shared, *row.options.split(), "--seed", str(seed)]
                jobs.append(pool.submit(train, folder, row, arguments, threads))
        for job in jobs:
            job.result()

    columns = COLUMNS[args.study]
    print(f"Mean and standard deviation over {args.seeds} seeds:")
    print(f"| | {' | '.join(columns)} |\n" + "|---" * (1 + len(columns)) + "|")
    for row in rows:
        together = row.test in ("soup", "ensemble")
        if together and args.seeds == 1:
            continue
        if row.test == "soup" and not run_folder.stored_settings(folders(row)[0]).init:
            continue  # weights can only be averaged if the seeds began from one --init
        groups = [folders(row)] if together else [[folder] for folder in folders(row)]
        figures = [measure(group, row, args) for group in groups]
        cells = [cell([each[column] or 0 for each in figures]) for column in columns]
        print(f"| {row.title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    options.run(main)
