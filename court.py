"""Find the basketball court in a frame: MISS's crop (Algorithm 1), and the floor (Section 3.2).

    python court.py FRAMES... --out DIR

The paper takes the hull of all Hough lines as the court. That hull takes in stands and roof, so
we find the floor by its colour. The lines then confirm that it is a court, and set the crop's
sides. A frame is (H, W, 3) uint8 RGB, and the work is done on a small copy of h x w pixels.
"""

import argparse
import sys
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import cv2
import numpy as np

# Lines. Lengths here and below are in pixels of the small copy, so alike at any resolution.
WORK_AREA = 360 * 240
MIN_SIDE = 32  # of the frame itself: a thinner one cannot show a court
CANNY_THRESHOLDS = 50, 150
HOUGH = {"threshold": 60, "minLineLength": 40, "maxLineGap": 3}

# Room for people beyond the floor, as shares of the frame's longer side
HEADROOM = 0.115
SIDEROOM = 0.04
FOOTROOM = 0.075
MIN_FOOTROOM = 0.025

# Floor. Colour distances are in 8-bit Lab.
LAB_WEIGHTS = np.array([0.35, 1, 1], np.float32)  # glare and shade change mostly lightness
CLOSE_MATCH = 12  # distances from the floor's colour
LOOSE_MATCH = 36
MAX_ROUGHNESS = 6  # range of colour over 3x3 pixels that still counts as smooth
MIN_PATCH = 0.08  # close matches that a patch needs, as a share of the best patch's
PERSON_WIDTH = 18
MIN_CONTACT = 20  # a patch joins if this many of its pixels are within a person's width,
MIN_OVERLAP = 0.2  # or if this share of it lies in the floor's hull,
FAR_SLACK = 8  # provided that it rises no more than this above the floor
SQUARE = np.ones((3, 3), np.uint8)
LEG = np.ones((7, 3), np.uint8)  # what is rough over this much is more than a painted line

# Court or not
FLOOR_SHARE = 0.08, 0.75  # of the frame, at least and at most
MIN_BRIGHTNESS = 0.7  # relative to the frame: a court is lit, ground under open sky is darker
MIN_STRAIGHT = 160  # this many pixels of the floor's outline must lie
LINE_REACH = 4  # this near to a Hough line


@dataclass(frozen=True, eq=False)
class Court:
    """A court in the frame's pixels. With none in view, crop and polygon are the whole frame."""

    crop: tuple[int, int, int, int]  # x0, y0, x1, y1, ends exclusive
    polygon: np.ndarray  # (K, 2) float32 x, y: the floor's convex outline
    lines: np.ndarray  # (L, 4) float32 x0, y0, x1, y1: all Hough segments, on the floor or not
    found: bool


# Section 3.1: Algorithm 1


def detect_court(rgb: np.ndarray) -> Court:
    """Find the court in a frame (H, W, 3) of any size."""
    rgb = np.asarray(rgb)
    if rgb.dtype != np.uint8 or rgb.ndim != 3 or rgb.shape[2] != 3 or rgb.size == 0:
        raise ValueError(f"expected an (H, W, 3) uint8 RGB array, not {rgb.dtype} {rgb.shape}")
    height, width = rgb.shape[:2]
    whole = 0, 0, width, height
    corners = np.array([(0, 0), (width, 0), (width, height), (0, height)], np.float32)
    if min(height, width) < MIN_SIDE:
        return Court(whole, corners, np.empty((0, 4), np.float32), found=False)

    small = shrink(rgb)
    lines = find_lines(small)
    colours, smooth = surface(small)
    floor = find_floor(colours, smooth)
    found = is_court(small, floor, lines)

    # Back to the frame's pixels. The 0.5 is a pixel's centre.
    scale = np.array([width / small.shape[1], height / small.shape[0]], np.float32)
    lines = (lines.astype(np.float32) + 0.5) * np.tile(scale, 2)
    polygon = (floor.astype(np.float32) + 0.5) * scale
    if not found:
        return Court(whole, corners, lines, found=False)
    near = nearest_occupied(floor, smooth) * scale[1]
    return Court(crop_box(lines, polygon, near, width, height), polygon, lines, found=True)


