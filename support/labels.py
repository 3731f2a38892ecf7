"""Label files to records of images and their instances, with every flaw named or refused."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco

from support import links, pairing
from support.images import MAX_PIXELS, inspect_image, read_image
from support.labelme import is_labelme, read_labelme
from support.layouts import find_images, image_folders
from support.masks import RLE, Size, draw_mask, encode, fit_mask, to_rle, union
from support.reading import Json, by_id, id_key, located, read_json

FATES = "trained on", "crowd", "unpaired", "empty"
GROUP_HINT = (
    "CVAT's Group tool merges an object and its shadow into one record on export: ungroup "
    "them, and give both the same value of an attribute named 'association'"
)


class Instance(NamedTuple):
    masks: tuple[RLE, ...]
    label: int  # index of the class; for half a pair, 0 is the object and 1 the shadow
    crowd: bool = False
    score: float = 1.0  # below 1 in a model's predictions


@dataclass
class Record:
    """One image. `size` is what a viewer shows, and every mask has that size."""

    id: int | str
    path: Path
    size: Size
    frame: int | None = None  # of a video
    instances: list[Instance] = field(default_factory=list)
    extras: list[Instance] = field(default_factory=list)  # crowds and halves: only scored


@dataclass
class Labels:
    """A label file as it was read."""

    records: list[Record]
    categories: dict[str, int | str]  # id by name, in the order of the labels
    pairs: bool
    notes: list[str] = field(default_factory=list)  # flaws that were handled
    fates: Counter[str] = field(default_factory=Counter)  # of the file's annotations
    paired_by: str = ""
    unused_ids: list[int | str] = field(default_factory=list)  # of categories with no labels

    def summary(self, notes: int = 30) -> str:
        count = sum(len(record.instances) for record in self.records)
        empty = sum(not record.instances for record in self.records)
        what = "pairs" if self.pairs else f"instances of {', '.join(self.categories)}"
        fates = ", ".join(f"{self.fates[fate]} {fate}" for fate in FATES)
        lines = [f"{len(self.records)} images ({empty} with no labels), {count} {what}"]
        lines.append(f"{self.fates.total()} annotations: {fates}")
        if self.paired_by and count:
            lines.append(f"paired by {self.paired_by}")
        lines += self.notes[:notes]
        if len(self.notes) > notes:
            lines.append(f"and {len(self.notes) - notes} more; `look --labels` lists all")
        return "\n  ".join(lines)


class Shape(NamedTuple):
    """One annotation on its way to being an instance."""

    name: str
    instance: Instance
    link: str | None


@dataclass
class Photo:
    """One image on its way to being a record."""

    where: str  # for messages
    record: Record
    drawn_at: Size  # the frame of its polygons
    orientation: int = 1  # EXIF's, if masks of the stored size must be turned by it
    shapes: list[Shape] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def half(self, label: int) -> list[Shape]:
        return [shape for shape in self.shapes if shape.instance.label == label]


def read_annotations(
    path: str | Path, images: str | Path | None = None, *, pairs: bool, open_images: bool = True
) -> Labels:
    """Read and check a COCO file or a LabelMe folder. File names start at `images` if given."""
    path = Path(path)
    content = None if path.is_dir() else read_json(path)
    if path.is_dir() or is_labelme(content):
        content = read_labelme(path)
    with located(path):
        if not isinstance(content, dict):
            raise ValueError("expected a COCO object with 'images', 'annotations', 'categories'")
        content["annotations"] = content.get("annotations") or []
        start = Path(images) if images else path if path.is_dir() else None
        folders = image_folders(path, start)
        if not start and isinstance(content.get("root"), str):  # of our predictions.json
            folders.insert(0, path.parent / content["root"])
        photos = read_photos(content, folders, open_images)
        labels = Labels([photo.record for photo in photos.values()], {}, pairs)
        link_name = read_shapes(content, photos, labels)

        if not pairs:
            for photo in photos.values():
                photo.record.instances = [shape.instance for shape in photo.shapes]
                labels.fates["trained on"] += len(photo.shapes)
        elif link_name:
            labels.paired_by = f"'{link_name}'"
            for photo in photos.values():
                with located(photo.where):
                    keep_pairs(photo, linked_pairs(photo, link_name), labels)
        else:
            pair_without_links(content, list(photos.values()), labels)
        if content["annotations"] and labels.fates["empty"] == labels.fates.total():
            raise ValueError("every mask is empty; boxes alone are not enough")

    for photo in photos.values():
        labels.notes += [f"{photo.where}: {note}" for note in photo.notes]
        photo.record.instances.sort(key=lambda i: i.masks[0]["counts"])  # order must not matter
    labels.records.sort(key=lambda record: (record.path, record.frame or 0))
    return labels


# Images


def read_photos(content: Json, folders: list[Path], open_images: bool) -> dict[str, Photo]:
    entries = by_id(content, "images")
    if not entries:
        raise ValueError("it lists no images")
    names = [entry["file_name"].replace("\\", "/") for entry in entries.values()]
    paths = find_images(names, folders) if open_images else [folders[0] / name for name in names]
    # Label Studio shows a photo upright, and then stretches the polygons to its stored size.
    stretched = "label studio" in str(content.get("info")).lower()
    photos = {}
    for (image_id, entry), path in zip(entries.items(), paths):
        where = f"image {image_id} ({entry['file_name']})"
        with located(where):
            photos[image_id] = read_photo(entry, path, where, open_images, stretched)
    return photos


def recorded_size(entry: Json) -> Size:
    height = float(entry["height"])
    width = float(entry["width"])
    if not (min(height, width) >= 1 and height * width <= MAX_PIXELS):
        raise ValueError(f"{width:g}x{height:g} is not the size of an image")
    return int(height), int(width)


def read_photo(entry: Json, path: Path, where: str, open_image: bool, stretched: bool) -> Photo:
    """Settle the image's size, and the frame in which its labels were drawn."""
    frame = entry.get("frame")
    has_size = bool(entry.get("height") and entry.get("width"))
    orientation = 1
    if open_image and frame is None:
        size, orientation = inspect_image(path)
    elif open_image and not has_size:
        size = read_image(path, frame).shape[:2]
    else:
        size = recorded_size(entry)
    drawn_at = recorded_size(entry) if has_size else size
    photo = Photo(where, Record(entry["id"], path, size, frame), drawn_at)

    sideways = orientation in (5, 6, 7, 8)
    if sideways and not stretched:
        photo.orientation = orientation
    size_tells = sideways and has_size and size[0] != size[1]
    if orientation in range(2, 9) and not (size_tells or stretched):
        photo.notes.append(
            f"has EXIF orientation {orientation}, and its labels are taken to lie on the photo as "
            "a viewer shows it; some tools ignore EXIF, so check it with `look --labels`"
        )
    if drawn_at != size:
        recorded = f"recorded as {drawn_at[1]}x{drawn_at[0]} but is {size[1]}x{size[0]}"
        photo.notes.append(f"{recorded}; its masks are fitted to it")
        if drawn_at == size[::-1] and not sideways:  # width and height are swapped
            photo.drawn_at = size
    return photo


