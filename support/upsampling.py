"""Mask logits at an image's size, without computing the parts that are known to be empty.

`bench --only parts` times it against F.interpolate.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fis import neighbours

PIXELS_AT_ONCE = 2**26  # of whole masks


class Piece(NamedTuple):
    """Part of the upsampled logits (n, H, W). All outside the pieces is negative."""

    masks: slice
    rows: slice
    cols: slice
    logits: Tensor


def pixel_boxes(masks: Tensor) -> Tensor:
    """Boxes (..., 4) of boolean masks (..., H, W): x0, y0, x1, y1. An empty mask's is zero."""
    ones = masks.to(torch.uint8)
    profiles = ones.amax(-2), ones.amax(-1)
    low = [profile.argmax(-1) for profile in profiles]
    high = [profile.shape[-1] - profile.flip(-1).argmax(-1) for profile in profiles]
    return torch.stack(low + high, dim=-1) * profiles[0].amax(-1, keepdim=True)


def taps(pixels: int, cells: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The two cells (pixels, 2) that each pixel reads along one axis, and their weights."""
    position = (torch.arange(pixels, device=device) + 0.5) * (cells / pixels) - 0.5
    index, weight = neighbours(position.clamp(0, cells - 1), cells)
    return index.T.contiguous(), weight.T.contiguous()


def stretch(maps: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    """Maps (cells, ., .) to (pixels, ., .), by the `taps` of those pixels."""
    index = index.clamp(0, len(maps) - 1)  # a cut-out's margin stands for all beyond it
    rows = F.embedding_bag(
        index, maps.flatten(1).contiguous(), per_sample_weights=weight, mode="sum"
    )
    return rows.unflatten(1, maps.shape[1:])


def reach(low: int, high: int, pixels: int, cells: int) -> tuple[slice, slice]:
    """The pixels that the cells from `low` to `high` touch, and the cells that those read."""
    first = math.floor((low - 0.5) * pixels / cells)
    last = math.ceil((high + 0.5) * pixels / cells)
    return slice(max(first, 0), min(last, pixels)), slice(max(low - 1, 0), high + 1)


def upsample(logits: Tensor, height: int, width: int, whole: bool = False) -> Iterator[Piece]:
    """Resize logits (n, h, w) bilinearly, each within its own box.

    With `whole`, the pieces are few and large in place of many and small, as a GPU prefers.
    """
    count, h, w = logits.shape
    y_index, y_weight = taps(height, h, logits.device)
    x_index, x_weight = taps(width, w, logits.device)
    step = max(PIXELS_AT_ONCE // (height * width), 1) if whole else 1
    boxes = [[0, 0, w, h]] * count if whole else pixel_boxes(logits > 0).tolist()
    for i in range(0, count, step):
        x0, y0, x1, y1 = boxes[i]
        rows, y = reach(y0, y1, height, h)
        cols, x = reach(x0, x1, width, w)
        masks = slice(i, i + step)
        cut_out = logits[masks, y, x].permute(2, 0, 1)  # (x, n, y)
        wide = stretch(cut_out, x_index[cols] - x.start, x_weight[cols]).transpose(0, 2)
        full = stretch(wide, y_index[rows] - y.start, y_weight[rows])  # (rows, n, cols)
        yield Piece(masks, rows, cols, full.transpose(0, 1))
