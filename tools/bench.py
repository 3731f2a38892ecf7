"""Time each feature through the interface that users call, beside plain ways to do the same."""

import csv
import json
import platform
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from pycocotools import mask as coco
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.detection import maskrcnn_resnet50_fpn
from torchvision.ops import deform_conv2d

import data
import evaluate
import predict
import synthetic
import train
from court import detect_court
from fis import FIS, VARIANTS, Config, DeformConv
from inference import Predictor
from metrics import FILES
from support import machine, options, scenes, starting
from support.candidates import DETECTIONS
from support.coco_file import PAIR_CATEGORIES
from support.fast import Network, last_outputs
from support.images import read_image, write_image
from support.labels import read_annotations
from support.launcher import python_line
from support.layouts import require_split
from support.masks import draw_mask, encode
from support.outputs import single_output
from support.scoring import ground_truth, headline, score_model
from support.timing import Work, in_turns, process_cost, tensor_memory, timed
from support.video import Video, VideoWriter

KEPT = 10  # detections an image, whatever the weights
MIXED = (480, 640), (683, 1024), (1024, 768), (154, 220), (720, 1280), (2736, 3648), (600, 600)
MIXED_SIZES = [*MIXED, (427, 640)]

Rows = Iterator[tuple[str, float, str]]  # what, figure, unit
Rival = Callable[[np.ndarray], Any]


def command(title: str, name: str, *arguments: Any) -> Rows:
    """The time and the peak memory of a command in a new process."""
    seconds, memory = process_cost([*python_line(name), *arguments])
    yield f"{title}, with start-up", seconds, "s"
    yield f"{title}, peak memory", memory, "MiB"


def masks(predictor: Predictor, image: Any) -> torch.Tensor:
    return predictor(image).masks


def scene(height: int, width: int) -> np.ndarray:
    return cv2.resize(synthetic.shadow_scene(np.random.default_rng(0), 384)[0], (width, height))


def write_photos(folder: Path, sizes: list[tuple[int, int]]) -> Path:
    """Scenes of these sizes, and the annotation file that it returns."""

    def photo(number: int, size: tuple[int, int]) -> scenes.Scene:
        rgb, pairs = synthetic.shadow_scene(np.random.default_rng(number), min(*size, 384))
        resized = [[draw_mask(encode(mask), size) for mask in pair] for pair in pairs]
        return scenes.pair_scene(cv2.resize(rgb, size[::-1]), np.array(resized))

    photos = (photo(number, size) for number, size in enumerate(sizes))
    scenes.write_scenes(folder / "labels.json", folder, photos, PAIR_CATEGORIES, "photo")
    return folder / "labels.json"


