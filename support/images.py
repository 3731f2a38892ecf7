"""Image files and objects to RGB arrays, as a viewer shows them, and back."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from support.video import read_frame

MAX_PIXELS = 250_000_000
# Some of these need a plug-in for Pillow. They are listed so that a failure is named.
IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpeg", ".jpg"}
IMAGE_SUFFIXES |= {".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
GENERATED = b"generated scene"  # the comment in such a file's header
GENERATED_WARNING = (
    "this model was trained on generated scenes alone, and what it finds in other images means "
    "nothing; train on labelled photos with --train"
)


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Read the header alone, so that a refusal is quick. Errors name the file."""
    pillows_limit = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = None  # it is below what a 200-megapixel phone takes
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                size = f"{image.width}x{image.height}"
                raise ValueError(f"{size} is over the limit of {MAX_PIXELS:,} pixels")
            yield image
    except Image.UnidentifiedImageError as error:
        cause = "it is damaged, or in a format that Pillow does not read, such as HEIC"
        raise ValueError(f"cannot read {path}: {cause}") from error
    except (OSError, ValueError, SyntaxError) as error:  # SyntaxError is a damaged PNG
        cause = getattr(error, "strerror", None) or str(error)
        raise ValueError(f"cannot read {path}: {cause}") from error
    finally:
        Image.MAX_IMAGE_PIXELS = pillows_limit


def inspect_image(path: Path) -> tuple[tuple[int, int], int]:
    """The height and width that a viewer shows, and the EXIF orientation (1 is upright)."""
    with open_image(path) as image:
        size = image.height, image.width
        image.draft(None, (1, 1))
        image.load()  # as small as can be, to meet a damaged file now and not hours into a run
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return size[::-1] if orientation in (5, 6, 7, 8) else size, orientation


def is_generated(source: object) -> bool:
    """Whether this is the file of a generated scene."""
    if not isinstance(source, str | Path):
        return False
    with open_image(Path(source)) as image:
        return image.info.get("comment") == GENERATED


def read_image(path: str | Path, frame: int | None = None, shrink: int = 1) -> np.ndarray:
    """An image or a video's frame, (H, W, 3) uint8. A JPEG may come `shrink` times smaller."""
    if frame is not None:
        return read_frame(Path(path), frame)
    with open_image(Path(path)) as image:
        image.draft(None, (max(image.width // shrink, 1), max(image.height // shrink, 1)))
        return as_shown(image)


def as_shown(image: Image.Image) -> np.ndarray:
    """A Pillow image upright, in eight bits and over white, (H, W, 3) uint8."""
    image.load()  # which turns a TIFF by itself
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def eight_bits(grey: np.ndarray) -> np.ndarray:
    """Deep grey in 0..255. Floats and 32 bits have no fixed white: it is the next usual one."""
    if grey.dtype.itemsize == 2:
        return (grey >> 8).astype(np.uint8)
    grey = np.nan_to_num(grey.astype(np.float32), posinf=0).clip(min=0)
    top = float(grey.max())
    white = next((usual for usual in (1, 255, 65535) if top <= 1.5 * usual), top)
    return (grey * (255 / white)).round().clip(max=255).astype(np.uint8)


def encode_image(image: np.ndarray, suffix: str) -> bytes:
    """The file of an RGB image, or of a boolean mask as a one-bit PNG."""
    if image.dtype == bool:
        ok, encoded = cv2.imencode(".png", image.view(np.uint8), [cv2.IMWRITE_PNG_BILEVEL, 1])
    else:
        ok, encoded = cv2.imencode(suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
    if not ok:
        raise ValueError(f"{image.shape[1]}x{image.shape[0]} pixels do not fit a {suffix} file")
    return encoded.tobytes()


def write_image(path: Path, image: np.ndarray) -> None:
    """cv2.imwrite hides failures, and fails on some names."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_image(image, path.suffix))
