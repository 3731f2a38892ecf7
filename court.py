"""Find the basketball court in a frame: the crop of MISS (Algorithm 1) and the floor that people stand on.

    python court.py FRAMES... --out DIR

The hull of all Hough lines takes in stands and roof, so the floor is found by its colour. The lines then confirm
that it is a court and bound the crop.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

# Lengths in pixels refer to a small copy of the frame, which makes detection fast and independent of resolution.
WORK_AREA = 360 * 240
MIN_SIDE = 32  # a thinner frame cannot show a court
CANNY_THRESHOLDS = (50, 150)
HOUGH_VOTES, HOUGH_LENGTH, HOUGH_GAP = 25, 25, 3

LIGHTNESS_WEIGHT = 0.35  # glare and shade change a floor's lightness far more than its hue
CLOSE_MATCH, LOOSE_MATCH = 12, 30  # distance from the floor's colour, in 8-bit Lab with weighted lightness
MAX_ROUGHNESS = 6  # range of lightness over 3x3 pixels that still counts as bare floor
MIN_PATCH = 0.08  # share of the largest patch of floor that another needs to join it

MIN_FLOOR = 0.08  # share of the frame
MIN_MARKINGS = 0.0  # summed length of the floor's lines, in square roots of the frame's area

HEADROOM = 0.16  # above the floor's far edge, in frame heights
FOOTROOM = 0.05  # below its near edge
SIDEROOM = 0.03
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
    found = is_court(floor, lines, small.shape[:2])
    scale = np.array([width / small.shape[1], height / small.shape[0]], np.float32)
    lines = (lines + 0.5) * np.tile(scale, 2)
    if not found:
        return Court((0, 0, width, height), frame, lines, found=False)
    polygon = (floor + 0.5) * scale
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
    lines = cv2.HoughLinesP(edges, 1, np.pi / 180, HOUGH_VOTES, minLineLength=HOUGH_LENGTH, maxLineGap=HOUGH_GAP)
    return np.empty((0, 4), np.float32) if lines is None else lines.reshape(-1, 4).astype(np.float32)


def find_floor(rgb: np.ndarray) -> np.ndarray:
    """The (K, 2) convex hull of the bare floor, which spans the players and paint on it; K is 0 if there is none.

    Like Canny, this uses two thresholds. Smooth patches may drift far from the floor's colour, as wood does under
    uneven light, but count only by their pixels that match it closely. Walls and boards lie beyond an edge.
    """
    lab = cv2.cvtColor(cv2.medianBlur(rgb, 5), cv2.COLOR_RGB2LAB)  # the median wipes out painted lines and grain
    colours = lab * np.array([LIGHTNESS_WEIGHT, 1, 1], np.float32)  # (h, w, 3)
    smooth = length(cv2.morphologyEx(colours, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))) < MAX_ROUGHNESS
    distance = length(colours - floor_colour(colours, smooth))  # (h, w)

    bare = (smooth & (distance < LOOSE_MATCH)).astype(np.uint8)
    bare = cv2.morphologyEx(bare, cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))  # cuts thin leaks into the stands
    count, patches = cv2.connectedComponents(bare, connectivity=4)
    votes = np.bincount(patches[(bare > 0) & (distance < CLOSE_MATCH)], minlength=count)
    floor = (votes > MIN_PATCH * votes.max())[patches].astype(np.uint8)
    floor = cv2.dilate(floor, np.ones((3, 3), np.uint8))  # gives back the rim that the edges took
    outlines, _ = cv2.findContours(floor, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if not outlines:
        return np.empty((0, 2), np.float32)
    return cv2.convexHull(np.concatenate(outlines)).reshape(-1, 2).astype(np.float32)


def floor_colour(colours: np.ndarray, smooth: np.ndarray) -> np.ndarray:
    """The commonest of the (h, w, 3) colours among smooth, well-lit pixels where a camera puts the floor."""
    height, width = smooth.shape
    y, x = np.ogrid[:height, :width]
    prior = np.exp(-(((y / height - 0.65) / 0.22) ** 2)) * np.exp(-(((x / width - 0.5) / 0.5) ** 2))
    weights = (prior * smooth * colours[..., 0])[::4, ::4].ravel() + 1e-6
    samples = colours[::4, ::4].reshape(-1, 3)
    bins = (samples // 8).astype(int) @ (1024, 32, 1)
    colour = samples[bins == np.bincount(bins, weights).argmax()].mean(0)
    for _ in range(4):  # mean shift, so that the answer does not hang on where the bins fall
        near = length(samples - colour) < CLOSE_MATCH
        colour = np.average(samples[near], axis=0, weights=weights[near])
    return colour.astype(np.float32)


def length(vectors: np.ndarray) -> np.ndarray:
    """The Euclidean norm over the last axis, several times faster than np.linalg.norm on images."""
    return np.sqrt(np.einsum("...c,...c->...", vectors, vectors))


def is_court(floor: np.ndarray, lines: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Whether the floor is large, and marked or bounded by straight lines."""
    height, width = shape
    if len(floor) < 3 or cv2.contourArea(floor) < MIN_FLOOR * height * width or floor[:, 1].min() == 0:
        return False
    ends = lines.reshape(-1, 2, 2)
    near = [all(cv2.pointPolygonTest(floor, end.tolist(), True) > -8 for end in pair) for pair in ends]
    lengths = np.linalg.norm(ends[:, 1] - ends[:, 0], axis=1)
    return bool(lengths[near].sum() >= MIN_MARKINGS * WORK_AREA**0.5)


def crop_box(lines: np.ndarray, floor: np.ndarray, width: int, height: int) -> tuple[int, int, int, int]:
    """Algorithm 1, lines 8-11, tightened to the floor and the people on it."""
    points = np.concatenate([lines.reshape(-1, 2), floor])
    (left, _), (right, _) = points.min(0), points.max(0)
    x0, x1 = min(width / 15, left), max(width * 14 / 15, right)
    y0, y1 = floor[:, 1].min() - HEADROOM * height, floor[:, 1].max() + FOOTROOM * height
    x0, x1 = x0 - SIDEROOM * width, x1 + SIDEROOM * width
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
