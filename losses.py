"""Matching and Eqs. 1-5 of FastInstShadow; then, set apart, the loss of our `plus` variant.

`overall_loss` is Eq. 3, and the place to start. Call it outside autocast: all here is float32.

Shapes
    B     images of H x W pixels, h x w cells at stride 8
    Q     queries, each with P masks: the object's, then the shadow's
    C     classes
    T     true instances, of the batch or of one image
    M     of them are matched to a query
    K     sampled points
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

if TYPE_CHECKING:
    from fis import Output, Prediction

# Section 4.1
PROPOSAL = 20.0  # lambda_cls-q
CLASS = 2.0  # lambda_cls
BCE = 5.0  # lambda_ce
DICE = 5.0  # lambda_dice
DIRECTION = 0.1  # lambda_d
ALPHA = 50.0  # of Eq. 2
BETA = 0.5  # of Eq. 1

# What the paper takes from FastInst
LOCATION = 1000.0  # what matching pays a query for lying inside the object
BACKGROUND = 0.1  # weight of the background in the class loss
POINTS = 12_544  # K


class Targets(NamedTuple):
    """The true instances of a batch, one image after another."""

    masks: Tensor  # (T, P, H, W) boolean, or 0.0 and 1.0; H and W padded to multiples of 32
    labels: Tensor  # (T,)
    counts: list[int]  # how many belong to each image

    def by_image(self) -> list[tuple[Tensor, Tensor]]:
        """Each image's masks and labels."""
        return list(zip(self.masks.split(self.counts), self.labels.split(self.counts)))


class Match(NamedTuple):
    """Query `query[m]` of image `image[m]` answers for instance `target[m]`. Each is (M,).

    In the matching of the activation map, every cell counts as a query.
    """

    image: Tensor
    query: Tensor
    target: Tensor


def read_points(maps: Tensor, points: Tensor) -> Tensor:
    """Read maps (n, c, ., .) bilinearly at points (n, K, 2), x and y in 0..1. Gives (n, c, K)."""
    grid = 2 * points[:, None] - 1
    return F.grid_sample(maps.float(), grid, align_corners=False)[:, :, 0]


# Section 3.3.1: shadow direction learning


def centroid(masks: Tensor) -> Tensor:
    """Centres of mass (..., 2) of masks (..., rows, cols), as x and y in 0..1."""
    centre = []
    for profile in (masks.sum(-2), masks.sum(-1)):  # the mass in each column, then in each row
        length = profile.shape[-1]
        position = (torch.arange(length, device=masks.device) + 0.5) / length
        centre.append((profile * position).sum(-1) / profile.sum(-1).clamp(min=1e-3))
    return torch.stack(centre, dim=-1)


def in_cells(position: Tensor, like: Tensor) -> Tensor:
    """Positions (..., 2) from 0..1 to the cells of a map (..., h, w)."""
    x, y = position.unbind(-1)
    return torch.stack([x * like.shape[-1], y * like.shape[-2]], dim=-1)


def direction_loss(offsets: Tensor, last: Prediction, targets: Targets, matched: Match) -> Tensor:
    """Eq. 1, summed over the pairs. `offsets` is the map V, (B, 2, h, w), in cells.

    V, read at the predicted object's centre, should lead to the true shadow's centre.
    """
    logits = last.masks[matched.image, matched.query, 0].detach()  # (M, h, w) of the objects
    threshold = logits.amax((1, 2), keepdim=True).clamp(max=0)  # an empty mask keeps its peak
    object_centre = centroid(logits >= threshold)  # (M, 2)
    shadows = targets.masks[:, 1]
    shadow_centre = centroid(shadows)[matched.target]
    has_shadow = shadows.amax((1, 2))[matched.target, None]  # a window may have cut it off

    offset = read_points(offsets[matched.image], object_centre[:, None])[..., 0]  # (M, 2)
    theta_p = in_cells(object_centre, offsets) + offset
    theta_g = in_cells(shadow_centre, offsets)
    loss = F.smooth_l1_loss(theta_p, theta_g, beta=BETA, reduction="none")  # (M, 2)
    return DIRECTION * (loss * has_shadow).sum()


# Section 3.3.2: box-aware mask loss


