"""The MISS pipeline as plain functions on arrays, for any segmenter: roles, style, paste, GridMask, weight soup.

An image is (H, W, 3) uint8 RGB and its masks are (N, H, W) bool. A floor is a convex polygon (K, 2) of x, y in the
image's pixels; it may reach beyond the image, so a window of a frame works as well as the frame. No input is changed.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

    Weights = dict[str, Tensor]

BAND = 0.2  # the share of the floor's area, along its edge, where referees and coaches stand


# Section 3.2: roles


class Role(IntEnum):
    PLAYER = 0
    OFFICIAL = 1  # referee or coach
    BALL = 2


ROLE_NAMES = {
    Role.PLAYER: r"players?",
    Role.OFFICIAL: r"refs?|referees?|coach(es)?|officials?|umpires?",
    Role.BALL: r"(basket)?balls?",
}


def core(floor: np.ndarray) -> np.ndarray:
    """The floor without its band: the same outline, shrunk about its centroid."""
    moments = cv2.moments(floor.astype(np.float32))
    centre = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
    return centre + (floor - centre) * np.sqrt(1 - BAND)


def within(polygon: np.ndarray, point: Sequence[float], margin: float = 0) -> bool:
    return cv2.pointPolygonTest(polygon.astype(np.float32), (float(point[0]), float(point[1])), True) >= margin


def feet(mask: np.ndarray) -> tuple[float, float]:
    """The middle of the bottom of the mask's box."""
    x, y, w, h = cv2.boundingRect(mask.astype(np.uint8))
    return x + w / 2, y + h


def named_role(category: str) -> Role | None:
    words = re.findall("[a-z]+", category.lower())
    return next((role for role, names in ROLE_NAMES.items() if any(re.fullmatch(names, w) for w in words)), None)


def role_of(position: Sequence[float], floor: np.ndarray, category: str = "") -> Role:
    """The role that the category names, or else the one that goes with standing at `position`."""
    if (role := named_role(category)) is not None:
        return role
    return Role.PLAYER if within(core(floor), position) else Role.OFFICIAL


# Section 3.3: identity-based style


def restyle(image: np.ndarray, mask: np.ndarray, role: Role, rng: np.random.Generator) -> np.ndarray:
    """Inside the mask alone: RGB curves and hue for a player, brightness and salt-and-pepper for the others."""
    image, pixels = image.copy(), image[mask][None]  # (1, area, 3)
    if not pixels.size:
        return image
    if role == Role.PLAYER:
        knots = np.array([0, 64, 128, 192, 255])
        heights = knots + rng.normal(0, 20, (5,)) + rng.normal(0, 12, (3, 5))  # tone, then each channel's own
        curves = np.stack([np.interp(np.arange(256), knots, np.sort(y).clip(0, 255)) for y in heights], axis=1)
        hsv = cv2.cvtColor(cv2.LUT(pixels, curves[:, None].astype(np.uint8)), cv2.COLOR_RGB2HSV_FULL)
        hsv[..., 0] += rng.integers(256, dtype=np.uint8)  # wraps round the colour circle
        pixels = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)
    else:
        pixels = (pixels * rng.uniform(0.6, 1.4)).clip(0, 255)
        noisy = rng.random(pixels.shape[:2]) < rng.uniform(0, 0.03)
        pixels[noisy] = 255 * rng.integers(2, size=(noisy.sum(), 1))
    image[mask] = pixels[0]
    return image


# Section 3.4: location-based copy-paste


class Cutout(NamedTuple):
    """An instance lifted out of its frame."""

    image: np.ndarray  # (h, w, 3) its box
    mask: np.ndarray  # (h, w)
    label: int
    role: Role
    depth: float  # where it stood


def depth(y: float, floor: np.ndarray) -> float:
    """0 at the far edge of the floor, 1 at the near one."""
    return float(np.clip((y - floor[:, 1].min()) / np.ptp(floor[:, 1]), 0, 1))


def cut_out(image: np.ndarray, mask: np.ndarray, label: int, role: Role, floor: np.ndarray) -> Cutout:
    x, y, w, h = cv2.boundingRect(mask.astype(np.uint8))
    return Cutout(
        image[y : y + h, x : x + w].copy(), mask[y : y + h, x : x + w].copy(), label, role, depth(y + h, floor)
    )


def in_one_piece(mask: np.ndarray) -> bool:
    """Someone who is cut up by the people in front would look torn, or float, anywhere else."""
    areas = cv2.connectedComponentsWithStats(mask.astype(np.uint8))[2][1:, cv2.CC_STAT_AREA]
    return bool(len(areas) and areas.max() >= 0.95 * areas.sum())


