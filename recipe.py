"""A run's settings: the options of train.py, and their defaults for each task."""

from argparse import ArgumentParser, BooleanOptionalAction
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from cli import add_machine_options, number
from fis import VARIANTS
from losses import POINTS


def option(default: Any, help: str, **argparse: Any) -> Any:
    if isinstance(default, bool):
        argparse["action"] = BooleanOptionalAction
    return field(default=default, metadata={"help": help} | argparse)


def absolute(path: str) -> str:
    return str(Path(path).resolve())


def backbone_source(text: str) -> str:
    return text if text in ("imagenet", "none") else absolute(text)


@dataclass(frozen=True)
class Settings:
    """All that decides a run's weights. The defaults here are FastInstShadow's recipe, Section 4.1."""

    variant: str = option("d1", "how many association layers", choices=list(VARIANTS))
    task: str = option("shadow", "pairs, FastInst's single masks, or MISS", choices=["shadow", "instances", "court"])
    data: str | None = option(None, "SOBA, as it unzips", type=absolute)
    train: str | None = option(None, "a COCO file to train on", type=absolute)
    val: str | None = option(None, "a COCO file to score on", type=absolute)
    images: str | None = option(None, "where their file names start (default: beside each file)", type=absolute)
    scenes: int = option(1000, "how many training scenes to generate when no data is given", type=number(int, 1))
    init: str | None = option(None, "start from this checkpoint, ours or FastInst's", type=absolute)
    backbone: str = option(
        "imagenet", "imagenet, none, or timm's resnet50d as a .safetensors file", type=backbone_source
    )
    seed: int = option(0, "of the weights, the order of the data and its augmentation", type=number(int, 0, 2**31))

    epochs: int = option(100, "passes over the data", type=number(int, 1))
    repeat: int = option(1, "how often an epoch shows each image", type=number(int, 1))
    batch: int = option(4, "images a step, over all processes", type=number(int, 1))
    accumulate: int = option(1, "split each batch into this many parts, to save memory", type=number(int, 1))
    size: int | None = option(800, "short edge of the images", type=number(int, 32))
    lr: float = option(1e-4, "peak learning rate", type=number(float, 0))
    backbone_lr: float = option(0.1, "a pretrained backbone's share of that rate", type=number(float, 0))
    clip: float = option(0.0, "largest gradient norm; 0 for no limit", type=number(float, 0))
    points: int = option(POINTS, "sample points of the mask losses", type=number(int, 4))
    precision: str = "auto"  # its option is in cli.py

    direction: bool = option(True, "shadow direction learning, Eq. 1")
    box_aware: bool = option(True, "box-aware mask loss in the last quarter of the run, Eq. 2")
    paste: str = option("placed", "copy-paste; 'simple' ignores the court", choices=["placed", "simple", "none"])
    crop: bool = option(True, "court: use the court's region alone")
    style: bool = option(True, "court: restyle each person by role")
    window: int = option(0, "court: side of the training windows; 0 for whole views", type=number(int, 0))
    gridmask: bool = option(False, "GridMask on half the samples")
    swa: bool = option(False, "end with the mean of the weights over the last quarter of the run")

    @property
    def generated(self) -> bool:
        return not (self.data or self.train)


FAST = {"lr": 4e-4, "backbone_lr": 0.25, "clip": 1.0, "points": 1024}  # for a few thousand steps on small inputs
DEMO = FAST | {"size": 192, "epochs": 3, "backbone_lr": 0.5, "box_aware": False}  # too short for Eq. 2
COURT = FAST | {"size": None, "epochs": 36, "repeat": 10, "window": 320, "points": 2048, "swa": True}
COURT_DEMO = COURT | {"scenes": 100, "epochs": 2, "window": 192, "points": 1024}


def add_options(parser: ArgumentParser) -> None:
    """An option that is not given stays None, for the recipe or the resumed run to fill in."""
    for setting in fields(Settings):
        if setting.metadata:
            parser.add_argument(f"--{setting.name.replace('_', '-')}", **setting.metadata)
    add_machine_options(parser)
    parser.set_defaults(precision=None)


def resolve(given: dict[str, Any]) -> Settings:
    """The options that were given, over the recipe that goes with them."""
    asked = Settings(**given)
    if asked.data and (asked.train or asked.val or asked.images):
        raise ValueError("give either --data, or --train with --val and --images")
    if asked.generated and (asked.val or asked.images):
        raise ValueError("--val and --images need --train")
    if asked.window % 32 or (asked.window and asked.task != "court"):
        raise ValueError("--window is for --task court, and must be a multiple of 32")
    recipes: dict[tuple[bool, bool], dict] = {(False, True): DEMO, (True, False): COURT, (True, True): COURT_DEMO}
    recipe = recipes.get((asked.task == "court", asked.generated), {})
    return replace(Settings(box_aware=asked.task == "shadow"), **recipe | given)
