"""Matching, and Eqs. 1-5 of FastInstShadow. Everything here runs in float32.

Shapes: B images of H x W pixels, h x w cells at stride 8, Q queries, P masks a query (the object's first),
C classes, T true instances in the batch, M of them matched, K sampled points.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

if TYPE_CHECKING:
    from fis import Output, Prediction

PROPOSAL, CLASS, BCE, DICE, DIRECTION = 20.0, 2.0, 5.0, 5.0, 0.1  # the lambdas of Section 4.1
LOCATION = 1000.0  # what matching pays a query for lying inside the object
BACKGROUND = 0.1  # weight of the background in the class loss
ALPHA, BETA = 50.0, 0.5  # of Eqs. 2 and 1
POINTS = 12_544


class Targets(NamedTuple):
    """The true instances of a batch, one image after another."""

    masks: Tensor  # (T, P, H, W) of 0.0 and 1.0, with H and W padded to multiples of 32
    labels: Tensor  # (T,)
    counts: list[int]  # how many belong to each image


class Match(NamedTuple):
    """Query `query[m]` of image `image[m]` answers for instance `target[m]`. Each is (M,)."""

    image: Tensor
    query: Tensor
    target: Tensor


def read(maps: Tensor, points: Tensor) -> Tensor:
    """Read maps (n, c, h, w) bilinearly at points (n, K, 2), x and y in 0..1. Gives (n, c, K)."""
    return F.grid_sample(maps, 2 * points[:, None] - 1, align_corners=False)[:, :, 0]


# Section 3.3.3: matching


@torch.no_grad()
def match(output: Output, targets: Targets, points: int = POINTS) -> tuple[Match, list[Match]]:
    """Hungarian matching on object masks alone: of the activation map's cells, and of each layer's queries."""
    device = targets.masks.device
    rows, cols = output.activation.shape[-2:]
    cell_at = torch.stack([output.cells % cols / max(cols - 1, 1), output.cells // cols / max(rows - 1, 1)], dim=2)
    cell_classes = output.activation.float().softmax(1).flatten(2)  # (B, C + 1, cells)
    classes = torch.stack([p.classes for p in output.predictions], 1).float().softmax(3)  # (B, layers, Q, C + 1)
    masks = torch.stack([p.masks[:, :, 0] for p in output.predictions], 1).float()  # (B, layers, Q, h, w)

    costs = []  # for each image: (instances, cells + layers * Q)
    for b, (truth, labels) in enumerate(zip(*(t.split(targets.counts) for t in (targets.masks[:, 0], targets.labels)))):
        if not len(truth):
            continue
        touches = truth.unflatten(1, (rows, -1)).amax(2).unflatten(2, (cols, -1)).amax(3).flatten(1)
        cell_cost = -CLASS * cell_classes[b, labels] - LOCATION * touches

        at = torch.rand(1, points, 2, device=device)
        x, y = read(masks[b].flatten(0, 1)[None], at)[0], read(truth[None], at)[0]  # (layers * Q, K), (instances, K)
        p = x.sigmoid()
        bce = F.softplus(x).mean(1) - y @ x.T / points
        dice = 1 - (2 * y @ p.T + 1) / (y.sum(1, keepdim=True) + p.sum(1) + 1)
        inside = (read(truth[None], cell_at[b, None])[0] > 0).repeat(1, masks.shape[1])
        query_cost = -CLASS * classes[b].flatten(0, 1).T[labels] + BCE * bce + DICE * dice - LOCATION * inside
        costs.append(torch.cat([cell_cost, query_cost], dim=1))

    widths = [rows * cols] + [masks.shape[2]] * masks.shape[1]
    cost = torch.cat(costs).cpu() if costs else torch.zeros(0, sum(widths))  # the step's one copy to the host
    cost = cost.nan_to_num(1e6, 1e6, -1e6)  # the loss will be non-finite too, and training skips that step
    matches = [Match(*assign(part.numpy(), targets.counts).to(device)) for part in cost.split(widths, dim=1)]
    return matches[0], matches[1:]


def assign(cost: np.ndarray, counts: list[int]) -> Tensor:
    """Solve each image's rows of cost (T, candidates). Gives (3, M): image, candidate, target."""
    found, start = [], 0
    for image, count in enumerate(counts):
        target, candidate = linear_sum_assignment(cost[start : start + count])
        found.append([np.full_like(target, image), candidate, start + target])
        start += count
    return torch.from_numpy(np.concatenate(found, axis=1))


def guide_masks(output: Output, targets: Targets, matched: Match) -> Tensor:
    """Each query's true masks at stride 8, (B, Q, P, h, w), for the guided pass. Unmatched queries get none."""
    guide = torch.zeros_like(output.predictions[-1].masks, dtype=torch.bool)
    guide[matched.image, matched.query] = targets.masks[:, :, ::8, ::8][matched.target] > 0
    return guide


# Section 3.3.1: shadow direction learning


