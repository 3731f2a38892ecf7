"""Images to masks at their original size, fast.

Shapes: N detections with P masks each; an image of H x W pixels; h x w cells of mask logits.
Boxes and crops are x0, y0, x1, y1 in the original image's pixels, with exclusive ends.
"""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pycocotools import mask as coco
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

if TYPE_CHECKING:
    from fis import FIS, Config

STRIDE = 8
DETECTIONS = 100  # at most, in an image
PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
WINDOWS_AT_ONCE = 4
FUSE_FLOOR, FUSE_IOU = 0.1, 0.5  # a view's detection votes from this probability, for a mask it overlaps this much
REPEAT_IOU = 0.7  # on every mask
OUTSIDE = -10.0  # the logit beyond a window
USES, MAX_SHAPES = 3, 8  # a shape is compiled or captured at its third use, and only so many shapes are

Box = tuple[int, int, int, int]
Forward = Callable[[Tensor], tuple[Tensor, Tensor]]


# The network, made fast from outside


def pick_device(name: str = "auto") -> torch.device:
    try:
        device = torch.device(name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu")
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use device {name!r}: {str(error).splitlines()[0]}") from error
    return device


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    """'auto' is the narrowest type that the hardware computes natively."""
    if precision in PRECISIONS:
        return PRECISIONS[precision]
    if precision != "auto":
        raise ValueError(f"precision must be auto or one of {', '.join(PRECISIONS)}, not {precision!r}")
    if device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else torch.float32


def fold_norms(model: nn.Module) -> None:
    """Merge each batch norm into the convolution before it."""
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Conv2d) and module.bias is None:
            conv = module
        elif isinstance(module, nn.BatchNorm2d):
            fused = nn.utils.fuse_conv_bn_eval(conv, module)
            conv.weight, conv.bias = fused.weight, fused.bias
            model.set_submodule(name, nn.Identity())


class CpuKernels(TorchFunctionMode):
    """Swaps two operators for equal ones that are faster on a CPU at this network's shapes."""

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function is F.linear and args[0].dtype == torch.float32 and args[0].numel() > 2**18:
            x, weight, bias = args  # as a convolution it goes to oneDNN: twice MKL's speed on AMD processors
            y = F.conv2d(x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2), weight[..., None, None], bias)
            return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
        if function is F.scaled_dot_product_attention and args[0].dtype == torch.bfloat16:
            q, k, v, mask = args  # the fused kernel is slow with so few queries, or so few keys
            logits = (q * q.shape[-1] ** -0.5) @ k.mT
            return (logits if mask is None else logits.add_(mask.to(q.dtype).sub_(1), alpha=1e6)).softmax(-1) @ v
        return function(*args, **kwargs or {})


def capture(forward: Forward, example: Tensor) -> Forward:
    """Record a CUDA graph: at batch 1 the GPU otherwise waits for Python."""
    images, graph, stream = example.clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream(example.device)
    stream.wait_stream(torch.cuda.current_stream(example.device))
    with torch.cuda.stream(stream):
        forward(images)  # compilation and cuDNN's set-up must happen before the recording
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        classes, masks = forward(images)

    def replay(batch: Tensor) -> tuple[Tensor, Tensor]:
        with torch.cuda.device(images.device):
            images.copy_(batch)
            graph.replay()
            return classes.clone(), masks.clone()

    return replay


class Network:
    """A frozen copy of a model: images (B, 3, H, W) to class probabilities (B, Q, C) and logits (B, Q, P, h, w)."""

    def __init__(self, model: FIS, device: torch.device, dtype: torch.dtype, compile: bool) -> None:
        self.config, self.compile = model.config, compile
        self.model = copy.deepcopy(model).eval().requires_grad_(False).to(device)
        fold_norms(self.model)
        for parameter in self.model.parameters():  # the buffers, which normalise the image, stay in float32
            layout = torch.channels_last if parameter.ndim == 4 else torch.preserve_format
            parameter.data = parameter.data.to(dtype, memory_format=layout)
        self.uses: Counter[torch.Size] = Counter()
        self.fast: dict[torch.Size, Forward] = {}

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        with CpuKernels() if images.is_cpu and not torch.compiler.is_compiling() else nullcontext():
            classes, masks = self.model(images).predictions[-1]
        h, w = images.shape[2] // STRIDE, images.shape[3] // STRIDE
        return classes.float().softmax(2)[..., :-1], masks[..., :h, :w]

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        shape = images.shape
        self.uses[shape] += 1
        if self.uses[shape] == USES and len(self.fast) < MAX_SHAPES:
            forward = torch.compile(self.forward, dynamic=False) if self.compile else self.forward
            self.fast[shape] = capture(forward, images) if images.is_cuda else forward
        return self.fast.get(shape, self.forward)(images.contiguous(memory_format=torch.channels_last))


