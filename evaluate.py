"""Score a model, or result files, against labels."""

import json
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from inference import Predictor
from metrics import FILES, Figures, score
from support import options, result_files
from support.labels import read_annotations
from support.layouts import require_split
from support.outputs import Outputs, single_output
from support.scoring import ground_truth, predict_labelled, table

Location = str | Path


def evaluate(
    annotations: Location,
    weights: Location | Sequence[Location] | None = None,
    *,
    results: Location | None = None,
    images: Location | None = None,
    out: Location | None = None,
    overwrite: bool = False,
    **predictor_options: Any,
) -> Figures:
    """The figures of `metrics.score`, in percent; none if the file has no labels.

    annotations  the ground truth: a COCO file or a LabelMe folder
    weights      a checkpoint, or several for an ensemble; the other options go to `Predictor`
    results      in place of a model: a folder of the official scorer's files, or predictions.json
    out          a folder for the model's results, as the official scorer reads them
    """
    if bool(weights) == bool(results) or (out and results):
        raise ValueError("give either --weights, perhaps with --out, or --results")
    predictor = None
    if weights:
        checkpoints = [weights] if isinstance(weights, str | Path) else weights
        # AP ranks all detections, so no threshold applies.
        predictor = Predictor(*checkpoints, threshold=0, **predictor_options)
        pairs = predictor.config.parts == 2
    else:
        files = result_files.result_files(Path(results or ""))
        pairs = result_files.holds_pairs(files)

    labels = read_annotations(annotations, images, pairs=pairs, open_images=bool(weights or images))
    print(f"{annotations}: {labels.summary()}")
    truth = ground_truth(labels)
    if not (truth.instances or out):
        raise ValueError(f"{annotations} has no labels to score on; --out writes results for it")

    if predictor is None:
        return score(truth, result_files.read_results(files, labels))
    outputs = Outputs(Path(out or ""), [annotations, *checkpoints], overwrite)
    if out:
        outputs.check(*(Path(out, name) for name in FILES[: 1 + pairs]))
    found = predict_labelled(predictor, labels)
    if out:
        for name, text in found.files(pairs).items():
            outputs.write(Path(out, name), text.encode())
        print(f"Wrote {len(found.instances)} results to {out}")
    return score(truth, found) if truth.instances else {}


def main(argv: list[str] | None = None) -> None:
    """The command."""
    parser = ArgumentParser(description=__doc__)
    truth = parser.add_mutually_exclusive_group(required=True)
    truth.add_argument("--annotations", type=Path, help="a COCO file or a LabelMe folder")
    truth.add_argument("--data", type=Path, help="SOBA, or a COCO, CVAT or Roboflow folder")
    add = parser.add_argument
    add("--split", default="val", help="of --data: val, test or challenge (default: val)")
    add("--images", type=Path, help="where the images are (default: near the labels)")
    add("--results", type=Path, help="a folder of result files, or a predictions.json")
    add("--out", type=Path, help="write the model's result files here")
    add("--json", type=Path, help="write every figure here")
    options.add_overwrite(parser)
    options.add_predictor_options(parser)
    args = parser.parse_args(argv)

    annotations = args.annotations or require_split(args.data, args.split)
    if args.json:
        scored = result_files.result_files(args.results) if args.results else args.weights or []
        outputs = single_output(args.json, [annotations, *scored], args.overwrite)
    figures = evaluate(
        annotations,
        args.weights,
        results=args.results,
        images=args.images,
        out=args.out,
        overwrite=args.overwrite,
        **options.predictor_options(args),
    )
    if figures:
        print(table(figures))
    if args.json:
        outputs.write(args.json, json.dumps(figures, indent=1).encode())


if __name__ == "__main__":
    options.run(main)
