"""Masks, captions and arrows on images."""

import colorsys
import math
from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from support.masks import Patch

BLACK = 0, 0, 0


def colour(index: int) -> tuple[int, ...]:
    """Golden-angle steps round the hue circle keep neighbours apart."""
    hue = (0.02 + 0.382 * index) % 1
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, 0.85, 1))


def draw_patch(canvas: np.ndarray, patch: Patch, tint: tuple[int, ...], line: int) -> list[int]:
    """Tint and outline a mask. Returns the x and y of its centre."""
    mask = patch.mask.astype(np.uint8)
    region = canvas[patch.region]
    blend = np.c_[0.6 * np.eye(3), 0.4 * np.array(tint)]
    cv2.copyTo(cv2.transform(region, blend), mask, region)
    outlines, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    cv2.drawContours(region, outlines, -1, tint, line)
    moments = cv2.moments(mask, binaryImage=True)
    x = patch.x + round(moments["m10"] / moments["m00"])
    y = patch.y + round(moments["m01"] / moments["m00"])
    return [x, y]


def draw_caption(canvas: np.ndarray, text: str, above: Patch, tint: tuple, line: int) -> None:
    scale = max(max(canvas.shape) / 1500, 0.35)
    font = cv2.FONT_HERSHEY_SIMPLEX
    x = above.x
    y = max(above.y - 3 * line, round(30 * scale))
    (width, height), _ = cv2.getTextSize(text, font, scale, line)
    cv2.rectangle(canvas, (x, y - height - line), (x + width, y + 2 * line), tint, -1)
    cv2.putText(canvas, text, (x, y), font, scale, BLACK, line, cv2.LINE_AA)


def overlay(
    rgb: np.ndarray, instances: Iterable[Sequence[Patch]], captions: Sequence[str] = ()
) -> np.ndarray:
    """A copy of the image with a colour for each instance, and an arrow from object to shadow."""
    canvas = rgb.copy()
    line = max(round(min(max(rgb.shape), 2 * min(rgb.shape[:2])) / 600), 1)
    for index, patches in enumerate(instances):
        tint = colour(index)
        centres = [draw_patch(canvas, patch, tint, line) for patch in patches if patch.mask.size]
        if len(centres) == 2:
            for ink, width in ((BLACK, 2 * line + 1), (tint, line)):
                cv2.arrowedLine(canvas, centres[0], centres[1], ink, width, cv2.LINE_AA, 0, 0.15)
        if captions and captions[index]:
            draw_caption(canvas, captions[index], patches[0], tint, line)
    return canvas


def sheet(images: Sequence[np.ndarray], columns: int = 4, side: int = 480) -> np.ndarray:
    """Images in a grid, each fitted into a square."""
    columns = min(columns, len(images))
    rows = math.ceil(len(images) / columns)
    canvas = np.full((rows * side, columns * side, 3), 255, np.uint8)
    for i, image in enumerate(images):
        scale = (side - 4) / max(image.shape[:2])
        height, width = (max(int(length * scale), 1) for length in image.shape[:2])
        y, x = (side * place for place in divmod(i, columns))
        small = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
        canvas[y : y + height, x : x + width] = small
    return canvas
