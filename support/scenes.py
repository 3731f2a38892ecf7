"""Generated scenes as files, in the layouts of real data: SOBA's for shadows, COCO's for courts."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import synthetic
from metrics import coco_record
from support.coco_file import PAIR_CATEGORIES, CocoFile
from support.images import GENERATED
from support.masks import encode, union

Scene = tuple[np.ndarray, list[dict]]  # an image and its COCO records


def pair_scene(rgb: np.ndarray, pairs: np.ndarray) -> Scene:
    """The scene of an image and its masks (N, 2, H, W)."""
    records = [
        coco_record(0, category, encode(mask), association=link)
        for link, pair in enumerate(pairs, start=1)
        for category, mask in zip(PAIR_CATEGORIES, pair)
    ]
    return rgb, records


def write_scenes(path: Path, images: Path, scenes: Iterable[Scene], names: dict, stem: str) -> None:
    """Write the scenes' JPEGs into `images`, and their labels to `path`."""
    images.mkdir(parents=True, exist_ok=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    labels = CocoFile(names, info={"description": "Generated scenes"})
    unions: list[dict] = []
    for number, (rgb, records) in enumerate(scenes, start=1):
        name = f"{stem}-{number:05d}.jpg"
        Image.fromarray(rgb).save(images / name, quality=95, comment=GENERATED)
        labels.add({"file_name": name, "height": rgb.shape[0], "width": rgb.shape[1]}, records)
        if names == PAIR_CATEGORIES:
            for thing, shadow in zip(records[::2], records[1::2]):
                both = union([thing["segmentation"], shadow["segmentation"]])
                link = {"id": len(unions) + 1, "association": thing["association"]}
                unions.append(coco_record(number, 1, both, **link))
    if unions:  # SOBA's official scorer reads these
        labels.head |= {
            "association": [{"id": 1, "name": "Association"}],
            "association_anno": unions,
        }
    labels.save(path)


def drawn(draw: Callable[..., Scene], split: str, count: int, seed: int) -> Iterator[Scene]:
    """One random stream a scene, so that no scene depends on how many others there are."""
    for number in range(1, count + 1):
        yield draw(np.random.default_rng([seed, ("train", "val").index(split), number]))


def write_shadows(folder: Path, train: int, val: int, size: int = 192, seed: int = 0) -> None:
    """Write so many training and validation scenes, as SOBA unzips."""

    def draw(rng: np.random.Generator) -> Scene:
        return pair_scene(*synthetic.shadow_scene(rng, size))

    splits = ("train", train, "SOBA_train_relation_v2.json"), ("val", val, "SOBA_val_v2.json")
    for split, count, name in splits:
        scenes = drawn(draw, split, count, seed)
        write_scenes(folder / "annotations" / name, folder / "SOBA", scenes, PAIR_CATEGORIES, split)


def write_courts(folder: Path, train: int, val: int, size: int = 384, seed: int = 0) -> None:
    """Write `train.json`, `val.json` and `images/`."""

    def draw(rng: np.random.Generator) -> Scene:
        rgb, masks, labels = synthetic.court_scene(rng, size)
        ids = (labels + 1).tolist()
        return rgb, [coco_record(0, category, encode(mask)) for category, mask in zip(ids, masks)]

    names = dict(enumerate(synthetic.COURT_CLASSES, start=1))
    for split, count in (("train", train), ("val", val)):
        scenes = drawn(draw, split, count, seed)
        write_scenes(folder / f"{split}.json", folder / "images", scenes, names, split)