# Logits to masks


def boxes_of(masks: Tensor) -> Tensor:
    """Boxes (..., 4) of boolean masks (..., H, W). An empty mask's is all zero."""
    profiles = masks.view(torch.uint8).amax(-2), masks.view(torch.uint8).amax(-1)
    low = [profile.argmax(-1) for profile in profiles]
    high = [profile.shape[-1] - profile.flip(-1).argmax(-1) for profile in profiles]
    return torch.stack(low + high, dim=-1) * profiles[0].amax(-1, keepdim=True)


def upsample(logits: Tensor, height: int, width: int) -> Iterator[tuple[slice, slice, slice, Tensor]]:
    """Resize logits (n, h, w) bilinearly, a piece at a time. Yields which masks, rows and columns, and their values.

    Everything outside the pieces is negative. A CPU gets each mask's own box; a GPU prefers few, large pieces.
    """

    def matrix(pixels: int, cells: int) -> Tensor:
        at = ((torch.arange(pixels, device=logits.device) + 0.5) * (cells / pixels) - 0.5).clamp(0, cells - 1)
        return (1 - (at[:, None] - torch.arange(cells, device=logits.device)).abs()).relu()

    def reach(low: int, high: int, pixels: int, cells: int) -> tuple[slice, slice]:
        first, last = math.floor((low - 0.5) * pixels / cells), math.ceil((high + 0.5) * pixels / cells)
        return slice(max(first, 0), min(last, pixels)), slice(max(low - 1, 0), high + 1)

    n, h, w = logits.shape
    down, across = matrix(height, h), matrix(width, w)
    step = 1 if logits.is_cpu else max(2**26 // (height * width), 1)
    boxes = boxes_of(logits > 0).tolist() if logits.is_cpu else [[0, 0, w, h]] * n
    for i in range(0, n, step):
        x0, y0, x1, y1 = boxes[i]
        (rows, y), (cols, x), which = reach(y0, y1, height, h), reach(x0, x1, width, w), slice(i, i + step)
        yield which, rows, cols, down[rows, y] @ logits[which, y, x] @ across[cols, x].T


def mask_quality(logits: Tensor) -> Tensor:
    """The mean probability inside each mask of (N, P, h, w) at the network's input size, (N, P)."""
    flat = logits.flatten(0, 1)
    quality = flat.new_zeros(len(flat))
    for which, _, _, x in upsample(flat, STRIDE * flat.shape[1], STRIDE * flat.shape[2]):
        inside = x.gt(0).float()
        quality[which] = x.sigmoid_().mul_(inside).sum((1, 2)) / inside.sum((1, 2)).clamp(min=1)
    return quality.view(logits.shape[:2])


class Patch(NamedTuple):
    """The part of a full-size mask that lies within its box."""

    x: int
    y: int
    mask: np.ndarray  # bool; (0, 0) for an empty mask

    @classmethod
    def of(cls, mask: np.ndarray, x: int = 0, y: int = 0) -> Patch:
        rows, cols = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
        if not len(rows):
            return cls(0, 0, mask[:0, :0])
        return cls(x + int(cols[0]), y + int(rows[0]), mask[rows[0] : rows[-1] + 1, cols[0] : cols[-1] + 1])

    @property
    def region(self) -> tuple[slice, slice]:
        return slice(self.y, self.y + self.mask.shape[0]), slice(self.x, self.x + self.mask.shape[1])

    def rle(self, height: int, width: int) -> dict[str, Any]:
        """COCO's compressed RLE of the full-size mask, at a cost that follows the patch's size."""
        changes = np.diff(self.mask, axis=0, prepend=False, append=False)
        row, col = np.divmod(np.flatnonzero(changes), max(self.mask.shape[1], 1))
        edges, times = np.unique((self.x + col) * height + self.y + row, return_counts=True)
        edges = edges[(times == 1) & (edges < height * width)]  # a run may go on from one column into the next
        plain: Any = {"size": [height, width], "counts": np.diff(edges, prepend=0, append=height * width).tolist()}
        return dict(coco.frPyObjects(plain, height, width))


@dataclass
class Found:
    """An image's detections, best first. Full-size masks are made when they are asked for."""

    labels: Tensor  # (N,) index into the config's classes
    mask_scores: Tensor  # (N, P) of each mask alone
    logits: Tensor  # (N, P, h, w) cells that tile the crop
    crop: Box
    size: tuple[int, int]  # H, W

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def scores(self) -> Tensor:
        """(N,)"""
        return self.mask_scores.mean(1)

    def select(self, which: Tensor) -> Found:
        return Found(self.labels[which], self.mask_scores[which], self.logits[which], self.crop, self.size)

    def best(self, threshold: float, limit: int) -> Found:
        order = self.scores.argsort(descending=True, stable=True)
        return self.select(order[: min(int((self.scores >= threshold).sum()), limit)])

    def distinct(self) -> Found:
        """Without repeats of a better detection. The method has no NMS, and a briefly trained model makes some."""
        masks = (self.logits > 0).flatten(2).transpose(0, 1).float()  # (P, N, cells)
        common, area = masks @ masks.mT, masks.sum(2)
        repeats = (common > REPEAT_IOU * (area[:, None] + area[..., None] - common)).all(0)
        return self.select(~(repeats & (self.labels[:, None] == self.labels)).triu(1).any(0))

    def _pieces(self) -> Iterator[tuple[slice, slice, slice, Tensor]]:
        x0, y0, x1, y1 = self.crop
        return upsample(self.logits.flatten(0, 1), y1 - y0, x1 - x0)

    @cached_property
    def masks(self) -> Tensor:
        """(N, P, H, W) bool, a byte a pixel. For many masks of a large photo, `patches` takes far less memory."""
        x0, y0, x1, y1 = self.crop
        masks = self.logits.new_zeros((*self.mask_scores.shape, *self.size), dtype=torch.bool)
        for which, rows, cols, x in self._pieces():
            masks.flatten(0, 1)[:, y0:y1, x0:x1][which, rows, cols] = x > 0
        return masks

    @cached_property
    def boxes(self) -> Tensor:
        """(N, P, 4)"""
        boxes = self.logits.new_zeros((self.mask_scores.numel(), 4))
        for which, rows, cols, x in self._pieces():
            box = boxes_of(x > 0)
            corner = box.new_tensor([self.crop[0] + cols.start, self.crop[1] + rows.start] * 2)
            boxes[which] = ((box + corner) * (box[:, 2:3] > 0)).float()
        return boxes.view(*self.mask_scores.shape, 4)

    def patches(self) -> Iterator[list[Patch]]:
        """The P masks of one detection at a time, on the host."""
        stream = (
            Patch.of(mask, self.crop[0] + cols.start, self.crop[1] + rows.start)
            for _, rows, cols, x in self._pieces()
            for mask in (x > 0).cpu().numpy()
        )
        for _ in range(len(self)):
            yield [next(stream) for _ in range(self.logits.shape[1])]


# Views: windows, flips, sizes and models


class Candidates(NamedTuple):
    probabilities: Tensor  # (N,) of the class
    labels: Tensor  # (N,)
    logits: Tensor  # (N, P, h, w)


def input_grid(config: Config, size: Sequence[int], part: Sequence[int] = (), zoom: float = 1) -> tuple[int, int]:
    """The cells that an image of `size` (H, W), or a `part` of it, is resized to. Whole cells map back exactly."""
    zoom *= min(config.size / min(size), config.max_size / max(size))
    rows, cols = (max(round(length * zoom / STRIDE), 1) for length in part or size)
    return rows, cols


def best_candidates(probabilities: Tensor, logits: Tensor, floor: float, limit: int) -> Candidates:
    """The likeliest (query, class) pairs of probabilities (Q, C). No score exceeds its probability, so cut early."""
    values, index = probabilities.flatten().topk(min(limit, probabilities.numel()))
    n, classes = int((values >= floor).sum()), probabilities.shape[1]
    return Candidates(values[:n], index[:n] % classes, logits[index[:n] // classes].float())


def tile(cells: int, window: int) -> list[tuple[slice, Tensor]]:
    """Windows along one axis that overlap by at least half, each with its share (cells,) of the say at each cell."""
    window = min(window or cells, cells)
    starts = np.linspace(0, cells - window, math.ceil(2 * (cells - window) / window) + 1).round().astype(int).tolist()
    say = (window / 2 - (torch.arange(cells) + 0.5 - torch.tensor(starts)[:, None] - window / 2).abs()).relu()
    return [(slice(start, start + window), share) for start, share in zip(starts, say / say.sum(0))]


def fuse(views: list[Candidates], say: Tensor) -> Candidates:
    """One detection for each thing that several views saw. `say` (views, h, w) adds up to 1 at each cell.

    A fused detection is the views' vote, in which a view that covers the mask and found nothing there votes zero.
    """
    probabilities, labels, logits = (torch.cat(part) for part in zip(*views))
    view = torch.cat([torch.full_like(candidates.labels, v) for v, candidates in enumerate(views)])
    masks, sees = logits > 0, say > 0
    free = masks.flatten(2).any(2).all(1)

    def share(mask: Tensor) -> Tensor:
        return say[:, mask.any(0)].mean(1).nan_to_num()  # (views,)

    def agreeing(mask: Tensor, seen: Tensor, label: Tensor) -> Tensor:
        """The free candidates that match a mask. A window cuts masks off, so compare only what both sides saw."""
        x0, y0, x1, y1 = boxes_of(mask.any(0)).tolist()
        near = (free & (labels == label) & masks[..., y0:y1, x0:x1].flatten(1).any(1)).nonzero()[:, 0]
        theirs, ours = masks[near] & seen, mask & sees[view[near], None]  # (near, P, h, w)
        common = (theirs & ours).count_nonzero((2, 3))
        iou = common / (theirs | ours).count_nonzero((2, 3)).clamp(min=1)
        substantial = 3 * common.sum(1) >= masks[near].count_nonzero((1, 2, 3))  # a few cells agree by chance
        return near[(iou.amin(1) > FUSE_IOU) & substantial]

    central = [float(p * share(mask)[v]) for p, mask, v in zip(probabilities, masks, view)]
    fused = []
    for seed in np.argsort(central)[::-1].tolist():
        if not free[seed]:
            continue
        voters, mean, seen = {int(view[seed]): seed}, logits[seed], sees[view[seed]]
        while len(same := agreeing(mean > 0, seen, labels[seed])):  # the mask grows from window to window
            free[same] = False
            for v, candidate in zip(view[same].tolist(), same.tolist()):
                voters.setdefault(v, candidate)  # a view's likeliest comes first
            members = list(voters.values())
            weight = (say[view[members]] * probabilities[members, None, None])[:, None]  # (members, 1, h, w)
            seen = weight.sum(0) > 0
            mean = torch.where(seen, (weight * logits[members]).sum(0) / weight.sum(0), OUTSIDE)
        fused.append((share(mean > 0)[list(voters)] @ probabilities[list(voters.values())], labels[seed], mean))
    if not fused:
        return Candidates(probabilities[:0], labels[:0], logits[:0])
    return Candidates(*(torch.stack(part) for part in zip(*fused)))


class Predictor:
    """RGB images to detections, at the size and in the windows that each model was trained at.

    Several models are an ensemble. `flip` and `scales` add test-time views. `size` replaces the short edge.
    """

    def __init__(
        self,
        *models: FIS,
        threshold: float = 0.5,
        limit: int = DETECTIONS,
        size: int | None = None,
        flip: bool = False,
        scales: Sequence[float] = (1.0,),
        device: str = "auto",
        precision: str = "auto",
        compile: bool = False,
    ) -> None:
        if len({(model.config.paths, model.config.classes) for model in models}) != 1:
            raise ValueError("a Predictor needs one model, or several with the same task and classes")
        self.config, self.device = models[0].config, pick_device(device)
        self.networks = [Network(model, self.device, pick_dtype(precision, self.device), compile) for model in models]
        self.threshold, self.limit, self.size = threshold, limit, size
        self.scales, self.flips = scales, [False, True] if flip else [False]

    @torch.no_grad()
    def __call__(self, rgb: np.ndarray, crop: Box | None = None) -> Found:
        """Detect in rgb (H, W, 3) uint8, or in its `crop` alone. Results are in the whole image's coordinates."""
        rgb = np.asarray(rgb)
        if rgb.dtype != np.uint8 or rgb.ndim != 3 or rgb.shape[2] != 3 or not rgb.size:
            raise ValueError(f"expected an RGB image of shape (H, W, 3) and type uint8, not {rgb.shape} {rgb.dtype}")
        height, width = rgb.shape[:2]
        x0, y0, x1, y1 = crop = crop or (0, 0, width, height)
        if not (0 <= x0 < x1 <= width and 0 <= y0 < y1 <= height):
            raise ValueError(f"the crop {crop} does not lie within the {width}x{height} image")
        image = torch.from_numpy(np.require(rgb[y0:y1, x0:x1], requirements=["C", "W"])).to(self.device)

        passes = []
        for network, scale, flip in product(self.networks, self.scales, self.flips):
            zoom = scale * (self.size or network.config.size) / network.config.size
            passes.append((network, input_grid(network.config, (height, width), (y1 - y0, x1 - x0), zoom), flip))
        probabilities, labels, logits = self.detect(image[None].permute(0, 3, 1, 2), passes)

        mask_scores = probabilities[:, None] * mask_quality(logits)
        return Found(labels, mask_scores, logits, crop, (height, width)).best(self.threshold, self.limit)

    def detect(self, image: Tensor, passes: list[tuple[Network, tuple[int, int], bool]]) -> Candidates:
        """Run each (network, grid of cells, flip) on image (1, 3, H, W), and fuse the views on the finest grid."""
        canvas = max(grid for _, grid, _ in passes)
        views, says = [], []
        for network, grid, flip in passes:
            pixels = resize(image, (STRIDE * grid[0], STRIDE * grid[1]))
            window = network.config.window // STRIDE
            if len(passes) == 1 and (not window or max(grid) <= window):
                probabilities, logits = network(pixels)
                return best_candidates(probabilities[0], logits[0], self.threshold, self.limit)

            cells = (pixels.flip(3) if flip else pixels).unflatten(3, (-1, STRIDE)).unflatten(2, (-1, STRIDE))
            windows = list(product(tile(grid[0], window), tile(grid[1], window)))
            crops = torch.cat([cells[:, :, y, :, x].flatten(4).flatten(2, 3) for (y, _), (x, _) in windows])
            outputs = (output for batch in crops.split(WINDOWS_AT_ONCE) for output in zip(*network(batch)))
            for ((y, y_say), (x, x_say)), output in zip(windows, outputs):
                probabilities, labels, logits = best_candidates(*output, floor=FUSE_FLOOR, limit=self.limit)
                logits = F.pad(logits, (x.start, grid[1] - x.stop, y.start, grid[0] - y.stop), value=OUTSIDE)
                say = y_say.outer(x_say)[None, None].to(self.device) / len(passes)
                logits, say = (resize(t.flip(3) if flip else t, canvas) for t in (logits, say))
                views.append(Candidates(probabilities, labels, logits))
                says.append(say[0, 0])
        return fuse(views, torch.stack(says))


def resize(x: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize (n, c, h, w) as Pillow does in training. The CPU's quickest kernel is for bytes; a GPU has none."""
    x = x if x.is_cpu else x.float()
    return x if x.shape[2:] == size else F.interpolate(x, size, mode="bilinear", antialias=True)
