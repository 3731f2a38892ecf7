"""MISS's augmentation for any segmenter: `augment` is the whole, and its parts follow in order.

Section 3.5, inference on the court's crop alone, is in `inference.Predictor`, with the ensembles
and test-time sizes of Section 4.2. The command for soups is tools/soup.py.

An image is (H, W, 3) uint8 RGB, and its masks are (N, H, W) bool. A floor is a convex polygon
(K, 2) of x and y in the image's pixels, as `court.detect_court` finds it (Section 3.1). It may
reach beyond the image, so a window of a frame works as well as the frame. No input is changed.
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

BAND = 0.2  # Section 3.2: the share of the floor, along its edge, where the officials stand
GROWTH = 0.5  # how much taller people look at a floor's near edge, for a usual camera


def augment(
    image: np.ndarray,
    masks: np.ndarray,
    labels: np.ndarray,
    floor: np.ndarray,
    donors: Sequence[Cutout],
    rng: np.random.Generator,
    *,
    roles: Sequence[Role] | None = None,
    copies: int = 14,
    zoom: float = 1.0,
    growth: float = GROWTH,
    style: bool = True,
    anywhere: bool = False,
    gridmask: bool = False,
    soft: bool = False,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One training sample: the new image (H, W, 3), masks (N', H, W) and labels (N',).

    donors    instances of any frames, from `cut_out`; up to `copies` of them are pasted
    roles     of the masks; give them if there are balls, or if a window cuts off feet
    zoom      the image's scale, relative to the donors' frames
    growth    see `fit_growth`
    anywhere  ignore the floor when pasting: the "simple copy-paste" of Table 1
    soft      blur the outlines of the copies, which is ours: see `soften`
    """
    # Section 3.2: who is who, from where they stand.
    if roles is None:
        roles = [role_of(feet(mask), floor) for mask in masks]

    # Section 3.3: a new look that suits the role, for half of them.
    for mask, role in zip(masks, roles):
        if style and rng.random() < 0.5:
            image = restyle(image, mask, role, rng)

    # Section 3.4: more people and balls, each where its role is found.
    placed = []
    for _ in range(rng.integers(copies + 1) if donors else 0):
        donor = donors[int(rng.integers(len(donors)))]
        if rng.random() < 0.5:
            donor = donor.mirrored()
        if style:
            donor = donor._replace(image=restyle(donor.image, donor.mask, donor.role, rng))
        if anywhere:
            spot: Placed | None = place_anywhere(donor, image.shape, rng)
        else:
            spot = place(donor, image.shape, floor, rng, growth)
        if spot:
            placed.append(spot._replace(scale=spot.scale * zoom))
    image, masks, labels = paste(image, masks, labels, placed, on_top=anywhere, soft=soft)

    # Section 4.2
    if gridmask and rng.random() < 0.5:
        image = grid_mask(image, rng)
    return image, masks, labels


# Section 3.2: roles


class Role(IntEnum):
    """The paper's identities, or sub-classes."""

    PLAYER = 0
    OFFICIAL = 1  # referee or coach
    BALL = 2


ROLE_NAMES = {
    Role.PLAYER: r"players?",
    Role.OFFICIAL: r"refs?|referees?|coach(es)?|officials?|umpires?",
    Role.BALL: r"(basket)?balls?",
}


def core(floor: np.ndarray) -> np.ndarray:
    """The floor (K, 2) without its band: the same outline, shrunk about its centroid."""
    moments = cv2.moments(floor.astype(np.float32))
    centre = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
    return centre + (floor - centre) * np.sqrt(1 - BAND)


def within(polygon: np.ndarray, point: Sequence[float], margin: float = 0) -> bool:
    """Whether the point x, y lies in the polygon (K, 2), at least `margin` from its edge."""
    x, y = map(float, point)
    return cv2.pointPolygonTest(polygon.astype(np.float32), (x, y), True) >= margin


def feet(mask: np.ndarray) -> tuple[float, float]:
    """The x and y of the middle of the bottom of the box of a mask (H, W)."""
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
    return x + width / 2, y + height


def named_role(category: str) -> Role | None:
    """The role in a category's name, such as "head_coach". "human" has none."""
    words = re.findall("[a-z]+", category.lower())
    for role, pattern in ROLE_NAMES.items():
        if any(re.fullmatch(pattern, word) for word in words):
            return role
    return None


def role_of(position: Sequence[float], floor: np.ndarray, category: str = "") -> Role:
    """The role that the category names, or else the one that goes with standing at x, y."""
    named = named_role(category)
    if named is not None:
        return named
    return Role.PLAYER if within(core(floor), position) else Role.OFFICIAL


# Section 3.3: identity-based style transformation


