"""An image to masks at its own size.

    found = Predictor("runs/plus/last.pt")("photo.jpg")
    found[found.scores > 0.8].plot().save("seen.png")

Shapes: N detections with P masks each, in an image of H x W pixels; h x w cells of mask logits.
Boxes and crops are x0, y0, x1, y1 in that image's pixels, with exclusive ends.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

import miss
from court import Court, detect_court
from fis import FIS, Config
from metrics import coco_record
from support import candidates, draw, floor, fusion, images
from support.candidates import DETECTIONS, Candidates
from support.fast import Network
from support.machine import pick_device, pick_dtype
from support.masks import Box, Patch
from support.sizes import STRIDE, scaled_size
from support.upsampling import Piece, pixel_boxes, upsample

WINDOWS_AT_ONCE = 4
ONE_PASS = 2_500_000  # pixels: a larger input of `plus` goes in windows, to bound its memory,
LARGE_WINDOW = 768  # of this side

Source = str | Path | Image.Image | np.ndarray | Tensor


@dataclass(repr=False, eq=False)
class Found:
    """An image's detections, best first. Full-size masks are made when they are asked for.

    It indexes like a tensor's first axis, and always gives a `Found`.
    """

    labels: Tensor  # (N,) index into config.classes
    mask_scores: Tensor  # (N, P) of each mask alone
    logits: Tensor  # (N, P, h, w) cells that tile the crop
    crop: Box
    image: np.ndarray  # (H, W, 3) uint8 RGB
    config: Config = field(default_factory=Config)
    court: Court | None = None  # for a court model

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, which: Any) -> Found:
        index = torch.arange(len(self))
        if isinstance(which, slice):
            index = index[list(range(len(self))[which])]  # tensors have no negative steps
        else:
            index = index[which.cpu() if isinstance(which, Tensor) else which].reshape(-1)
        return replace(
            self,
            labels=self.labels[index],
            mask_scores=self.mask_scores[index],
            logits=self.logits[index],
        )

    def __iter__(self) -> Iterator[Found]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        what = "pair" if self.config.parts == 2 else "instance"
        height, width = self.size
        scores = [f"{score:.2f}" for score in self.scores[:5].tolist()]
        listed = ", ".join(scores + ["..."] * (len(self) > 5))
        return f"Found({len(self)} {what}{'s' * (len(self) != 1)} in {width}x{height}: [{listed}])"

    def _repr_png_(self) -> bytes:
        """What a notebook shows."""
        picture = self.plot()
        picture.thumbnail((1024, 1024))
        return images.encode_image(np.asarray(picture), ".png")

    @property
    def size(self) -> tuple[int, int]:
        """H, W."""
        return self.image.shape[0], self.image.shape[1]

    @property
    def scores(self) -> Tensor:
        """(N,) in 0..1."""
        return self.mask_scores.mean(1)

    @property
    def names(self) -> list[str]:
        """Each detection's class."""
        return [self.config.classes[label] for label in self.labels.tolist()]

    def best(self, threshold: float, limit: int) -> Found:
        """At most `limit` detections that reach the threshold, best first."""
        order = self.scores.argsort(descending=True, stable=True)
        return self[order[self.scores[order] >= threshold][:limit]]

    def distinct(self) -> Found:
        """Without detections whose masks all repeat those of a better one."""
        return self[~candidates.is_repeat(self.logits > 0, self.labels, candidates.REPEAT_IOU)]

    def _pieces(self, whole: bool) -> Iterator[Piece]:
        x0, y0, x1, y1 = self.crop
        return upsample(self.logits.flatten(0, 1), y1 - y0, x1 - x0, whole)

    @cached_property
    def masks(self) -> Tensor:
        """(N, P, H, W) bool. For many masks of a large photo, `patches` needs far less memory."""
        x0, y0, x1, y1 = self.crop
        shape = *self.mask_scores.shape, *self.size
        if self.logits.is_cpu:  # NumPy's zeros take no memory until they are written to
            masks = torch.from_numpy(np.zeros(shape, bool))
        else:
            masks = self.logits.new_zeros(shape, dtype=torch.bool)
        in_crop = masks.flatten(0, 1)[:, y0:y1, x0:x1]
        for piece in self._pieces(whole=not self.logits.is_cpu):
            in_crop[piece.masks, piece.rows, piece.cols] = piece.logits > 0
        return masks

    @cached_property
    def soft_masks(self) -> Tensor:
        """(N, P, H, W) float32 probabilities, above 0.5 where `masks` is true."""
        x0, y0, x1, y1 = self.crop
        soft = self.logits.new_zeros((*self.mask_scores.shape, *self.size))
        for i, logits in enumerate(self.logits):
            logits = F.interpolate(logits[None], (y1 - y0, x1 - x0), mode="bilinear")
            soft[i, :, y0:y1, x0:x1] = logits[0].sigmoid_()
        return soft

    @cached_property
    def boxes(self) -> Tensor:
        """(N, P, 4) float32. An empty mask's is zero."""
        boxes = self.logits.new_zeros((self.mask_scores.numel(), 4))
        for piece in self._pieces(whole=not self.logits.is_cpu):
            box = pixel_boxes(piece.logits > 0).float()
            x = self.crop[0] + piece.cols.start
            y = self.crop[1] + piece.rows.start
            not_empty = box[:, 2:3] > 0
            boxes[piece.masks] = (box + box.new_tensor([x, y, x, y])) * not_empty
        return boxes.view(*self.mask_scores.shape, 4)

    @property
    def feet(self) -> list[tuple[float, float]]:
        """The x and y of the middle of the bottom of each object's box."""
        return [((x0 + x1) / 2, y1) for x0, _, x1, y1 in self.boxes[:, 0].tolist()]

    @property
    def roles(self) -> list[str | None]:
        """Each one is a "player", an "official" or a "ball"; None where no court tells."""
        roles = [miss.named_role(name) for name in self.names]
        if self.court and self.court.found:
            polygon = self.court.polygon
            roles = [miss.role_of(feet, polygon, name) for feet, name in zip(self.feet, self.names)]
        return [None if role is None else role.name.lower() for role in roles]

    def patches(self) -> Iterator[list[Patch]]:
        """The P masks of one detection at a time, each cut to its box, on the host."""
        patches = []
        for piece in self._pieces(whole=False):
            mask = (piece.logits[0] > 0).cpu().numpy()
            x = self.crop[0] + piece.cols.start
            y = self.crop[1] + piece.rows.start
            patches.append(Patch.of(mask, x, y))
            if len(patches) == self.logits.shape[1]:
                yield patches
                patches = []

    def to_coco(self, image_id: int | str = 1) -> list[dict[str, Any]]:
        """A COCO record for each mask. A pair's two share their `association`."""
        scores = self.scores.tolist()
        labels = self.labels.tolist()
        extras: list[dict] = [{} for _ in scores]
        if self.config.parts == 2:
            extras = [{"association": i + 1} for i in range(len(self))]
        elif self.court:
            extras = [{"foot": list(xy), "role": role} for xy, role in zip(self.feet, self.roles)]
        records = []
        for patches, score, label, extra in zip(self.patches(), scores, labels, extras):
            ids = (1, 2) if len(patches) == 2 else (self.config.category_ids[label],)
            for patch, category in zip(patches, ids):
                rle = patch.rle(*self.size)
                records.append(coco_record(image_id, category, rle, score=round(score, 5), **extra))
        return records

    def overlay(self) -> np.ndarray:
        """The image (H, W, 3) with a colour for each detection, and arrows to the shadows."""
        captions = [f"{score:.2f}" for score in self.scores.tolist()]
        if len(self.config.classes) > 1:
            captions = [f"{name} {score}" for name, score in zip(self.names, captions)]
        return draw.overlay(self.image, self.patches(), captions)

    def plot(self) -> Image.Image:
        """That overlay as a picture to show or save."""
        return Image.fromarray(self.overlay())


