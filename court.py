"""Find the basketball court in a frame: the crop of MISS (Algorithm 1) and the floor that people stand on.

    python court.py FRAMES... --out DIR

The hull of all Hough lines takes in stands and roof, so the floor is found by its colour. The lines then confirm
that it is a court and set the crop's sides.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

# Lines. Pixels here and below are those of a small copy of the frame, which is fast and alike at any resolution.
WORK_AREA = 360 * 240
MIN_SIDE = 32  # of the frame itself: a thinner one cannot show a court
CANNY_THRESHOLDS = (50, 150)
HOUGH_VOTES, HOUGH_LENGTH, HOUGH_GAP = 60, 40, 3

# Floor. Colour distances are in 8-bit Lab.
LAB_WEIGHTS = np.array([0.35, 1, 1], np.float32)  # glare and shade change lightness far more than hue
CLOSE_MATCH, LOOSE_MATCH = 12, 36  # distances from the floor's colour
MAX_ROUGHNESS = 6  # range of colour over 3x3 pixels that still counts as smooth
MIN_PATCH = 0.08  # close matches that a patch needs, as a share of the best patch's
PERSON_WIDTH, MIN_CONTACT = 18, 20  # a patch joins if this many of its pixels lie within a person's width of the floor
MIN_OVERLAP = 0.2  # or if this share of it lies in the floor's hull,
FAR_SLACK = 8  # provided that it rises no more than this above the floor
SQUARE = np.ones((3, 3), np.uint8)

# Court or not
MIN_FLOOR, MAX_FLOOR = 0.08, 0.75  # share of the frame
MIN_BRIGHTNESS = 0.7  # relative to the whole frame: a court is lit, while ground under open sky is dark
MIN_STRAIGHT, LINE_REACH = 160, 4  # this many pixels of the floor's outline must be this near to a Hough line

# Room for people beyond the floor, as shares of the frame's longer side
HEADROOM, SIDEROOM, FOOTROOM, MIN_FOOTROOM = 0.12, 0.04, 0.075, 0.01
BAND = 0.2  # Section 3.2: the outer share of the floor, where referees and coaches stand
IMAGE_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}


@dataclass(frozen=True, eq=False)
class Court:
    """A court in frame pixels. With none in view, the crop and the polygon are the whole frame."""

    crop: tuple[int, int, int, int]  # x0, y0, x1, y1, ends exclusive
    polygon: np.ndarray  # (K, 2) float32 x, y: the floor's convex outline
    lines: np.ndarray  # (L, 4) float32 x0, y0, x1, y1: all Hough segments, on the floor or not
    found: bool


def detect_court(rgb: np.ndarray) -> Court:
    """Find the court in an (H, W, 3) uint8 RGB frame of any size."""
    if not isinstance(rgb, np.ndarray):
        raise ValueError(f"expected an (H, W, 3) uint8 RGB array, got {type(rgb).__name__}")
    if rgb.dtype != np.uint8 or rgb.ndim != 3 or rgb.shape[2] != 3 or rgb.size == 0:
        raise ValueError(f"expected an (H, W, 3) uint8 RGB array, got {rgb.dtype} of shape {rgb.shape}")
    height, width = rgb.shape[:2]
    frame = np.array([(0, 0), (width, 0), (width, height), (0, height)], np.float32)
    if min(height, width) < MIN_SIDE:
        return Court((0, 0, width, height), frame, np.empty((0, 4), np.float32), found=False)

    small = shrink(rgb)
    lines, floor = find_lines(small), find_floor(small)
    found = is_court(small, floor, lines)
    scale = np.array([width / small.shape[1], height / small.shape[0]], np.float32)
    lines = (lines.astype(np.float32) + 0.5) * np.tile(scale, 2)  # + 0.5: pixel centres
    if not found:
        return Court((0, 0, width, height), frame, lines, found=False)
    polygon = (floor.astype(np.float32) + 0.5) * scale
    return Court(crop_box(lines, polygon, width, height), polygon, lines, found=True)


def shrink(rgb: np.ndarray) -> np.ndarray:
    """The frame at WORK_AREA pixels. Two steps, because area averaging is only fast for whole factors."""
    height, width = rgb.shape[:2]
    scale = (WORK_AREA / (height * width)) ** 0.5
    w, h = max(round(width * scale), 1), max(round(height * scale), 1)
    return cv2.resize(cv2.resize(rgb, (2 * w, 2 * h)), (w, h), interpolation=cv2.INTER_AREA)


def find_lines(rgb: np.ndarray) -> np.ndarray:
    """Algorithm 1, line 7: the (L, 4) Hough segments of the Canny edges."""
    edges = cv2.Canny(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), *CANNY_THRESHOLDS)
    edges = cv2.dilate(edges, np.ones((2, 1), np.uint8))  # or Hough loses a shallow line at each of its steps
    lines = cv2.HoughLinesP(edges, 1, np.pi / 90, HOUGH_VOTES, minLineLength=HOUGH_LENGTH, maxLineGap=HOUGH_GAP)
    return np.empty((0, 4), np.int32) if lines is None else lines.reshape(-1, 4)


def find_floor(rgb: np.ndarray) -> np.ndarray:
    """The floor's (K, 2) convex hull, which spans the people on it; K is 0 if nothing looks like a floor.

    Like Canny, this uses two thresholds. A smooth patch may drift far from the floor's colour, as wood does under
    uneven light, but counts only by its pixels that match closely. Walls and boards lie beyond an edge.
    """
    colours = cv2.cvtColor(cv2.medianBlur(rgb, 5), cv2.COLOR_RGB2LAB) * LAB_WEIGHTS  # (h, w, 3), without thin lines
    smooth = norm(cv2.morphologyEx(colours, cv2.MORPH_GRADIENT, SQUARE)) < MAX_ROUGHNESS  # (h, w)
    distance = norm(colours - floor_colour(colours, smooth))  # (h, w)
    bare = Patches(smooth & (distance < LOOSE_MATCH))
    votes = bare.count(distance < CLOSE_MATCH)
    floor = bare.select(votes > MIN_PATCH * votes.max())
    if not floor.any():
        return np.empty((0, 2), np.int32)
    beyond = np.zeros_like(floor)  # whatever reaches up here is a wall or a board
    beyond[: max(floor.any(1).argmax() - FAR_SLACK, 0)] = True

    # People cut off pieces of floor. Step sideways over them, once: more steps would cross the baseline.
    beside = cv2.dilate(floor.astype(np.uint8), np.ones((1, 2 * PERSON_WIDTH + 1), np.uint8)) > 0
    floor |= bare.select((bare.count(beside) > MIN_CONTACT) & (bare.count(beyond) == 0))

    # Paint and stained wood have other colours. They give themselves away by reaching into the hull.
    painted = Patches(smooth)
    sizes, low = painted.count(smooth), painted.count(beyond) == 0
    for _ in range(3):
        inside = cv2.fillConvexPoly(np.zeros(floor.shape, np.uint8), hull(floor), 1) > 0
        floor |= painted.select((painted.count(inside) > MIN_OVERLAP * sizes) & low)
    return hull(cv2.dilate(floor.astype(np.uint8), SQUARE))  # with the rim, which is never smooth


def floor_colour(colours: np.ndarray, smooth: np.ndarray) -> np.ndarray:
    """The commonest of the (h, w, 3) colours among smooth, well-lit pixels a little below the frame's middle."""
    colours, smooth = colours[::4, ::4], smooth[::4, ::4]
    y, x = np.linspace(0, 1, smooth.shape[0])[:, None], np.linspace(0, 1, smooth.shape[1])
    prior = np.exp(-(((y - 0.65) / 0.22) ** 2) - ((x - 0.5) / 0.5) ** 2)
    samples, weights = colours.reshape(-1, 3), (prior * smooth * colours[..., 0]).ravel() + 1e-6
    bins = (samples // 8).astype(int) @ (32 * 32, 32, 1)
    near = bins == np.bincount(bins, weights).argmax()
    for _ in range(5):  # mean shift, so that the answer does not hang on where the bins fall
        colour = np.average(samples[near], axis=0, weights=weights[near]).astype(np.float32)
        near = norm(samples - colour) < CLOSE_MATCH
    return colour


class Patches:
    """The connected parts of a mask, after cutting the thin leaks between them. Patch 0 is the background."""

    def __init__(self, mask: np.ndarray) -> None:
        opened = cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_OPEN, SQUARE)
        self.number, labels = cv2.connectedComponents(opened, connectivity=4)
        self.labels = labels.astype(np.intp)

    def count(self, mask: np.ndarray) -> np.ndarray:
        """How many pixels of an (h, w) mask each patch holds; none for the background."""
        return np.bincount(self.labels[mask & (self.labels > 0)], minlength=self.number)

    def select(self, chosen: np.ndarray) -> np.ndarray:
        """The (h, w) mask of the patches whose flag is set."""
        return chosen.take(self.labels)


