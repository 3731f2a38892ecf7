"""Find shadow pairs or instances in photos, folders and videos. Writes overlays, mask PNGs and predictions.json."""

import json
import os
import shutil
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import closing
from itertools import count
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

import cli
import roi
from court import IMAGE_SUFFIXES
from data import read_image
from draw import captions, draw_instance, write_image
from fis import Config
from inference import Found, Patch, Predictor

VIDEO_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm"}
OTHER_PHOTOS = {".avif", ".gif", ".heic", ".heif", ".jfif"}  # tried too, so that one that cannot be read is named


class CocoWriter:
    """Writes a COCO file as the results arrive, so that a long video needs no more memory than a short one."""

    def __init__(self, path: Path, root: Path, config: Config) -> None:
        self.pairs, self.path, self.ids = config.paths == 2, path, config.category_ids
        names = {1: "Object", 2: "Shadow"} if self.pairs else dict(zip(config.category_ids, config.classes))
        self.head = {
            "info": {"description": "Model-labelled by FastInstShadow"},
            "root": str(root),
            "categories": [{"id": i, "name": name} for i, name in names.items()],
        }
        self.counts = {"images": 0, "annotations": 0}
        self.spools = {name: tempfile.TemporaryFile("w+", dir=path.parent) for name in self.counts}  # noqa: SIM115

    def append(self, section: str, entry: dict) -> None:
        self.counts[section] += 1
        self.spools[section].write(
            ",\n" * (self.counts[section] > 1) + json.dumps({"id": self.counts[section]} | entry)
        )

    def add_detection(self, found: Found, index: int, patches: list[Patch]) -> None:
        """To the latest image."""
        for path, patch in enumerate(patches):
            rle = patch.rle(*found.size)
            entry = {
                "image_id": self.counts["images"],
                "category_id": path + 1 if self.pairs else self.ids[int(found.labels[index])],
                "score": round(float(found.scores[index]), 5),
                "bbox": [patch.x, patch.y, *patch.mask.shape[::-1]],
                "area": int(np.count_nonzero(patch.mask)),
                "iscrowd": 0,
                "segmentation": rle | {"counts": rle["counts"].decode()},
            }
            self.append("annotations", entry | ({"association": index + 1} if self.pairs else {}))

    def close(self) -> None:
        partial = Path(f"{self.path}.partial")
        with partial.open("w") as file:
            file.write(json.dumps(self.head)[:-1])
            for section, spool in self.spools.items():
                with spool:
                    spool.seek(0)
                    file.write(f',\n"{section}": [\n')
                    shutil.copyfileobj(spool, file)
                    file.write("]")
            file.write("}\n")
        partial.replace(self.path)


def list_files(sources: list[Path], out: Path) -> tuple[Path, list[Path]]:
    """The folder that holds all sources, and the files to run on, apart from earlier output."""
    sources, files = [Path(os.path.abspath(source)) for source in sources], []
    written = [Path(os.path.abspath(out / name)) for name in ("overlays", "masks")]
    for source in sources:
        if not source.exists():
            raise ValueError(f"{source} does not exist")
        inside = [
            path
            for path in sorted(source.rglob("*"))
            if path.suffix.lower() in IMAGE_SUFFIXES | OTHER_PHOTOS | VIDEO_SUFFIXES
            and not (path.is_dir() or path.name.startswith("._") or any(map(path.is_relative_to, written)))
        ]
        files += inside if source.is_dir() else [source]
    if not files:
        raise ValueError(f"no images or videos in {', '.join(map(str, sources))}")
    return Path(os.path.commonpath([s if s.is_dir() else s.parent for s in sources])), list(dict.fromkeys(files))


def read_frames(video: cv2.VideoCapture, path: Path) -> Iterator[np.ndarray]:
    announced, read = video.get(cv2.CAP_PROP_FRAME_COUNT), 0
    while (bgr := video.read()[1]) is not None:
        read += 1
        yield cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
    if read < max(0.9 * announced, 1):  # containers only estimate the count
        raise ValueError(f"cannot read {path} " + (f"past frame {read} of {announced:.0f}" if read else "as a video"))


