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
SPECKS = 0.05  # of a mask's area, on each side, may lie far from the rest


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
    queries = index[likely] // class_count
    labels = index[likely] % class_count

    if fine:
        logits = FineMasks(masks, *fine).of(image, queries)
        logits = without_specks(unpadded(logits, size, stride=2))
    else:
        logits = unpadded(masks[image, queries].float(), size, STRIDE)
    found = Candidates(probabilities[likely], labels, logits)
    if not drop_repeats:
        return found

    order = mask_scores(found, plus=bool(fine)).mean(1).sort(descending=True).indices
    compared = logits[:, :1, ::2, ::2] if fine else logits
    iou = PLUS_REPEAT_IOU if fine else REPEAT_IOU
    first = order[indices_of(~is_repeat((compared > 0)[order], labels[order], iou))]
    return Candidates(*(tensor[first] for tensor in found))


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
    """Clear what lies far outside the bulk of each mask: a stray cell ruins its box."""
    inside = logits.clamp(min=0).sign_()
    far = []
    for profile in (inside.sum(3), inside.sum(2)):  # the area in each row, then in each column
        share = profile.cumsum(2) / profile.sum(2, keepdim=True).clamp(min=1)
        low = (share < SPECKS).sum(2, keepdim=True)
        high = (share < 1 - SPECKS).sum(2, keepdim=True)
        margin = (high - low) / 4 + 2
        position = torch.arange(profile.shape[2], device=logits.device)
        beyond = (position < low - margin) | (position > high + margin)
        # A limb that reaches out there is no speck: only a gap sets something apart.
        gap = profile == 0
        gaps = gap.cumsum(2)
        bulk = gaps.gather(2, torch.where(position < low, low, high).clamp(max=position[-1]))
        far.append(beyond & (gaps != bulk))
    return logits.masked_fill(far[0][..., None] | far[1][:, :, None], OUTSIDE)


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
