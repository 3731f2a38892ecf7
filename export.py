"""Write a checkpoint as ONNX: standard operators, any input size, normalisation and scoring inside the graph."""

import json
from argparse import ArgumentParser
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cli
from fis import FIS
from inference import DETECTIONS, STRIDE, fold_norms


class MatrixPool(nn.Module):
    """Adaptive average pooling as two matrix products. ONNX's pooling has no bins that follow the input's size."""

    def __init__(self, bins: int) -> None:
        super().__init__()
        self.bins = bins

    def matrix(self, length: int) -> Tensor:
        cell, start = torch.arange(length) * self.bins, torch.arange(self.bins)[:, None] * length
        overlaps = ((cell + self.bins > start) & (cell < start + length)).float()  # (bins, length)
        return overlaps / overlaps.sum(1, keepdim=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.matrix(x.shape[2]) @ x @ self.matrix(x.shape[3]).T


class Exported(nn.Module):
    """RGB (H, W, 3) uint8 to scores (N,), labels (N,) and masks (N, P, H, W), best first. It changes the model."""

    def __init__(self, model: FIS, threshold: float) -> None:
        super().__init__()
        self.model, self.threshold = model, threshold
        fold_norms(model)
        for name, module in list(model.named_modules()):
            if isinstance(module, nn.AdaptiveAvgPool2d) and isinstance(module.output_size, int):
                model.set_submodule(name, MatrixPool(module.output_size))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        height, width = image.shape[:2]
        classes, logits = self.model(image.permute(2, 0, 1)[None].float()).predictions[-1]
        probabilities, count = classes[0].softmax(1)[:, :-1].flatten(), classes.shape[2] - 1
        probabilities, index = probabilities.topk(torch.sym_min(DETECTIONS, probabilities.shape[0]))
        # Upsample only what can pass, and the best in any case: runtimes mishandle empty tensors.
        likely = (probabilities >= probabilities[:1].clamp(max=self.threshold)).nonzero()[:, 0]
        torch._check(likely.shape[0] > 0)
        probabilities, index = probabilities[likely], index[likely]
        rows, cols = torch.arange((height + STRIDE - 1) // STRIDE), torch.arange((width + STRIDE - 1) // STRIDE)
        logits = logits[0].index_select(2, rows).index_select(3, cols).index_select(0, index // count)
        logits = F.interpolate(logits, scale_factor=STRIDE, mode="bilinear")
        logits = logits.index_select(2, torch.arange(height)).index_select(3, torch.arange(width))
        masks = logits > 0
        quality = (logits.sigmoid() * masks).sum((2, 3)) / masks.sum((2, 3)).clamp(min=1)
        scores, order = (probabilities * quality.mean(1)).sort(descending=True)
        keep = (scores >= self.threshold).nonzero()[:, 0]
        return scores[keep], index[order[keep]] % count, masks[order[keep]]


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, required=True, help="a checkpoint, ours or FastInst's")
    parser.add_argument("--out", type=Path, required=True, help="the .onnx file to write")
    parser.add_argument("--threshold", type=cli.number(float, 0, 1), default=0.5, help="lowest score to keep")
    args = parser.parse_args(argv)
    if not find_spec("onnxscript"):
        raise ValueError("export needs the ONNX packages: pip install onnx onnxscript onnxruntime")
    if args.out.resolve() == args.weights.resolve():
        raise ValueError("--out would replace the checkpoint")

    model = FIS.load(args.weights)
    free = torch.export.Dim.DYNAMIC
    with torch.no_grad():
        program = torch.onnx.export(
            Exported(model, args.threshold).eval(),
            (torch.zeros(328, 456, 3, dtype=torch.uint8),),
            input_names=["image"],
            output_names=["scores", "labels", "masks"],
            dynamic_shapes=[{0: free, 1: free}],
            opset_version=18,
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props["config"] = json.dumps(asdict(config := model.config))
    args.out.parent.mkdir(parents=True, exist_ok=True)
    program.save(args.out, external_data=False)
    windows = f", then cut it into windows of {config.window}" * (config.window > 0)
    print(
        f"Wrote {args.out}. Resize its input to short edge {config.size}, long edge {config.max_size} at most{windows}."
    )


if __name__ == "__main__":
    cli.run(main)
