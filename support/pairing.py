"""Which shadow belongs to which object, in a file that has no links.

There are two witnesses: where the masks lie, and the order of the records, which is SOBA's link.
"""

from typing import NamedTuple

import cv2
import numpy as np
from scipy.optimize import linear_sum_assignment

from support.masks import RLE, Patch, draw_mask

SIDE = 384  # distances are in pixels of a copy with this longer side
TOUCHING = 3.0
TIE = 0.02  # pairings whose costs differ by less than this share are equally good
CREDIBLE = 0.8  # order counts as a link if position confirms this share of it

Pairs = list[tuple[int, int]]  # indices of an object and its shadow


class Layout(NamedTuple):
    """How one image's objects and shadows lie. Both are (objects, shadows)."""

    gap: np.ndarray  # the least distance from the shadow to the object
    cost: np.ndarray  # that, plus a tenth of the mean distance

    def total(self, pairs: Pairs) -> float:
        return sum(self.cost[pair] for pair in pairs)

    def nearest(self, without: tuple[int, int] | None = None) -> Pairs:
        """The pairing of least cost."""
        cost = self.cost.copy()
        if without:
            cost[without] = 1e9
        objects, shadows = linear_sum_assignment(cost)
        return list(zip(objects.tolist(), shadows.tolist()))

    def in_order(self) -> Pairs | None:
        objects, shadows = self.cost.shape
        return [(k, k) for k in range(objects)] if objects == shadows else None

    def tied(self) -> bool:
        """Whether another pairing is as good as the nearest."""
        best = set(self.nearest())
        for pair in best:
            other = set(self.nearest(without=pair))
            ours = self.total(list(best - other))
            if other != best and self.total(list(other - best)) <= (1 + TIE) * ours:
                return True
        return False

    def refutes(self, pairs: Pairs) -> bool:
        """Whether `pairs` joins only masks that lie apart where others, which touch, could be."""
        best = set(self.nearest())
        touch = all(self.gap[pair] <= TOUCHING for pair in best - set(pairs))
        apart = all(self.gap[pair] > TOUCHING for pair in set(pairs) - best)
        return touch and apart


def measure(objects: list[RLE], shadows: list[RLE]) -> Layout:
    gap = np.zeros((len(objects), len(shadows)))
    cost = gap.copy()
    if gap.size > 1:
        shadow_pixels = [np.nonzero(small(shadow)) for shadow in shadows]
        for i, thing in enumerate(objects):
            distance = cv2.distanceTransform((~small(thing)).view(np.uint8), cv2.DIST_L2, 5)
            gap[i] = [distance[pixels].min() for pixels in shadow_pixels]
            cost[i] = gap[i] + [distance[pixels].mean() / 10 for pixels in shadow_pixels]
    return Layout(gap, cost)


def small(rle: RLE) -> np.ndarray:
    """The mask with SIDE as its longer side. One too thin to survive keeps a pixel."""
    scale = SIDE / max(rle["size"])
    height, width = (max(round(length * scale), 1) for length in rle["size"])
    mask = draw_mask(rle, (height, width))
    if not mask.any():
        patch = Patch.from_rle(rle)
        mask[min(int(patch.y * scale), height - 1), min(int(patch.x * scale), width - 1)] = True
    return mask


def position_confirms_order(layouts: list[Layout]) -> bool:
    """Whether the file's k-th objects nearly always lie by its k-th shadows."""
    votes = [
        thing == shadow
        for layout in layouts
        if layout.cost.size > 1 and layout.in_order() and not layout.tied()
        for thing, shadow in layout.nearest()
    ]
    return bool(votes) and sum(votes) >= CREDIBLE * len(votes)


def choose_pairs(layout: Layout, trust_order: bool) -> Pairs:
    """One image's pairs. Even a trusted order gives way where position plainly refutes it."""
    ordered = layout.in_order()
    if ordered and trust_order and not layout.refutes(ordered):
        return ordered
    if layout.tied() and not (trust_order and ordered == layout.nearest()):
        objects, shadows = layout.cost.shape
        raise ValueError(
            f"ambiguous pairing: {objects} objects and {shadows} shadows have no association, "
            "and can be paired equally well in two ways; give each pair an 'association'"
        )
    return layout.nearest()
