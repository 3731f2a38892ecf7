"""What a run starts with: the model's config, and its first weights."""

from dataclasses import replace
from statistics import median_low

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

from fis import FIS, VARIANTS, Config, DinoBackbone, read_checkpoint, transfer
from support.images import is_generated
from support.labels import Labels
from support.settings import Settings

IMAGENET = "timm/resnet50d.ra2_in1k"


def inherited(path: str, task: str) -> dict:
    """The settings that --init keeps from its checkpoint, unless others are given."""
    config = read_checkpoint(path)[0]
    kept: dict = {
        "variant": config.variant if config.variant in VARIANTS else "d3",
        "backbone": "dinov2" if config.dinov2 else "imagenet",
        "composite": config.composite,
    }
    if config.task == task:  # another task's size suits other images
        kept["size"] = config.size
    return kept


def frame_shape(labels: Labels) -> tuple[int, int]:
    """The usual short edge and long edge of the images."""
    short = median_low(min(record.size) for record in labels.records)
    long = median_low(max(record.size) for record in labels.records)
    return short, long


def configure(settings: Settings, labels: Labels) -> Config:
    short, long = frame_shape(labels)
    size = settings.size or min(short, 1280)
    court = settings.task == "court"
    if settings.composite and settings.backbone == "dinov2":
        raise ValueError("--composite doubles the paper's backbone: add --backbone imagenet")
    config = Config(
        task=settings.task,
        classes=tuple(labels.categories),
        category_ids=tuple(labels.categories.values()),
        size=size,
        max_size=round(size * (long / short if court else 1333 / 800)),
        window=0 if settings.variant == "plus" else settings.window,
        crop=court and settings.crop,
        dinov2=settings.backbone == "dinov2",
        composite=settings.composite,
        generated=is_generated(labels.records[0].path),
        **VARIANTS[settings.variant],
    )
    if settings.init:
        source = read_checkpoint(settings.init)[0]
        dim = source.dim if source.plus == config.plus else config.dim
        config = replace(config, dim=dim, width=source.width, depths=source.depths)
    return config


def initialise(model: FIS, settings: Settings) -> None:
    """Load the checkpoint or the pretrained backbone that the run starts from."""
    if settings.init:
        missing, unused = transfer(model, *read_checkpoint(settings.init)[:2])
        for fate, names in (("start afresh", missing), ("were not loaded", unused)):
            modules = sorted({".".join(name.split(".")[:2]) for name in names})
            where = f", in {', '.join(modules)}" if modules else ""
            print(f"{settings.init}: {len(names)} tensors {fate}{where}")
        if any(name.startswith("backbone") for name in missing):
            raise ValueError(f"{settings.init} has another backbone than '{settings.backbone}'")
    elif settings.backbone != "none":
        try:
            load_backbone(model.backbone, settings.backbone)
        except Exception as error:  # of the network, the disk or the file's format
            raise ValueError(
                f"cannot load the backbone '{settings.backbone}': {repr(error)[:200]}. Pass "
                f"--backbone FILE with model.safetensors from https://huggingface.co/{IMAGENET}, "
                "or --backbone none to start from random weights"
            ) from error
        if model.assistant:
            model.assistant.backbone.load_state_dict(model.backbone.state_dict())


def load_backbone(backbone: nn.Module, source: str) -> None:
    if source not in ("imagenet", "dinov2"):
        weights = load_file(source)
    else:
        weights = load_file(hf_hub_download(IMAGENET, "model.safetensors"))
    if source == "dinov2":
        vit = load_file(hf_hub_download(f"timm/{DinoBackbone.NAME}", "model.safetensors"))
        weights |= {f"vit.{name}": tensor for name, tensor in vit.items()}
    names = [name for name in backbone.state_dict() if ".offset." not in name]  # they start at 0
    backbone.load_state_dict({name: weights[name] for name in names}, strict=False)