def shrink(rgb: np.ndarray) -> np.ndarray:
    """The small copy (h, w, 3). In two steps, as area averaging is fast for whole factors only."""
    height, width = rgb.shape[:2]
    scale = (WORK_AREA / (height * width)) ** 0.5
    w = max(round(width * scale), 1)
    h = max(round(height * scale), 1)
    double = cv2.resize(rgb, (2 * w, 2 * h))
    return cv2.resize(double, (w, h), interpolation=cv2.INTER_AREA)


def find_lines(rgb: np.ndarray) -> np.ndarray:
    """Line 7 of Algorithm 1: the Hough segments (L, 4) of the Canny edges."""
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    edges = cv2.Canny(grey, *CANNY_THRESHOLDS)
    edges = cv2.dilate(edges, np.ones((2, 1), np.uint8))  # or a shallow line breaks at each step
    lines = cv2.HoughLinesP(edges, 1, np.pi / 90, **HOUGH)  # type: ignore[call-overload]
    return np.empty((0, 4), np.int32) if lines is None else lines.reshape(-1, 4)


def crop_box(
    lines: np.ndarray, floor: np.ndarray, near: float, width: int, height: int
) -> tuple[int, int, int, int]:
    """Lines 5, 6 and 8-11 of Algorithm 1: x0, y0, x1, y1 from lines (L, 4) and floor (K, 2).

    The top and the bottom come from the floor, because lines abound in the stands. Below the row
    `near` the floor is bare.
    """
    min_w = width / 15
    max_w = width * 14 / 15
    max_h = height * 8 / 9
    hull_xs = np.concatenate([lines[:, 0], lines[:, 2], floor[:, 0]])  # only their extent matters
    far = floor[:, 1].min()
    size = max(width, height)

    left = min(min_w, hull_xs.min()) - SIDEROOM * size
    right = max(max_w, hull_xs.max()) + SIDEROOM * size  # the paper prints min_w here
    top = far - HEADROOM * size  # the paper's 50 pixels, grown to the height of a person
    bottom = min(max_h, near + FOOTROOM * size)
    bottom = max(bottom, near + MIN_FOOTROOM * size)  # max_h must not cut someone on the floor
    return max(int(left), 0), max(int(top), 0), min(int(right), width), min(int(bottom), height)


# Section 3.2 needs the floor itself. How it is found is ours.


