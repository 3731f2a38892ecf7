"""SOAP, association AP and instance AP, as SOBA's official scorer computes them.

All three are COCO's average precision. They differ in what a detection must overlap to count:

    instance AP     its one mask; objects and shadows are two categories
    association AP  the union of its object and its shadow
    SOAP            its object, its shadow and their union, all at once

Shapes: D detections and G true instances in an image, and T = 10 IoU thresholds.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco

THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
AREAS = {"": (0, 1e10), "_small": (0, 32**2), "_medium": (32**2, 96**2), "_large": (96**2, 1e10)}
KEPT = {"soap": 20, "association": 10, "instance": 100}  # the official scorer's best an image
FILES = "soba_instances_results.json", "soba_association_results.json"

Entry = dict[str, Any]  # a COCO record
Item = tuple[Entry, ...]  # what is scored as one; the first gives its score, category and area
Figures = dict[str, float | None]


def coco_record(image_id: int | str, category_id: int | str, rle: Any, **extra: Any) -> Entry:
    """The COCO record of a mask in compressed RLE, ready for JSON."""
    counts = rle["counts"]
    text = counts if isinstance(counts, str) else counts.decode()
    return {
        "image_id": image_id,
        "category_id": category_id,
        "segmentation": {"size": list(rle["size"]), "counts": text},
        "bbox": coco.toBbox(rle).tolist(),  # x, y, width, height
        "area": int(coco.area(rle)),
        "iscrowd": 0,
        **extra,
    }


@dataclass
class Results:
    """Predictions or ground truth, as the two COCO lists that the official scorer reads.

    Within an image, a pair's three records share their `association_id`. 0 means unpaired.
    """

    instances: list[Entry] = field(default_factory=list)
    associations: list[Entry] = field(default_factory=list)  # the union of each pair

    def add(
        self,
        image_id: int | str,
        masks: Sequence[dict[str, Any]],
        score: float = 1.0,
        mask_scores: Sequence[float] | None = None,
        category_id: int | str = 1,
        crowd: bool = False,
    ) -> None:
        """Add one RLE mask of a category, or a pair: object (category 1), then shadow (2)."""

        def record(category: int | str, mask: Any, score: float, link: int) -> Entry:
            extra = {"score": float(score), "association_id": link, "iscrowd": int(crowd)}
            return coco_record(image_id, category, mask, **extra)

        if len(masks) == 1:
            self.instances.append(record(category_id, masks[0], score, link=0))
            return
        link = len(self.associations) + 1
        object_score, shadow_score = mask_scores or (score, score)
        self.instances.append(record(1, masks[0], object_score, link))
        self.instances.append(record(2, masks[1], shadow_score, link))
        self.associations.append(record(1, coco.merge(list[Any](masks)), score, link))

    def files(self, pairs: bool = True) -> dict[str, str]:
        """The text of the official scorer's files, by name. Single masks have only the first."""
        lists = [self.instances, self.associations] if pairs else [self.instances]
        return {name: json.dumps(entries) for name, entries in zip(FILES, lists)}

    def write(self, folder: str | Path, pairs: bool = True) -> None:
        """Write those files."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, text in self.files(pairs).items():
            Path(folder, name).write_text(text)

    def pairs(self) -> list[Item]:
        """Each pair's union, object and shadow. A missing half is empty, so its pair is false."""
        halves = {}
        for entry in self.instances:
            if entry["association_id"]:
                halves[entry["image_id"], entry["association_id"], entry["category_id"]] = entry
        pairs: list[Item] = []
        for union in self.associations:
            link = union["image_id"], union["association_id"]
            thing = halves.get((*link, 1)) or empty_like(union)
            shadow = halves.get((*link, 2)) or empty_like(union)
            pairs.append((union, thing, shadow))
        return pairs


def empty_like(entry: Entry) -> Entry:
    """A record with an empty mask of the same size."""
    height, width = entry["segmentation"]["size"]
    one_run: Any = {"size": [height, width], "counts": [height * width]}
    return coco_record(entry["image_id"], 0, coco.frPyObjects(one_run, height, width))


def score(truth: Results, found: Results) -> Figures:
    """Percentages, named like `soap_segm` and `instance50_bbox`. None where no truth counts."""
    tasks = {}
    if truth.associations:
        tasks["soap"] = truth.pairs(), found.pairs()
        tasks["association"] = alone(truth.associations), alone(found.associations)
    tasks["instance"] = alone(truth.instances), alone(found.instances)

    figures: Figures = {}
    for name, (true_items, found_items) in tasks.items():
        for kind in ("segm", "bbox"):
            figures |= average_precision(name, kind, true_items, found_items)
    return figures


def alone(entries: list[Entry]) -> list[Item]:
    """Each record as an item of its own."""
    return [(entry,) for entry in entries]


def average_precision(name: str, kind: str, truth: list[Item], found: list[Item]) -> Figures:
    """One task's AP on masks ("segm") or on boxes ("bbox"), as a mean over the categories."""
    true_items = by_image_and_category(truth)
    found_items = by_image_and_category(found)
    areas = AREAS if name == "instance" else {"": AREAS[""]}

    verdicts: dict[str, dict] = {suffix: defaultdict(list) for suffix in areas}
    for group in sorted(true_items.keys() | found_items.keys(), key=image_order):
        _, category = group
        detections = sorted(found_items[group], key=lambda item: -item[0]["score"])
        comparison = compare(detections[: KEPT[name]], true_items[group], kind)
        for suffix, (low, high) in areas.items():
            verdicts[suffix][category].append(judge(comparison, low, high))

    figures: Figures = {}
    for suffix, categories in verdicts.items():
        with_truth = [each for each in categories.values() if any(v.wanted for v in each)]
        ap = np.array([precision(each) for each in with_truth]).reshape(-1, len(THRESHOLDS))
        figures[f"{name}_{kind}{suffix}"] = percent(ap)
        if not suffix:
            figures[f"{name}50_{kind}"] = percent(ap[:, 0])
            figures[f"{name}75_{kind}"] = percent(ap[:, 5])
    return figures