def fit_growth(cutouts: Sequence[Cutout]) -> float:
    """How much taller people are at the near edge than at the far one: height = far height * (1 + growth * depth)."""
    people = np.array([(c.depth, len(c.mask)) for c in cutouts if c.role != Role.BALL]).reshape(-1, 2)
    if len(people) < 10 or people[:, 0].std() < 0.05:
        return 0.5  # too few to tell: a usual camera's
    slope, far = np.polyfit(people[:, 0], people[:, 1], 1)
    return float(np.clip(slope / max(far, 1), 0, 2))


class Placed(NamedTuple):
    cutout: Cutout
    feet: tuple[float, float]
    scale: float


def place(
    cutout: Cutout, shape: tuple[int, ...], floor: np.ndarray, rng: np.random.Generator, growth: float = 0.5
) -> Placed | None:
    """A random spot in the cutout's role's region that shows in an image of `shape`, or None if none turns up."""
    inner, height = core(floor), len(cutout.mask)
    for x, y in rng.uniform((0, 0.2 * height), (shape[1], shape[0] + 0.5 * height), (30, 2)):
        in_region = cutout.role == Role.BALL or within(inner, (x, y)) == (cutout.role == Role.PLAYER)
        if in_region and within(floor, (x, y), margin=0.08 * height):  # the farther foot is on the floor too
            return Placed(cutout, (x, y), (1 + growth * depth(y, floor)) / (1 + growth * cutout.depth))
    return None


def paste(
    image: np.ndarray, masks: np.ndarray, labels: np.ndarray, placed: Sequence[Placed], on_top: bool = False
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw from far to near, so that the nearer covers the farther; `on_top` ignores depth, as simple copy-paste does.

    Returns the image, the trimmed masks and the labels, without the instances that are wholly hidden.
    """
    image = image.copy()
    owner = np.full(image.shape[:2], -1, np.int16)
    nearness = np.full(image.shape[:2], -np.inf, np.float32)
    for i, mask in enumerate(masks):
        owner[mask], nearness[mask] = i, -np.inf if on_top else feet(mask)[1]
    all_labels = labels.tolist()
    for cutout, (x, y), scale in sorted(placed, key=lambda p: p.feet[1]):
        h, w = (max(round(length * scale), 1) for length in cutout.mask.shape)
        top, left = round(y) - h, round(x - w / 2)
        rows, cols = np.nonzero(cv2.resize(cutout.mask.astype(np.uint8), (w, h)))
        inside = (rows >= -top) & (rows < image.shape[0] - top) & (cols >= -left) & (cols < image.shape[1] - left)
        rows, cols = rows[inside], cols[inside]
        shown = nearness[top + rows, left + cols] < y
        rows, cols = rows[shown], cols[shown]
        image[top + rows, left + cols] = cv2.resize(cutout.image, (w, h))[rows, cols]
        owner[top + rows, left + cols] = len(all_labels)
        all_labels.append(cutout.label)
    masks = owner == np.arange(len(all_labels))[:, None, None]
    keep = masks.any((1, 2))
    return image, masks[keep], np.array(all_labels, int)[keep]


# Section 4.2: GridMask and weight soup


def grid_mask(image: np.ndarray, rng: np.random.Generator, ratio: float = 0.5) -> np.ndarray:
    """Black out a regular grid of squares whose side is up to `ratio` of their spacing. Labels stay as they are."""
    spacing = max(min(image.shape[:2]) * rng.uniform(0.1, 0.3), 2)
    side = spacing * rng.uniform(ratio / 3, ratio)
    rows, cols = ((np.arange(length) + rng.uniform(0, spacing)) % spacing < side for length in image.shape[:2])
    return image * ~(rows[:, None] & cols)[..., None]


def uniform_soup(ingredients: Sequence[Weights]) -> Weights:
    """The mean of state dicts that were fine-tuned from one start."""
    shapes = [{name: tensor.shape for name, tensor in weights.items()} for weights in ingredients]
    if not shapes or any(other != shapes[0] for other in shapes):
        raise ValueError("a soup needs one or more checkpoints of the same architecture")
    return {
        name: (sum((weights[name] for weights in ingredients[1:]), first) / len(ingredients)).to(first.dtype)
        for name, first in ingredients[0].items()
    }


def greedy_soup(ingredients: Sequence[Weights], rate: Callable[[Weights], float]) -> Weights:
    """Start from the best ingredient, and add each of the next best unless the soup then rates lower."""
    ranked = sorted(((rate(weights), weights) for weights in ingredients), key=lambda pair: -pair[0])
    best, kept = ranked[0][0], [ranked[0][1]]
    for _, weights in ranked[1:]:
        if (rating := rate(uniform_soup([*kept, weights]))) >= best:
            best, kept = rating, [*kept, weights]
    return uniform_soup(kept)