def surface(rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The colours (h, w, 3) without the thin lines, and where (h, w) they are smooth."""
    without_lines = cv2.medianBlur(rgb, 5)
    colours = cv2.cvtColor(without_lines, cv2.COLOR_RGB2LAB) * LAB_WEIGHTS
    roughness = norm(cv2.morphologyEx(colours, cv2.MORPH_GRADIENT, SQUARE))
    return colours, roughness < MAX_ROUGHNESS


def find_floor(colours: np.ndarray, smooth: np.ndarray) -> np.ndarray:
    """The floor's convex hull (K, 2), which spans the people on it. K is 0 if there is none.

    Like Canny, this uses two thresholds. A smooth patch may drift far from the floor's colour,
    as wood does under uneven light, but counts only by its pixels that match closely.
    """
    distance = norm(colours - floor_colour(colours, smooth))  # (h, w)

    bare = Regions(smooth & (distance < LOOSE_MATCH))
    votes = bare.count(distance < CLOSE_MATCH)
    floor = bare.select(votes > MIN_PATCH * votes.max())  # (h, w)
    if not floor.any():
        return np.empty((0, 2), np.int32)
    far_edge = floor.any(1).argmax()
    beyond = np.zeros_like(floor)  # whatever reaches up here is a wall or a board
    beyond[: max(far_edge - FAR_SLACK, 0)] = True

    # People cut off pieces of floor. Step sideways over them, once: more would cross the baseline.
    sideways = np.ones((1, 2 * PERSON_WIDTH + 1), np.uint8)
    beside = cv2.dilate(floor.astype(np.uint8), sideways) > 0
    floor |= bare.select((bare.count(beside) > MIN_CONTACT) & (bare.count(beyond) == 0))

    # Paint and stained wood have other colours, and give themselves away by reaching into the hull.
    painted = Regions(smooth)
    sizes = painted.count(smooth)
    is_low = painted.count(beyond) == 0
    for _ in range(3):
        inside = cv2.fillConvexPoly(np.zeros(floor.shape, np.uint8), hull(floor), 1) > 0
        floor |= painted.select((painted.count(inside) > MIN_OVERLAP * sizes) & is_low)
    return hull(cv2.dilate(floor.astype(np.uint8), SQUARE))  # with the rim, which is never smooth


def nearest_occupied(floor: np.ndarray, smooth: np.ndarray) -> int:
    """The lowest row in which anything covers the floor (K, 2); its near edge if nothing does.

    Someone who stands just in front of the floor covers it too, with the upper body.
    """
    inside = cv2.fillConvexPoly(np.zeros(smooth.shape, np.uint8), floor, 1)
    covered = cv2.morphologyEx(inside * ~smooth, cv2.MORPH_OPEN, LEG)
    rows = np.flatnonzero(covered.any(1))
    return int(rows[-1] if len(rows) else floor[:, 1].max())


def floor_colour(colours: np.ndarray, smooth: np.ndarray) -> np.ndarray:
    """The commonest (3,) of the colours (h, w, 3) among smooth, bright pixels below the middle."""
    colours = colours[::4, ::4]
    smooth = smooth[::4, ::4]
    y = np.linspace(0, 1, smooth.shape[0])[:, None]
    x = np.linspace(0, 1, smooth.shape[1])
    vertical = (y - 0.65) / 0.22
    horizontal = (x - 0.5) / 0.5
    prior = np.exp(-(vertical**2) - horizontal**2)  # where a camera usually has the floor
    weights = (prior * smooth * colours[..., 0]).ravel() + 1e-6
    samples = colours.reshape(-1, 3)

    bins = (samples // 8).astype(int) @ (32 * 32, 32, 1)
    near = bins == np.bincount(bins, weights).argmax()
    for _ in range(5):  # mean shift, so that the answer does not hang on where the bins fall
        colour = np.average(samples[near], axis=0, weights=weights[near]).astype(np.float32)
        near = norm(samples - colour) < CLOSE_MATCH
    return colour


class Regions:
    """The connected patches of a mask (h, w), without the thin leaks between them."""

    def __init__(self, mask: np.ndarray) -> None:
        opened = cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_OPEN, SQUARE)
        self.number, labels = cv2.connectedComponents(opened, connectivity=4)
        self.labels = labels.astype(np.intp)  # 0 is the background

    def count(self, mask: np.ndarray) -> np.ndarray:
        """How many pixels of a mask (h, w) each patch holds; none for the background."""
        return np.bincount(self.labels[mask & (self.labels > 0)], minlength=self.number)

    def select(self, chosen: np.ndarray) -> np.ndarray:
        """The mask (h, w) of the patches whose flag is set."""
        return chosen.take(self.labels)


def hull(mask: np.ndarray) -> np.ndarray:
    """The convex hull (K, 2) of a mask (h, w) that is not empty."""
    pixels = mask.astype(np.uint8)
    outlines, _ = cv2.findContours(pixels, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.convexHull(np.concatenate(outlines)).reshape(-1, 2)


def norm(vectors: np.ndarray) -> np.ndarray:
    """The Euclidean norm over the last axis."""
    return np.sqrt(np.einsum("...c,...c->...", vectors, vectors))


def is_court(rgb: np.ndarray, floor: np.ndarray, lines: np.ndarray) -> bool:
    """Whether the floor (K, 2) has a likely size, is well lit, and has straight edges."""
    if len(floor) < 3 or floor[:, 1].min() == 0:  # its far edge must be in view
        return False
    inside, outline, near_lines = np.zeros((3, *rgb.shape[:2]), np.uint8)
    cv2.fillConvexPoly(inside, floor, 1)
    cv2.polylines(outline, [floor], True, 1)
    cv2.polylines(near_lines, list(lines.reshape(-1, 2, 2)), False, 1, 2 * LINE_REACH + 1)

    off_the_border = np.s_[LINE_REACH:-LINE_REACH, LINE_REACH:-LINE_REACH]
    straight = (outline & near_lines)[off_the_border].sum() >= MIN_STRAIGHT
    lit = sum(cv2.mean(rgb, inside)) > MIN_BRIGHTNESS * sum(cv2.mean(rgb))
    likely_size = FLOOR_SHARE[0] < inside.mean() < FLOOR_SHARE[1]
    return bool(straight and lit and likely_size)


# The command: Figs. 3 and 6

FRAME_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}


def draw_court(rgb: np.ndarray, court: Court) -> np.ndarray:
    """A copy of the frame with lines (red), their hull (magenta), floor (green) and crop (blue)."""
    canvas = rgb.copy()
    thickness = max(round(max(rgb.shape) / 600), 1)

    def outline(points: np.ndarray, colour: tuple[int, int, int]) -> None:
        corners = points.reshape(-1, 2).round().astype(np.int32)
        cv2.polylines(canvas, [corners], True, colour, thickness, cv2.LINE_AA)

    for line in court.lines:
        outline(line, (255, 0, 0))
    if len(court.lines):
        outline(cv2.convexHull(court.lines.reshape(-1, 2)), (255, 0, 255))
    outline(court.polygon, (0, 255, 0))
    x0, y0, x1, y1 = court.crop
    cv2.rectangle(canvas, (x0, y0), (x1 - 1, y1 - 1), (0, 160, 255), thickness)
    return canvas


def list_frames(source: Path) -> list[Path]:
    """The images below a folder, apart from earlier drawings. Anything else stands for itself."""
    images = [path for path in source.rglob("*") if path.suffix.lower() in FRAME_SUFFIXES]
    frames = [path for path in images if path.is_file() and not path.match("*.court.jpg")]
    return sorted(frames) or [source]


def read_rgb(path: Path) -> np.ndarray:
    """An image file as (H, W, 3). Unlike cv2.imread, this copes with any name on Windows."""
    if path.is_dir():
        raise ValueError("no images in this folder")
    content = np.fromfile(path, np.uint8)
    bgr = cv2.imdecode(content, cv2.IMREAD_COLOR) if content.size else None
    if bgr is None:
        raise ValueError("not a readable image")
    return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)


def write_rgb(path: Path, rgb: np.ndarray, overwrite: bool) -> None:
    """Write a JPEG that ends in its own checksum. Unless told to, replace only such a file."""
    earlier = path.read_bytes() if path.exists() else b""
    if earlier and not overwrite and sha256(earlier[:-32]).digest() != earlier[-32:]:
        raise ValueError(f"{path} is not unchanged output of ours; pass --overwrite to replace it")
    _, jpeg = cv2.imencode(".jpg", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))
    path.write_bytes(jpeg.tobytes() + sha256(jpeg.tobytes()).digest())


def main(argv: list[str] | None = None) -> int:
    """Draw each frame's court, and report the share of the area that its crop keeps."""
    parser = argparse.ArgumentParser(description=main.__doc__)
    add = parser.add_argument
    add("frames", nargs="+", type=Path, help="image files, or folders to search")
    add("--out", type=Path, default=Path("runs/court"), help="default: %(default)s")
    add("--overwrite", action="store_true", help="also replace drawings that were changed")
    args = parser.parse_args(argv)
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot use {args.out} as the output folder: {error.strerror}")

    paths = dict.fromkeys(path for source in args.frames for path in list_frames(source))
    shares = []
    for number, path in enumerate(paths, start=1):
        drawing = args.out / f"{number:04d}-{path.stem[:50]}.court.jpg"  # frames may share a name
        try:
            rgb = read_rgb(path)
            court = detect_court(rgb)
            write_rgb(drawing, draw_court(rgb, court), args.overwrite)
        except (OSError, ValueError, cv2.error) as error:
            print(f"{path}: skipped: {error}", file=sys.stderr)
            continue
        x0, y0, x1, y1 = court.crop
        shares.append((x1 - x0) * (y1 - y0) / rgb[..., 0].size)
        note = "" if court.found else "no court in view, "
        print(f"{path}: {note}{shares[-1]:.1%} of the area kept")
    if shares:
        print(f"mean of {len(shares)} frame(s): {np.mean(shares):.1%}; drawings are in {args.out}")
    return int(len(shares) < len(paths))


if __name__ == "__main__":
    sys.exit(main())
