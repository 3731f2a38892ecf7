"""Score a model, or result files, against an annotation file."""

import json
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

import torch.distributed as dist
from pycocotools import mask as coco
from tqdm import tqdm

import cli
import roi
from data import Dataset, fit_mask, key, naming, read_annotations, read_image, read_json, to_rle
from fis import Config
from inference import Predictor
from metrics import FILES, Entry, Results, score

Figures = dict[str, float | None]


def ground_truth(dataset: Dataset) -> Results:
    truth, ids = Results(), [1, 2] if dataset.pairs else list(dataset.categories.values())
    for record in dataset.records:
        for instance in record.instances + record.extras:
            truth.add(record.id, instance.masks, category_id=ids[instance.label], crowd=instance.crowd)
    return truth


def category_ids(config: Config, dataset: Dataset) -> Sequence[int | str | None]:
    """The file's id for each of the model's classes: by name, or by id where the two share no name."""
    by_name = [dataset.categories.get(name) for name in config.classes]
    own = {key(i): i for i in dataset.categories.values()}
    for ids in (by_name, [own.get(key(i)) for i in config.category_ids]):
        if any(i is not None for i in ids):
            return ids
    raise ValueError(f"the model knows {list(config.classes)}, and the file has {list(dataset.categories)}")


def predict_dataset(predictor: Predictor, dataset: Dataset, crop: bool = True) -> Results:
    """Under torchrun each process takes its own images, and all get the whole result."""
    rank, processes = cli.world()
    ids, rows = category_ids(predictor.config, dataset), []
    for record in tqdm(dataset.records[rank::processes], "evaluating", leave=False, disable=True if rank else None):
        found = roi.detect(predictor, read_image(record.path, record.frame), crop)
        for patches, label, own in zip(found.patches(), found.labels.tolist(), found.mask_scores.tolist()):
            if (category := ids[label]) is not None:
                rows.append((record.id, [p.rle(*record.size) for p in patches], sum(own) / len(own), own, category))
    shares = [rows] * processes
    if processes > 1:
        dist.all_gather_object(shares, rows)
    results = Results()
    for share in shares:
        for row in share:
            results.add(*row)
    return results


def score_model(predictor: Predictor, dataset: Dataset, crop: bool = True) -> Figures:
    return score(ground_truth(dataset), predict_dataset(predictor, dataset, crop))


def headline(figures: Figures) -> float:
    """The figure that models are compared by: SOAP for pairs, mask AP for single masks."""
    return figures.get("soap_segm", figures.get("instance_segm")) or 0


def read_results(path: Path, dataset: Dataset) -> list[Entry]:
    """A COCO result list, with the annotation file's spelling of ids and its size of masks."""
    records = {key(record.id): record for record in dataset.records}
    categories = {key(i): i for i in ((1, 2) if dataset.pairs else dataset.categories.values())}
    entries = []
    for number, entry in enumerate(read_json(path), start=1):
        with naming(f"{path}: result {number}"):
            if (record := records.get(key(entry["image_id"]))) is None:
                raise ValueError(f"image {entry['image_id']} is not in the annotation file")
            mask = fit_mask(to_rle(entry["segmentation"], record.size), record.size)
            entries.append(
                {
                    "image_id": record.id,
                    "category_id": categories.get(key(entry["category_id"])),
                    "segmentation": mask,
                    "bbox": [float(x) for x in entry.get("bbox") or coco.toBbox(mask)],
                    "score": float(entry["score"]),
                    "association_id": int(entry.get("association_id") or 0),
                }
            )
    return entries


def table(figures: Figures) -> str:
    """The columns of the paper's Table 1, one a row, with the size breakdown of its Table 5."""
    lines = [f"{'':18}" + "".join(f"{title:>8}" for title in ("AP", "AP50", "AP75", "small", "medium", "large"))]
    for name in ("soap", "association", "instance"):
        for kind in ("segm", "bbox"):
            if f"{name}_{kind}" in figures:
                keys = [f"{name}{at}_{kind}" for at in ("", 50, 75)]
                keys += [f"{name}_{kind}_{area}" for area in ("small", "medium", "large")]
                cells = ["-" if figures.get(k) is None else f"{figures[k]:.1f}" for k in keys]
                lines.append(f"{name + '_' + kind:18}" + "".join(f"{cell:>8}" for cell in cells))
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--annotations", type=Path, required=True, help="the ground truth, a COCO file")
    parser.add_argument("--images", type=Path, help="where its file names start (default: beside it)")
    parser.add_argument("--results", type=Path, help=f"score this folder's {' and '.join(FILES)} in place of a model")
    parser.add_argument("--out", type=Path, help="write the model's result files here, for the official scorer")
    parser.add_argument("--json", type=Path, help="write every figure here")
    cli.add_predictor_options(parser)
    args = parser.parse_args(argv)
    if bool(args.weights) == bool(args.results):
        parser.error("give either --weights or --results")

    predictor = cli.predictor_from(args, threshold=0) if args.weights else None
    pairs = predictor.config.paths == 2 if predictor else (args.results / FILES[1]).exists()
    dataset = read_annotations(args.annotations, args.images, pairs=pairs, open_images=bool(predictor or args.images))
    print(f"{args.annotations}: {dataset.summary()}")
    if predictor:
        results = predict_dataset(predictor, dataset, crop=not args.no_crop)
        if args.out:
            results.write(args.out, pairs)
    else:
        results = Results(*(read_results(args.results / name, dataset) for name in FILES[: 1 + pairs]))
    figures = score(ground_truth(dataset), results)
    print(table(figures))
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    cli.run(main)
