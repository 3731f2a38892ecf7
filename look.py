"""Look inside the network for one image: the activation map, its queries, each layer's masks, the direction field."""

from argparse import ArgumentParser
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import cli
from data import read_image
from draw import colour, overlay
from fis import FIS
from inference import STRIDE, Patch, input_grid, pick_device, resize


@torch.no_grad()
def look(model: FIS, rgb: np.ndarray, threshold: float = 0.5) -> Figure:
    """Follows the queries whose last class probability reaches the threshold, each in its own colour."""
    config, (rows, cols) = model.config, input_grid(model.config, rgb.shape[:2])
    image = resize(torch.from_numpy(rgb).permute(2, 0, 1)[None], (STRIDE * rows, STRIDE * cols))
    if config.window:  # the one in the middle
        top, left = (max(length - config.window, 0) // 2 for length in image.shape[2:])
        image = image[..., top : top + config.window, left : left + config.window]
    output = model(image.to(model.mean.device))
    rgb, (height, width) = image[0].permute(1, 2, 0).contiguous().numpy(), image.shape[2:]
    probabilities, order = output.predictions[-1].classes[0].softmax(1)[:, :-1].amax(1).sort(descending=True)
    followed = order[probabilities >= threshold].tolist() or order[:1].tolist()

    columns = 1 + len(output.predictions)
    figure = Figure((4 * columns, config.paths * (4 * height / width + 0.4)), layout="constrained")

    def panel(row: int, column: int, title: str, picture: np.ndarray) -> Axes:
        axes = figure.add_subplot(config.paths, columns, row * columns + column + 1, title=title, xticks=[], yticks=[])
        axes.imshow(picture)
        axes.set_autoscale_on(False)
        return axes

    activation, cell = 1 - output.activation[0].softmax(0)[-1].cpu().numpy(), 2 * STRIDE
    axes = panel(0, 0, "instance activation and queries", rgb)
    axes.imshow(activation, "inferno", alpha=0.6, extent=(0, cell * activation.shape[1], cell * activation.shape[0], 0))
    y, x = (cell * (at + 0.5) for at in np.divmod(output.cells[0].cpu().numpy(), activation.shape[1]))
    axes.scatter(x, y, s=4, color="white")
    axes.scatter(
        x[followed], y[followed], 60, np.array([colour(i) for i in range(len(followed))]) / 255, edgecolors="k"
    )

    for layer, prediction in enumerate(output.predictions):
        masks = F.interpolate(prediction.masks[0, followed], scale_factor=STRIDE, mode="bilinear")[..., :height, :width]
        for path, name in enumerate(("objects", "shadows") if config.paths == 2 else ("masks",)):
            patches = [[Patch.of(mask)] for mask in (masks[:, path] > 0).cpu().numpy()]
            panel(path, 1 + layer, f"layer {layer}: {name}", overlay(rgb, patches))

    if model.direction:
        every = max(max(rows, cols) // 24, 1)
        dx, dy = STRIDE * model.direction(output.e3)[0, :, ::every, ::every].cpu().numpy()
        y, x = STRIDE * (every * np.indices(dx.shape) + 0.5)
        axes = panel(1, 0, "direction field (a quarter of its length)", rgb)
        axes.quiver(x, y, dx, dy, angles="xy", scale_units="xy", scale=4)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("--weights", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("look.png"), help="default: %(default)s")
    parser.add_argument("--threshold", type=cli.number(float, 0, 1), default=0.5, help="of the queries to follow")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args(argv)
    figure = look(FIS.load(args.weights).to(pick_device(args.device)), read_image(args.image), args.threshold)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    cli.run(main)
