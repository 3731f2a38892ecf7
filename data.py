"""COCO annotation files to augmented batches.

Shapes: N instances with P masks each (object and shadow, or one mask), in images of H x W pixels.
Masks stay run-length encoded until they are drawn at the size that the network sees.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from pycocotools import mask as coco

MAX_PIXELS = 250_000_000
Image.MAX_IMAGE_PIXELS = None  # open_image has the limit, and Pillow's own is under a 200-megapixel phone's
MEAN_COLOUR = (124, 116, 104)  # zero after the network's normalisation

Json = dict[str, Any]
RLE = dict[str, Any]  # COCO's compressed form: "size" and "counts"
Size = tuple[int, int]  # height, width


# Images


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Read the header alone, so that a refusal is quick. Errors, those of decoding too, name the file."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels")
            yield image
    except (OSError, ValueError, SyntaxError) as error:  # Pillow raises SyntaxError for a damaged PNG
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def read_image(path: Path, frame: int | None = None, shrink: int = 1) -> np.ndarray:
    """An image or a video's frame as a viewer shows it, (H, W, 3) uint8. A JPEG may be `shrink` times smaller."""
    if frame is not None:
        video = cv2.VideoCapture(str(path))
        video.set(cv2.CAP_PROP_POS_FRAMES, frame)
        ok, bgr = video.read()
        if not ok:
            raise ValueError(f"cannot read frame {frame} of {path}")
        return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
    with open_image(path) as image:
        image.draft(None, (max(image.width // shrink, 1), max(image.height // shrink, 1)))
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))


# Masks


def run_lengths(rle: RLE) -> np.ndarray:
    """Unpack "counts": signed numbers of five bits a character, from the fourth on relative to the last but one."""
    code = np.frombuffer(rle["counts"], np.uint8).astype(np.int64) - 48
    last = code & 32 == 0
    starts = np.flatnonzero(np.r_[True, last[:-1]])
    place = np.arange(len(code)) - np.repeat(starts, np.diff(starts, append=len(code)))
    runs = np.add.reduceat(((code & 31) - 2 * (code & 16) * last) << 5 * place, starts)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def draw_mask(rle: RLE, size: Size, box: tuple[int, int, int, int] | None = None) -> np.ndarray:
    """The mask resized to `size` by nearest neighbour, or its part x0, y0, x1, y1, with no full-size decoding."""
    (h, w), (x0, y0, x1, y1) = rle["size"], box or (0, 0, size[1], size[0])
    rows, cols = (2 * np.arange(y0, y1) + 1) * h // (2 * size[0]), (2 * np.arange(x0, x1) + 1) * w // (2 * size[1])
    left, top, width, height = coco.toBbox(rle)
    down, across = slice(*rows.searchsorted([top, top + height])), slice(*cols.searchsorted([left, left + width]))
    mask = np.zeros((len(rows), len(cols)), bool)
    mask[down, across] = (run_lengths(rle).cumsum().searchsorted(cols[across, None] * h + rows[down], "right") & 1).T
    return mask


def encode(mask: np.ndarray) -> RLE:
    return dict(coco.encode(np.asfortranarray(mask, np.uint8)))


def to_rle(segmentation: Any, drawn_at: Size) -> RLE:
    """Any of COCO's three forms of a mask, compressed. Polygons lie in a frame of size `drawn_at`."""
    if isinstance(segmentation, list):
        rings = segmentation if segmentation and isinstance(segmentation[0], list) else [segmentation]
        polygons = [np.array(ring, float).reshape(-1, 2).ravel() for ring in rings]
        if not all((abs(polygon) < 1e6).all() for polygon in polygons):
            raise ValueError("a polygon has a coordinate that is not a position in an image")
        if polygons := [polygon for polygon in polygons if len(polygon) >= 6]:
            return dict(coco.merge(coco.frPyObjects([polygon.tolist() for polygon in polygons], *drawn_at)))
        segmentation = {"size": drawn_at, "counts": [drawn_at[0] * drawn_at[1]]}
    h, w = map(int, segmentation["size"])
    counts = segmentation["counts"]
    rle = {"size": [h, w], "counts": counts.encode() if isinstance(counts, str) else counts}
    runs = np.array(counts) if isinstance(counts, list) else run_lengths(rle) if counts else np.zeros(1)
    if runs.sum() != h * w or runs.min() < 0:  # pycocotools would loop for ever
        raise ValueError(f"its run lengths do not add up to {w}x{h} pixels")
    return coco.frPyObjects(rle, h, w) if isinstance(counts, list) else rle


def fit_mask(rle: RLE, size: Size) -> RLE:
    return rle if tuple(rle["size"]) == size else encode(draw_mask(rle, size))


# Annotation files


class Instance(NamedTuple):
    masks: tuple[RLE, ...]
    label: int  # index of the class; for half a pair, 0 is the object and 1 the shadow
    crowd: bool = False


@dataclass
class Record:
    """One image. `size` is what a viewer shows, and every mask has that size."""

    id: int | str
    path: Path
    size: Size
    frame: int | None = None  # of a video
    instances: list[Instance] = field(default_factory=list)
    extras: list[Instance] = field(default_factory=list)  # crowds and halves of pairs: scored, not trained on


@dataclass
class Dataset:
    records: list[Record]
    categories: dict[str, int | str]  # id by name, in the order of the labels
    pairs: bool
    notes: list[str]  # flaws that were handled

    def summary(self) -> str:
        count, empty = sum(len(r.instances) for r in self.records), sum(not r.instances for r in self.records)
        what = "pairs" if self.pairs else f"instances of {', '.join(self.categories)}"
        return "\n  ".join([f"{len(self.records)} images ({empty} with no labels), {count} {what}", *self.notes])


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error


def key(value: Any) -> str:
    """7, 7.0 and "7" are one id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Put the file and the record in front of whatever is wrong with it."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{where}: {error} is missing") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{where}: {error}") from error


def by_id(content: Json, section: str) -> dict[str, Json]:
    entries: dict[str, Json] = {}
    for entry in content[section]:
        if entries.setdefault(key(entry["id"]), entry) != entry:
            raise ValueError(f"two {section} have the id {entry['id']}")
    return entries


def read_annotations(path: Path, images: Path | None = None, *, pairs: bool, open_images: bool = True) -> Dataset:
    """Read and check a COCO file. File names start at `images`, else at the file's "root", else beside the file."""
    content = read_json(path)
    with naming(str(path)):
        if not isinstance(content, dict):
            raise ValueError("an annotation file is an object with 'images', 'annotations' and 'categories'")
        entries, categories = by_id(content, "images"), by_id(content, "categories")
        folder = images or path.parent / content.get("root", "")
        annotations = defaultdict(list)
        for number, annotation in enumerate(content["annotations"], start=1):
            name = f"annotation {annotation.get('id', f'number {number}')}"
            with naming(name):
                for link, known in (("image_id", entries), ("category_id", categories)):
                    if key(annotation[link]) not in known:
                        raise ValueError(f"its {link} {annotation[link]} is not in the file")
            annotations[key(annotation["image_id"])].append(annotation | {"name": name})
        if not entries:
            raise ValueError("it lists no images")
        used = {key(a["category_id"]) for a in content["annotations"]}
        names = {i: str(category.get("name", i)).strip().lower() for i, category in categories.items() if i in used}
        ids = {name: categories[i]["id"] for i, name in sorted(names.items(), key=lambda item: item[1])}
        labels = pair_labels(names) if pairs else {i: list(ids).index(name) for i, name in names.items()}
        linked = any(association(a) is not None for a in content["annotations"])

    dataset = Dataset([], {"pair": 1} if pairs else ids, pairs, [])
    for image_id, entry in entries.items():
        where, notes = f"image {image_id} ({entry.get('file_name')})", list[str]()
        with naming(f"{path}: {where}"):
            record, read_mask = read_record(entry, folder, open_images, notes)
            singles = []
            for annotation in annotations[image_id]:
                with naming(annotation["name"]):
                    crowd = key(annotation.get("iscrowd")).lower() in ("1", "true")
                    label = labels[key(annotation["category_id"])]
                    singles.append((annotation, Instance((read_mask(annotation["segmentation"]),), label, crowd)))
            for name, instance in link_pairs(singles, linked) if pairs else [(a["name"], i) for a, i in singles]:
                if not all(coco.area(mask) for mask in instance.masks):
                    notes.append(f"{name} has an empty mask and is left out")
                elif instance.crowd:
                    record.extras.append(instance)
                elif pairs and len(instance.masks) == 1:
                    notes.append(f"{name} has no {('shadow', 'object')[instance.label]} and is not trained on")
                    record.extras.append(instance)
                else:
                    record.instances.append(instance)
        record.instances.sort(key=lambda instance: instance.masks[0]["counts"])  # the file's order must not matter
        dataset.records.append(record)
        dataset.notes += [f"{where}: {note}" for note in notes]
    dataset.records.sort(key=lambda record: (record.path, record.frame or 0))
    if used and not any(record.instances or record.extras for record in dataset.records):
        raise ValueError(f"{path}: every mask is empty; boxes alone are not enough")
    return dataset


def read_record(entry: Json, folder: Path, open_images: bool, notes: list[str]) -> tuple[Record, Callable[[Any], RLE]]:
    """An image's record, and the function that brings its masks to the size and rotation that a viewer shows."""
    path, frame, turns = folder / entry["file_name"].replace("\\", "/"), entry.get("frame"), 0
    recorded = None
    if not open_images or (entry.get("height") and entry.get("width")):
        recorded = size = int(float(entry["height"])), int(float(entry["width"]))
    if open_images and frame is None:
        with open_image(path) as image:
            size = image.height, image.width
            image.draft(None, (1, 1))
            image.load()  # as small as can be, to meet a damaged file now and not hours into the run
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        size, turns = size[::-1] if orientation in (5, 6, 7, 8) else size, {6: -1, 8: 1}.get(orientation, 0)
    elif open_images:
        if not path.is_file():
            raise ValueError(f"{path} does not exist")
        size = recorded or read_image(path, frame).shape[:2]
    drawn_at = recorded or size
    if drawn_at != size:
        notes.append(f"recorded as {drawn_at[1]}x{drawn_at[0]} but is {size[1]}x{size[0]}; its masks are fitted to it")
        if drawn_at == size[::-1] and not turns:  # the record has width and height the wrong way round
            drawn_at = size

    def read_mask(segmentation: Any) -> RLE:
        rle = to_rle(segmentation, drawn_at)
        if turns and size != tuple(rle["size"]) == size[::-1]:  # labelled by a tool that ignores EXIF
            return encode(np.rot90(draw_mask(rle, size[::-1]), turns))
        if tuple(rle["size"]) not in (size, drawn_at):
            notes.append(f"a mask of {rle['size'][1]}x{rle['size'][0]} is fitted to the image's {size[1]}x{size[0]}")
        return fit_mask(rle, size)

    return Record(entry["id"], path, size, frame), read_mask


def pair_labels(names: dict[str, str]) -> dict[str, int]:
    """0 for each category of objects and 1 for each of shadows: by name, or else by SOBA's ids."""
    shadow = {i: "shadow" in name and "object" not in name for i, name in names.items()}
    if any(shadow.values()) or set(names.values()) <= {"object"}:
        return {i: int(shadow[i]) for i in names}
    if set(names) == {"1", "2"} and all(name in (i, "") for i, name in names.items()):
        return {"1": 0, "2": 1}
    raise ValueError(
        f"pairs need a category named 'shadow', and it has {sorted(names.values())}; without pairs use --task instances"
    )


def association(annotation: Json) -> str | None:
    value = annotation.get("association", (annotation.get("attributes") or {}).get("association"))  # CVAT nests it
    return None if value in (None, "") else key(value)


def link_pairs(singles: list[tuple[Json, Instance]], linked: bool) -> Iterator[tuple[str, Instance]]:
    """Join one image's objects and shadows, by association or, in a file with none, by position."""
    groups: dict[str | None, tuple[list, list]] = defaultdict(lambda: ([], []))
    for annotation, instance in singles:
        link = association(annotation)
        if link is None and (linked or instance.crowd):
            yield annotation["name"], instance
        else:
            groups[link][instance.label].append((annotation["name"], instance))
    for link, (objects, shadows) in groups.items():
        if not (objects and shadows):
            yield from objects + shadows
        elif len(objects) != len(shadows) or (linked and len(objects) > 1):
            raise ValueError(
                f"ambiguous pairing: {len(objects)} objects and {len(shadows)} shadows "
                f"{f'share association {link}' if linked else 'have no association'} "
                f"({', '.join(name for name, _ in objects + shadows)}); give each pair an 'association' of its own"
            )
        else:
            for (name, a), (other, b) in zip(objects, shadows):
                yield f"{name} with {other}", Instance(a.masks + b.masks, 0, a.crowd or b.crowd)


def find_soba(folder: Path) -> tuple[Path, Path, Path]:
    """The training file, the test file and the images of SOBA as it unzips, version 2 before version 1."""
    root = folder if (folder / "annotations").is_dir() else folder / "SOBA"

    def first(*names: str) -> Path:
        for name in names:
            if (root / "annotations" / name).is_file():
                return root / "annotations" / name
        raise ValueError(f"{folder} is not SOBA: it has no annotations/{names[0]}; for other data use --train")

    train = first("SOBA_train_relation_v2.json", "SOBA_train_relation.json", "SOBA_train.json")
    return train, first("SOBA_val_v2.json", "SOBA_val.json"), root / "SOBA"


# Augmentation


class Sample(NamedTuple):
    image: np.ndarray  # (H, W, 3) uint8 RGB
    masks: np.ndarray  # (N, P, H, W) bool
    labels: np.ndarray  # (N,)

    def flipped(self) -> "Sample":
        return Sample(self.image[:, ::-1], self.masks[..., ::-1], self.labels)

    def visible(self) -> "Sample":
        """Without the instances that have lost a mask."""
        keep = np.all(self.masks.any((2, 3)), axis=1)
        return self if keep.all() else Sample(self.image, self.masks[keep], self.labels[keep])


def cut(record: Record, image: np.ndarray, paths: int, size: Size, box: tuple[int, int, int, int]) -> Sample:
    """The part x0, y0, x1, y1 of a record's image and masks after resizing them to `size`."""
    shape = box[3] - box[1], box[2] - box[0]
    source = np.array(box) * np.tile(image.shape[1::-1], 2) / np.tile(size[::-1], 2)
    x0, y0, x1, y1 = np.r_[np.floor(source[:2]), np.ceil(source[2:])].astype(int)
    part = Image.fromarray(image[y0:y1, x0:x1]).resize(
        shape[::-1], Image.Resampling.BILINEAR, tuple(source - [x0, y0, x0, y0])
    )
    masks = np.array([[draw_mask(mask, size, box) for mask in instance.masks] for instance in record.instances], bool)
    return Sample(np.array(part), masks.reshape(-1, paths, *shape), np.array([i.label for i in record.instances], int))


def paste_pair(sample: Sample, rng: np.random.Generator, min_area: float = 1200) -> Sample:
    """SSISv2's shadow-aware copy-paste: a pair again, a little to the side of itself and behind."""
    image, masks, labels = sample
    chosen = rng.integers(len(masks))
    thing, shadow = masks[chosen]
    side = min(cv2.boundingRect(thing.astype(np.uint8))[2:])
    dx, dy = round(rng.uniform(-2 / 3, 2 / 3) * side), -round(rng.uniform(0.07, 0.73) * side)

    def shift(array: np.ndarray) -> np.ndarray:
        matrix = np.array([[1.0, 0, dx], [0, 1, dy]])
        return cv2.warpAffine(array.astype(np.uint8), matrix, image.shape[1::-1], flags=cv2.INTER_NEAREST)

    new_thing = (shift(thing) > 0) & ~thing
    new_shadow = (shift(shadow) > 0) & ~masks.any((0, 1)) & ~new_thing  # it falls on lit ground only
    if min(new_thing.sum(), new_shadow.sum()) < min_area:
        return sample
    pasted, ground = image.copy(), image[new_shadow]
    pasted[new_thing] = shift(image)[new_thing]
    pasted[new_shadow] = (ground * (image[shadow].mean(0) / ground.mean(0).clip(min=1))).clip(0, 255)
    masks = np.concatenate([masks & ~new_thing, [[new_thing, new_shadow]]])
    return Sample(pasted, masks, np.append(labels, labels[chosen])).visible()


def augment(record: Record, rng: np.random.Generator, paths: int, size: int, max_size: int, paste: bool) -> Sample:
    """SSISv2's augmentation. At size 800 the short edge is one of 640, 672, ... 800."""
    scale = min(size * rng.integers(20, 26) / 25 / min(record.size), max_size / max(record.size))
    h, w = (max(round(length * scale), 1) for length in record.size)
    image = read_image(record.path, record.frame, shrink=max(int(1 / scale), 1))
    sample = cut(record, image, paths, (h, w), (0, 0, w, h)).visible()
    if paste and paths == 2 and 0 < len(sample.masks) < 5 and rng.random() < 0.5:
        sample = paste_pair(sample, rng, min_area=1200 * (size / 800) ** 2)
    return sample.flipped() if rng.random() < 0.5 else sample


# Batches


class Batch(NamedTuple):
    images: torch.Tensor  # (B, 3, H, W) uint8, channels last
    masks: torch.Tensor  # (all instances, P, H, W) bool
    labels: torch.Tensor  # (all instances,)
    counts: list[int]  # instances in each image


def collate(samples: list[Sample]) -> Batch:
    """Pad right and bottom to a common multiple of 32."""
    height, width = (-(-max(sample.image.shape[axis] for sample in samples) // 32) * 32 for axis in (0, 1))
    counts = [len(sample.labels) for sample in samples]
    images = np.tile(np.array(MEAN_COLOUR * width, np.uint8).reshape(width, 3), (len(samples), height, 1, 1))
    masks = np.zeros((sum(counts), samples[0].masks.shape[1], height, width), bool)
    for sample, image, own in zip(samples, images, np.split(masks, np.cumsum(counts))):
        h, w = sample.image.shape[:2]
        image[:h, :w], own[..., :h, :w] = sample.image, sample.masks
    labels = torch.from_numpy(np.concatenate([sample.labels for sample in samples])).long()
    return Batch(torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(masks), labels, counts)


@dataclass
class Batches(torch.utils.data.Dataset):
    """Item `step` is that step's batch in `parts` pieces. It depends on seed and step alone, so runs resume."""

    records: list[Record]
    view: Callable[[Record, np.random.Generator], Sample]
    batch: int  # over all processes
    seed: int = 0
    parts: int = 1  # for gradient accumulation
    rank: int = 0
    processes: int = 1

    def __post_init__(self) -> None:
        self.steps_per_epoch = -(-len(self.records) // self.batch)
        self.portrait = np.array([record.size[0] > record.size[1] for record in self.records])

    def chosen(self, step: int) -> list[Record]:
        epoch, position = divmod(step, self.steps_per_epoch)
        rng = np.random.default_rng([self.seed, epoch])
        order = rng.permutation(len(self.records))
        order = order[self.portrait[order].argsort(kind="stable")]  # like shapes together need less padding
        batches = rng.permutation(np.resize(order, (self.steps_per_epoch, self.batch)))
        return [self.records[i] for i in batches[position]]

    def __getitem__(self, step: int) -> list[Batch]:
        own = list(enumerate(self.chosen(step)))[self.rank :: self.processes]
        samples = [self.view(record, np.random.default_rng([self.seed, step, slot, 1])) for slot, record in own]
        return [collate(samples[part :: self.parts]) for part in range(self.parts)]
