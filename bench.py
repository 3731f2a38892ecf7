"""Time each feature through the interface that users call, beside Mask R-CNN and the plain float32 network."""

import io
import json
import platform
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.models.detection import maskrcnn_resnet50_fpn

import cli
import evaluate
import predict
import prepare
import recipe
import roi
import synthetic
from court import detect_court
from data import collate, cut, encode, read_annotations, read_image
from draw import write_image
from fis import FIS, Config
from inference import Predictor, pick_device
from metrics import FILES, Results
from trainer import Trainer

KEPT = 10  # detections an image, whatever the weights
Rows = Iterator[tuple[str, float, str]]  # what, figure, unit


def timed(function: Callable[[], Any], runs: int = 5, warm_up: int = 1) -> float:
    """The median, in milliseconds."""
    times = []
    for _ in range(warm_up + runs):
        start = time.perf_counter()
        with redirect_stdout(io.StringIO()):
            function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return median(times[warm_up:])


def masks(predictor: Predictor, rgb: np.ndarray) -> torch.Tensor:
    return predictor(rgb).masks


def scene(height: int, width: int, seed: int = 0) -> np.ndarray:
    return cv2.resize(synthetic.shadow_scene(np.random.default_rng(seed), 384)[0], (width, height))


def write_photos(folder: Path, sizes: list[tuple[int, int]]) -> Path:
    """Scenes of these sizes, and the annotation file that it returns."""
    truth, images = Results(), []
    for i, (height, width) in enumerate(sizes):
        rgb, pairs = synthetic.shadow_scene(np.random.default_rng(i), 384)
        write_image(folder / f"{i}.jpg", cv2.resize(rgb, (width, height)))
        images.append({"id": i, "file_name": f"{i}.jpg", "height": height, "width": width})
        for pair in pairs.astype(np.uint8):
            truth.add(i, [encode(cv2.resize(mask, (width, height))) for mask in pair])
    annotations = [entry | {"association": entry["association_id"]} for entry in truth.instances]
    categories = [{"id": 1, "name": "object"}, {"id": 2, "name": "shadow"}]
    (folder / "labels.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return folder / "labels.json"


class Bench:
    """Each name in PARTS is a method that yields its figures."""

    PARTS = "api", "commands", "scoring", "training", "court"
    MIXED = (480, 640), (683, 1024), (1024, 768), (154, 220), (720, 1280), (2736, 3648), (600, 600), (427, 640)

    def __init__(self, args: Namespace, folder: Path) -> None:
        self.args, self.folder, self.device = args, folder, pick_device(args.device)
        self.size = (640, 853) if self.device.type == "cpu" else (800, 1216)
        self.runs = 7 if self.device.type == "cpu" else 50
        self.machine = ["--device", args.device, "--precision", args.precision]
        torch.manual_seed(0)
        self.model = FIS.load(args.weights) if args.weights else FIS(Config(size=self.size[0])).eval()
        self.model.save(weights := folder / "model.pt")
        self.weights = ["--weights", str(weights), *self.machine]

    def predictor(self, model: FIS, **options: Any) -> Predictor:
        defaults = {"threshold": 0, "limit": KEPT, "device": self.args.device, "precision": self.args.precision}
        return Predictor(model, **defaults | options)

    def command(self, title: str, script: str, *arguments: Any) -> Rows:
        """Time and peak memory of a new process. A small one starts it, as a child inherits its parent's peak."""
        watch = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); print(r.getrusage(-1)[2])"
        line = [sys.executable, "-c", watch, sys.executable, Path(__file__).with_name(script), *arguments]
        start = time.perf_counter()
        printed = subprocess.run(list(map(str, line)), check=True, capture_output=True).stdout
        yield f"{title}, with start-up", time.perf_counter() - start, "s"
        yield f"{title}, peak memory", int(printed.split()[-1]) / (2**20 if sys.platform == "darwin" else 2**10), "MiB"

    @torch.no_grad()
    def api(self) -> Rows:
        """Host image in, full-size masks on the device."""
        (height, width), rgb = self.size, scene(*self.size)
        where, run = f"{height}x{width}", partial(timed, runs=self.runs, warm_up=4)
        options = {"weights_backbone": None, "box_score_thresh": 0, "box_detections_per_img": 2 * KEPT}
        rcnn = maskrcnn_resnet50_fpn(min_size=height, max_size=width, **options).eval().to(self.device)
        model = FIS(replace(self.model.config, size=height, max_size=2 * height)).eval().to(self.device)
        model.load_state_dict(self.model.state_dict())

        def image() -> torch.Tensor:
            return torch.from_numpy(rgb).to(self.device).permute(2, 0, 1).contiguous()[None]

        def plain() -> torch.Tensor:
            return F.interpolate(model(image()).predictions[-1].masks[0, :KEPT], scale_factor=8, mode="bilinear") > 0

        baseline = run(lambda: rcnn(image() / 255))
        yield f"Mask R-CNN R50-FPN, float32, {len(rcnn(image() / 255)[0]['masks'])} masks, {where}", baseline, "ms"
        yield f"plain network, float32, {where}", run(plain), "ms"
        paths: dict[str, dict] = {"float32": {"precision": "fp32"}, "default": {}}
        paths |= {"compiled": {"compile": True}} if self.args.compile else {}
        photos = [scene(500, w) for w in range(400, 760, 60)]
        for name, path in paths.items():
            fast = self.predictor(model, **path)
            yield f"Predictor, {name}, first three calls", sum(timed(partial(fast, rgb), 1, 0) for _ in range(3)), "ms"
            yield f"Predictor, {name}, {where}", (took := run(partial(masks, fast, rgb))), "ms"
            yield f"Predictor, {name}, against Mask R-CNN", baseline / took, "x"
            yield f"network alone, {name}", run(partial(fast.networks[0], image()[..., : width // 8 * 8])), "ms"
            new = median(timed(partial(masks, fast, photo), 1, 0) for photo in photos)
            yield f"Predictor, {name}, each shape new", new, "ms"
        deep = self.predictor(FIS(replace(model.config, layers=3)), **path)
        yield f"Predictor, {name}, d3, {where}", run(partial(masks, deep, rgb)), "ms"
        for h, w in ((154, 220), (3000, 4000)):
            yield f"Predictor, {name}, photo of {h}x{w}", timed(partial(masks, fast, scene(h, w)), 3, 3), "ms"

    def commands(self) -> Rows:
        out = ["--out", str(self.folder / "out"), "--keep-repeats"]
        labels = write_photos(self.folder / "mixed", list(self.MIXED))
        options = [*self.weights, *out, "--threshold", "0", "--limit", str(KEPT)]
        yield from self.command("predict.py, one small photo", "predict.py", labels.with_name("3.jpg"), *options)
        yield from self.command("predict.py, 8 photos of mixed sizes", "predict.py", labels.parent, *options)
        yield from self.command("evaluate.py, the same", "evaluate.py", "--annotations", labels, *self.weights)
        labels = write_photos(self.folder / "large", [(3000, 4000)])
        everything = [labels.parent, *self.weights, *out, "--threshold", "0"]
        yield from self.command("predict.py, 12 megapixels, 100 pairs", "predict.py", *everything)
        yield from self.command("evaluate.py, the same photo", "evaluate.py", "--annotations", labels, *self.weights)

        video = self.args.video or self.folder / "clip.mp4"
        if not self.args.video:
            writer = cv2.VideoWriter(str(video), cv2.VideoWriter.fourcc(*"mp4v"), 30, (1280, 720))
            for i in range(40):
                writer.write(np.roll(scene(720, 1280), 4 * i, axis=1))
            writer.release()
        frames, fast = int(cv2.VideoCapture(str(video)).get(cv2.CAP_PROP_FRAME_COUNT)), self.predictor(self.model)
        rgb = read_image(video, 0)
        yield (
            f"Predictor, a frame of {rgb.shape[0]}x{rgb.shape[1]}",
            1000 / timed(partial(masks, fast, rgb), 9, 4),
            "fps",
        )
        took = timed(partial(predict.main, [str(video), *options]), 1, 0)
        yield f"predict.py, {frames} such frames, with loading, drawing and writing", 1000 * frames / took, "fps"

    def scoring(self) -> Rows:
        """Result files to figures, on generated files or on --results."""
        for count in (160, 1600):
            labels = write_photos(self.folder / f"score{count}", [(192, 256)] * count)
            evaluate.ground_truth(read_annotations(labels, pairs=True)).write(labels.parent)
            arguments = ["--annotations", str(labels), "--results", str(labels.parent), "--images", str(labels.parent)]
            yield (
                f"evaluate.py, loading and scoring {count} images",
                timed(partial(evaluate.main, arguments), 3, 0),
                "ms",
            )
        labels, results = self.args.results or (self.folder / "score160/labels.json", self.folder / "score160")

        def official() -> None:
            truth = COCO()
            truth.dataset = {"info": {}} | json.loads(labels.read_bytes())
            for i, entry in enumerate(truth.dataset["annotations"], start=1):
                entry.update({"id": i, "iscrowd": 0, "area": entry.get("area", 1)})
            truth.createIndex()
            for kind in ("segm", "bbox"):
                scorer = COCOeval(truth, truth.loadRes(str(results / FILES[0])), kind)
                scorer.evaluate()
                scorer.accumulate()

        arguments = ["--annotations", str(labels), "--results", str(results)]
        yield "evaluate.py, all six scores", timed(partial(evaluate.main, arguments), 3), "ms"
        yield "COCOeval, the two instance APs", timed(official, 3), "ms"

    def training(self) -> Rows:
        """The paper's recipe: batch 4, short edge 640 to 800."""
        sizes = [*self.MIXED] * (2 if self.device.type == "cpu" else 25)
        dataset = read_annotations(write_photos(self.folder / "train", sizes), pairs=True)
        settings = recipe.resolve({"train": "labels.json", "precision": self.args.precision})
        config = prepare.configure(settings, dataset)
        batches = prepare.make_batches(settings, dataset, config)
        steps = range(batches.steps_per_epoch)
        yield "loader alone, one process, a batch", timed(lambda: [batches[i] for i in steps], 1, 0) / len(steps), "ms"

        trainer = Trainer(FIS(config), settings, 10**6, self.device, self.args.compile)
        box = 0, 0, *self.size[::-1]
        fixed = collate([cut(r, read_image(r.path), 2, self.size, box) for r in dataset.records[:4]])
        step = partial(trainer.update, [fixed])
        yield "first training step", timed(step, 1, 0) / 1000, "s"
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        yield f"training step, batch 4 of {self.size[0]}x{self.size[1]}", timed(step, self.runs // 2), "ms"
        if self.device.type == "cuda":
            yield "training step, peak GPU memory", torch.cuda.max_memory_allocated() / 2**30, "GiB"
        for _ in range(1 + self.args.compile):  # compiled: the first epoch meets new shapes
            start, busy = time.perf_counter(), 0.0
            for parts in prepare.make_loader(batches, steps, self.device):
                busy += timed(partial(trainer.update, parts), 1, 0) / 1000
            took = time.perf_counter() - start
        yield f"an epoch of {len(sizes)} mixed photos", took, "s"
        yield "that epoch against its steps", took / busy, "x"

    def court(self) -> Rows:
        synthetic.write_courts(folder := self.folder / "courts", 4, 1, size=1234)
        dataset = read_annotations(folder / "train.json", folder / "images", pairs=False)
        rgb = read_image(self.args.frame or dataset.records[0].path)

        def canny_hough() -> None:
            edges = cv2.Canny(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), 50, 150)
            cv2.HoughLinesP(edges, 1, np.pi / 180, 100, minLineLength=100, maxLineGap=10)

        yield f"full-size Canny and Hough, {rgb.shape[0]}x{rgb.shape[1]}", timed(canny_hough, 15), "ms"
        yield "detect_court", timed(partial(detect_court, rgb), 15), "ms"
        yield "detect_court, 3000x4000", timed(partial(detect_court, cv2.resize(rgb, (4000, 3000)))), "ms"
        settings = recipe.resolve({"task": "court", "train": "train.json"})
        with redirect_stdout(io.StringIO()):
            batches = prepare.make_batches(settings, dataset, config := prepare.configure(settings, dataset))
        steps = cycle(range(20))
        yield "MISS augmentation, a batch of 4 windows", timed(lambda: batches[next(steps)], 20), "ms"

        model = FIS.load(self.args.court_weights) if self.args.court_weights else FIS(config)
        model.save(weights := self.folder / "court.pt")
        write_image(frame := self.folder / "frame.png", rgb)
        windowed = self.predictor(model, limit=2 * KEPT)
        for crop, where in ((True, "the crop"), (False, "the whole frame")):
            yield f"windowed inference on {where}", timed(partial(roi.detect, windowed, rgb, crop), 3), "ms"
            options = ["--weights", weights, "--out", self.folder / "out", *self.machine, *["--no-crop"] * (not crop)]
            yield from self.command(f"predict.py on {where}", "predict.py", frame, "--limit", 2 * KEPT, *options)


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=Bench.PARTS, default=Bench.PARTS)
    parser.add_argument("--json", type=Path, help="write the figures here")
    parser.add_argument("--weights", type=Path, help="a shadow checkpoint (default: random weights, with ragged masks)")
    parser.add_argument("--court-weights", type=Path, help="a court checkpoint (default: random weights)")
    parser.add_argument("--video", type=Path, help="in place of a generated one")
    parser.add_argument("--frame", type=Path, help="a court, in place of a generated one")
    parser.add_argument("--results", type=Path, nargs=2, metavar=("A.json", "DIR"), help="files to score")
    cli.add_machine_options(parser)
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        bench, figures = Bench(args, Path(folder)), []
        name = torch.cuda.get_device_name(bench.device) if bench.device.type == "cuda" else platform.machine()
        print(hardware := f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}")
        for part in args.only:
            for what, figure, unit in getattr(bench, part)():
                print(f"{part:9}{what:72}{figure:9.2f} {unit}", flush=True)
                figures.append({"part": part, "what": what, "figure": figure, "unit": unit})
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps({"hardware": hardware, "figures": figures}, indent=1))


if __name__ == "__main__":
    cli.run(main)