def read_mask(segmentation: object, photo: Photo) -> RLE:
    """A mask at the size and rotation that a viewer shows."""
    rle = to_rle(segmentation, photo.drawn_at)
    size = photo.record.size
    height, width = rle["size"]
    if photo.orientation != 1 and (height > width) != (size[0] > size[1]):  # EXIF was ignored
        mask = draw_mask(rle, size[::-1]).T  # orientation 5; the others mirror that
        mirrored = {5: (), 6: (1,), 7: (0, 1), 8: (0,)}[photo.orientation]
        return encode(np.flip(mask, mirrored))
    if (height, width) not in (size, photo.drawn_at):
        photo.notes.append(f"a mask of {width}x{height} is fitted to {size[1]}x{size[0]}")
    return fit_mask(rle, size)


# Annotations


def read_categories(content: Json, labels: Labels) -> dict[str, int]:
    """Fill in the classes, without unused ones. Returns the label of each category id."""
    categories = by_id(content, "categories")
    used = {id_key(annotation.get("category_id")) for annotation in content["annotations"]}
    names = {
        i: str(category.get("name") or i).strip().lower()
        for i, category in categories.items()
        if i in used or not used
    }
    if labels.pairs:
        labels.categories = {"pair": 1}
        return links.pair_labels(names) if used else {}
    labels.unused_ids = [category["id"] for i, category in categories.items() if i not in names]
    for i in sorted(names, key=names.__getitem__):
        labels.categories[names[i]] = categories[i]["id"]
    return {i: list(labels.categories).index(name) for i, name in names.items()}