def outside_box(masks: Tensor, points: Tensor) -> Tensor:
    """Which points (n, K, 2) lie outside the box (the AABB) of their mask (n, H, W): (n, K)."""
    outside = []
    for profile, position in zip((masks.amax(1), masks.amax(2)), points.unbind(2)):
        profile = profile.float()  # 1 in the columns, or the rows, that the mask touches
        length = profile.shape[1]
        low = profile.argmax(1, keepdim=True) / length
        high = 1 - profile.flip(1).argmax(1, keepdim=True) / length
        outside.append((position < low) | (position > high))
    return outside[0] | outside[1]


def box_aware_bce(logits: Tensor, truth: Tensor, outside: Tensor | None = None) -> Tensor:
    """Eq. 2 on points (n, K), for each of n masks. Without `outside`, every w_i is 1."""
    loss = F.binary_cross_entropy_with_logits(logits, truth, reduction="none")
    if outside is not None:
        false_positive = (logits > 0) & (truth == 0)  # p_i > 0.5 where y_i = 0
        loss = torch.where(outside & false_positive, ALPHA * loss, loss)
    return loss.mean(1)


def dice_loss(logits: Tensor, truth: Tensor) -> Tensor:
    """One minus the overlap on points (n, K), for each of n masks."""
    p = logits.sigmoid()
    overlap = 2 * (p * truth).sum(1)
    return 1 - (overlap + 1) / (p.sum(1) + truth.sum(1) + 1)


@torch.no_grad()
def uncertain_points(logits: Tensor, points: int) -> Tensor:
    """The K points (n, K, 2) of Eq. 2 for logits (n, 1, h, w), sampled as in Mask2Former.

    Three quarters are the least certain of 3K random ones, and the rest lie anywhere.
    """
    hard = points * 3 // 4
    candidates = torch.rand(len(logits), 3 * points, 2, device=logits.device)
    certainty = read_points(logits, candidates)[:, 0].abs()
    chosen = certainty.topk(hard, largest=False, sorted=False).indices
    uncertain = candidates.gather(1, chosen[..., None].expand(-1, -1, 2))
    anywhere = torch.rand(len(logits), points - hard, 2, device=logits.device)
    return torch.cat([uncertain, anywhere], dim=1)


# Section 3.3.3: matching, on object masks alone


def pairwise_bce(logits: Tensor, truth: Tensor) -> Tensor:
    """The mean BCE (T, Q) of each true mask (T, K) with each predicted one (Q, K).

    The BCE of a logit x and a label y is softplus(x) - x y, so one product gives all pairs.
    """
    return F.softplus(logits).mean(1) - truth @ logits.T / truth.shape[1]


def pairwise_dice(logits: Tensor, truth: Tensor) -> Tensor:
    """The Dice loss (T, Q) of each true mask (T, K) with each predicted one (Q, K)."""
    p = logits.sigmoid()
    overlap = 2 * truth @ p.T
    return 1 - (overlap + 1) / (truth.sum(1)[:, None] + p.sum(1) + 1)


def cell_cost(activation: Tensor, objects: Tensor, labels: Tensor) -> Tensor:
    """The cost (T, cells) of each cell of one activation map for each object (T, H, W)."""
    cost_class = -activation.float().softmax(0).flatten(1)[labels]
    touched = objects.unflatten(1, (-1, 16)).amax(2)  # cells are 16 pixels high,
    touched = touched.unflatten(2, (-1, 16)).amax(3)  # and as wide
    cost_location = -touched.flatten(1).float()
    return CLASS * cost_class + LOCATION * cost_location


def query_costs(
    output: Output, image: int, objects: Tensor, labels: Tensor, points: int
) -> list[Tensor]:
    """For each layer, the cost (T, Q) of each query of one image for each object (T, H, W)."""
    where = torch.rand(1, points, 2, device=objects.device)  # the same for all masks
    truth = read_points(objects[None], where)[0]  # (T, K)

    # FastInst puts the first cell on the image's first pixel, and the last on its last.
    rows, cols = output.activation.shape[-2:]
    x = output.cells[image] % cols / max(cols - 1, 1)
    y = output.cells[image] // cols / max(rows - 1, 1)
    origins = torch.stack([x, y], dim=1)  # (Q, 2)
    inside = read_points(objects[None], origins[None])[0] > 0
    cost_location = -inside.float()

    costs = []
    for classes, masks in output.predictions:
        logits = read_points(masks[None, image, :, 0], where)[0]  # (Q, K)
        cost_class = -classes[image].float().softmax(1).T[labels]
        cost_bce = pairwise_bce(logits, truth)
        cost_dice = pairwise_dice(logits, truth)
        cost = CLASS * cost_class + BCE * cost_bce + DICE * cost_dice + LOCATION * cost_location
        costs.append(cost)
    return costs


