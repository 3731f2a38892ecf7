"""Result files to `Results`. Files that do not fit the labels are refused, not scored as 0."""

import math
from pathlib import Path

from pycocotools import mask as coco

from metrics import FILES, Entry, Results
from support.labels import Labels, Record, read_annotations
from support.masks import fit_mask, to_rle
from support.reading import id_key, located, read_json
from support.scoring import category_ids

PREDICTIONS = "predictions.json"


def result_files(path: Path) -> list[Path]:
    """The official scorer's files in a folder, or else one list, or our predictions.json."""
    if not path.is_dir() and path.name not in FILES:
        return [path]
    folder = path if path.is_dir() else path.parent
    if (folder / FILES[0]).exists():
        return [folder / name for name in FILES if (folder / name).exists()]
    if path.is_dir() and (folder / PREDICTIONS).exists():
        return [folder / PREDICTIONS]
    raise ValueError(f"{folder} has neither {FILES[0]} nor {PREDICTIONS}")


def holds_pairs(files: list[Path]) -> bool:
    """Whether these are the results of a model of pairs."""
    if len(files) == 2:
        return True
    content = read_json(files[0])
    with located(files[0]):
        if isinstance(content, dict):
            return [entry["name"] for entry in content["categories"]] == ["Object", "Shadow"]
        if any(entry.get("association_id") for entry in as_list(content)):
            raise ValueError(f"its results are linked into pairs, but {FILES[1]} is missing")
    return False


def as_list(content: object) -> list[Entry]:
    if not isinstance(content, list) or not all(isinstance(entry, dict) for entry in content):
        raise ValueError(f"expected a list of COCO results, not {str(content)[:40]}")
    return content


def read_results(files: list[Path], labels: Labels) -> Results:
    content = read_json(files[0])
    if isinstance(content, dict) and len(files) == 1:
        return read_predictions(files[0], labels)
    ids = [1, 2] if labels.pairs else list(labels.categories.values())
    instances = read_list(files[0], content, labels, ids, labels.unused_ids)
    if not labels.pairs:
        return Results(instances)

    results = Results(instances, read_list(files[1], read_json(files[1]), labels, [1], []))
    complete = [pair for pair in results.pairs() if all("score" in half for half in pair)]
    if results.associations and not complete:
        raise ValueError(
            f"{files[1]}: none of its {len(results.associations)} results shares an "
            f"'association_id' with an object and a shadow in {files[0].name}"
        )
    return results


def read_list(path: Path, content: object, labels: Labels, ids: list, unused: list) -> list[Entry]:
    """A COCO result list, with the label file's spelling of ids and its size of masks."""
    records = {id_key(record.id): record for record in labels.records}
    categories = {id_key(i): i for i in unused + ids}
    with located(path):
        listed = as_list(content)
    entries = []
    for number, entry in enumerate(listed, start=1):
        with located(f"{path}: result {number}"):
            record = records.get(id_key(entry["image_id"]))
            category = categories.get(id_key(entry["category_id"]))
            if record is None:
                raise ValueError(f"image {entry['image_id']} is not in the label file")
            if category is None:
                meaning = " (1 is an object or a union, 2 a shadow)" if labels.pairs else ""
                raise ValueError(f"category {entry['category_id']} is not one of {ids}{meaning}")
            entries.append(read_entry(entry, record) | {"category_id": category})
    if entries and not any(entry["category_id"] in ids for entry in entries):
        raise ValueError(f"{path}: no result has one of the labelled categories {ids}")
    return entries


def read_entry(entry: Entry, record: Record) -> Entry:
    if entry["segmentation"] is None:
        raise ValueError("its segmentation is null")
    mask = fit_mask(to_rle(entry["segmentation"], record.size), record.size)
    box = [float(value) for value in entry.get("bbox") or coco.toBbox(mask)]
    score = float(entry["score"])
    if len(box) != 4 or not all(map(math.isfinite, [*box, score])):
        raise ValueError(f"it needs a score and a bbox of four numbers, not {score} and {box}")
    link = int(entry.get("association_id") or 0)
    fields = {"segmentation": mask, "bbox": box, "score": score, "association_id": link}
    return {"image_id": record.id} | fields


def read_predictions(path: Path, labels: Labels) -> Results:
    """predict.py numbers images and may be run on other folders, so they are matched by name."""
    predicted = read_annotations(path, pairs=labels.pairs, open_images=False)
    ids: list = [1, 2]
    if not labels.pairs and any(record.instances for record in predicted.records):
        ids = category_ids(list(predicted.categories), list(predicted.categories.values()), labels)
    by_name: dict[tuple, list[Record]] = {}
    for record in predicted.records:
        by_name.setdefault((record.path.name, record.frame), []).append(record)

    results = Results()
    for record in labels.records:
        namesakes = by_name.get((record.path.name, record.frame), [])
        with located(path):
            found = closest(record.path, namesakes)
        for masks, label, _, score in found.instances + found.extras:
            fitted = [fit_mask(mask, record.size) for mask in masks]
            if ids[label] is not None:
                results.add(record.id, fitted, score, category_id=ids[label])
    return results


def closest(path: Path, namesakes: list[Record]) -> Record:
    """Of the predicted images with this file's name, the one whose folders end most alike."""
    for depth in range(1, len(path.parts) + 1):
        alike = [each for each in namesakes if each.path.parts[-depth:] == path.parts[-depth:]]
        if len(alike) == 1:
            return alike[0]
    if namesakes:
        raise ValueError(f"it has {len(namesakes)} images named {path.name}; pass --images")
    raise ValueError(f"it has no image named {path.name}; predict on all the labelled images")