def by_image_and_category(items: list[Item]) -> dict[tuple, list[Item]]:
    """Only items of one image and category can match."""
    groups = defaultdict(list)
    for item in items:
        groups[item[0]["image_id"], item[0]["category_id"]].append(item)
    return groups


def image_order(group: tuple) -> tuple[int, str]:
    """Equal scores rank by image id, as in COCO's scorer; this also sorts ids that are text."""
    image_id = str(group[0])
    return len(image_id), image_id


def percent(values: np.ndarray) -> float | None:
    """The mean, if there is one."""
    return float(100 * values.mean()) if values.size else None


class Comparison(NamedTuple):
    """The detections of one category in one image, best first, beside its truth."""

    scores: np.ndarray  # (D,)
    areas: np.ndarray  # (D,)
    true_areas: np.ndarray  # (G,)
    crowd: np.ndarray  # (G,)
    iou: np.ndarray  # (D, G)


def compare(found: list[Item], truth: list[Item], kind: str) -> Comparison:
    """Where an item has several masks, the worst IoU counts: all must reach the threshold."""
    crowd = np.array([item[0].get("iscrowd", 0) for item in truth], bool)
    iou = np.zeros((len(found), len(truth)))
    if found and truth:
        shape = "segmentation" if kind == "segm" else "bbox"
        ious = []
        for part in range(len(truth[0])):
            ours = [item[part][shape] for item in found]
            theirs = [item[part][shape] for item in truth]
            ious.append(coco.iou(ours, theirs, crowd.astype(np.uint8)))
        iou = np.min(ious, axis=0)
        if iou.min() < 0:
            raise ValueError(f"image {truth[0][0]['image_id']}: the masks differ in size")

    scores = np.array([item[0]["score"] for item in found], float)
    areas = np.array([area(item[0], kind) for item in found], float)
    true_areas = np.array([area(item[0], "segm") for item in truth], float)
    return Comparison(scores, areas, true_areas, crowd, iou)


def area(entry: Entry, kind: str) -> float:
    """In pixels, of the mask or of the box."""
    _, _, width, height = entry["bbox"]
    return coco.area(entry["segmentation"]) if kind == "segm" else width * height


class Verdict(NamedTuple):
    """What became of those detections at each threshold. One that is neither is ignored."""

    scores: np.ndarray  # (D,)
    hit: np.ndarray  # (T, D)
    miss: np.ndarray  # (T, D)
    wanted: int  # true instances that count


def judge(comparison: Comparison, low: float, high: float) -> Verdict:
    """Count only what has an area from `low` to `high`. Crowds never count."""
    scores, areas, true_areas, crowd, iou = comparison
    ignored = crowd | (true_areas < low) | (true_areas > high)
    matched = greedy_match(iou, ignored, crowd)
    hit = np.append(~ignored, False)[matched]  # -1 reads the appended False
    miss = (matched < 0) & (low <= areas) & (areas <= high)
    return Verdict(scores, hit, miss, wanted=(~ignored).sum())


def greedy_match(iou: np.ndarray, ignored: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    """COCO's rule: best score first, each detection takes the free instance it overlaps most.

    Gives the instance (T, D) of each detection at each threshold, or -1.
    """
    detections, instances = iou.shape
    matched = np.full((len(THRESHOLDS), detections), -1)
    free = np.ones((len(THRESHOLDS), instances), bool)
    for d in np.flatnonzero((iou >= THRESHOLDS[0]).any(1)):
        eligible = free & (iou[d] >= THRESHOLDS[:, None])  # (T, G)
        merit = eligible * (iou[d] + ~ignored)  # an ignored instance is the last resort
        best = instances - 1 - merit[:, ::-1].argmax(1)  # of equals, the last
        t = np.flatnonzero(eligible.any(1))
        matched[t, d] = best[t]
        free[t, best[t]] = crowd[best[t]]  # a crowd can be matched again
    return matched


def precision(verdicts: list[Verdict]) -> np.ndarray:
    """One category's AP (T,): over 101 recalls, the mean of the best precision from there on."""
    scores = np.concatenate([verdict.scores for verdict in verdicts])
    order = np.argsort(-scores, kind="stable")
    hits = np.hstack([verdict.hit for verdict in verdicts])[:, order].cumsum(1)
    misses = np.hstack([verdict.miss for verdict in verdicts])[:, order].cumsum(1)
    recalls = hits / sum(verdict.wanted for verdict in verdicts)  # (T, all detections)
    precisions = hits / np.maximum(hits + misses, 1)

    ap = []
    for recall, curve in zip(recalls, precisions):
        curve = np.append(curve, 0)  # for the recalls that are never reached
        best_from_here = np.maximum.accumulate(curve[::-1])[::-1]
        ap.append(best_from_here[recall.searchsorted(RECALLS)].mean())
    return np.array(ap)