def hungarian(costs: list[Tensor]) -> Match:
    """The cheapest one-to-one matching within each image's cost (T, candidates)."""
    counts = [len(cost) for cost in costs]
    on_host = torch.cat(costs).cpu()
    on_host = on_host.nan_to_num(1e6, 1e6, -1e6)  # the loss will show the NaN
    triples = []
    first = 0  # the batch's index of this image's first instance
    for image, cost in enumerate(on_host.split(counts)):
        for target, candidate in zip(*linear_sum_assignment(cost.numpy())):
            triples.append((image, candidate, first + target))
        first += len(cost)
    columns = torch.tensor(triples, dtype=torch.long).view(-1, 3).T
    return Match(*columns.to(costs[0].device))


@torch.no_grad()
def match_cells(activation: Tensor, targets: Targets) -> Match:
    """One cell of the activation map (B, C + 1, h/2, w/2) for each object."""
    costs = []
    for image, (masks, labels) in enumerate(targets.by_image()):
        costs.append(cell_cost(activation[image], masks[:, 0], labels))
    return hungarian(costs)


@torch.no_grad()
def match(output: Output, targets: Targets, points: int = POINTS) -> tuple[Match, list[Match]]:
    """The matching of the activation map's cells, and that of each layer's queries."""
    costs = []  # by image, then by layer
    for image, (masks, labels) in enumerate(targets.by_image()):
        costs.append(query_costs(output, image, masks[:, 0], labels, points))
    layers = [hungarian(list(layer)) for layer in zip(*costs)]
    return match_cells(output.activation, targets), layers


# Section 3.3.3: overall loss function


def class_loss(logits: Tensor, targets: Targets, matched: Match, background: float) -> Tensor:
    """Cross-entropy on logits (B, candidates, C + 1). The unmatched belong to the background."""
    classes = logits.shape[2] - 1
    wanted = torch.full(logits.shape[:2], classes, device=logits.device)
    wanted[matched.image, matched.query] = targets.labels[matched.target]
    weight = F.pad(torch.ones(classes, device=logits.device), (0, 1), value=background)
    return F.cross_entropy(logits.float().flatten(0, 1), wanted.flatten(), weight)


def proposal_loss(activation: Tensor, targets: Targets, matched: Match) -> Tensor:
    """Eq. 4, L_IA-q: the activation map (B, C + 1, h/2, w/2) should fire once for each object."""
    logits = activation.flatten(2).mT  # (B, cells, C + 1)
    return PROPOSAL * class_loss(logits, targets, matched, background=1.0)


def prediction_loss(
    prediction: Prediction,
    targets: Targets,
    matched: Match,
    count: float,
    box_aware: bool,
    points: int = POINTS,
) -> Tensor:
    """One layer's terms of Eq. 5, as (3,): class, BCE and Dice.

    The mask terms are summed over object and shadow, and averaged over `count` instances.
    """
    logits = prediction.masks[matched.image, matched.query]  # (M, P, h, w)
    logits = logits.flatten(0, 1)[:, None].float()  # (M * P, 1, h, w): both parts alike
    masks = targets.masks
    if len(matched.target) < len(masks):  # otherwise this copy would change nothing
        masks = masks[matched.target]
    masks = masks.flatten(0, 1)  # (M * P, H, W)

    where = uncertain_points(logits, points)
    predicted = read_points(logits, where)[:, 0]  # (M * P, K)
    truth = read_points(masks[:, None], where)[:, 0]
    outside = outside_box(masks, where) if box_aware else None

    loss_class = class_loss(prediction.classes, targets, matched, BACKGROUND)
    loss_bce = box_aware_bce(predicted, truth, outside).sum() / count
    loss_dice = dice_loss(predicted, truth).sum() / count
    return torch.stack([CLASS * loss_class, BCE * loss_bce, DICE * loss_dice])


