"""Write a checkpoint as ONNX: a photo of any size in, and masks of that size out."""

import json
from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fis import FIS, Config
from support import candidates, options
from support.fast import TraceableKernels, frozen_copy, last_outputs
from support.outputs import single_output
from support.sizes import STRIDE, scaled_size
from support.upsampling import pixel_boxes

OUTPUTS = "scores", "labels", "masks", "boxes"


class Resize(nn.Module):
    """The graph's first half: `Predictor`'s resizing."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """RGB (H, W, 3) uint8 to the network's input (1, 3, ., .), and a blank map (H, W)."""
        size = image.shape[:2]
        short: Any = self.config.size
        long: Any = self.config.max_size
        if self.config.window:  # such a model takes one window, which the caller has scaled
            short = torch.sym_min(*size)
            long = torch.sym_max(*size)
        height, width = scaled_size(size, short, long, unit=STRIDE)
        pixels = image.permute(2, 0, 1)[None].float()
        for step in ((size[0], width), (height, width)):  # on bytes, PyTorch rounds after each axis
            pixels = (candidates.resize_image(pixels, step) + 0.5).floor()
        return pixels, image.new_zeros(size)


class Detect(nn.Module):
    """The second half: `Predictor`'s single pass."""

    def __init__(self, model: FIS, threshold: float) -> None:
        super().__init__()
        self.model = frozen_copy(model)
        self.threshold = threshold

    def forward(self, pixels: Tensor, photo: Tensor) -> tuple[Tensor, ...]:
        """Scores (N,), labels (N,), masks (N, P, H, W) and boxes (N, P, 4), best first."""
        config = self.model.config
        with TraceableKernels():
            outputs = last_outputs(self.model, pixels)
        size = pixels.shape[2:]
        found = candidates.read_candidates(outputs, 0, size, self.threshold, config.plus)
        scores, order = candidates.mask_scores(found, config.plus).mean(1).sort(descending=True)

        # The best goes through to the end in any case: runtimes mishandle empty tensors.
        likely = candidates.indices_of(scores >= scores[:1].clamp(max=self.threshold))
        scores = scores[likely]
        order = order[likely]
        masks = F.interpolate(found.logits[order], photo.shape, mode="bilinear") > 0
        keep = (scores >= self.threshold).nonzero()[:, 0]
        boxes = pixel_boxes(masks).float()
        return scores[keep], found.labels[order[keep]], masks[keep], boxes[keep]


@torch.no_grad()
def export(model: FIS, path: Path, threshold: float = 0.5) -> None:
    """Write the model with the standard operators of opset 18. Its config is in the metadata.

    The halves are traced apart and then joined: the tracer cannot follow rounded sizes through
    a whole network.
    """
    if not find_spec("onnxscript"):
        raise ValueError("export needs the ONNX packages: pip install onnx onnxscript onnxruntime")
    import onnx
    from onnxscript import INT64, opset18

    def rounded(x: Any, digits: None = None) -> Any:  # the exporter lacks Python's round
        return opset18.Cast(opset18.Round(x), to=INT64.dtype)

    def trace(half: nn.Module, examples: dict[str, Tensor], outputs: Sequence[str]) -> Any:
        """Every axis longer than 3 may have any length."""
        free = torch.export.Dim.DYNAMIC
        shapes = [{i: free for i, n in enumerate(x.shape) if n > 3} for x in examples.values()]
        program = torch.onnx.export(
            half.eval(),
            tuple(examples.values()),
            input_names=list(examples),
            output_names=outputs,
            dynamic_shapes=shapes,
            opset_version=18,
            custom_translation_table={round: rounded},
            verbose=False,
        )
        assert program is not None
        return program.model_proto

    image = torch.zeros(300, 500, 3, dtype=torch.uint8)
    between = {"pixels": torch.zeros(1, 3, 328, 456), "photo": image[..., 0].clone()}
    first = trace(Resize(model.config), {"image": image}, list(between))
    first = onnx.compose.add_prefix(first, "resize/", rename_inputs=False)
    for value in (*first.graph.output, *first.graph.input, *first.graph.value_info):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param:  # both halves name their axes alike
                axis.dim_param = f"resize/{axis.dim_param}"
    second = trace(Detect(model, threshold), between, OUTPUTS)
    graph = onnx.compose.merge_models(first, second, [(f"resize/{x}", x) for x in between])
    onnx.helper.set_model_props(graph, {"config": json.dumps(asdict(model.config))})
    path.write_bytes(graph.SerializeToString())


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--weights", type=Path, required=True, help="a checkpoint, ours or FastInst's")
    add("--out", type=Path, required=True, help="the .onnx file to write")
    add("--threshold", type=options.number(float, 0, 1), default=0.5, help="lowest score to keep")
    options.add_overwrite(parser)
    args = parser.parse_args(argv)

    outputs = single_output(args.out, [args.weights], args.overwrite)
    model = FIS.load(args.weights)
    with outputs.writing(args.out) as temporary:
        export(model, temporary, args.threshold)
    print(f"Wrote {args.out}")
    if model.config.window:
        side = model.config.window
        print(
            f"It takes one window of {side}x{side} from a frame of short edge {model.config.size}"
        )


if __name__ == "__main__":
    options.run(main)
