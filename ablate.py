"""Rerun the papers' ablations. Options that this command does not know, such as --data or --epochs, go to train.py.

shadow: FastInstShadow's Tables 1 and 3. court: MISS's Table 1. An interrupted study continues where it stopped.
"""

import json
import os
import subprocess
import sys
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import mean, stdev
from typing import NamedTuple

import cli
from data import read_annotations, read_json
from evaluate import Figures, score_model
from fis import FIS, read_checkpoint
from inference import Predictor
from prepare import data_files
from recipe import Settings


class Row(NamedTuple):
    title: str
    run: str  # rows with one name share their training
    options: str = ""
    averaged: bool = False
    augmented: bool = False  # at test time
    whole: bool = False  # at test time, without the crop and the floor


STUDIES = {
    "shadow": [
        Row("d1, neither strategy", "neither", "--no-direction --no-box-aware"),
        Row("d1, direction learning", "direction", "--no-box-aware"),
        Row("d1, box-aware loss", "box", "--no-direction --box-aware"),
        Row("d1, both", "d1", "--box-aware"),
        Row("d3, both", "d3", "--variant d3 --box-aware"),
    ],
    "court": [
        Row("plain", "plain", "--no-crop --no-style --paste none"),
        Row("simple copy-paste", "simple", "--no-crop --no-style --paste simple"),
        Row("full pipeline, tested on whole frames", "full", whole=True),
        Row("full pipeline", "full"),
        Row("with SWA", "full", averaged=True),
        Row("with SWA and test-time augmentation", "full", averaged=True, augmented=True),
        Row("full pipeline and GridMask", "gridmask", "--gridmask"),
    ],
}
COLUMNS = {
    "shadow": [f"{name}_{kind}" for name in ("soap", "association", "instance") for kind in ("segm", "bbox")],
    "court": ["instance_segm", "instance50_segm", "instance75_segm"],
}


def train(folder: Path, options: list[str], threads: int) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, str(Path(__file__).with_name("train.py")), *options, "--out", str(folder), "--resume"]
    with Path(f"{folder}.log").open("a") as log:
        print(f"training {folder}", flush=True)
        if subprocess.call(command, stdout=log, stderr=log, env=os.environ | {"OMP_NUM_THREADS": str(threads)}):
            raise ValueError(f"training failed: see {log.name}")


def measure(folder: Path, row: Row, device: str, precision: str) -> Figures:
    """Score the run's last weights as the row asks, once."""
    path = folder / f"scores{'-swa' * row.averaged}{'-tta' * row.augmented}{'-whole' * row.whole}.json"
    if not path.exists():
        config, weights, training = read_checkpoint(folder / "last.pt")
        model = FIS(config)
        model.load_state_dict(weights if row.averaged or not training else training["unaveraged"] or weights)
        _, val, images = data_files(Settings(**read_json(folder / "settings.json")), folder)
        if val is None:
            raise ValueError("a study needs --val")
        scales = (1.0, 1.25) if row.augmented else (1.0,)
        predictor = Predictor(model, threshold=0, flip=row.augmented, scales=scales, device=device, precision=precision)
        dataset = read_annotations(val, images, pairs=config.paths == 2)
        path.write_text(json.dumps(score_model(predictor, dataset, crop=not row.whole)))
    return read_json(path)


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("study", choices=list(STUDIES))
    parser.add_argument("--seeds", type=cli.number(int, 1), default=2, help="runs of each row")
    parser.add_argument("--jobs", type=cli.number(int, 1), default=1, help="runs at a time")
    parser.add_argument("--only", nargs="+", metavar="RUN", help="a part of the study, such as: d1 d3")
    parser.add_argument("--out", type=Path, default=Path("runs/ablations"), help="default: %(default)s")
    cli.add_machine_options(parser)
    args, shared = parser.parse_known_args(argv)
    shared += ["--task", args.study, "--device", args.device, "--precision", args.precision, "--eval-every", "1000000"]
    shared += ["--compile"] * args.compile
    rows = [row for row in STUDIES[args.study] if not args.only or row.run in args.only]

    def folder(row: Row, seed: int) -> Path:
        return args.out / args.study / f"{row.run}-{seed}"

    runs = {folder(r, s): [*shared, *r.options.split(), "--seed", str(s)] for s in range(args.seeds) for r in rows}
    threads = int(os.environ.get("OMP_NUM_THREADS", max((os.cpu_count() or 1) // args.jobs, 1)))
    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(partial(train, threads=threads), runs, runs.values()))

    columns = COLUMNS[args.study]
    lines = [f"| | {' | '.join(columns)} |", "|---" * (1 + len(columns)) + "|"]
    for row in rows:
        figures = [measure(folder(row, seed), row, args.device, args.precision) for seed in range(args.seeds)]
        values = [[own[column] or 0 for own in figures] for column in columns]
        cells = [f"{mean(v):.1f}" + (f" ± {stdev(v):.1f}" if len(v) > 1 else "") for v in values]
        lines.append(f"| {row.title} | {' | '.join(cells)} |")
    print(f"Mean and standard deviation over {args.seeds} seeds:", *lines, sep="\n")


if __name__ == "__main__":
    cli.run(main)
