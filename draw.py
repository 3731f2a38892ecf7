"""Masks, captions and arrows on images."""

import colorsys
from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np

from fis import Config
from inference import Found, Patch


def colour(index: int) -> tuple[int, ...]:
    """Golden-angle steps round the hue circle keep neighbours apart."""
    return tuple(round(255 * c) for c in colorsys.hsv_to_rgb((0.02 + 0.382 * index) % 1, 0.85, 1))


def draw_instance(canvas: np.ndarray, index: int, patches: Sequence[Patch], caption: str = "") -> None:
    """Tint and outline an instance's masks in one colour, with an arrow from an object to its shadow."""
    tint, line = colour(index), max(round(max(canvas.shape) / 600), 1)
    blend = np.c_[0.6 * np.eye(3), 0.4 * np.array(tint)]
    centres = []
    for patch in patches:
        if patch.mask.size:
            mask, region = patch.mask.astype(np.uint8), canvas[patch.region]
            cv2.copyTo(cv2.transform(region, blend), mask, region)
            cv2.drawContours(region, cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0], -1, tint, line)
            m = cv2.moments(mask, binaryImage=True)
            centres.append((patch.x + round(m["m10"] / m["m00"]), patch.y + round(m["m01"] / m["m00"])))
    if len(centres) == 2:
        for ink, width in (((0, 0, 0), 2 * line + 1), (tint, line)):
            cv2.arrowedLine(canvas, centres[0], centres[1], ink, width, cv2.LINE_AA, tipLength=0.15)
    if caption:
        scale = max(max(canvas.shape) / 1500, 0.35)
        corner = patches[0].x, max(patches[0].y - 3 * line, round(30 * scale))
        (w, h), _ = cv2.getTextSize(caption, cv2.FONT_HERSHEY_SIMPLEX, scale, line)
        cv2.rectangle(canvas, (corner[0], corner[1] - h - line), (corner[0] + w, corner[1] + 2 * line), tint, -1)
        cv2.putText(canvas, caption, corner, cv2.FONT_HERSHEY_SIMPLEX, scale, (0, 0, 0), line, cv2.LINE_AA)


def captions(found: Found, config: Config) -> list[str]:
    names = [f"{name} " if len(config.classes) > 1 else "" for name in config.classes]
    return [f"{names[label]}{score:.2f}" for label, score in zip(found.labels.tolist(), found.scores.tolist())]


def overlay(rgb: np.ndarray, instances: Iterable[Sequence[Patch]], texts: Sequence[str] = ()) -> np.ndarray:
    canvas = rgb.copy()
    for index, patches in enumerate(instances):
        draw_instance(canvas, index, patches, texts[index] if texts else "")
    return canvas


def sheet(images: Sequence[np.ndarray], columns: int = 4, side: int = 480) -> np.ndarray:
    """Images in a grid, each fitted into a square."""
    canvas = np.full((-(-len(images) // columns) * side, min(columns, len(images)) * side, 3), 255, np.uint8)
    for i, image in enumerate(images):
        h, w = (max(length * (side - 4) // max(image.shape[:2]), 1) for length in image.shape[:2])
        y, x = i // columns * side, i % columns * side
        canvas[y : y + h, x : x + w] = cv2.resize(image, (w, h), interpolation=cv2.INTER_AREA)
    return canvas


def write_image(path: Path, image: np.ndarray) -> None:
    """Write an RGB image, or a boolean mask as a one-bit PNG. cv2.imwrite hides failures, and fails on some names."""
    if image.dtype == bool:
        ok, encoded = cv2.imencode(".png", image.view(np.uint8), [cv2.IMWRITE_PNG_BILEVEL, 1])
    else:
        ok, encoded = cv2.imencode(path.suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
    if not ok:
        raise ValueError(f"cannot encode {path}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded.tobytes())
