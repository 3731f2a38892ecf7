"""What labelling tools write beside a mask: its link to a partner, its crowd flag, its name."""

import re
from collections import Counter

from support.reading import Json, id_key

LINK_NAMES = "association", "association_id", "pair", "pair_id", "group_id", "group"
UNSET = {"", "-1", "none", "null", "nan", "undefined", "__undefined__"}


def fields(annotation: Json) -> Json:
    """A record's own fields and those that tools nest in it, under lower-case names."""
    found: Json = {}
    for nest in (annotation.get("metadata"), annotation.get("attributes"), annotation):
        if isinstance(nest, list):
            nest = {item.get("name"): item.get("value") for item in nest if isinstance(item, dict)}
        if isinstance(nest, dict):
            given = {name: value for name, value in nest.items() if value is not None}
            found |= {str(name).strip().lower(): value for name, value in given.items()}
    return found


def read_links(annotations: list[Json], is_object: list[bool]) -> tuple[str, list[str | None]]:
    """The name of the field that links the file's pairs ("" if none does), and each one's link."""
    records = [fields(annotation) for annotation in annotations]
    images = [id_key(annotation["image_id"]) for annotation in annotations]
    for name in LINK_NAMES:
        values = [id_key(record.get(name)) for record in records]

        # 0 is a link where pairs are numbered from it. As a tool's default it is none, and
        # so it is in SOBA's result files.
        zeros = Counter(i for i, v, o in zip(images, values, is_object) if v == "0" and o)
        default = max(zeros.values(), default=0) > 1
        unpaired = name in ("association_id", "group") and set(zeros) != set(images)
        unset = UNSET | {"0"} if default or unpaired else UNSET

        links = [None if value.lower() in unset else value for value in values]
        if any(links):
            return name, links
    return "", [None] * len(annotations)


def from_cvat(annotation: Json) -> bool:
    return "occluded" in fields(annotation)


def flagged_as_crowd(annotation: Json) -> bool:
    return id_key(annotation.get("iscrowd")).lower() in ("1", "true")


def merged_by_cvat(annotations: list[Json]) -> bool:
    """CVAT's Group tool exports a pair as one record of several polygons."""
    shapes = [a.get("segmentation") for a in annotations if from_cvat(a)]
    polygons = [shape for shape in shapes if shape and isinstance(shape, list)]
    several = [shape for shape in polygons if isinstance(shape[0], list) and len(shape) > 1]
    return 2 * len(several) > len(annotations)


def is_shadow(category: str) -> bool:
    """True of "object_shadow" and "shadow of object", and not of "shadow caster"."""
    caster = re.search(r"shadow[\W_]*(object|cast)|(with|without|no)[\W_]+shadow", category)
    return "shadow" in category and not caster


def pair_labels(names: dict[str, str]) -> dict[str, int]:
    """0 for each category of objects and 1 for each of shadows: by name, or by SOBA's ids."""
    if any(map(is_shadow, names.values())) or set(names.values()) <= {"object"}:
        return {i: int(is_shadow(name)) for i, name in names.items()}
    if names == {"1": "1", "2": "2"}:
        return {"1": 0, "2": 1}
    raise ValueError(
        f"none of its categories {sorted(names.values())} is named as a shadow: rename the "
        "shadows' category to 'shadow', or for single masks use --task instances"
    )