def hull(mask: np.ndarray) -> np.ndarray:
    """The (K, 2) convex hull of a mask that is not empty."""
    outlines, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.convexHull(np.concatenate(outlines)).reshape(-1, 2)


def norm(vectors: np.ndarray) -> np.ndarray:
    """The Euclidean norm over the last axis, faster than np.linalg.norm on images."""
    return np.sqrt(np.einsum("...c,...c->...", vectors, vectors))


def is_court(rgb: np.ndarray, floor: np.ndarray, lines: np.ndarray) -> bool:
    """Whether the floor is of a likely size, well lit, and bounded by straight lines with its far edge in view."""
    if len(floor) < 3 or floor[:, 1].min() == 0:
        return False
    inside, outline, near_lines = np.zeros((3, *rgb.shape[:2]), np.uint8)
    cv2.fillConvexPoly(inside, floor, 1)
    cv2.polylines(outline, [floor], True, 1)
    cv2.polylines(near_lines, list(lines.reshape(-1, 2, 2)), False, 1, 2 * LINE_REACH + 1)
    straight = (outline & near_lines)[LINE_REACH:-LINE_REACH, LINE_REACH:-LINE_REACH].sum()  # off the frame's edge
    lit = sum(cv2.mean(rgb, inside)) > MIN_BRIGHTNESS * sum(cv2.mean(rgb))
    return bool(MIN_FLOOR < inside.mean() < MAX_FLOOR and lit and straight >= MIN_STRAIGHT)


