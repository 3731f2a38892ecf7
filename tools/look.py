"""Look inside the network for one image, or at a label file as it was read."""

import io
from argparse import ArgumentParser
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from fis import FIS, Output
from support import options
from support.candidates import resize_image
from support.draw import colour, overlay
from support.images import encode_image, read_image
from support.labels import Labels, Record, read_annotations
from support.machine import pick_device
from support.masks import Patch
from support.outputs import Outputs, shortened, single_output
from support.sizes import STRIDE, scaled_size


def network_input(model: FIS, rgb: np.ndarray) -> Tensor:
    """The image (1, 3, H, W) as prediction resizes it; of windows, the one in the middle."""
    config = model.config
    size = scaled_size(rgb.shape[:2], config.size, config.max_size, unit=STRIDE)
    image = resize_image(torch.from_numpy(rgb).permute(2, 0, 1)[None], size)
    if config.window:
        top, left = (max(length - config.window, 0) // 2 for length in size)
        image = image[..., top : top + config.window, left : left + config.window]
    return image


def show_queries(axes: Axes, output: Output, followed: list[int]) -> None:
    activation = 1 - output.activation[0].softmax(0)[-1].cpu().numpy()
    rows, cols = activation.shape
    cell = 2 * STRIDE
    axes.imshow(activation, "inferno", alpha=0.6, extent=(0, cell * cols, cell * rows, 0))
    y, x = (cell * (index + 0.5) for index in np.divmod(output.cells[0].cpu().numpy(), cols))
    axes.scatter(x, y, s=4, color="white")
    colours = np.array([colour(i) for i in range(len(followed))]) / 255
    axes.scatter(x[followed], y[followed], 60, colours, edgecolors="k")


def show_offsets(axes: Axes, offsets: Tensor) -> None:
    """Arrows for offsets (2, h, w) in cells, at a quarter of their length."""
    every = max(max(offsets.shape) // 24, 1)
    dx, dy = STRIDE * offsets[:, ::every, ::every].cpu().numpy()
    y, x = STRIDE * (every * np.indices(dx.shape) + 0.5)
    axes.quiver(x, y, dx, dy, angles="xy", scale_units="xy", scale=4)


@torch.no_grad()
def look(model: FIS, rgb: np.ndarray, threshold: float = 0.5) -> Figure:
    """Follows the queries whose last class probability reaches the threshold, each in a colour."""
    image = network_input(model, rgb)
    rgb = image[0].permute(1, 2, 0).contiguous().numpy()
    height, width = rgb.shape[:2]
    image = image.to(model.mean.device)
    output = model(image)
    probabilities = output.predictions[-1].classes[0].softmax(1)[:, :-1].amax(1)
    probabilities, order = probabilities.sort(descending=True)
    followed = order[probabilities >= threshold].tolist() or order[:1].tolist()

    rows = model.config.parts
    columns = 1 + len(output.predictions)
    figure = Figure((4 * columns, rows * (4 * height / width + 0.4)), layout="constrained")

    def panel(row: int, column: int, title: str, picture: np.ndarray) -> Axes:
        place = row * columns + column + 1
        axes = figure.add_subplot(rows, columns, place, title=title, xticks=[], yticks=[])
        axes.imshow(picture)
        axes.set_autoscale_on(False)
        return axes

    show_queries(panel(0, 0, "instance activation and queries", rgb), output, followed)
    for layer, prediction in enumerate(output.predictions):
        logits = F.interpolate(prediction.masks[0, followed], scale_factor=STRIDE, mode="bilinear")
        masks = (logits[..., :height, :width] > 0).cpu().numpy()
        for part, name in enumerate(["objects", "shadows"] if rows == 2 else ["masks"]):
            patches = [[Patch.of(mask)] for mask in masks[:, part]]
            panel(part, 1 + layer, f"layer {layer}: {name}", overlay(rgb, patches))
    if model.direction:
        e3, _ = model.pixel_decoder(*model.backbone(model.normalise(image))[2:])
        axes = panel(1, 0, "direction field (a quarter of its length)", rgb)
        show_offsets(axes, model.direction(e3)[0])
    return figure


def draw_labels(record: Record, labels: Labels) -> np.ndarray:
    """The record's image with its pairs and their arrows. What is not trained on says why."""
    names = list(labels.categories)
    captions = ["" if labels.pairs else names[instance.label] for instance in record.instances]
    captions += ["crowd" if extra.crowd else "unpaired" for extra in record.extras]
    masks = [instance.masks for instance in record.instances + record.extras]
    patches = [[Patch.from_rle(rle) for rle in parts] for parts in masks]
    return overlay(read_image(record.path, record.frame), patches, captions)


def write_labels(labels: Labels, folder: Path, overwrite: bool) -> None:
    outputs = Outputs(folder, [record.path for record in labels.records], overwrite)
    paths = [
        folder / f"{shortened(Path(f'{number:04}-{record.path.stem}'))}.jpg"
        for number, record in enumerate(labels.records, start=1)
    ]
    outputs.check(*paths)
    for path, record in zip(paths, labels.records):
        outputs.write(path, encode_image(draw_labels(record, labels), ".jpg"))


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("image", type=Path, nargs="?", help="with --weights")
    add("--weights", type=Path)
    add("--threshold", type=options.number(float, 0, 1), default=0.5, help="of the queries shown")
    add("--device", default="auto")
    add("--labels", type=Path, help="draw this COCO file or LabelMe folder instead")
    add("--images", type=Path, help="where its images are (default: near it)")
    add("--task", choices=["shadow", "instances", "court"], default="shadow", help="of the labels")
    add("--out", type=Path, help="default: look.png, or the folder look-labels")
    options.add_overwrite(parser)
    args = parser.parse_args(argv)

    if args.labels:
        out = args.out or Path("look-labels")
        labels = read_annotations(args.labels, args.images, pairs=args.task == "shadow")
        print(f"{args.labels}: {labels.summary(notes=len(labels.notes))}")
        write_labels(labels, out, args.overwrite)
    elif args.image and args.weights:
        out = args.out or Path("look.png")
        outputs = single_output(out, [args.image, args.weights], args.overwrite)
        model = FIS.load(args.weights).to(pick_device(args.device))
        picture = io.BytesIO()
        figure = look(model, read_image(args.image), args.threshold)
        figure.savefig(picture, format=out.suffix[1:] or "png")
        outputs.write(out, picture.getvalue())
    else:
        parser.error("give an image and --weights, or --labels")
    print(f"Wrote {out}")


if __name__ == "__main__":
    options.run(main)
