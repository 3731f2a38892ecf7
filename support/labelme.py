"""A folder of LabelMe files, one an image, as the content of one COCO file."""

import base64
import io
from pathlib import Path

import numpy as np
from PIL import Image

from support.masks import RLE, Patch, Size, polygons_to_rle, union
from support.reading import Json, id_key, located, read_json


def shape_mask(shape: Json, size: Size) -> RLE:
    """A shape's mask. That of a point or a line is empty."""
    kind = shape.get("shape_type") or "polygon"
    points = np.array(shape["points"], float)
    if kind == "mask":  # a PNG whose corner lies at the first point
        bitmap = np.array(Image.open(io.BytesIO(base64.b64decode(shape["mask"])))) > 0
        x, y = points[0].astype(int).tolist()
        inside = bitmap[max(-y, 0) : size[0] - y, max(-x, 0) : size[1] - x]
        return Patch.of(inside, max(x, 0), max(y, 0)).rle(*size)
    if kind == "rectangle" and len(points) == 2:
        (x0, y0), (x1, y1) = points
        points = np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])
    elif kind == "circle":
        angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
        radius = np.linalg.norm(points[1] - points[0])
        points = points[0] + radius * np.c_[np.cos(angles), np.sin(angles)]
    elif kind in ("point", "points", "line", "linestrip"):
        points = points[:0]
    return polygons_to_rle([points.ravel().tolist()], size)


def is_labelme(content: object) -> bool:
    return isinstance(content, dict) and "shapes" in content


def label_files(path: Path) -> list[Path]:
    """The JSON files below a folder, without hidden ones. A file stands for itself."""
    return sorted(path.rglob("[!.]*.json")) if path.is_dir() else [path]


def read_labelme(path: Path) -> Json:
    """Read a folder, or one file. As in LabelMe, one label in one group is one instance."""
    root = path if path.is_dir() else path.parent
    images: list[Json] = []
    annotations: list[Json] = []
    for file in label_files(path):
        content = read_json(file)
        if not is_labelme(content):
            continue
        with located(file):
            size = int(content["imageHeight"]), int(content["imageWidth"])
            image = Path(content["imagePath"].replace("\\", "/"))
            name = (file.parent.relative_to(root) / image).as_posix()
            entry = {"id": len(images), "file_name": name}  # from 0, as LabelMe exports them
            images.append(entry | {"height": size[0], "width": size[1]})

            instances: dict[object, Json] = {}
            for number, shape in enumerate(content["shapes"], start=1):
                group = shape.get("group_id")
                label = id_key(shape["label"] or "").lower()
                if not label:
                    raise ValueError(f"shape {number} has no label")
                new = {"id": number, "image_id": entry["id"], "category_id": label}
                identity = number if group is None else (label, id_key(group))
                instance = instances.setdefault(identity, new | {"group_id": group, "masks": []})
                instance["masks"].append(shape_mask(shape, size))
            for instance in instances.values():
                annotations.append(instance | {"segmentation": union(instance["masks"])})
    if not images:
        raise ValueError(f"{path} holds no LabelMe files; for COCO labels, name their file")

    names = sorted({annotation["category_id"] for annotation in annotations})
    for annotation in annotations:
        annotation["category_id"] = names.index(annotation["category_id"]) + 1
    categories = [{"id": i, "name": name} for i, name in enumerate(names, start=1)]
    return {"images": images, "annotations": annotations, "categories": categories}