def crop_box(lines: np.ndarray, floor: np.ndarray, width: int, height: int) -> tuple[int, int, int, int]:
    """Algorithm 1, lines 8-11, with the top and the bottom taken from the floor, as lines abound in the stands."""
    xs = np.concatenate([lines[:, 0], lines[:, 2], floor[:, 0]])  # a hull's box is the box of its points
    far, near, size = floor[:, 1].min(), floor[:, 1].max(), max(width, height)
    x0 = min(width / 15, xs.min()) - SIDEROOM * size
    x1 = max(width * 14 / 15, xs.max()) + SIDEROOM * size
    y0 = far - HEADROOM * size
    y1 = min(height * 8 / 9, near + FOOTROOM * size)
    y1 = max(y1, near + MIN_FOOTROOM * size)  # 8/9 must not cut the floor itself
    return max(int(x0), 0), max(int(y0), 0), min(int(x1), width), min(int(y1), height)


def draw_court(rgb: np.ndarray, court: Court) -> np.ndarray:
    """A copy of the frame with the band (yellow), lines (red), their hull (magenta), floor (green) and crop (blue)."""
    canvas = rgb.copy()
    thickness = max(round(max(rgb.shape) / 600), 1)

    def outline(points: np.ndarray, colour: tuple[int, int, int]) -> None:
        cv2.polylines(canvas, [points.round().astype(np.int32)], True, colour, thickness, cv2.LINE_AA)

    if court.found:
        moments = cv2.moments(court.polygon)
        centroid = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
        inner = centroid + (court.polygon - centroid) * (1 - BAND) ** 0.5
        cv2.fillPoly(canvas, [ring.round().astype(np.int32) for ring in (court.polygon, inner)], (255, 220, 0))
        cv2.addWeighted(canvas, 0.4, rgb, 0.6, 0, dst=canvas)
    for line in court.lines:
        outline(line.reshape(2, 2), (255, 0, 0))
    if len(court.lines):
        outline(cv2.convexHull(court.lines.reshape(-1, 2)), (255, 0, 255))
    x0, y0, x1, y1 = court.crop
    outline(court.polygon, (0, 255, 0))
    outline(np.array([(x0, y0), (x1 - 1, y0), (x1 - 1, y1 - 1), (x0, y1 - 1)]), (0, 160, 255))
    return canvas


def list_frames(source: Path, out: Path) -> list[Path]:
    """The images below a folder, apart from earlier drawings in `out`; any other path stands for itself."""
    if not source.is_dir():
        return [source]
    frames = sorted(path for path in source.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file())
    return [path for path in frames if not (path.match("*.court.jpg") and path.parent.samefile(out))]


def read_rgb(path: Path) -> np.ndarray:
    """Decode an image file. Unlike cv2.imread, this copes with any file name on Windows."""
    data = np.fromfile(path, np.uint8)
    bgr = cv2.imdecode(data, cv2.IMREAD_COLOR) if data.size else None
    if bgr is None:
        raise ValueError("not a readable image")
    return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Draw each frame's court and report the share of area kept.")
    parser.add_argument("frames", nargs="+", type=Path, help="image files, or folders to search recursively")
    parser.add_argument("--out", type=Path, default=Path("runs/court"), help="for the drawings (default: %(default)s)")
    args = parser.parse_args(argv)
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot use {args.out} as the output folder: {error.strerror}")

    # An empty folder stays in the list, to be reported like any other path that holds no image.
    paths = list(dict.fromkeys(path for source in args.frames for path in list_frames(source, args.out) or [source]))
    shares: list[float] = []
    for number, path in enumerate(paths, 1):
        drawing = args.out / f"{number:04d}-{path.stem[:200]}.court.jpg"  # numbered, as frames may share a name
        try:
            rgb = read_rgb(path)
            court = detect_court(rgb)
            cv2.imencode(".jpg", cv2.cvtColor(draw_court(rgb, court), cv2.COLOR_RGB2BGR))[1].tofile(drawing)
        except (OSError, ValueError, cv2.error) as error:
            print(f"{path}: skipped: {'no images in this folder' if path.is_dir() else error}", file=sys.stderr)
            continue
        x0, y0, x1, y1 = court.crop
        shares.append((x1 - x0) * (y1 - y0) / (rgb.shape[0] * rgb.shape[1]))
        print(f"{path}: {'' if court.found else 'no court in view, '}{shares[-1]:.1%} of the area kept")
    if shares:
        print(f"mean of {len(shares)} frame(s): {np.mean(shares):.1%} of the area kept; drawings are in {args.out}")
    return int(len(shares) < len(paths))


if __name__ == "__main__":
    sys.exit(main())