class PlainNetwork(Network):
    """fis.py as it stands, in float32 and with PyTorch's own kernels."""

    def __init__(self, model: FIS) -> None:
        self.model = model
        self.config = model.config

    def __call__(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return last_outputs(self.model, images)


class Bench:
    """Each name in PARTS is a method that yields its figures."""

    PARTS = (
        "api",
        "plus",
        "accuracy",
        "commands",
        "scoring",
        "court",
        "parts",
        "training",
        "learning",
    )

    def __init__(self, args: Namespace, folder: Path, device: torch.device) -> None:
        self.args = args
        self.folder = folder
        self.device = device
        self.size = (640, 853) if device.type == "cpu" else (800, 1216)
        runs = 9 if device.type == "cpu" else 50
        self.time = partial(timed, runs=runs, warm_up=4)
        self.compare = partial(in_turns, runs=runs, warm_up=4)
        self.machine = ["--device", args.device, "--precision", args.precision]
        self.fast_ways: dict[str, dict] = {"Predictor, default": {}}
        if args.compile:
            self.fast_ways["Predictor, compiled"] = {"compile": True}
        self.ways: dict[str, dict] = {"Predictor, float32": {"precision": "fp32"}} | self.fast_ways
        torch.manual_seed(0)
        self.d1 = FIS.load(args.weights) if args.weights else FIS(Config())
        config = Config(size=384, max_size=640, dinov2=True, **VARIANTS["plus"])
        self.ours = FIS.load(args.plus_weights) if args.plus_weights else FIS(config)

    def predictor(self, model: FIS, **given: Any) -> Predictor:
        defaults = {"threshold": 0, "limit": KEPT, "precision": self.args.precision}
        return Predictor(model, device=self.args.device, **defaults | given)

    def rivals(self, *dtypes: torch.dtype, **sizes: int) -> dict[str, Rival]:
        """torchvision's Mask R-CNN R50-FPN with random weights, keeping as many masks as we do.

        At threshold 0 its NMS gets 1,000 boxes a class, far more than trained weights give at a
        usual threshold. That slows it with COCO's 90 classes, so the one with 2 is the fairer.
        """

        def run(model: torch.nn.Module, dtype: torch.dtype, rgb: np.ndarray) -> Any:
            image = torch.from_numpy(rgb).to(self.device).permute(2, 0, 1).contiguous()
            with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
                return model([image / 255])

        rivals: dict[str, Rival] = {}
        kept = {"box_score_thresh": 0, "box_detections_per_img": 2 * KEPT} | sizes
        for classes, dtype in product((90, 2), dict.fromkeys(dtypes)):
            model = maskrcnn_resnet50_fpn(weights_backbone=None, num_classes=classes + 1, **kept)
            model.eval().to(self.device)
            rivals[f"Mask R-CNN, {classes} classes, {dtype}"] = partial(run, model, dtype)
        return rivals

    @torch.no_grad()
    def api(self) -> Rows:
        """d1, from a host image to full-size masks on the device."""
        height, width = self.size
        rgb = scene(height, width)
        model = FIS(replace(self.d1.config, size=height, max_size=2 * height))
        model.load_state_dict(self.d1.state_dict())
        model.eval().to(self.device)
        image = torch.from_numpy(rgb).permute(2, 0, 1).contiguous()[None]

        def plain() -> torch.Tensor:
            logits = model(image.to(self.device)).predictions[-1].masks[0, :KEPT]
            return F.interpolate(logits, scale_factor=8, mode="bilinear") > 0

        half = machine.pick_dtype(self.args.precision, self.device)
        convolve, convolution_operations = self.large_convolution(half)
        works = {"one large convolution": convolve, "plain network, float32": plain}
        rivals = self.rivals(torch.float32, half, min_size=height, max_size=width)
        works |= {name: partial(rival, rgb) for name, rival in rivals.items()}
        predictors = {name: self.predictor(model, **way) for name, way in self.ways.items()}
        works |= {name: partial(masks, each, rgb) for name, each in predictors.items()}

        times = self.compare(works)
        with FlopCounterMode(display=False) as counter:  # on a CPU it leaves out attention
            plain()
        peak_rate = convolution_operations / times["one large convolution"]
        for name, took in times.items():
            yield f"{name}, {height}x{width}", took, "ms"
            if name in predictors:
                for rival in rivals:
                    yield f"  against {rival}", times[rival] / took, "x"
            if name in self.fast_ways:
                share = counter.get_total_flops() / took / peak_rate
                yield "  as a share of the rate of one large convolution", 100 * share, "%"

        default = partial(masks, predictors["Predictor, default"])
        photos = [scene(500, side) for side in range(400, 760, 60)]
        new = median(timed(partial(default, photo), 1, 0) for photo in photos)
        yield "Predictor, default, each shape new", new, "ms"
        for size in ((154, 220), (3000, 4000)):
            yield f"  from a photo of {size}", timed(partial(default, scene(*size)), 3), "ms"
        for name, way in self.fast_ways.items():
            deep = self.predictor(FIS(replace(model.config, layers=3)), **way)
            yield f"d3, {name}, {height}x{width}", self.time(partial(masks, deep, rgb)), "ms"

    def large_convolution(self, dtype: torch.dtype) -> tuple[Work, int]:
        """A 3x3 convolution on 256 maps of 160x216, and its number of operations."""
        layout: Any = {"device": self.device, "dtype": dtype, "memory_format": torch.channels_last}
        x = torch.randn(1, 256, 160, 216).to(**layout)
        weight = torch.randn(256, 256, 3, 3).to(**layout)
        return partial(F.conv2d, x, weight, padding=1), 2 * weight.numel() * 160 * 216

    @torch.no_grad()
    def plus(self) -> Rows:
        """From a photo's file to its masks, each model at its default size and precision."""
        rivals = self.rivals(torch.float32)
        threshold = 0.5 if self.args.plus_weights else 0
        path = self.folder / "photo.jpg"

        def from_file(rival: Rival) -> Any:
            return rival(read_image(path))

        works: dict[str, Work] = {name: partial(from_file, each) for name, each in rivals.items()}
        for name, way in self.fast_ways.items():
            fast = self.predictor(self.ours, threshold=threshold, **way)
            works[name] = partial(masks, fast, path)
        for size in ((768, 1024), (1080, 1920), (3000, 4000)):
            source = read_image(self.args.photo) if self.args.photo else scene(*size)
            write_image(path, cv2.resize(source, size[::-1]))
            times = self.compare(works)
            for name in self.fast_ways:
                yield f"plus, {name}, a JPEG of {size}", times[name], "ms"
                for rival in rivals:
                    yield f"  against {rival}", times[rival] / times[name], "x"

    def accuracy(self) -> Rows:
        """Each fast path's SOAP beside the plain network's, for the checkpoints that are given."""
        given = [path for path in (self.args.weights, self.args.plus_weights) if path]
        if not given:
            return  # random weights score nothing on any path
        file = self.args.labels
        if not file:
            scenes.write_shadows(self.folder / "accuracy", train=0, val=500)
            file = require_split(self.folder / "accuracy", "val")
        labels = read_annotations(file, pairs=True)
        for path in given:
            model = FIS.load(path).to(self.device)
            plain = self.predictor(model, limit=DETECTIONS)
            plain.networks = [PlainNetwork(model)]
            soap = headline(score_model(plain, labels))
            yield f"{model.config.variant}, plain network, {len(labels.records)} images", soap, "%"
            for name, way in self.ways.items():
                fast = self.predictor(model, limit=DETECTIONS, **way)
                yield f"  {name}", headline(score_model(fast, labels)), "%"

    def commands(self) -> Rows:
        """With `plus`."""
        self.ours.save(self.folder / "model.pt")
        weights = ["--weights", str(self.folder / "model.pt"), *self.machine]
        everything = [*weights, "--out", str(self.folder / "out"), "--threshold", "0"]
        few = [*everything, "--limit", str(KEPT)]
        labels = write_photos(self.folder / "mixed", MIXED_SIZES)
        yield from command("predict.py, 8 photos of mixed sizes", "predict", labels.parent, *few)
        yield from command("evaluate.py, the same", "evaluate", "--annotations", labels, *weights)
        large = write_photos(self.folder / "large", [(3000, 4000)]).parent
        yield from command("predict.py, 12 megapixels, threshold 0", "predict", large, *everything)

        video = self.args.video or self.folder / "clip.mp4"
        if not self.args.video:
            writer = VideoWriter(video, 30)
            for i in range(40):
                writer.write(np.roll(scene(720, 1280), 4 * i, axis=1))
            writer.close()
        rgb = read_image(video, 0)
        took = self.time(partial(masks, self.predictor(self.ours), rgb))
        yield f"Predictor, a frame of {rgb.shape[:2]}", 1000 / took, "fps"
        frames = Video(video).announced
        took = timed(partial(predict.main, [str(video), *few]), 1, 0)
        yield f"predict.py, {frames} such frames, all included", 1000 * frames / took, "fps"

    def scoring(self) -> Rows:
        """Result files to figures, on generated files or on --results."""
        for count in (1600, 160):
            labels = write_photos(self.folder / f"score{count}", [(96, 128)] * count)
            results = labels.parent
            ground_truth(read_annotations(labels, pairs=True)).write(results)
            run = partial(evaluate.evaluate, labels, results=results, images=results)
            yield f"evaluate, loading and scoring {count} images", timed(run, 3, 0), "ms"
        labels, results = self.args.results or (labels, results)

        def official() -> None:
            truth = COCO()
            truth.dataset = {"info": {}} | json.loads(labels.read_bytes())
            for number, entry in enumerate(truth.dataset["annotations"], start=1):
                entry.update({"id": number, "iscrowd": 0, "area": entry.get("area", 1)})
            truth.createIndex()
            for kind in ("segm", "bbox"):
                scorer = COCOeval(truth, truth.loadRes(str(results / FILES[0])), kind)
                scorer.evaluate()
                scorer.accumulate()

        ours = partial(evaluate.evaluate, labels, results=results)
        yield "evaluate, all six scores", timed(ours, 3), "ms"
        yield "COCOeval, the two instance APs", timed(official, 3), "ms"

    def training(self) -> Rows:
        """A step of each variant's recipe for photos, and the memory of a short run."""
        path = write_photos(self.folder / "train", MIXED_SIZES)
        labels = read_annotations(path, pairs=True)
        for variant in ("d1", "plus"):
            given = {"train": path, "variant": variant, "precision": self.args.precision}
            settings = train.choose_settings(given, len(labels.records), self.device)
            config = starting.configure(settings, labels)
            batches = train.make_batches(settings, labels, config)
            yield f"{variant}, loading a batch", timed(partial(batches.__getitem__, 0), 3), "ms"

            batch = batches[0]
            if variant == "d1":
                box = 0, 0, *self.size[::-1]
                records = labels.records[: settings.batch]
                samples = [data.cut(r, read_image(r.path), 2, self.size, box) for r in records]
                batch = [data.collate(samples)]
            trainer = train.Trainer(FIS(config), settings, 10**6, self.device, self.args.compile)
            on_gpu = self.device.type == "cuda"
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
            took = timed(partial(trainer.update, batch), 20 if on_gpu else 3)
            yield f"{variant}, a step of {tuple(batch[0].images.shape)}", took, "ms"
            if on_gpu:
                yield "  peak GPU memory", torch.cuda.max_memory_allocated() / 2**20, "MiB"
            run = ["--train", path, "--variant", variant, "--epochs", 1, *self.machine]
            out = self.folder / variant
            yield from command(f"train.py, {variant}, one epoch", "train", *run, "--out", out)

    def learning(self) -> Rows:
        """The time to about SOAP 70 on generated scenes, from drawing them to the final score.

        The rate falls to zero as a run ends, so each run's length is chosen beforehand.
        """
        muon = {"muon": True, "lr": 7e-4, "backbone_lr": 0.3}
        runs: dict[str, dict[str, Any]] = {
            "the d1 demo": {"variant": "d1"},
            "d1 with Muon": {"variant": "d1", "scenes": 1140, "epochs": 1} | muon,
            "plus": {"variant": "plus", "scenes": 1000, "epochs": 1},
        }
        common = {"device": self.args.device, "precision": self.args.precision, "eval_every": 100}
        seconds = []
        for name, run in runs.items():
            out = self.folder / name
            seconds.append(timed(partial(train.train, out, **common, **run), 1, 0) / 1000)
            *_, last = csv.DictReader((out / "metrics.csv").read_text().splitlines())
            yield f"{name}, {last['step']} steps", seconds[-1], "s"
            yield "  SOAP", float(last["soap_segm"]), "%"
            yield "  as a share of the demo's time", 100 * seconds[-1] / seconds[0], "%"

    @torch.no_grad()
    def court(self) -> Rows:
        """MISS's Table 2: time and memory, with and without the crop and augmentation."""
        scenes.write_courts(self.folder / "courts", 1, 1, size=1234)
        labels = read_annotations(self.folder / "courts/train.json", pairs=False)
        frame = self.args.frame or labels.records[0].path
        rgb = read_image(frame)
        yield f"detect_court, {rgb.shape[:2]}", timed(partial(detect_court, rgb), 15), "ms"

        def untrained(variant: str) -> FIS:
            given = {"task": "court", "train": "train.json", "variant": variant}
            return FIS(starting.configure(train.choose_settings(given, 1, self.device), labels))

        def work(model: FIS, **way: Any) -> Work:
            return partial(self.predictor(model, threshold=0.5, limit=DETECTIONS, **way), rgb)

        d1 = untrained("d1")  # in its best case: it finds nothing, so the windows need no vote
        d1.get_parameter("decoder.heads.1.classify.4.bias")[-1] = 20
        plus = FIS.load(self.args.court_weights) if self.args.court_weights else untrained("plus")
        views = {"flip": True, "scales": (1, 1.25)}
        works = {
            "d1 on the crop": work(d1),
            "plus on the crop": work(plus),
            "plus on the whole frame": work(plus, court=False),
            "plus on the crop, augmented": work(plus, **views),
            "plus on the whole frame, augmented": work(plus, court=False, **views),
        }
        for name, took in in_turns(works).items():
            yield name, took, "ms"
            yield "  peak memory of its tensors", tensor_memory(works[name], self.device), "MiB"

    @torch.no_grad()
    def parts(self) -> Rows:
        """Each piece that we wrote although a library has it, against that library's."""
        conv = DeformConv(256, 256, 3, padding=1, bias=False).to(self.device)
        x = torch.randn(1, 256, 40, 54, device=self.device)
        theirs = timed(lambda: deform_conv2d(x, conv.offset(x), conv.weight, padding=(1, 1)))
        yield "DeformConv against torchvision's, float32", theirs / timed(lambda: conv(x)), "x"

        mask = synthetic.shadow_scene(np.random.default_rng(0), 384)[1][0, 0]
        rle: Any = encode(draw_mask(encode(mask), (3000, 4000)))
        theirs = timed(lambda: cv2.resize(coco.decode(rle).T, (800, 1067), interpolation=0))
        ours = timed(lambda: draw_mask(rle, (800, 1067)))
        yield "draw_mask against decoding and resizing, 12 megapixels", theirs / ours, "x"

        found = self.predictor(self.d1, size=384)(scene(3000, 4000))
        theirs = timed(lambda: F.interpolate(found.logits, found.size, mode="bilinear") > 0, 3)
        ours = timed(lambda: found[:].masks, 3)
        yield "Found.masks against interpolate, 12 megapixels", theirs / ours, "x"


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=Bench.PARTS, default=Bench.PARTS)
    add("--json", type=Path, help="write the figures here")
    add("--weights", type=Path, help="a d1 checkpoint (default: random, with ragged masks)")
    add("--plus-weights", type=Path, help="a plus checkpoint (default: random)")
    add("--court-weights", type=Path, help="a plus checkpoint for courts (default: random)")
    add("--labels", type=Path, help="pairs to score the checkpoints on (default: generated)")
    add("--photo", type=Path, help="in place of a generated one")
    add("--video", type=Path, help="in place of a generated one")
    add("--frame", type=Path, help="a court, in place of a generated one")
    add("--results", type=Path, nargs=2, metavar=("A.json", "DIR"), help="files to score")
    options.add_overwrite(parser)
    options.add_machine_options(parser)
    args = parser.parse_args(argv)
    if args.json:
        inputs = [args.weights, args.plus_weights, args.court_weights, args.labels]
        inputs += args.results or []
        outputs = single_output(args.json, inputs, args.overwrite)

    device = machine.pick_device(args.device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    hardware = f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    print(hardware)
    figures = []
    with tempfile.TemporaryDirectory() as folder, machine.current(device):
        bench = Bench(args, Path(folder), device)
        for part in args.only:
            for what, figure, unit in getattr(bench, part)():
                print(f"{part:9}{what:66}{figure:9.2f} {unit}", flush=True)
                figures.append({"part": part, "what": what, "figure": figure, "unit": unit})
    if args.json:
        report = {"hardware": hardware, "figures": figures}
        outputs.write(args.json, json.dumps(report, indent=1).encode())


if __name__ == "__main__":
    options.run(main)