def guide_masks(output: Output, targets: Targets, matched: Match) -> Tensor:
    """Each query's true masks (B, Q, P, h, w), for the guided pass.

    An unmatched query gets empty ones, and so attends everywhere.
    """
    guide = torch.zeros_like(output.predictions[-1].masks, dtype=torch.bool)
    at_stride_8 = targets.masks[:, :, ::8, ::8].bool()
    guide[matched.image, matched.query] = at_stride_8[matched.target]
    return guide


def overall_loss(
    output: Output,
    targets: Targets,
    guided_pass: Callable[[Output, Tensor], list[Prediction]],
    *,
    box_aware: bool = False,
    count: float | None = None,
    points: int = POINTS,
) -> dict[str, Tensor]:
    """Eq. 3 as named, weighted scalars. Their sum is the loss.

    guided_pass  the decoder's `guided` method
    box_aware    whether Eq. 2's weights are on; the paper turns them on at epoch 75 of 100
    count        the instances to average over, if not this batch's own
    """
    count = count or max(len(targets.labels), 1)
    targets = targets._replace(masks=targets.masks.float())
    cells, matches = match(output, targets, points)

    def eq_5(predictions: list[Prediction], matches: list[Match]) -> Tensor:
        layers = [
            prediction_loss(prediction, targets, matched, count, box_aware, points)
            for prediction, matched in zip(predictions, matches)
        ]
        return torch.stack(layers).sum()

    last = matches[-1]
    guided = guided_pass(output, guide_masks(output, targets, last))  # it has no layer 0
    terms = {
        "proposal": proposal_loss(output.activation, targets, cells),  # L_IA-q
        "prediction": eq_5(output.predictions, matches),  # L_pred
        "guided": eq_5(guided, [last] * len(guided)),  # L'_pred
    }
    if output.direction is not None:
        summed = direction_loss(output.direction, output.predictions[-1], targets, last)
        terms["direction"] = summed / count  # L_d
    return terms


# Ours. The paper ends here: `plus_loss` takes the place of Eq. 3 for --variant plus.

QUERIES_AN_OBJECT = 4
INSIDE = 0.3  # a cell is in an object if it has this share of the cover of the object's best cell
WITHOUT_SHADOW = 0.3  # the quality of a perfect object with a wrong shadow
JITTER = 0.5  # on the quality, when queries are chosen, so that poor ones learn too

QUALITY = 8.0  # the terms' weights
DENSE_BCE = 2.0
FINE = 2.0
VOTE = 2.0


def dense_loss(logits: Tensor, truth: Tensor) -> Tensor:
    """BCE and Dice (n,) on every cell of masks (n, P, ., .), whose truth is the share covered.

    Sampled points miss a small shadow. Here both terms are relative to the mask's own area.
    """
    logits = logits.flatten(2)
    truth = truth.flatten(2)
    p = logits.sigmoid()
    overlap = 2 * (p * truth).sum(2)
    dice = 1 - (overlap + 1) / (p.square().sum(2) + truth.square().sum(2) + 1)
    bce = F.binary_cross_entropy_with_logits(logits, truth, reduction="none").sum(2)
    least_area = truth.shape[2] / 500  # or an empty mask would weigh without bound
    area = p.detach().sum(2) + truth.sum(2) + least_area
    return (DICE * dice + DENSE_BCE * bce / area).sum(1)


@torch.no_grad()
def pairwise_quality(logits: Tensor, truth: Tensor) -> Tensor:
    """How good (T, Q), in 0..1, each query's masks (Q, P, h, w) are for each truth (T, P, h, w)."""
    p = logits.sigmoid().flatten(2)
    truth = truth.flatten(2)
    common = torch.einsum("tpl,qpl->tqp", truth, p)
    areas = truth.square().sum(2)[:, None] + p.square().sum(2)
    iou = common / (areas - common + 1e-3)
    shadow_iou = iou[..., 1:].prod(2)  # 1 for single masks
    return iou[..., 0] * (WITHOUT_SHADOW + (1 - WITHOUT_SHADOW) * shadow_iou)