def read_shapes(content: Json, photos: dict[str, Photo], labels: Labels) -> str:
    """Hand each annotation to its photo. Returns the name of the link field, or ""."""
    annotations = content["annotations"]
    label_of = read_categories(content, labels)
    names = [f"annotation {a.get('id', f'number {n}')}" for n, a in enumerate(annotations, 1)]
    for name, annotation in zip(names, annotations):
        with located(name):
            for key, known in (("image_id", photos), ("category_id", label_of)):
                if id_key(annotation[key]) not in known:
                    raise ValueError(f"its {key} {annotation[key]} is not in the file")
    classes = [label_of[id_key(annotation["category_id"])] for annotation in annotations]
    link_name, all_links = links.read_links(annotations, [label == 0 for label in classes])

    for name, annotation, label, link in zip(names, annotations, classes, all_links):
        photo = photos[id_key(annotation["image_id"])]
        with located(f"{photo.where}: {name}"):
            mask = read_mask(annotation.get("segmentation"), photo)
            score = annotation.get("score")
            instance = Instance((mask,), label, False, 1.0 if score is None else float(score))
        # CVAT flags every brush mask as a crowd, and what is linked to a partner is one thing.
        single = link is not None if labels.pairs and link_name else links.from_cvat(annotation)
        if not coco.area(mask):
            labels.fates["empty"] += 1
            photo.notes.append(f"{name} has an empty mask and is left out")
        elif links.flagged_as_crowd(annotation) and not single:
            labels.fates["crowd"] += 1
            photo.record.extras.append(instance._replace(crowd=True))
        else:
            photo.shapes.append(Shape(name, instance, link))
    return link_name


# Pairs


def linked_pairs(photo: Photo, link_name: str) -> list[list[Shape]]:
    """Each object that has a linked shadow, followed by that shadow's records."""
    groups = defaultdict(list)
    for shape in photo.half(0) + photo.half(1):
        if shape.link is not None:
            groups[shape.link].append(shape)
    pairs = []
    for link, group in groups.items():
        shadows = sum(shape.instance.label for shape in group)
        objects = len(group) - shadows
        if objects > 1 and shadows:
            names = ", ".join(shape.name for shape in group)
            raise ValueError(
                f"ambiguous pairing: {objects} objects and {shadows} shadows share "
                f"{link_name} {link} ({names}); give each pair a value of its own"
            )
        if objects and shadows:
            pairs.append(group)
    return pairs


def pair_without_links(content: Json, photos: list[Photo], labels: Labels) -> None:
    if links.merged_by_cvat(content["annotations"]):
        raise ValueError(f"most records hold several polygons, and none has a link. {GROUP_HINT}")
    layouts = []
    for photo in photos:
        objects, shadows = ([s.instance.masks[0] for s in photo.half(half)] for half in (0, 1))
        layouts.append(pairing.measure(objects, shadows))
    orders = [[shape.instance.label for shape in photo.shapes] for photo in photos]
    alternating = all(order == [0, 1] * (len(order) // 2) for order in orders)
    soba = "association_anno" in content
    trust_order = alternating or pairing.position_confirms_order(layouts)

    for photo, layout in zip(photos, layouts):
        with located(photo.where):
            chosen = soba and trust_order and layout.in_order()
            chosen = chosen or pairing.choose_pairs(layout, trust_order)
        if trust_order and not (chosen == layout.nearest() == layout.in_order()) and chosen:
            winner = "order" if chosen == layout.in_order() else "position"
            photo.notes.append(f"order and position disagree; it is paired by {winner}")
        pairs = [[photo.half(0)[i], photo.half(1)[j]] for i, j in chosen]
        keep_pairs(photo, pairs, labels)
    how = "the records' order, checked by position" if trust_order else "the masks' position"
    labels.paired_by = f"{how}, as the file has no links; check them with `look --labels`"
    mostly_unpaired = labels.fates["unpaired"] > labels.fates["trained on"]
    if mostly_unpaired and any(map(links.from_cvat, content["annotations"])):
        raise ValueError(f"most records have no partner. {GROUP_HINT}")


def keep_pairs(photo: Photo, pairs: list[list[Shape]], labels: Labels) -> None:
    """Make instances of the pairs, and name what is left over."""
    for thing, *shadows in pairs:
        shadow = union([shape.instance.masks[0] for shape in shadows])
        photo.record.instances.append(
            thing.instance._replace(masks=(*thing.instance.masks, shadow))
        )
    paired = {id(shape) for pair in pairs for shape in pair}
    labels.fates["trained on"] += len(paired)
    for shape in photo.shapes:
        if id(shape) not in paired:
            partner = "object" if shape.instance.label else "shadow"
            labels.fates["unpaired"] += 1
            photo.notes.append(f"{shape.name} has no {partner} and is not trained on")
            photo.record.extras.append(shape.instance)
