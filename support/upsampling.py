"""Mask logits at an image's size, without computing the parts that are known to be empty.

`bench --only parts` times it against F.interpolate.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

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


def bilinear_matrix(pixels: int, cells: int, device: torch.device) -> Tensor:
    """(pixels, cells): the weight of each cell in each pixel, along one axis."""
    position = (torch.arange(pixels, device=device) + 0.5) * (cells / pixels) - 0.5
    distance = position.clamp(0, cells - 1)[:, None] - torch.arange(cells, device=device)
    return (1 - distance.abs()).relu()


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
    down = bilinear_matrix(height, h, logits.device)
    across = bilinear_matrix(width, w, logits.device)
    step = max(PIXELS_AT_ONCE // (height * width), 1) if whole else 1
    boxes = [[0, 0, w, h]] * count if whole else pixel_boxes(logits > 0).tolist()
    for i in range(0, count, step):
        x0, y0, x1, y1 = boxes[i]
        rows, y = reach(y0, y1, height, h)
        cols, x = reach(x0, x1, width, w)
        masks = slice(i, i + step)
        yield Piece(masks, rows, cols, down[rows, y] @ logits[masks, y, x] @ across[cols, x].T)
