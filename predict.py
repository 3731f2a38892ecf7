"""Find shadow pairs or instances in photos, folders and videos.

It writes overlays, mask PNGs and predictions.json.
"""

import re
import sys
from argparse import ArgumentParser, Namespace
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import numpy as np
from tqdm import tqdm

from inference import Found, Predictor
from support import options
from support.coco_file import PAIR_CATEGORIES, CocoFile
from support.images import encode_image
from support.interrupts import Interrupted, StopRequest
from support.listing import Listing, list_media
from support.outputs import Outputs, shortened
from support.video import VIDEO_SUFFIXES, Video, VideoWriter

MASK_NAME = re.compile(r"\d{3,}(-object|-shadow)?\.png")
JPEG_SIDE = 65_500  # a larger overlay is a PNG


class Job:
    """One run of the command. An output keeps its input's whole name, so that none is shared."""

    def __init__(self, predictor: Predictor, listing: Listing, args: Namespace) -> None:
        self.predictor = predictor
        self.listing = listing
        self.args = args
        self.stop = StopRequest()
        self.outputs = Outputs(args.out, [*listing.files, *args.weights], args.overwrite)
        config = predictor.config
        names = dict(zip(config.category_ids, config.classes))
        self.info: dict = {"description": "Model-labelled by FastInstShadow"}
        categories = PAIR_CATEGORIES if config.parts == 2 else names
        self.coco = CocoFile(categories, info=self.info, root=str(listing.root))

    def overlay_path(self, source: Path, suffix: str) -> Path:
        name = shortened(source.relative_to(self.listing.root))
        return self.args.out / "overlays" / f"{name}{suffix}"

    def mask_folder(self, source: Path) -> Path:
        return self.args.out / "masks" / shortened(source.relative_to(self.listing.root))

    def earlier_masks(self, source: Path) -> list[Path]:
        pngs = self.mask_folder(source).rglob("*.png")
        return [path for path in pngs if MASK_NAME.fullmatch(path.name)]

    def run(self) -> int:
        """Returns how many files were skipped. Whatever ends it, finished results are written."""
        results = self.args.out / "predictions.json"
        self.outputs.check(results)
        for source in self.listing.files:
            overlays = [self.overlay_path(source, suffix) for suffix in (".jpg", ".png", ".mp4")]
            self.outputs.check(*overlays, *self.earlier_masks(source))

        skipped = 0
        self.info["partial"] = True
        with self.stop:
            try:
                for source in tqdm(self.listing.files, leave=False, disable=None):
                    self.end_if_asked()
                    skipped += not self.try_file(source)
                del self.info["partial"]
            finally:
                if self.coco.counts["images"]:  # or there is nothing to put in the old one's place
                    with self.outputs.writing(results) as temporary:
                        self.coco.save(temporary)
        return skipped

    def end_if_asked(self) -> None:
        if self.stop.signal:
            done = f"{self.coco.counts['images']} images are in {self.args.out}, marked as partial"
            raise Interrupted(f"Stopped. The results of {done}.", self.stop.signal)

    def try_file(self, source: Path) -> bool:
        try:
            if source.suffix.lower() in VIDEO_SUFFIXES:
                self.run_video(source)
            else:
                self.run_photo(source)
        except ValueError as error:
            tqdm.write(f"skipped: {error}", sys.stderr)
            return False
        return True

    def run_photo(self, source: Path) -> None:
        found = self.predictor(source)
        self.remove_earlier_masks(source)
        self.write_masks(found, self.mask_folder(source))
        suffix = ".jpg" if max(found.size) <= JPEG_SIDE else ".png"
        overlay = encode_image(found.overlay(), suffix)
        self.outputs.write(self.overlay_path(source, suffix), overlay)
        self.record(found, source)

    def run_video(self, source: Path) -> None:
        video = Video(source, self.args.every)
        problem = None
        total = -(-video.announced // video.every)
        with (
            self.outputs.writing(self.overlay_path(source, ".mp4")) as temporary,
            closing(VideoWriter(temporary, video.rate / video.every)) as writer,
        ):
            try:
                for frame in tqdm(video, source.name, total, leave=False, disable=None):
                    found = self.predictor(frame.rgb)
                    if not frame.number:
                        self.remove_earlier_masks(source)
                    if self.args.frame_masks:
                        self.write_masks(found, self.mask_folder(source) / f"{frame.number:06}")
                    writer.write(found.overlay())
                    self.record(found, source, frame=frame.number, time=round(frame.time, 4))
                    self.end_if_asked()
            except (ValueError, Interrupted) as error:
                if not writer.written:
                    raise
                problem = error  # the frames so far are kept
        if problem:
            raise problem

    def record(self, found: Found, source: Path, **extra: object) -> None:
        height, width = found.size
        name = source.relative_to(self.listing.root).as_posix()
        if found.court:
            extra["floor"] = found.court.polygon.round().tolist() if found.court.found else None
        image = {"file_name": name, "height": height, "width": width, **extra}
        self.coco.add(image, found.to_coco())

    def remove_earlier_masks(self, source: Path) -> None:
        """There may be fewer now."""
        for path in self.earlier_masks(source):
            self.outputs.check(path)
            path.unlink()

    def write_masks(self, found: Found, folder: Path) -> None:
        """One is at full size at a time."""
        endings = ["-object", "-shadow"] if found.config.parts == 2 else [""]
        for number, patches in enumerate(found.patches(), start=1):
            for ending, patch in zip(endings, patches):
                mask = np.zeros(found.size, bool)
                mask[patch.region] = patch.mask
                self.outputs.write(folder / f"{number:03}{ending}.png", encode_image(mask, ".png"))


def new_folder() -> Path:
    """The first free one of predictions/1, predictions/2 and so on, taken at once."""
    Path("predictions").mkdir(exist_ok=True)
    for number in count(1):
        folder = Path("predictions", str(number))
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def main(argv: list[str] | None = None) -> int:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sources", type=Path, nargs="+", metavar="SOURCE", help="a photo, a folder or a video")
    add("--out", type=Path, help="default: a new folder under predictions/")
    add("--threshold", type=options.number(float, 0, 1), default=0.5, help="lowest score to keep")
    add("--every", type=options.number(int, 1), default=1, metavar="N", help="every N-th frame")
    add("--frame-masks", action="store_true", help="write mask PNGs for a video's frames too")
    options.add_overwrite(parser)
    options.add_predictor_options(parser)
    args = parser.parse_args(argv)
    if not args.weights:
        parser.error("--weights is required")

    listing = list_media(args.sources)
    if listing.passed_over:
        kinds = ", ".join(f"{n} {kind}" for kind, n in listing.passed_over.most_common())
        print(f"Passing over {listing.passed_over.total()} files: {kinds}")
    predictor = Predictor(
        *args.weights, threshold=args.threshold, **options.predictor_options(args)
    )
    args.out = args.out or new_folder()
    job = Job(predictor, listing, args)
    skipped = job.run()

    parts = predictor.config.parts
    found = f"{job.coco.counts['annotations'] // parts} {'pairs' if parts == 2 else 'instances'}"
    summary = f"{found} in {job.coco.counts['images']} images, written to {args.out}"
    print(f"{summary}; {skipped} skipped" if skipped else summary)
    return int(skipped > 0)


if __name__ == "__main__":
    options.run(main)
