"""JSON files, and errors that say where in one the fault lies."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Json = dict[str, Any]


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error


def id_key(value: Any) -> str:
    """7, 7.0 and "7" are one id."""
    whole = isinstance(value, float) and value.is_integer()
    return str(int(value) if whole else value).strip()


@contextmanager
def located(where: object) -> Iterator[None]:
    """Put the file or the record in front of whatever is wrong with it."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{where}: {error} is missing") from error
    except (ValueError, TypeError, AttributeError, OverflowError, IndexError) as error:
        raise ValueError(f"{where}: {error}") from error


def by_id(content: Json, section: str) -> dict[str, Json]:
    """A COCO file's images or categories."""
    entries: dict[str, Json] = {}
    for entry in content[section]:
        if entries.setdefault(id_key(entry["id"]), entry) != entry:
            raise ValueError(f"two {section} have the id {entry['id']}")
    return entries
