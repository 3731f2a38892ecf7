"""Masks in their two compact forms: COCO's run lengths, and a patch cut to the mask's box."""

from typing import Any, NamedTuple, Self

import numpy as np
from pycocotools import mask as coco

RLE = dict[str, Any]  # COCO's compressed form: "size" and "counts"
Size = tuple[int, int]  # height, width
Box = tuple[int, int, int, int]  # x0, y0, x1, y1 in pixels, ends exclusive


def encode(mask: np.ndarray) -> RLE:
    """A mask (H, W) as run lengths."""
    return dict(coco.encode(np.asfortranarray(mask, np.uint8)))


def run_lengths(counts: bytes) -> np.ndarray:
    """Unpack COCO's string into the lengths of alternating runs of zeros and ones.

    pycocotools does not expose these, and can hang on a string whose runs are damaged.
    """
    # A character holds five bits of a number, the lowest first, and a bit for "more follow".
    characters = np.frombuffer(counts, np.uint8).astype(np.int64) - 48
    is_last = (characters & 32) == 0
    digits = characters & 31
    digits[is_last & (digits >= 16)] -= 32  # the highest digit carries the sign

    starts = np.flatnonzero(np.append(True, is_last[:-1]))
    widths = np.diff(starts, append=len(characters))
    places = np.arange(len(characters)) - np.repeat(starts, widths)
    runs = np.add.reduceat(digits << (5 * places), starts)

    # From the fourth on, a number is the difference from the last run of the same colour.
    runs[1::2] = runs[1::2].cumsum()
    runs[2::2] = runs[2::2].cumsum()
    return runs


def draw_mask(rle: RLE, size: Size, box: Box | None = None) -> np.ndarray:
    """The mask resized to `size` by nearest neighbour, or the part of that within `box`.

    It never decodes at full size, which pays on large photos: see `bench --only parts`.
    """
    height, width = rle["size"]
    x0, y0, x1, y1 = box or (0, 0, size[1], size[0])
    rows = (2 * np.arange(y0, y1) + 1) * height // (2 * size[0])  # the source of each row
    cols = (2 * np.arange(x0, x1) + 1) * width // (2 * size[1])

    left, top, box_width, box_height = coco.toBbox(rle)
    down = slice(*rows.searchsorted([top, top + box_height]))
    across = slice(*cols.searchsorted([left, left + box_width]))
    positions = cols[across, None] * height + rows[down]  # runs go column by column
    run = run_lengths(rle["counts"]).cumsum().searchsorted(positions, "right")

    mask = np.zeros((len(rows), len(cols)), bool)
    mask[down, across] = (run & 1).T  # the odd runs are the mask
    return mask


def fit_mask(rle: RLE, size: Size) -> RLE:
    """The mask stretched to `size`."""
    return rle if tuple(rle["size"]) == size else encode(draw_mask(rle, size))


def union(masks: list[RLE]) -> RLE:
    return dict(coco.merge(list[Any](masks)))


def to_rle(segmentation: Any, frame: Size) -> RLE:
    """Any of COCO's three forms of a mask, or None. Polygons lie in a frame of the given size."""
    if not segmentation or isinstance(segmentation, list):
        return polygons_to_rle(segmentation or [], frame)
    height, width = map(int, segmentation["size"])
    counts = segmentation["counts"] or [0]
    if isinstance(counts, str):
        counts = counts.encode()
    elif isinstance(counts, list):
        counts = [int(run) for run in counts]
    runs = np.array(counts) if isinstance(counts, list) else run_lengths(counts)
    if runs.sum() != height * width or runs.min() < 0:
        raise ValueError(f"its run lengths do not add up to {width}x{height} pixels")
    rle: Any = {"size": [height, width], "counts": counts}
    return dict(coco.frPyObjects(rle, height, width)) if isinstance(counts, list) else rle


def polygons_to_rle(rings: list, frame: Size) -> RLE:
    if rings and not isinstance(rings[0], list):  # one polygon, without the list around it
        rings = [rings]
    polygons = [np.array(ring, float).reshape(-1, 2).ravel() for ring in rings]
    if not all((abs(polygon) < 1e6).all() for polygon in polygons):
        raise ValueError("a polygon has a coordinate that is not a position in an image")
    outlines = [polygon.tolist() for polygon in polygons if len(polygon) >= 6]
    if not outlines:
        return Patch.of(np.zeros((0, 0), bool)).rle(*frame)
    return dict(coco.merge(coco.frPyObjects(outlines, *frame)))


class Patch(NamedTuple):
    """The part of a full-size mask that lies within its box."""

    x: int
    y: int
    mask: np.ndarray  # bool; of shape (0, 0) for an empty mask

    @classmethod
    def of(cls, mask: np.ndarray, x: int = 0, y: int = 0) -> Self:
        """The patch of a mask whose top left corner lies at x, y."""
        rows = np.flatnonzero(mask.any(1))
        cols = np.flatnonzero(mask.any(0))
        if not len(rows):
            return cls(0, 0, mask[:0, :0])
        inside = mask[rows[0] : rows[-1] + 1, cols[0] : cols[-1] + 1]
        return cls(x + int(cols[0]), y + int(rows[0]), inside)

    @classmethod
    def from_rle(cls, rle: RLE) -> Self:
        x, y, width, height = map(int, coco.toBbox(rle))
        return cls(x, y, draw_mask(rle, rle["size"], (x, y, x + width, y + height)))

    @property
    def region(self) -> tuple[slice, slice]:
        """Its rows and columns in the full-size mask."""
        height, width = self.mask.shape
        return slice(self.y, self.y + height), slice(self.x, self.x + width)

    def rle(self, height: int, width: int) -> RLE:
        """The full-size mask's run lengths, at a cost that follows the patch's size."""
        changes = np.diff(self.mask, axis=0, prepend=False, append=False)
        row, col = np.divmod(np.flatnonzero(changes), max(self.mask.shape[1], 1))
        edges, times = np.unique((self.x + col) * height + self.y + row, return_counts=True)
        edges = edges[(times == 1) & (edges < height * width)]  # a run may span two columns
        runs = np.diff(edges, prepend=0, append=height * width)
        plain: Any = {"size": [height, width], "counts": runs.tolist()}
        return dict(coco.frPyObjects(plain, height, width))
