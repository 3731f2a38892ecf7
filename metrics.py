"""SOAP, association AP and instance AP, as SOBA's official scorer computes them.

Predictions and ground truth take one form, the two COCO result lists that the official scorer reads.
Shapes: D detections, G true instances, T = 10 IoU thresholds.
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
KEPT = {"soap": 20, "association": 10, "instance": 100}  # best detections an image, as in the official scorer
FILES = "soba_instances_results.json", "soba_association_results.json"

Entry = dict[str, Any]  # image_id, category_id, segmentation (compressed RLE), bbox, score, association_id


@dataclass
class Results:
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
        """Add one RLE mask of a category, or a pair as (object, shadow), whose categories are 1 and 2."""

        def entry(mask: Any, category: int | str, score: float, link: int) -> Entry:
            counts = mask["counts"] if isinstance(mask["counts"], str) else mask["counts"].decode()
            return {
                "image_id": image_id,
                "category_id": category,
                "segmentation": {"size": mask["size"], "counts": counts},
                "bbox": coco.toBbox(mask).tolist(),
                "score": float(score),
                "association_id": link,
            } | ({"iscrowd": 1} if crowd else {})

        if len(masks) == 1:
            self.instances.append(entry(masks[0], category_id, score, 0))
            return
        link = len(self.associations) + 1
        self.associations.append(entry(coco.merge(list[Any](masks)), 1, score, link))
        for category, mask, own in zip((1, 2), masks, mask_scores or (score, score)):
            self.instances.append(entry(mask, category, own, link))

    def write(self, folder: Path, pairs: bool = True) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, entries in zip(FILES[: 1 + pairs], (self.instances, self.associations)):
            (folder / name).write_text(json.dumps(entries))

    def pairs(self) -> list[tuple[Entry, ...]]:
        """(union, object, shadow) of each association. A missing half is empty, so that pair is a false one."""
        halves = {(e["image_id"], e["association_id"], e["category_id"]): e for e in self.instances}

        def half(union: Entry, category: int) -> Entry:
            if union["association_id"] and (
                entry := halves.get((union["image_id"], union["association_id"], category))
            ):
                return entry
            h, w = union["segmentation"]["size"]
            empty: Any = {"size": [h, w], "counts": [h * w]}
            return {"segmentation": coco.frPyObjects(empty, h, w), "bbox": [0, 0, 0, 0]}

        return [(union, half(union, 1), half(union, 2)) for union in self.associations]


class Judged(NamedTuple):
    """The detections of one category in one image, for one range of areas."""

    scores: np.ndarray  # (D,)
    hit: np.ndarray  # (T, D)
    miss: np.ndarray  # (T, D); a detection that is neither is ignored
    wanted: int  # true instances that count


def overlaps(
    found: list[tuple[Entry, ...]], truth: list[tuple[Entry, ...]], crowd: np.ndarray, kind: str
) -> np.ndarray:
    """IoU (D, G). Where an item has several masks, the worst counts: all must reach the threshold."""
    if not found or not truth:
        return np.zeros((len(found), len(truth)))
    name = "segmentation" if kind == "segm" else "bbox"
    ious = [
        coco.iou([e[name] for e in ours], [e[name] for e in theirs], crowd.astype(np.uint8))
        for ours, theirs in zip(zip(*found), zip(*truth))
    ]
    if np.min(ious) < 0:
        raise ValueError(f"image {truth[0][0]['image_id']}: predicted and true masks differ in size")
    return np.min(ious, axis=0)


def greedy_match(iou: np.ndarray, ignored: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    """COCO's rule: best score first, each detection takes the free instance that it overlaps most. (T, D), or -1."""
    matched = np.full((len(THRESHOLDS), len(iou)), -1)
    free = np.ones((len(THRESHOLDS), iou.shape[1]), bool)
    for d in np.flatnonzero((iou >= THRESHOLDS[0]).any(1)):
        merit = ((iou[d] >= THRESHOLDS[:, None]) & free) * (iou[d] + ~ignored)  # an ignored one is the last resort
        best = iou.shape[1] - 1 - merit[:, ::-1].argmax(1)
        t = np.flatnonzero(merit.any(1))
        matched[t, d], free[t, best[t]] = best[t], crowd[best[t]]
    return matched