class Pass(NamedTuple):
    """One model's look at the image."""

    network: Network
    size: tuple[int, int]  # of its input, in whole cells so that they map back exactly
    flip: bool

    @property
    def window(self) -> int:
        """The side of its windows, or 0 for the whole input at once."""
        config = self.network.config
        if config.plus and self.size[0] * self.size[1] > ONE_PASS:
            return LARGE_WINDOW
        return config.window if max(self.size) > config.window else 0


class Predictor:
    """Finds pairs or instances in an image. Several models or checkpoints are an ensemble.

    threshold     the lowest score to keep
    limit         the most detections in an image
    size          a short edge in place of the one that the model was trained at
    flip, scales  test-time augmentation
    keep_repeats  by default true for d1 to d3, as the paper has no NMS, and false for `plus`
    court         whether a court model looks at the court's region alone (MISS, Section 3.5)
    """

    def __init__(
        self,
        *models: FIS | str | Path,
        threshold: float = 0.5,
        limit: int = DETECTIONS,
        size: int | None = None,
        flip: bool = False,
        scales: Sequence[float] = (1.0,),
        keep_repeats: bool | None = None,
        court: bool = True,
        device: str = "auto",
        precision: str = "auto",
        compile: bool = False,
    ) -> None:
        self.device = pick_device(device)
        dtype = pick_dtype(precision, self.device)
        loaded = (FIS.load(m) if isinstance(m, str | Path) else m for m in models)
        self.networks = [Network(model, self.device, dtype, compile) for model in loaded]
        if len({(each.config.parts, each.config.classes) for each in self.networks}) != 1:
            raise ValueError("give one model, or several with the same task and classes")
        self.config = self.networks[0].config
        self.threshold = threshold
        self.limit = limit
        self.size = size
        self.flips = [False, True] if flip else [False]
        self.scales = scales
        self.keep_repeats = keep_repeats
        self.uses_court = court and self.config.crop
        self.should_warn = self.config.generated

    @torch.no_grad()
    def __call__(self, source: Source, crop: Box | None = None) -> Found:
        """Detect in a file, a PIL image, an RGB array (H, W, 3) or a tensor (3, H, W).

        `crop` takes the place of a court's. Results are in the whole image's coordinates.
        """
        rgb = to_rgb(source)
        if self.should_warn and not images.is_generated(source):
            self.should_warn = False
            warnings.warn(images.GENERATED_WARNING, stacklevel=3)
        height, width = rgb.shape[:2]
        court = detect_court(rgb) if self.uses_court and not crop else None
        crop = court.crop if court else crop or (0, 0, width, height)
        x0, y0, x1, y1 = crop
        if not (0 <= x0 < x1 <= width and 0 <= y0 < y1 <= height):
            raise ValueError(f"the crop {crop} does not lie within the {width}x{height} image")

        region = np.require(rgb[y0:y1, x0:x1], requirements=["C", "W"])
        image = torch.from_numpy(region).to(self.device)[None].permute(0, 3, 1, 2)
        passes = self.passes((height, width), region.shape[:2])
        if len(passes) == 1 and not passes[0].window:
            detected = self.detect(image, passes[0])
        else:
            detected = self.detect_in_views(image, passes)

        scores = candidates.mask_scores(detected, self.config.plus)
        found = Found(detected.labels, scores, detected.logits, crop, rgb, self.config, court)
        found = found.best(self.threshold, max(self.limit, DETECTIONS))
        if court:
            found = weigh_by_floor(found, court)
        return found.best(self.threshold, self.limit)

    def passes(self, size: Sequence[int], region: Sequence[int]) -> list[Pass]:
        """Each model at each scale and flip, for a region of an image of `size` (H, W)."""
        passes = []
        for network, scale, flip in product(self.networks, self.scales, self.flips):
            config = network.config
            zoom = scale * (self.size or config.size) / config.size
            edges = zoom * config.size, zoom * config.max_size
            passes.append(Pass(network, scaled_size(size, *edges, region, unit=STRIDE), flip))
        return passes

    def drops_repeats(self, network: Network) -> bool:
        return network.config.plus if self.keep_repeats is None else not self.keep_repeats

    def detect(self, image: Tensor, only: Pass) -> Candidates:
        """One pass over the whole image (1, 3, H, W)."""
        outputs = only.network(candidates.resize_image(image, only.size))
        drop = self.drops_repeats(only.network)
        return candidates.read_candidates(outputs, 0, only.size, self.threshold, drop, self.limit)

    def detect_in_views(self, image: Tensor, passes: list[Pass]) -> Candidates:
        """Every window of every pass over the image (1, 3, H, W), fused by their vote."""
        stride = 2 if self.config.plus else STRIDE
        height, width = max(each.size for each in passes)
        ballot = fusion.Ballot((height // stride, width // stride))
        for each in passes:
            for detected, window, weight in self.windows(image, each):
                ballot.add(detected, window, weight / len(passes), each.flip)
        fused = ballot.fused(self.config.parts, self.threshold, max(self.limit, DETECTIONS))
        return Candidates(*(tensor.to(self.device) for tensor in fused))

    def windows(self, image: Tensor, each: Pass) -> Iterator[tuple[Candidates, Any, Tensor]]:
        """A pass's windows: what each found, its rows and columns of cells, and its weight."""
        pixels = candidates.resize_image(image, each.size)[0]
        pixels = pixels.flip(2) if each.flip else pixels
        cells = pixels.unflatten(2, (-1, STRIDE)).unflatten(1, (-1, STRIDE))  # (3, h, 8, w, 8)
        down, across = (fusion.tile(side // STRIDE, each.window // STRIDE) for side in each.size)
        tiles = list(product(down, across))
        drop = self.drops_repeats(each.network)
        for start in range(0, len(tiles), WINDOWS_AT_ONCE):
            batch = tiles[start : start + WINDOWS_AT_ONCE]
            crops = torch.stack([cells[:, rows, :, cols] for (rows, _), (cols, _) in batch])
            crops = crops.flatten(4).flatten(2, 3)  # (windows, 3, side, side)
            outputs = each.network(crops)
            for i, ((rows, row_weight), (cols, col_weight)) in enumerate(batch):
                size = crops.shape[2:]
                detected = candidates.read_candidates(outputs, i, size, fusion.VOTING_FLOOR, drop)
                yield detected, (rows, cols), row_weight.outer(col_weight)


def weigh_by_floor(found: Found, court: Court) -> Found:
    """Lower the scores of people who stand off the floor. A ball may fly anywhere."""
    if not found.config.plus:
        found = replace(found, logits=floor.largest_pieces(found.logits))
    weights = [
        1 if role == "ball" else floor.trust(feet, court, found.size)
        for feet, role in zip(found.feet, found.roles)
    ]
    weight = found.mask_scores.new_tensor(weights)[:, None]
    return replace(found, mask_scores=found.mask_scores * weight)


def to_rgb(source: Source) -> np.ndarray:
    """Any of the forms that `Predictor` takes, as (H, W, 3) uint8."""
    if isinstance(source, str | Path):
        return images.read_image(source)
    if isinstance(source, Image.Image):
        return images.as_shown(source)
    if isinstance(source, Tensor):
        source = source.detach().cpu()
        if source.is_floating_point() and bool(((source >= 0) & (source <= 1)).all()):
            source = (255 * source.float()).round().byte()
        if source.ndim == 3 and len(source) == 3:
            source = source.permute(1, 2, 0).contiguous()
    rgb = np.asarray(source)
    if rgb.dtype != np.uint8 or rgb.ndim != 3 or rgb.shape[2] != 3 or not rgb.size:
        raise ValueError(
            "expected an RGB image: a path, a PIL image, a uint8 array (H, W, 3), or a tensor "
            f"(3, H, W) of uint8 or of floats in 0..1; not {rgb.dtype} of shape {rgb.shape}"
        )
    return rgb
