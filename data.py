"""Labelled images to augmented batches.

A view is a function from a record (an image file and its masks) and a random generator to a
`Sample`. There are three: FastInstShadow's, ours for few photos, and MISS's.

Shapes: an image of H x W pixels holds N instances of P masks (object and shadow, or one mask).
Sizes are (height, width). Boxes are x0, y0, x1, y1 in pixels, with exclusive ends.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from PIL import Image
from pycocotools import mask as coco

import miss
from court import Court, detect_court
from fis import Config
from support.images import read_image
from support.labels import Record
from support.masks import Box, Size, draw_mask
from support.sizes import scaled_size

MEAN_COLOUR = (124, 116, 104)  # zero after the network's normalisation


class Sample(NamedTuple):
    """One training image."""

    image: np.ndarray  # (H, W, 3) uint8 RGB
    masks: np.ndarray  # (N, P, H, W) bool
    labels: np.ndarray  # (N,)

    def flipped(self) -> Sample:
        """Mirrored from left to right."""
        return Sample(self.image[:, ::-1], self.masks[..., ::-1], self.labels)

    def keep(self, which: np.ndarray) -> Sample:
        """With only the instances that `which` (N,) marks."""
        return self if which.all() else Sample(self.image, self.masks[which], self.labels[which])

    def visible(self) -> Sample:
        """Without the instances that have lost a mask."""
        return self.keep(np.all(self.masks.any((2, 3)), axis=1))


View = Callable[[Record, np.random.Generator], Sample]


def cut(record: Record, image: np.ndarray, parts: int, size: Size, box: Box) -> Sample:
    """What lies in `box` once the record's image (at any scale) and masks are resized to `size`."""
    x0, y0, x1, y1 = box
    scale = np.divide(image.shape[:2], size)[::-1]  # x, y
    source = np.reshape(box, (2, 2)) * scale  # the box's two corners in the image as it is
    left, top = np.floor(source[0]).astype(int)
    right, bottom = np.ceil(source[1]).astype(int)
    region = Image.fromarray(image[top:bottom, left:right])
    exact = tuple((source - (left, top)).ravel())
    region = region.resize((x1 - x0, y1 - y0), Image.Resampling.BILINEAR, exact)

    masks = np.zeros((len(record.instances), parts, y1 - y0, x1 - x0), bool)
    for i, instance in enumerate(record.instances):
        masks[i] = [draw_mask(rle, size, box) for rle in instance.masks]
    labels = np.array([instance.label for instance in record.instances], int)
    return Sample(np.array(region), masks, labels)


