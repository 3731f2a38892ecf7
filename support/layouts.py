"""Where label files and their images lie, in the folders that data sets and tools unzip to."""

import os
from pathlib import Path, PurePosixPath

SOBA = {  # version 2 before version 1
    "train": ["SOBA_train_relation_v2.json", "SOBA_train_relation.json", "SOBA_train.json"],
    "val": ["SOBA_val_v2.json", "SOBA_val.json"],
    "challenge": ["SOBA_challenge_v2.json", "SOBA_challenge.json"],
}
SPELLINGS = {"val": ["val", "valid", "validation"]}
PATTERNS = [  # of a split's labels
    "annotations/instances_{}.json",  # CVAT
    "annotations/instances_{}20??.json",  # COCO
    "{}/_annotations.coco.json",  # Roboflow
    "{}.json",
    "annotations/{}.json",
]
UNSPLIT = ["annotations/instances_default.json", "_annotations.coco.json", "result.json"]
UNSPLIT += ["annotations.json", "labels.json"]


def soba_file(folder: Path, split: str) -> Path | None:
    names = SOBA.get(split, [])
    files = [root / "annotations" / name for root in (folder, folder / "SOBA") for name in names]
    return next((file for file in files if file.is_file()), None)


def find_split(folder: Path, split: str) -> Path | None:
    """A split's COCO file or LabelMe folder. Data that has no splits is all "train"."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    if soba_file(folder, split):
        return soba_file(folder, split)
    names = SPELLINGS.get(split, [split])
    patterns = [pattern.format(name) for pattern in PATTERNS for name in names]
    files = sorted([*folder.glob("*.json"), *folder.glob("*/*.json")])
    for pattern in patterns + (UNSPLIT if split == "train" else []):
        for file in files:
            relative = PurePosixPath(file.relative_to(folder).as_posix().lower())
            if ("/" / relative).match(f"/{pattern}"):
                return file
    for file in files:
        if file.parent != folder and file.parent.name.lower() in names:
            return file.parent
    return folder if split == "train" and any(folder.glob("*.json")) else None


def require_split(folder: Path, split: str) -> Path:
    found = find_split(folder, split)
    if found is None:
        raise ValueError(
            f"{folder} holds no '{split}' labels as SOBA, COCO, CVAT, Roboflow or LabelMe "
            "lay them out; name the file with --train or --annotations"
        )
    return found


def image_folders(labels: Path, start: Path | None) -> list[Path]:
    """Where a label file's images may be, the likeliest first."""
    split = labels.stem.removeprefix("instances_")
    here = Path(os.path.abspath(labels)).parent
    bases = [start] if start else [here, here.parent]
    inner = ["", split, f"images/{split}", "images", "data", "SOBA"]
    return [base / name for base in bases for name in inner]


def find_images(names: list[str], folders: list[Path]) -> list[Path]:
    """The files of these names in the first folder that has them all.

    Names with the folders of another machine are tried without those, if that leaves them
    as distinct as they were. One rule serves the whole list, so splits are never mixed.
    """
    bare = [PurePosixPath(name).name for name in names]
    spellings = [names, bare] if len(set(bare)) == len(set(names)) else [names]
    tries = [(folder, spelling) for spelling in spellings for folder in folders]
    fewest_missing = names
    for folder, spelling in tries:
        if not os.path.isdir(folder):
            continue
        paths = [folder / name for name in spelling]
        missing = [name for name, path in zip(names, paths) if not os.path.isfile(path)]
        if not missing:
            return paths
        fewest_missing = min(fewest_missing, missing, key=len)
    looked = [str(folder) for folder in folders if os.path.isdir(folder)] or [str(folders[0])]
    raise ValueError(
        f"cannot find {len(fewest_missing)} of its {len(names)} images, such as "
        f"{fewest_missing[0]}, in {' or '.join(looked)}; name their folder with --images"
    )
