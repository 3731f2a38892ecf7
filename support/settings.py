"""The options of a training run, with their meanings and ranges. train.py has their defaults."""

import math
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any

from fis import VARIANTS
from support.machine import PRECISIONS

LOCATIONS = "data", "train", "val", "images", "val_images", "init", "backbone"
BACKBONES = "imagenet", "dinov2", "none"


def option(kind: type, help: str, default: Any = MISSING, **limits: Any) -> Any:
    """A setting. `limits` are `low` and `high`, or `choices`."""
    return field(default=default, metadata={"kind": kind, "help": help, **limits})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that decides a run's weights. Each is an option of train.py and of `train`."""

    variant: str = option(str, "the paper's d1 to d3, or our plus", choices=list(VARIANTS))
    task: str = option(
        str, "pairs, single masks, or MISS", "shadow", choices=["shadow", "instances", "court"]
    )
    data: str | None = option(Path, "SOBA, or a COCO, CVAT, Roboflow or LabelMe folder", None)
    train: str | None = option(Path, "a COCO file or a LabelMe folder to train on", None)
    val: str | None = option(Path, "a COCO file or a LabelMe folder to score on", None)
    images: str | None = option(Path, "where their images are (default: near each file)", None)
    val_images: str | None = option(Path, "where the validation images are, if elsewhere", None)
    holdout: bool = option(bool, "with no --val, keep some images to score on", False)
    scenes: int = option(int, "how many scenes to generate when no data is given", 1000, low=1)
    init: str | None = option(Path, "start from this checkpoint, ours or FastInst's", None)
    backbone: str = option(str, "imagenet, dinov2, none, or timm's resnet50d as .safetensors")
    composite: bool = option(bool, "two copies of the backbone, as in MISS's CBNet", False)
    seed: int = option(int, "of the weights and the augmentation", 0, low=0, high=2**31)

    epochs: int = option(int, "passes over the data", low=1)
    repeat: int = option(int, "how often an epoch shows each image", 1, low=1)
    batch: int = option(int, "images a step, over all processes", low=1)
    accumulate: int = option(int, "split a batch into this many, to save memory", 1, low=1)
    size: int | None = option(int, "short edge of the images", low=32, high=2**14)
    window: int = option(int, "side of the training windows; 0 for none", 0, low=0, high=2**14)
    lr: float = option(float, "AdamW's peak learning rate", low=0)
    backbone_lr: float = option(float, "a pretrained backbone's share of that rate", low=0)
    muon: bool = option(bool, "update the matrices outside the backbone with Muon", False)
    clip: float = option(float, "largest gradient norm; 0 for no limit", 0.0, low=0)
    points: int = option(int, "d1 to d3: sample points of the mask losses", low=4)
    precision: str = option(str, "auto: 16 bits if native", "auto", choices=["auto", *PRECISIONS])

    direction: bool = option(bool, "d1 to d3: shadow direction learning, Eq. 1", True)
    box_aware: bool = option(bool, "d1 to d3: Eq. 2 in the last quarter of the run", False)
    paste: str = option(
        str, "copy-paste; simple ignores the court", "placed", choices=["placed", "simple", "none"]
    )
    crop: bool = option(bool, "court: use the court's region alone", True)
    style: bool = option(bool, "court: restyle each person by role", True)
    gridmask: bool = option(bool, "GridMask on half the samples", False)
    swa: bool = option(bool, "end with the mean of the weights over the last quarter", False)

    @property
    def generated(self) -> bool:
        return not (self.data or self.train)

    @property
    def pretrained(self) -> bool:
        return bool(self.init) or self.backbone != "none"


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def check_range(name: str, value: float, low: float, high: float = math.inf) -> None:
    if not (math.isfinite(value) and low <= value <= high):
        most = f" and at most {high}" if high < math.inf else ""
        raise ValueError(f"{flag(name)} must be at least {low}{most}, not {value}")


def check_options(options: dict[str, Any]) -> dict[str, Any]:
    """The options that are not None, each within its limits, and with absolute paths."""
    known = {setting.name: setting.metadata for setting in fields(Settings)}
    given = {}
    for name, value in options.items():
        if name not in known:
            raise ValueError(f"there is no option named {name!r}")
        about = known[name]
        if value is None:
            continue
        if "choices" in about and value not in about["choices"]:
            raise ValueError(f"{flag(name)} must be one of {about['choices']}, not {value!r}")
        if "low" in about:
            check_range(name, value, about["low"], about.get("high", math.inf))
        is_path = about["kind"] is Path or (name == "backbone" and value not in BACKBONES)
        given[name] = str(Path(value).resolve()) if is_path else value
    if given.get("window", 0) % 32:
        raise ValueError("--window must be a multiple of 32")
    return given


def describe(settings: Settings) -> str:
    """The recipe, as the options that would give it."""
    names = ["variant", "backbone", "size", "window", "epochs", "repeat", "batch", "lr"]
    words = [f"{flag(name)} {getattr(settings, name)}" for name in names if getattr(settings, name)]
    switches = ["muon", "box_aware", "swa", "gridmask", "composite"]
    return " ".join(words + [flag(name) for name in switches if getattr(settings, name)])