def restyle(
    image: np.ndarray, mask: np.ndarray, role: Role, rng: np.random.Generator
) -> np.ndarray:
    """The image (H, W, 3) with a new look inside the mask (H, W) alone."""
    image = image.copy()
    if mask.any():
        transform = distort_colours if role == Role.PLAYER else add_noise
        image[mask] = transform(image[mask], rng)
    return image


def distort_colours(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For players: random RGB curves and another hue on pixels (n, 3), as if in another team."""
    knots = np.array([0, 64, 128, 192, 255])
    tone = knots + rng.normal(0, 20, 5)  # the part of the curve that all channels share
    curved = np.empty_like(pixels)
    for channel in range(3):
        heights = np.sort(tone + rng.normal(0, 12, 5)).clip(0, 255)
        curve = np.interp(np.arange(256), knots, heights)
        curved[:, channel] = curve[pixels[:, channel]]
    hsv = cv2.cvtColor(curved[None], cv2.COLOR_RGB2HSV_FULL)
    hsv[..., 0] += rng.integers(256, dtype=np.uint8)  # wraps round the colour circle
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)[0]


def add_noise(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For officials and balls: another brightness, and salt and pepper, on pixels (n, 3)."""
    pixels = (pixels * rng.uniform(0.6, 1.4)).clip(0, 255)
    noisy = rng.random(len(pixels)) < rng.uniform(0, 0.03)
    pixels[noisy] = 255 * rng.integers(2, size=(noisy.sum(), 1))
    return pixels


# Section 3.4: location-based copy-paste. Scaling and covering by depth are our reading.


class Cutout(NamedTuple):
    """An instance lifted out of its frame."""

    image: np.ndarray  # (h, w, 3) its box
    mask: np.ndarray  # (h, w)
    label: int
    role: Role
    depth: float  # where it stood

    def mirrored(self) -> Cutout:
        return self._replace(image=self.image[:, ::-1], mask=self.mask[:, ::-1])


class Placed(NamedTuple):
    """Where a cutout goes, and how large."""

    cutout: Cutout
    feet: tuple[float, float]  # x, y
    scale: float


def depth(y: float, floor: np.ndarray) -> float:
    """0 for a row at the far edge of the floor, 1 at the near one."""
    far = floor[:, 1].min()
    near = floor[:, 1].max()
    return float(np.clip((y - far) / (near - far), 0, 1))


def cut_out(
    image: np.ndarray, mask: np.ndarray, label: int, role: Role, floor: np.ndarray
) -> Cutout:
    """The instance under a mask (H, W), as a donor for pasting."""
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
    box = np.s_[y : y + height, x : x + width]
    return Cutout(image[box].copy(), mask[box].copy(), label, role, depth(y + height, floor))


def in_one_piece(mask: np.ndarray) -> bool:
    """Someone who is cut up by the people in front would look torn anywhere else."""
    _, _, statistics, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    areas = statistics[1:, cv2.CC_STAT_AREA]  # without the background
    return bool(len(areas) and areas.max() >= 0.95 * areas.sum())


def fit_growth(cutouts: Sequence[Cutout]) -> float:
    """Perspective, from the labels: height = height at the far edge * (1 + growth * depth)."""
    people = [cutout for cutout in cutouts if cutout.role != Role.BALL]
    depths = [person.depth for person in people]
    heights = [len(person.mask) for person in people]
    if len(people) < 10 or np.std(depths) < 0.05:  # too few to tell
        return GROWTH
    slope, far_height = np.polyfit(depths, heights, 1)
    return float(np.clip(slope / max(far_height, 1), 0, 2))


def place(
    cutout: Cutout,
    shape: tuple[int, ...],
    floor: np.ndarray,
    rng: np.random.Generator,
    growth: float = GROWTH,
) -> Placed | None:
    """A random spot in the role's region that shows in an image of `shape`, if one turns up."""
    inner = core(floor)
    height = len(cutout.mask)
    low = 0, 0.2 * height
    high = shape[1], shape[0] + 0.5 * height  # feet may lie below the image
    for x, y in rng.uniform(low, high, (30, 2)):
        on_floor = within(floor, (x, y), margin=0.08 * height)  # with the farther foot too
        role_there = Role.PLAYER if within(inner, (x, y)) else Role.OFFICIAL
        if on_floor and cutout.role in (role_there, Role.BALL):
            scale = (1 + growth * depth(y, floor)) / (1 + growth * cutout.depth)
            return Placed(cutout, (x, y), scale)
    return None


def place_anywhere(cutout: Cutout, shape: tuple[int, ...], rng: np.random.Generator) -> Placed:
    """A spot that takes no notice of the court, with the cutout's middle in the image."""
    x = rng.uniform(0, shape[1])
    y = rng.uniform(0, shape[0]) + len(cutout.mask) / 2
    return Placed(cutout, (x, y), 1.0)


def paste(
    image: np.ndarray,
    masks: np.ndarray,
    labels: np.ndarray,
    placed: Sequence[Placed],
    on_top: bool = False,
    soft: bool = False,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw from far to near, so that the nearer covers the farther; `on_top` covers all.

    Returns the image, the trimmed masks and the labels, without what is wholly hidden.
    """
    image = image.copy()
    owner = np.full(image.shape[:2], -1, np.int16)  # the instance that each pixel shows
    nearness = np.full(image.shape[:2], -np.inf, np.float32)  # the row where that one stands
    for i, mask in enumerate(masks):
        owner[mask] = i
        if not on_top:
            nearness[mask] = feet(mask)[1]

    all_labels = labels.tolist()
    for spot in sorted(placed, key=lambda spot: spot.feet[1]):
        rows, cols, colours = pixels_of(spot, image.shape)
        shown = nearness[rows, cols] < spot.feet[1]
        image[rows[shown], cols[shown]] = colours[shown]
        owner[rows[shown], cols[shown]] = len(all_labels)
        all_labels.append(spot.cutout.label)
    if soft:
        image = soften(image, owner, first_copy=len(masks))

    masks = owner == np.arange(len(all_labels))[:, None, None]
    visible = masks.any((1, 2))
    return image, masks[visible], np.array(all_labels, int)[visible]


def pixels_of(spot: Placed, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows (n,), columns (n,) and colours (n, 3) of a placed cutout within an image."""
    height, width = (max(round(length * spot.scale), 1) for length in spot.cutout.mask.shape)
    mask = cv2.resize(spot.cutout.mask.astype(np.uint8), (width, height))
    rows, cols = np.nonzero(mask)
    colours = cv2.resize(spot.cutout.image, (width, height))[rows, cols]
    x, y = spot.feet
    rows = rows + round(y) - height
    cols = cols + round(x - width / 2)
    inside = (rows >= 0) & (rows < shape[0]) & (cols >= 0) & (cols < shape[1])
    return rows[inside], cols[inside], colours[inside]


def soften(image: np.ndarray, owner: np.ndarray, first_copy: int) -> np.ndarray:
    """Ours: blur the image (H, W, 3) along the copies' outlines in the instance map (H, W).

    A cutout's edge is sharper than any that a lens gives, and lies exactly on its label.
    A network learns to trace that seam, which real people lack.
    """
    around = np.ones((3, 3), np.uint8)
    highest = cv2.dilate(owner, around)
    lowest = cv2.erode(owner, around)
    seam = (highest != lowest) & (highest >= first_copy)
    blurred = cv2.GaussianBlur(image, (0, 0), 0.8)
    return np.where(seam[..., None], blurred, image)


# Section 4.2: GridMask and model soup


def grid_mask(image: np.ndarray, rng: np.random.Generator, ratio: float = 0.5) -> np.ndarray:
    """Black out a grid of squares whose side is up to `ratio` of their spacing. Labels stay."""
    spacing = max(min(image.shape[:2]) * rng.uniform(0.1, 0.3), 2)
    side = spacing * rng.uniform(ratio / 3, ratio)  # the "variable intensity"
    rows = (np.arange(image.shape[0]) + rng.uniform(0, spacing)) % spacing < side
    cols = (np.arange(image.shape[1]) + rng.uniform(0, spacing)) % spacing < side
    hidden = rows[:, None] & cols
    return image * ~hidden[..., None]


def uniform_soup(ingredients: Sequence[Weights]) -> Weights:
    """The mean of state dicts that were fine-tuned from one start."""
    shapes = [{name: tensor.shape for name, tensor in each.items()} for each in ingredients]
    if not shapes or any(other != shapes[0] for other in shapes):
        raise ValueError("a soup needs one or more checkpoints of the same architecture")
    soup = {}
    for name, first in ingredients[0].items():
        total = sum((weights[name] for weights in ingredients[1:]), first)
        soup[name] = (total / len(ingredients)).to(first.dtype)
    return soup


def greedy_soup(ingredients: Sequence[Weights], rate: Callable[[Weights], float]) -> Weights:
    """Start from the best ingredient, and add each next best unless the soup then rates lower."""
    ratings = [rate(weights) for weights in ingredients]
    first, *others = np.argsort(np.negative(ratings), kind="stable")
    kept = [ingredients[first]]
    best = ratings[first]
    for i in others:
        rating = rate(uniform_soup([*kept, ingredients[i]]))
        if rating >= best:
            kept.append(ingredients[i])
            best = rating
    return uniform_soup(kept)
