"""From the network's outputs to scored masks. `Predictor` and the ONNX graph both run this.

Shapes: Q queries, C classes, N candidates with P masks of h x w cells each.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fis import FineMasks
from support.sizes import STRIDE
from support.upsampling import upsample

DETECTIONS = 100  # at most, in an image
OUTSIDE = -10.0  # the logit of what cannot belong to a mask
REPEAT_IOU = 0.7  # of every mask, for the paper's network
PLUS_REPEAT_IOU = 0.4  # of the object: several queries learn each one
SPECK = 0.015  # a piece with less than this share of its mask's weight is stray
LEAN = 0.5  # added to fine logits: a cell raises the expected IoU well before its odds are even


class Candidates(NamedTuple):
    probabilities: Tensor  # (N,) of the class; no score exceeds it
    labels: Tensor  # (N,)
    logits: Tensor  # (N, P, h, w) cells that tile the network's input


def resize_image(x: Tensor, size: Sequence[int]) -> Tensor:
    """Resize (n, c, ., .) as Pillow does in training. Only a CPU has the kernel for bytes."""
    x = x if x.is_cpu else x.float()
    return F.interpolate(x, tuple(size), mode="bilinear", antialias=True)


def read_candidates(
    outputs: Sequence[Tensor],
    image: int,
    size: Sequence[int],
    floor: float,
    drop_repeats: bool,
    limit: int = DETECTIONS,
) -> Candidates:
    """The likeliest (query, class) pairs of one image of `size`, from `fast.last_outputs`.

    Those below `floor` go, except the best: runtimes and GPUs mishandle empty tensors.
    """
    classes, masks, *fine = outputs
    probabilities = classes[image].float().softmax(1)[:, :-1]  # (Q, C)
    class_count = probabilities.shape[1]
    if fine:
        probabilities = probabilities.sqrt()  # an expected IoU; the masks' confidence counts more
    limit = max(limit, DETECTIONS) if drop_repeats else limit  # repeats must not use it up
    count = torch.sym_min(limit, probabilities.numel())
    probabilities, index = probabilities.flatten().topk(count)
    likely = indices_of(probabilities >= probabilities[:1].clamp(max=floor))

    def candidates(chosen: Tensor, stride: int) -> Candidates:
        """Those at the places `chosen` of the ranking, with any fine masks at stride 2 or 4."""
        queries = index[chosen] // class_count
        if fine:
            embeddings, features = fine
            features = F.avg_pool2d(features, 2) if stride == 4 else features
            logits = FineMasks(masks, embeddings, features).of(image, queries)
            logits = without_specks(unpadded(logits, size, stride) + LEAN)
        else:
            logits = unpadded(masks[image, queries].float(), size, STRIDE)
        return Candidates(probabilities[chosen], index[chosen] % class_count, logits)

    if drop_repeats:  # most are, and all their masks at stride 2 would outweigh the network
        likely = likely[without_repeats(candidates(likely, stride=4), plus=bool(fine))]
    return candidates(likely, stride=2)


def without_repeats(candidates: Candidates, plus: bool) -> Tensor:
    """The indices of the candidates that repeat no better one, best first."""
    order = mask_scores(candidates, plus).mean(1).sort(descending=True).indices
    logits = candidates.logits[:, :1] if plus else candidates.logits
    iou = PLUS_REPEAT_IOU if plus else REPEAT_IOU
    repeats = is_repeat((logits > 0)[order], candidates.labels[order], iou)
    return order[indices_of(~repeats)]


def indices_of(flags: Tensor) -> Tensor:
    """Where the flags (N,) are true. At least one is, which an exporter cannot know."""
    indices = flags.nonzero()[:, 0]
    torch._check(indices.shape[0] > 0)
    return indices


def unpadded(logits: Tensor, size: Sequence[int], stride: int) -> Tensor:
    rows = size[0] // stride
    cols = size[1] // stride
    return logits.narrow(2, 0, rows).narrow(3, 0, cols)


def is_repeat(masks: Tensor, labels: Tensor, iou: float) -> Tensor:
    """Which (N,) of the boolean masks (N, P, h, w) overlap an earlier one's in every part."""
    masks = masks.flatten(2).transpose(0, 1).float()  # (P, N, cells)
    common = masks @ masks.mT
    area = masks.sum(2)
    union = area[:, None] + area[..., None] - common
    same = (common > iou * union).all(0) & (labels[:, None] == labels)
    order = torch.arange(labels.shape[0], device=labels.device)
    return (same & (order[:, None] < order)).any(0)


def without_specks(logits: Tensor) -> Tensor:
    """Clear the small and faint pieces that would ruin the boxes of masks (N, P, h, w).

    A piece is a run of rows, or of columns, between empty ones. It weighs the sum of its logits.
    """
    inside = logits.clamp(min=0)
    light = []
    for profile in (inside.sum(3), inside.sum(2)):  # the weight of each row, then of each column
        piece = (profile == 0).cumsum(2)  # its number
        weights = F.pad(torch.zeros_like(profile), (0, 1)).scatter_add(2, piece, profile)
        is_light = weights.gather(2, piece) < SPECK * profile.sum(2, keepdim=True)
        light.append(is_light & (profile > 0))
    return logits.masked_fill(light[0][..., None] | light[1][:, :, None], OUTSIDE)


def confidence(logits: Tensor) -> Tensor:
    """The mean probability inside each mask of (..., H, W)."""
    inside = logits.clamp(min=0)
    area = inside.sign().sum((-2, -1))
    above_half = inside.sigmoid_().sub_(0.5).sum((-2, -1))  # zero outside the mask
    return (above_half + area / 2) / area.clamp(min=1)


def mask_scores(candidates: Candidates, plus: bool) -> Tensor:
    """Each mask's score (N, P). A detection's is their mean."""
    probabilities, _, logits = candidates
    if plus:  # a pair is only right if both masks are
        pair = probabilities * confidence(logits).prod(1)
        return pair[:, None].expand(-1, logits.shape[1])

    # FastInst's: the class probability times the confidence of the mask at the input's size.
    if torch.compiler.is_exporting():
        full_size = F.interpolate(logits, scale_factor=STRIDE, mode="bilinear")
        return probabilities[:, None] * confidence(full_size)
    masks = logits.flatten(0, 1)
    size = STRIDE * masks.shape[1], STRIDE * masks.shape[2]
    confidences = masks.new_zeros(len(masks))
    for piece in upsample(masks, *size, whole=not masks.is_cpu):
        confidences[piece.masks] = confidence(piece.logits)
    return probabilities[:, None] * confidences.view(logits.shape[:2])