def centroid(masks: Tensor) -> Tensor:
    """Centres of mass of masks (n, h, w), as (n, 2): x and y in 0..1."""

    def along(profile: Tensor) -> Tensor:
        at = (torch.arange(profile.shape[1], device=masks.device) + 0.5) / profile.shape[1]
        return (profile * at).sum(1) / profile.sum(1).clamp(min=1)

    return torch.stack([along(masks.sum(1)), along(masks.sum(2))], dim=1)


def direction_loss(field: Tensor, last: Prediction, targets: Targets, matched: Match) -> Tensor:
    """Eq. 1, summed over pairs: V (B, 2, h, w) leads from the predicted object's centre to the true shadow's."""
    logits = last.masks[matched.image, matched.query, 0].detach()
    start = centroid(logits >= logits.amax((1, 2), keepdim=True).clamp(max=0))  # an empty mask stands at its peak
    offset = read(field.float()[matched.image], start[:, None])[..., 0]  # (M, 2) in cells
    way = centroid(targets.masks[:, 1])[matched.target] - start
    goal = torch.stack([way[:, 0] * field.shape[3], way[:, 1] * field.shape[2]], dim=1)
    return DIRECTION * F.smooth_l1_loss(offset, goal, beta=BETA, reduction="sum")


# Section 3.3.2: box-aware mask loss


def boxes_of(masks: Tensor) -> Tensor:
    """Bounding boxes of masks (n, H, W), as (n, 4): x0, y0, x1, y1 in 0..1."""
    profiles = masks.amax(1), masks.amax(2)
    low = [profile.argmax(1) / profile.shape[1] for profile in profiles]
    high = [1 - profile.flip(1).argmax(1) / profile.shape[1] for profile in profiles]
    return torch.stack(low + high, dim=1)


def box_aware_bce(logits: Tensor, truth: Tensor, outside: Tensor | None = None) -> Tensor:
    """Eq. 2 for each of n masks on points (n, K). Without `outside` (the true box), every weight is 1."""
    loss = F.binary_cross_entropy_with_logits(logits, truth, reduction="none")
    if outside is not None:
        loss = torch.where(outside & (logits > 0) & (truth == 0), ALPHA * loss, loss)
    return loss.mean(1)


def dice_loss(logits: Tensor, truth: Tensor) -> Tensor:
    p = logits.sigmoid()
    return 1 - (2 * (p * truth).sum(1) + 1) / (p.sum(1) + truth.sum(1) + 1)


@torch.no_grad()
def uncertain_points(logits: Tensor, points: int) -> Tensor:
    """Points (n, K, 2) on logits (n, 1, h, w): three quarters the least certain of 3K, the rest at random."""
    hard = points * 3 // 4
    at = torch.rand(len(logits), 3 * points, 2, device=logits.device)
    chosen = read(logits, at)[:, 0].abs().topk(hard, largest=False, sorted=False).indices
    anywhere = torch.rand(len(logits), points - hard, 2, device=logits.device)
    return torch.cat([at.gather(1, chosen[..., None].expand(-1, -1, 2)), anywhere], dim=1)


# Section 3.3.3: the overall loss


def class_loss(logits: Tensor, targets: Targets, matched: Match, background: float) -> Tensor:
    """Cross-entropy on logits (B, candidates, C + 1), where the unmatched belong to the background."""
    classes = logits.shape[2] - 1
    wanted = torch.full(logits.shape[:2], classes, device=logits.device)
    wanted[matched.image, matched.query] = targets.labels[matched.target]
    weight = F.pad(torch.ones(classes, device=logits.device), (0, 1), value=background)
    return F.cross_entropy(logits.float().flatten(0, 1), wanted.flatten(), weight)


def proposal_loss(activation: Tensor, targets: Targets, matched: Match) -> Tensor:
    """Eq. 4."""
    return PROPOSAL * class_loss(activation.flatten(2).mT, targets, matched, background=1.0)


def prediction_loss(
    prediction: Prediction, targets: Targets, matched: Match, count: float, box_aware: bool, points: int = POINTS
) -> Tensor:
    """One layer's terms of Eq. 5, as (3,): class, BCE, Dice. The mask terms are averaged over `count` instances."""
    logits = prediction.masks[matched.image, matched.query].flatten(0, 1)[:, None].float()  # (M * P, 1, h, w)
    masks = targets.masks  # matches keep the targets' order, so a full match needs no copy
    masks = (masks if len(matched.target) == len(masks) else masks[matched.target]).flatten(0, 1)
    at = uncertain_points(logits, points)
    x, y = read(logits, at)[:, 0], read(masks[:, None], at)[:, 0]  # (M * P, K)
    outside = None
    if box_aware:
        box = boxes_of(masks)[:, None]
        outside = ((at < box[..., :2]) | (at > box[..., 2:])).any(2)
    return torch.stack(
        [
            CLASS * class_loss(prediction.classes, targets, matched, BACKGROUND),
            BCE * box_aware_bce(x, y, outside).sum() / count,
            DICE * dice_loss(x, y).sum() / count,
        ]
    )
