"""One set of detections from several views of an image: windows, flips, sizes and models.

Each view has a weight at every cell of a common canvas, and the weights add up to 1. A fused
detection is the views' vote, in which a view that covers it and found nothing there votes zero.
This is many small decisions, so it runs in NumPy: on a GPU each would be a wait.
"""

import heapq
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from support.candidates import OUTSIDE, Candidates, resize_image
from support.masks import Patch

VOTING_FLOOR = 0.1  # a view's candidate votes from this probability,
AGREEING_IOU = 0.5  # for a mask that it overlaps this much

Region = tuple[slice, slice]  # rows and columns


def tile(cells: int, window: int) -> list[tuple[slice, Tensor]]:
    """Windows along one axis that overlap by at least half, each with its weight (cells,)."""
    window = min(window or cells, cells)
    count = math.ceil(2 * (cells - window) / window) + 1
    starts = np.linspace(0, cells - window, count).round().astype(int).tolist()
    middles = torch.tensor(starts)[:, None] + window / 2
    weights = (window / 2 - (torch.arange(cells) + 0.5 - middles).abs()).relu()  # triangles
    weights = weights / weights.sum(0)
    return [(slice(start, start + window), weight) for start, weight in zip(starts, weights)]


class Vote(NamedTuple):
    """One view's candidate. It is stored within that view's region of the canvas alone."""

    view: int
    probability: float
    label: int
    logits: np.ndarray  # (P, rows, cols)


class Ballot:
    """Collects the views' candidates on a canvas of (h, w) cells."""

    def __init__(self, canvas: tuple[int, int]) -> None:
        self.canvas = canvas
        self.regions: list[Region] = []  # of each view
        self.weights: list[np.ndarray] = []  # of each view, within its region
        self.votes: list[Vote] = []
        self.boxes: list[tuple[int, int, int, int]] = []  # of each vote, on the canvas

    def add(self, candidates: Candidates, window: Region, weight: Tensor, flipped: bool) -> None:
        """Add a view: a window of a pass's cells, with its weight over all those cells."""

        def on_canvas(maps: Tensor) -> np.ndarray:
            maps = maps.flip(3) if flipped else maps
            if maps.shape[2:] != self.canvas:
                maps = resize_image(maps, self.canvas)
            return maps.numpy()

        weights = on_canvas(weight[None, None])[0, 0]
        region = Patch.of(weights > 0).region
        view = len(self.regions)
        self.regions.append(region)
        self.weights.append(weights[region].copy())

        rows, cols = window
        probabilities, labels, all_logits = (tensor.cpu() for tensor in candidates)
        fineness = all_logits.shape[2] // (rows.stop - rows.start)  # fine masks have more cells
        border = cols.start, weight.shape[1] - cols.stop, rows.start, weight.shape[0] - rows.stop
        padding = [fineness * cells for cells in border]
        for probability, label, logits in zip(probabilities.tolist(), labels.tolist(), all_logits):
            placed = on_canvas(F.pad(logits[None], padding, value=OUTSIDE))[0, :, *region]
            if probability >= VOTING_FLOOR and (placed > 0).any((1, 2)).all():
                self.votes.append(Vote(view, probability, label, placed.copy()))
                y, x = Patch.of(placed.max(0) > 0, region[1].start, region[0].start).region
                self.boxes.append((x.start, y.start, x.stop, y.stop))

    def fused(self, parts: int, floor: float, limit: int) -> Candidates:
        """The likeliest detections. More than the limit, as masks are yet to be scored."""
        likely = (found for found in self.count() if found[0] >= floor)
        best = heapq.nlargest(3 * limit, likely, key=lambda found: found[0])
        logits = np.array([logits for _, _, logits in best], np.float32)
        return Candidates(
            torch.tensor([probability for probability, _, _ in best]),
            torch.tensor([label for _, label, _ in best], dtype=torch.long),
            torch.from_numpy(logits.reshape(len(best), parts, *self.canvas)),
        )

    def count(self) -> Iterator[tuple[float, int, np.ndarray]]:
        """Grow a detection from each vote that none has taken yet, the most central first."""
        free = np.ones(len(self.votes), bool)
        boxes = np.array(self.boxes).reshape(-1, 4)
        merit = [
            vote.probability * self.weights[vote.view][(vote.logits > 0).any(0)].mean()
            for vote in self.votes
        ]
        for seed in np.argsort(merit)[::-1]:
            if not free[seed]:
                continue
            label = self.votes[seed].label
            voters = {self.votes[seed].view: self.votes[seed]}
            while True:  # the mask grows from window to window
                logits, seen = self.average(list(voters.values()))
                mask = logits > 0
                y, x = Patch.of(logits.max(0) > 0).region
                near = (boxes[:, :2] < (x.stop, y.stop)) & (boxes[:, 2:] > (x.start, y.start))
                others = np.flatnonzero(free & near.all(1))
                joining = [i for i in others if self.agrees(self.votes[i], label, mask, seen)]
                if not joining:
                    break
                free[joining] = False
                for i in joining:  # a view's likeliest comes first
                    voters.setdefault(self.votes[i].view, self.votes[i])
            covered = logits.max(0) > 0
            total = sum(
                vote.probability * self.weights[view][covered[self.regions[view]]].sum()
                for view, vote in voters.items()
            )
            yield float(total / max(covered.sum(), 1)), label, logits

    def average(self, votes: list[Vote]) -> tuple[np.ndarray, np.ndarray]:
        """The votes' weighted logits (P, h, w), and where (h, w) any of their views looked."""
        total = np.zeros((len(votes[0].logits), *self.canvas), np.float32)
        weight = np.zeros(self.canvas, np.float32)
        for vote in votes:
            share = vote.probability * self.weights[vote.view]
            total[:, *self.regions[vote.view]] += share * vote.logits
            weight[self.regions[vote.view]] += share
        seen = weight > 0
        return np.divide(total, weight, out=np.full_like(total, OUTSIDE), where=seen), seen

    def agrees(self, vote: Vote, label: int, mask: np.ndarray, seen: np.ndarray) -> bool:
        """A window cuts masks off, so compare only what both sides saw."""
        region = self.regions[vote.view]
        whole = vote.logits > 0
        theirs = whole & seen[region]
        ours = mask[:, *region]
        common = (theirs & ours).sum((1, 2))
        iou = common / (theirs | ours).sum((1, 2)).clip(min=1)
        substantial = 3 * common.sum() >= whole.sum()  # a few cells agree by chance
        return vote.label == label and iou.min() > AGREEING_IOU and substantial
