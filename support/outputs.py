"""The rule of every command: replace no input, and no file but our own unchanged output.

A hidden ledger in the output's folder holds the checksum of each file as it was written.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

LEDGER = ".fis-outputs"


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_ledger(folder: Path) -> dict[str, str]:
    """The checksum of each file that was written below the folder, by relative name."""
    written = {}
    if (folder / LEDGER).is_file():
        for line in (folder / LEDGER).read_bytes().splitlines():
            with suppress(ValueError):  # a full disk cut it short, so that file counts as changed
                name, digest = json.loads(line)
                written[name] = digest
    return written


def identity(path: str | Path) -> tuple[int, int]:
    """Equal for all names of a file, links included."""
    status = os.stat(path)
    return status.st_dev, status.st_ino


class Outputs:
    """The files that one command writes below a folder."""

    def __init__(
        self, folder: Path, inputs: Iterable[str | Path | None] = (), overwrite: bool = False
    ) -> None:
        self.folder = folder
        self.overwrite = overwrite
        self.inputs = {identity(path) for path in inputs if path and os.path.exists(path)}
        self.written = read_ledger(folder)

    def name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def check(self, *paths: Path) -> None:
        """Refuse what must not be replaced. Call it before the work, so that none is wasted."""
        for path in filter(os.path.exists, paths):
            if path.is_dir():
                raise ValueError(f"cannot write {path}: it is a folder")
            if identity(path) in self.inputs:
                raise ValueError(f"{path} is an input of this command; write somewhere else")
            if not self.overwrite and self.written.get(self.name(path)) != checksum(path):
                raise ValueError(
                    f"{path} exists, and is not unchanged output of ours; "
                    "write somewhere else, or pass --overwrite"
                )

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """A temporary file that replaces `path` if the block succeeds."""
        self.check(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f".{uuid4().hex}{path.suffix}")
        try:
            yield temporary
            digest = checksum(temporary)
            self.check(path)  # the block may have taken hours
            with (self.folder / LEDGER).open("a") as ledger:
                ledger.write(f"\n{json.dumps([self.name(path), digest])}")
            temporary.replace(path)
            self.written[self.name(path)] = digest
        finally:
            temporary.unlink(missing_ok=True)

    def write(self, path: Path, content: bytes) -> None:
        with self.writing(path) as temporary:
            temporary.write_bytes(content)


def single_output(path: Path, inputs: Iterable[str | Path | None], overwrite: bool) -> Outputs:
    """For a command that writes one file, which is checked now."""
    outputs = Outputs(path.parent, inputs, overwrite)
    outputs.check(path)
    return outputs


def shortened(name: Path) -> Path:
    """The name with room for a suffix within a file system's 255 bytes, and still unique."""
    encoded = os.fsencode(name.name)
    if len(encoded) <= 240:
        return name
    start = encoded[:200].decode(errors="ignore")
    return name.with_name(f"{start}-{hashlib.sha256(encoded).hexdigest()[:12]}")