def choose_queries(quality: Tensor, inside: Tensor) -> tuple[Tensor, Tensor]:
    """A few good queries (T, k) from inside each object, and their weights (T, k), best first.

    One query an object gives a short run too little to learn from. `quality` and `inside` are
    (T, Q). An object's weights add up to 1, or are all 0 if no query lies in it.
    """
    fit = (1 + quality) * inside  # above 0 wherever a query is inside
    eligible = inside & (fit == fit.amax(0))  # a query serves one object
    merit = (fit + JITTER * torch.rand_like(fit)) * eligible
    best, queries = merit.topk(min(QUERIES_AN_OBJECT, merit.shape[1]))
    chosen = (best > 0).float()
    return queries, chosen / chosen.sum(1, keepdim=True).clamp(min=1)


def plus_loss(output: Output, targets: Targets, count: float | None = None) -> dict[str, Tensor]:
    """Named, weighted scalars. Their sum is the loss of the `plus` variant."""
    count = count or max(len(targets.labels), 1)
    images = [
        plus_terms(output, image, masks, labels)
        for image, (masks, labels) in enumerate(targets.by_image())
    ]
    terms = {name: torch.stack([image[name] for image in images]).sum() for name in images[0]}
    cells = match_cells(output.activation, targets)
    return {
        "proposal": proposal_loss(output.activation, targets, cells),
        "quality": QUALITY * terms["quality"] / len(images),
        "masks": terms["masks"] / count,
        "fine": FINE * terms["fine"] / count,
        "anchors": terms["anchors"] / count,
        "votes": VOTE * terms["votes"] / count,
    }


def plus_terms(output: Output, image: int, masks: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """One image's unweighted terms, summed over its instances (T, P, H, W) and the layers."""
    assert output.anchors and output.fine
    if not len(masks):  # one empty instance keeps every shape valid, and weighs nothing
        masks = masks.new_zeros((1, *masks.shape[1:]))
        labels = labels.new_zeros(1)
    fine_truth = F.avg_pool2d(masks.float(), 2)
    truth = F.avg_pool2d(fine_truth, 4)  # (T, P, h, w)
    centre = in_cells(centroid(truth), truth)  # (T, P, 2)
    area = truth.sum((2, 3))  # (T, P)
    per_size = (area > 0) / (area.sqrt() + 3)  # distances count relative to size, plus slack

    cover = F.avg_pool2d(truth[:, 0], 2).flatten(1)  # (T, cells of the activation map)
    inside = cover[:, output.cells[image]] > INSIDE * cover.amax(1, keepdim=True)  # (T, Q)

    layers = []
    for prediction, centres in zip(output.predictions, output.anchors.centres):
        logits = prediction.masks[image]
        quality = pairwise_quality(logits, truth)
        queries, weight = choose_queries(quality, inside)  # (T, k)
        repeated = truth.repeat_interleave(queries.shape[1], dim=0)
        loss_masks = dense_loss(logits[queries.flatten()], repeated) @ weight.flatten()
        distance = (centres[image, queries] - centre[:, None]).abs().sum(3)  # (T, k, P)
        loss_anchors = (distance * per_size[:, None] * weight[..., None]).sum()
        loss_quality = quality_loss(prediction.classes[image], quality, labels)
        layers.append(torch.stack([loss_masks, loss_anchors, loss_quality]))
    terms = dict(zip(("masks", "anchors", "quality"), torch.stack(layers).sum(0)))

    # The last layer's best query for each object also learns the fine masks.
    fine_logits = output.fine.of(image, queries[:, 0])
    terms["fine"] = dense_loss(fine_logits, fine_truth) @ weight.sum(1)

    # Each cell of a mask votes for its centre.
    distance = (output.anchors.votes[image] - centre[..., None, None]).abs().sum(2)  # (T, P, h, w)
    mean_distance = (distance * truth).sum((2, 3)) / (area + 0.5)
    terms["votes"] = (mean_distance * per_size).sum()
    return terms


def quality_loss(logits: Tensor, quality: Tensor, labels: Tensor) -> Tensor:
    """A query's class probability, from logits (Q, C + 1), learns its best quality of (T, Q).

    So the scores rank masks by how right they are, and prediction must drop the repeats.
    """
    best, target = quality.max(0)
    log_p = logits.float().log_softmax(1)
    log_class = log_p.gather(1, labels[target, None])[:, 0]
    return -(best * log_class + (1 - best) * log_p[:, -1]).mean()