def read_for(record: Record, size: Size) -> np.ndarray:
    """The record's image (., ., 3), decoded no larger than resizing it to `size` needs."""
    return read_image(record.path, record.frame, shrink=max(record.size[0] // size[0], 1))


# FastInstShadow, Section 4.1: the augmentation of SSISv2


def paper_view(record: Record, rng: np.random.Generator, config: Config, paste: bool) -> Sample:
    """The whole image at a random size, perhaps with a pair pasted in, perhaps mirrored."""
    short_edge = config.size * rng.integers(20, 26) / 25  # at size 800: 640, 672, ... 800
    height, width = size = scaled_size(record.size, short_edge, config.max_size)
    sample = cut(record, read_for(record, size), config.parts, size, (0, 0, width, height))
    sample = sample.visible()
    few_pairs = config.parts == 2 and 0 < len(sample.masks) < 5
    if paste and few_pairs and rng.random() < 0.5:
        sample = paste_pair(sample, rng, min_area=1200 * (config.size / 800) ** 2)
    return sample.flipped() if rng.random() < 0.5 else sample


def paste_pair(sample: Sample, rng: np.random.Generator, min_area: float = 1200) -> Sample:
    """Shadow-aware copy-paste: one of the pairs again, a little beside itself and farther."""
    image, masks, labels = sample
    chosen = rng.integers(len(masks))
    thing, shadow = masks[chosen]
    side = min(cv2.boundingRect(thing.astype(np.uint8))[2:])
    dx = round(rng.uniform(-2 / 3, 2 / 3) * side)
    dy = -round(rng.uniform(0.07, 0.73) * side)  # upward is farther away

    def shift(array: np.ndarray) -> np.ndarray:
        matrix = np.array([[1.0, 0, dx], [0, 1, dy]])
        canvas = image.shape[1::-1]
        return cv2.warpAffine(array.astype(np.uint8), matrix, canvas, flags=cv2.INTER_NEAREST)

    new_thing = (shift(thing) > 0) & ~thing  # behind its original, and over anything else
    lit_ground = ~masks.any((0, 1)) & ~new_thing
    new_shadow = (shift(shadow) > 0) & lit_ground
    if min(new_thing.sum(), new_shadow.sum()) < min_area:
        return sample

    pasted = image.copy()
    pasted[new_thing] = shift(image)[new_thing]
    # The shadow is not copied: the new ground keeps its texture, in the old shadow's colour.
    ground = image[new_shadow]
    darkening = image[shadow].mean(0) / ground.mean(0).clip(min=1)
    pasted[new_shadow] = (ground * darkening).clip(0, 255)

    masks = np.concatenate([masks & ~new_thing, [[new_thing, new_shadow]]])
    return Sample(pasted, masks, np.append(labels, labels[chosen])).visible()


# Ours: windows, which make the most of few images

ZOOM = 0.7, 1.9  # of the scale at which prediction sees the image
STRETCH = 0.25  # the log of the most by which one side grows and the other shrinks
TILT = 8  # degrees


def window_view(record: Record, rng: np.random.Generator, config: Config, side: int) -> Sample:
    """A square window on an instance: zoomed, stretched, tilted, relit and perhaps mirrored."""
    zoom = math.exp(rng.uniform(*np.log(ZOOM)))
    stretch = math.exp(rng.uniform(-STRETCH, STRETCH))
    height, width = scaled_size(record.size, zoom * config.size, zoom * config.max_size)
    size = math.ceil(height / stretch), math.ceil(width * stretch)
    box = choose_window(record, size, (0, 0, size[1], size[0]), side, rng)
    sample = cut(record, read_for(record, size), config.parts, size, box)
    sample = tilt(sample, rng.uniform(-TILT, TILT), side)
    # An object whose shadow the window misses is still an object.
    sample = sample.keep(sample.masks[:, 0].sum((1, 2)) > side**2 / 5000)
    sample = sample._replace(image=relight(sample.image, rng))
    return sample.flipped() if rng.random() < 0.5 else sample


def choose_window(
    record: Record,
    size: Size,
    bounds: Box,
    side: int,
    rng: np.random.Generator,
    aimed: float = 1.0,
) -> Box:
    """A window within `bounds` of the image resized to `size`; `aimed` of them on an instance."""
    low, high = np.reshape(bounds, (2, 2))
    extent = np.minimum(side, high - low)  # x, y
    corner = rng.uniform(low, high - extent)
    if record.instances and rng.random() < aimed:
        instance = record.instances[rng.integers(len(record.instances))]
        boxes = np.array([coco.toBbox(rle) for rle in instance.masks])  # (P, 4): x, y, w, h
        centre = (boxes[:, :2] + boxes[:, 2:] / 2).mean(0)
        scale = np.divide(size, record.size)[::-1]
        corner = centre * scale - extent * rng.uniform(0.2, 0.8, 2)
    x, y = corner.clip(low, high - extent).astype(int).tolist()
    return x, y, x + int(extent[0]), y + int(extent[1])


def tilt(sample: Sample, degrees: float, side: int) -> Sample:
    """The sample turned about its middle, in the middle of a square canvas."""
    height, width = sample.image.shape[:2]
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1)
    matrix[:, 2] += (side - width) / 2, (side - height) / 2
    image = cv2.warpAffine(sample.image, matrix, (side, side), borderValue=MEAN_COLOUR)
    masks = np.zeros((*sample.masks.shape[:2], side, side), bool)
    for index in np.ndindex(masks.shape[:2]):
        masks[index] = cv2.warpAffine(sample.masks[index].view(np.uint8), matrix, (side, side))
    return Sample(image, masks, sample.labels)


def relight(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The image (H, W, 3) in another light: saturation, exposure, white balance and gamma."""
    saturation = rng.uniform(0.6, 1.3)
    mix = saturation * np.eye(3) + (1 - saturation) / 3  # each channel with the grey
    gain = rng.uniform(0.7, 1.3) * rng.uniform(0.9, 1.1, 3)
    gamma = np.exp(rng.uniform(-0.4, 0.3))
    curve = 255 * np.linspace(0, 1, 256) ** gamma
    image = cv2.transform(image, np.diag(gain) @ mix)
    return cv2.LUT(image, curve.round().astype(np.uint8))


# MISS: windows of the court, through miss.augment


class CourtView:
    """A view that first finds each frame's court (Section 3.1) and gathers people to paste.

    side     of the windows; 0 for the whole crop
    paste    "placed", "simple" or "none"
    options  go to `miss.augment`
    """

    ZOOM = 0.65, 1.15
    COPIES_A_WINDOW = 8  # at most
    COPIES_A_CROP = 14
    DONORS = 2000  # at most about so many are kept
    CACHE = 256 * 2**20  # bytes of decoded frames

    def __init__(
        self, records: list[Record], config: Config, side: int, paste: str, **options: Any
    ) -> None:
        self.config = config
        self.side = side
        self.paste = paste
        self.options = options
        self.courts: dict[int | str, Court] = {}
        self.frames: dict[int | str, np.ndarray] = {}
        self.donors: list[miss.Cutout] = []

        instances = sum(len(record.instances) for record in records)
        donating = max(instances // self.DONORS, 1)  # every so many frames
        room = self.CACHE
        for i, record in enumerate(records):
            frame = read_image(record.path, record.frame)
            self.courts[record.id] = detect_court(frame)
            room -= frame.nbytes
            if room >= 0:
                self.frames[record.id] = frame
            placeable = self.courts[record.id].found or paste == "simple"  # roles need a floor
            if i % donating == 0 and placeable:
                self.gather_donors(record, frame)
        self.growth = miss.fit_growth(self.donors)

    def size_of(self, record: Record, zoom: float = 1) -> Size:
        """The frame's size as prediction sees it, times `zoom`."""
        return scaled_size(record.size, zoom * self.config.size, zoom * self.config.max_size)

    def roles(self, record: Record) -> list[miss.Role]:
        """Section 3.2, judged in the whole frame, where no window cuts off the feet."""
        floor = self.courts[record.id].polygon
        roles = []
        for instance in record.instances:
            x, y, width, height = coco.toBbox(instance.masks[0])
            category = self.config.classes[instance.label]
            roles.append(miss.role_of((x + width / 2, y + height), floor, category))
        return roles

    def gather_donors(self, record: Record, frame: np.ndarray) -> None:
        """Keep the instances that the frame (H, W, 3) shows whole and in one piece."""
        size = self.size_of(record)
        image = cv2.resize(frame, size[::-1], interpolation=cv2.INTER_AREA)
        floor = self.courts[record.id].polygon * size[0] / record.size[0]
        for instance, role in zip(record.instances, self.roles(record)):
            mask = draw_mask(instance.masks[0], size)
            at_border = mask[[0, -1]].any() or mask[:, [0, -1]].any()
            if not at_border and miss.in_one_piece(mask):
                self.donors.append(miss.cut_out(image, mask, instance.label, role, floor))

    def __call__(self, record: Record, rng: np.random.Generator) -> Sample:
        """One augmented window of the record's frame."""
        court = self.courts[record.id]
        zoom = rng.uniform(*self.ZOOM)
        size = self.size_of(record, zoom)
        scale = np.divide(size, record.size)[::-1]  # x, y
        crop = court.crop if self.config.crop else (0, 0, *record.size[::-1])
        bounds = tuple(np.multiply(crop, np.tile(scale, 2)).round().astype(int))
        side = self.side or max(size)
        box = choose_window(record, size, bounds, side, rng, aimed=0.5)  # the rest show crowds
        frame = self.frames[record.id] if record.id in self.frames else read_for(record, size)
        image, masks, labels = cut(record, frame, 1, size, box)

        pasting = self.paste == "simple" or (self.paste == "placed" and court.found)
        image, masks, labels = miss.augment(
            image,
            masks[:, 0],
            labels,
            court.polygon * scale - box[:2],
            self.donors if pasting else [],
            rng,
            roles=self.roles(record),
            copies=self.COPIES_A_WINDOW if self.side else self.COPIES_A_CROP,
            zoom=zoom,
            growth=self.growth,
            anywhere=self.paste == "simple",
            soft=self.config.plus,
            **self.options,
        )
        # Ours: other halls have other paint and other light.
        if self.config.plus and rng.random() < 0.5:
            image = miss.distort_colours(image.reshape(-1, 3), rng).reshape(image.shape)
        image = relight(image, rng)
        sample = Sample(image, masks[:, None], labels)
        return sample.flipped() if rng.random() < 0.5 else sample


def with_grid_mask(view: View, record: Record, rng: np.random.Generator) -> Sample:
    """Any view, with MISS's GridMask half the time."""
    sample = view(record, rng)
    if rng.random() < 0.5:
        return sample._replace(image=miss.grid_mask(sample.image, rng))
    return sample


# Batches


class Batch(NamedTuple):
    """B samples, whose T instances follow one another."""

    images: torch.Tensor  # (B, 3, H, W) uint8, channels last in memory
    masks: torch.Tensor  # (T, P, H, W) bool
    labels: torch.Tensor  # (T,)
    counts: list[int]  # instances in each image


def collate(samples: list[Sample]) -> Batch:
    """Pad the samples right and bottom to a common multiple of 32."""
    largest = np.max([sample.image.shape[:2] for sample in samples], axis=0)
    height, width = (32 * math.ceil(length / 32) for length in largest)
    images = []
    masks = []
    for sample in samples:
        bottom = height - sample.image.shape[0]
        right = width - sample.image.shape[1]
        border = 0, bottom, 0, right, cv2.BORDER_CONSTANT
        images.append(cv2.copyMakeBorder(sample.image, *border, value=MEAN_COLOUR))
        masks.append(np.pad(sample.masks, ((0, 0), (0, 0), (0, bottom), (0, right))))
    labels = np.concatenate([sample.labels for sample in samples])
    return Batch(
        images=torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2),
        masks=torch.from_numpy(np.concatenate(masks)),
        labels=torch.from_numpy(labels).long(),
        counts=[len(sample.labels) for sample in samples],
    )


def mosaic(batch: Batch) -> Batch:
    """The batch as one image of two rows, or of one if B is odd. Ours.

    Each scene has one light, and a network that sees one scene at a time comes to rely on that.
    """
    count, _, height, width = batch.images.shape
    rows = 1 if count % 2 else 2
    canvas = rows * height, count // rows * width
    image = batch.images.new_zeros((1, *canvas, 3)).permute(0, 3, 1, 2)
    masks = batch.masks.new_zeros((*batch.masks.shape[:2], *canvas))
    tiles = zip(batch.images, batch.masks.split(batch.counts), masks.split(batch.counts))
    for i, (tile, tile_masks, placed) in enumerate(tiles):
        top = i % rows * height
        left = i // rows * width
        image[0, :, top : top + height, left : left + width] = tile
        placed[:, :, top : top + height, left : left + width] = tile_masks
    return Batch(image, masks, batch.labels, [len(masks)])


@dataclass
class BatchDataset(torch.utils.data.Dataset):
    """Item `step` is that step's batch. It depends on seed and step alone, so runs resume."""

    records: list[Record]
    view: View
    batch: int  # images a step, over all processes
    seed: int = 0
    chunks: int = 1  # pieces of a process's share, for gradient accumulation
    rank: int = 0
    processes: int = 1
    mosaic_every: int = 0  # steps; 0 for never

    def __post_init__(self) -> None:
        self.steps_per_epoch = math.ceil(len(self.records) / self.batch)
        self.portrait = np.array([record.size[0] > record.size[1] for record in self.records])

    def records_of(self, step: int) -> list[Record]:
        """The step's records, of all processes."""
        epoch, position = divmod(step, self.steps_per_epoch)
        rng = np.random.default_rng([self.seed, epoch])
        order = rng.permutation(len(self.records))
        order = order[self.portrait[order].argsort(kind="stable")]  # like shapes pad less
        batches = np.resize(order, (self.steps_per_epoch, self.batch))
        return [self.records[i] for i in rng.permutation(batches)[position]]

    def __getitem__(self, step: int) -> list[Batch]:
        records = self.records_of(step)
        samples = []
        for slot in range(self.rank, self.batch, self.processes):
            rng = np.random.default_rng([self.seed, step, slot, 1])
            samples.append(self.view(records[slot], rng))
        chunks = [collate(samples[chunk :: self.chunks]) for chunk in range(self.chunks)]
        if self.mosaic_every and (step + 1) % self.mosaic_every == 0:
            return [mosaic(chunk) for chunk in chunks]
        return chunks
