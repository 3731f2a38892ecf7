"""Writes a COCO file as its records arrive, so that a long video needs no more memory."""

import json
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from support.reading import Json

PAIR_CATEGORIES = {1: "Object", 2: "Shadow"}


class CocoFile:
    """Numbers the images and annotations. `head` holds the file's other keys."""

    def __init__(self, categories: dict, **head: object) -> None:
        self.head: Json = head
        self.head["categories"] = [{"id": i, "name": name} for i, name in categories.items()]
        self.counts = {"images": 0, "annotations": 0}
        self.spools = {name: tempfile.TemporaryFile("w+") for name in self.counts}  # noqa: SIM115

    def add(self, image: Json, annotations: Iterable[Json]) -> None:
        """Add an image with its annotations, whose `image_id` is set here."""
        self.append("images", image)
        for annotation in annotations:
            self.append("annotations", annotation | {"image_id": self.counts["images"]})

    def append(self, section: str, entry: Json) -> None:
        separator = ",\n" if self.counts[section] else ""
        self.counts[section] += 1
        self.spools[section].write(separator + json.dumps({"id": self.counts[section]} | entry))

    def save(self, path: Path) -> None:
        """Write the file. Nothing can be added afterwards."""
        with path.open("w") as file:
            file.write(json.dumps(self.head).removesuffix("}"))
            for section, spool in self.spools.items():
                file.write(f',\n"{section}": [\n')
                with spool:
                    spool.seek(0)
                    shutil.copyfileobj(spool, file)
                file.write("]")
            file.write("}\n")
