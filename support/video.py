"""Reading and writing videos.

A frame's number is its place in decoding from the start. Nothing here seeks: with a variable
rate, and in MPG and WebM files, seeking by number lands on another picture.
"""

import os
import sys
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

INDEXED = {".3gp", ".avi", ".m4v", ".mov", ".mp4"}  # these count their frames; others estimate
VIDEO_SUFFIXES = INDEXED | {".flv", ".m2ts", ".mkv", ".mpeg", ".mpg", ".mts", ".webm", ".wmv"}


class Frame(NamedTuple):
    number: int
    time: float  # seconds from the start
    rgb: np.ndarray  # (H, W, 3) uint8, upright


class Video:
    """Iterating gives every `every`-th frame, once."""

    def __init__(self, path: str | Path, every: int = 1) -> None:
        self.path = Path(path)
        self.every = every
        if not self.path.is_file():
            raise ValueError(f"{path} does not exist")
        self.capture = cv2.VideoCapture(str(self.path.absolute()))
        self.capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # a phone's rotation
        self.rate = self.capture.get(cv2.CAP_PROP_FPS) or 30
        self.announced = max(int(self.capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)
        self.passed = 0  # frames so far

    def advance_to(self, number: int) -> Frame | None:
        """A frame that has not been passed yet, or None beyond the end."""
        while self.passed <= number:
            if not self.capture.grab():
                return None
            self.passed += 1
        ok, bgr = self.capture.retrieve()
        time = self.capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
        return Frame(number, time, cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)) if ok else None

    def __iter__(self) -> Iterator[Frame]:
        frame = self.advance_to(0)
        if frame is None:
            raise ValueError(f"cannot read {self.path} as a video")
        while frame is not None:
            yield frame
            frame = self.advance_to(frame.number + self.every)
        if self.path.suffix.lower() in INDEXED and self.passed < self.announced:
            message = f"{self.path} is cut short, at frame {self.passed} of {self.announced}"
            if self.passed < 0.9 * self.announced:
                raise ValueError(message)
            print(message, file=sys.stderr)  # or was trimmed by an editor, which hides frames


@lru_cache(maxsize=1)
def open_video(path: Path, modified: int, process: int) -> Video:
    """The last video stays open, so that frames asked for in order are decoded once."""
    return Video(path)


def read_frame(path: Path, number: int) -> np.ndarray:
    """One frame, (H, W, 3) uint8."""
    identity = path, path.stat().st_mtime_ns, os.getpid()
    if open_video(*identity).passed > number:
        open_video.cache_clear()
    frame = open_video(*identity).advance_to(number)
    if frame is None:
        raise ValueError(f"cannot read frame {number} of {path}")
    return frame.rgb


class VideoWriter:
    """An MP4 file whose size is that of its first frame."""

    def __init__(self, path: Path, rate: float) -> None:
        self.path = path
        self.rate = rate
        self.writer = cv2.VideoWriter()
        self.written = 0

    def write(self, rgb: np.ndarray) -> None:
        if not self.written:
            codec = cv2.VideoWriter.fourcc(*"mp4v")
            if not self.writer.open(str(self.path), codec, self.rate, rgb.shape[1::-1]):
                raise OSError(f"cannot write {self.path}")
        self.writer.write(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))
        self.written += 1

    def close(self) -> None:
        """OpenCV reports no failed write, so count the frames that the file holds."""
        self.writer.release()
        if self.written and Video(self.path).announced != self.written:
            raise OSError(f"cannot write all of {self.path}: is the disk full?")