def precision(judged: list[Judged]) -> np.ndarray:
    """AP at each threshold, (T,): the mean over 101 recalls of the best precision from there on."""
    order = np.argsort(-np.concatenate([j.scores for j in judged]), kind="stable")
    hits = np.concatenate([j.hit for j in judged], axis=1)[:, order].cumsum(1)
    misses = np.concatenate([j.miss for j in judged], axis=1)[:, order].cumsum(1)
    curves = np.pad(hits / np.maximum(hits + misses, 1), ((0, 0), (0, 1)))
    curves = np.maximum.accumulate(curves[:, ::-1], axis=1)[:, ::-1]
    recalls = hits / sum(j.wanted for j in judged)
    return np.array([curve[recall.searchsorted(RECALLS)].mean() for curve, recall in zip(curves, recalls)])


def average_precision(
    name: str, kind: str, truth: list[tuple[Entry, ...]], found: list[tuple[Entry, ...]]
) -> dict[str, float | None]:
    """COCO's AP over items of one or more masks. An item's first entry gives its score, category and area."""
    groups: dict[Any, tuple[list, list]] = defaultdict(lambda: ([], []))
    for side, items in enumerate((truth, found)):
        for item in items:
            groups[item[0]["image_id"], item[0]["category_id"]][side].append(item)
    areas = AREAS if name == "instance" else {"": AREAS[""]}
    judged: dict[str, dict[Any, list[Judged]]] = {suffix: defaultdict(list) for suffix in areas}
    for group in sorted(groups, key=lambda group: (len(str(group[0])), str(group[0]))):  # ties go by image id
        true, detections = groups[group]
        detections = sorted(detections, key=lambda item: -item[0]["score"])[: KEPT[name]]
        firsts = [item[0] for item in detections]
        scores = np.array([e["score"] for e in firsts], float)
        crowd = np.array([item[0].get("iscrowd", 0) for item in true], bool)
        iou = overlaps(detections, true, crowd, kind)
        true_area = np.array([coco.area(item[0]["segmentation"]) for item in true], float)
        area = np.array([coco.area(e["segmentation"]) if kind == "segm" else np.prod(e["bbox"][2:]) for e in firsts])
        for suffix, (low, high) in areas.items():
            ignored = crowd | (true_area < low) | (true_area > high)
            matched = greedy_match(iou, ignored, crowd)
            hit, miss = np.append(~ignored, False)[matched], (matched < 0) & (low <= area) & (area <= high)
            judged[suffix][group[1]].append(Judged(scores, hit, miss, (~ignored).sum()))

    figures: dict[str, float | None] = {}
    for suffix, categories in judged.items():
        ap = 100 * np.array([precision(own) for own in categories.values() if any(j.wanted for j in own)])
        parts = {"": slice(None)} if suffix else {"": slice(None), "50": slice(0, 1), "75": slice(5, 6)}
        for at, part in parts.items():
            figures[f"{name}{at}_{kind}{suffix}"] = float(ap[:, part].mean()) if len(ap) else None
    return figures


def score(truth: Results, found: Results) -> dict[str, float | None]:
    """Percentages, named as in `soap_segm`, `soap50_bbox`, `instance_segm_small`. None where no truth counts."""
    tasks = {"instance": [[(e,) for e in results.instances] for results in (truth, found)]}
    if truth.associations:
        unions = [[(e,) for e in results.associations] for results in (truth, found)]
        tasks = {"soap": [truth.pairs(), found.pairs()], "association": unions} | tasks  # type: ignore[assignment]
    figures: dict[str, float | None] = {}
    for name, (true, detections) in tasks.items():
        for kind in ("segm", "bbox"):
            figures |= average_precision(name, kind, list(true), list(detections))
    return figures