def record(found: Found, config: Config, rgb: np.ndarray, coco: CocoWriter, entry: dict, masks: Path | None) -> None:
    """Write one image's detections, and draw them into `rgb`. One detection is at full size at a time."""
    coco.append("images", entry | {"height": rgb.shape[0], "width": rgb.shape[1]})
    names = ("-object", "-shadow") if config.paths == 2 else ("",)
    for stale in masks.glob("[0-9][0-9][0-9]*.png") if masks else ():
        stale.unlink()
    for index, (patches, caption) in enumerate(zip(found.patches(), captions(found, config))):
        coco.add_detection(found, index, patches)
        draw_instance(rgb, index, patches, caption)
        if masks:
            for name, patch in zip(names, patches):
                mask = np.zeros(found.size, bool)
                mask[patch.region] = patch.mask
                write_image(masks / f"{index + 1:03}{name}.png", mask)


def run_file(predictor: Predictor, path: Path, name: Path, coco: CocoWriter, args: Namespace) -> None:
    """Outputs keep the whole relative name, suffix included, so that no two inputs share one."""
    overlay, masks, entry = args.out / "overlays" / name, args.out / "masks" / name, {"file_name": name.as_posix()}

    def annotate(rgb: np.ndarray, entry: dict, masks: Path | None) -> None:
        found = roi.detect(predictor, rgb, not args.no_crop)
        record(found if args.keep_repeats else found.distinct(), predictor.config, rgb, coco, entry, masks)

    if path.suffix.lower() not in VIDEO_SUFFIXES:
        rgb = read_image(path)
        annotate(rgb, entry, masks)
        write_image(Path(f"{overlay}.jpg"), rgb)
        return
    video, writer = cv2.VideoCapture(str(path)), cv2.VideoWriter()
    rate, total = video.get(cv2.CAP_PROP_FPS) or 30, int(video.get(cv2.CAP_PROP_FRAME_COUNT))
    overlay.parent.mkdir(parents=True, exist_ok=True)
    try:
        for frame, rgb in enumerate(tqdm(read_frames(video, path), name.name, total, leave=False, disable=None)):
            annotate(rgb, entry | {"frame": frame}, masks / f"{frame:06}" if args.frame_masks else None)
            if not frame and not writer.open(f"{overlay}.mp4", cv2.VideoWriter.fourcc(*"mp4v"), rate, rgb.shape[1::-1]):
                raise OSError(f"cannot write {overlay}.mp4")
            writer.write(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))
    finally:
        writer.release()


def main(argv: list[str] | None = None) -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, nargs="+", metavar="SOURCE", help="a photo, a folder or a video")
    parser.add_argument("--out", type=Path, help="default: a new folder under predictions/")
    parser.add_argument("--threshold", type=cli.number(float, 0, 1), default=0.5, help="lowest score to keep")
    parser.add_argument("--keep-repeats", action="store_true", help="keep near copies of a better detection")
    parser.add_argument("--frame-masks", action="store_true", help="write mask PNGs for a video's frames too")
    cli.add_predictor_options(parser)
    args = parser.parse_args(argv)
    args.out = args.out or next(out for n in count(1) if not (out := Path("predictions", str(n))).exists())

    root, files = list_files(args.sources, args.out)
    predictor, skipped = cli.predictor_from(args, args.threshold), 0
    args.out.mkdir(parents=True, exist_ok=True)
    with closing(CocoWriter(args.out / "predictions.json", root, predictor.config)) as coco:
        for path in tqdm(files, leave=False, disable=None):
            try:
                run_file(predictor, path, path.relative_to(root), coco, args)
            except ValueError as error:
                tqdm.write(f"skipped: {error}", sys.stderr)
                skipped += 1
    found = f"{coco.counts['annotations'] // predictor.config.paths} {'pairs' if coco.pairs else 'instances'}"
    print(f"{found} in {coco.counts['images']} images, written to {args.out}" + f"; {skipped} skipped" * (skipped > 0))
    return int(skipped > 0)


if __name__ == "__main__":
    cli.run(main)
