"""Train FastInstShadow, FastInst or MISS. With no data given, it trains on generated scenes.

In order: the recipes, the step (`Trainer.update`), the loop (`fit`), and setting up a run.
"""

import copy
import math
import shlex
import time
from argparse import ArgumentParser
from contextlib import ExitStack, closing, nullcontext, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import AveragedModel

import data
import losses
from fis import FIS, Config, DinoBackbone, Output
from support import machine, opening, options, sources, starting
from support.fast import mixed_precision
from support.interrupts import Interrupted, StopRequest
from support.labels import Labels
from support.muon import Muon
from support.run import Run, require_finite
from support.settings import Settings, check_options, describe

# Recipes. Each changes some of PAPER's settings, and the user's options change any.
#
#                        d1 to d3      plus
#   photos               PAPER         PLUS          the default is d1 on SOBA, and else plus
#   court frames         COURT         PLUS_COURT    the default is plus
#   generated scenes     DEMO          PLUS_DEMO     the default is d1
#   generated courts     COURT_DEMO    COURT_DEMO    the default is plus

# FastInstShadow, Section 4.1. The paper starts from FastInst's COCO weights, which --init loads.
PAPER = {
    "backbone": "imagenet",
    "size": 800,
    "epochs": 100,
    "batch": 4,
    "lr": 1e-4,
    "backbone_lr": 0.1,  # FastInst's, like the points
    "points": losses.POINTS,
}
WEIGHT_DECAY = 0.05
WARM_UP = 1000  # steps
LATE = 0.75  # the share of a run after which Eq. 2 (N = 75) and MISS's weight averaging start

# MISS, Sections 4.1 and 4.2, but in windows, at our rates, and with FastInstShadow's batch and
# pretrained backbone. The paper's are --batch 1 --backbone none. No size means the frames' own.
SHORT = {"lr": 4e-4, "backbone_lr": 0.25, "clip": 1.0}  # for a few thousand steps
COURT = SHORT | {"epochs": 36, "repeat": 10, "swa": True, "size": None, "window": 320}
COURT |= {"points": 2048}

# Ours
PLUS = SHORT | {"backbone": "dinov2", "backbone_lr": 0.125, "muon": True, "batch": 2, "size": 384}
PLUS_COURT = PLUS | {"backbone": "imagenet", "backbone_lr": 0.25, "size": None, "window": 384}
DEMO = SHORT | {"size": 192, "epochs": 3, "backbone_lr": 0.5, "points": 1024}
PLUS_DEMO = PLUS | {"size": 192, "epochs": 3, "batch": 4}
COURT_DEMO = COURT | {"scenes": 100, "size": 384, "epochs": 2, "window": 192, "points": 1024}
VIEWS_A_FRAME = 200  # `plus` sees a court's frame about so often, as a window shows little of it,
VIEWS_A_PHOTO = 80  # and any other image so often,
PLUS_STEPS = {"cpu": (1000, 5000), "gpu": (2000, 20_000)}  # within these numbers of steps
LONG_RUN = 10_000  # steps; in a short one Eq. 2 costs more accuracy than it gains
MOSAIC_EVERY = 3  # steps, for `plus` on generated scenes
MUON_RATE = 3.75  # times AdamW's
AVERAGE_EVERY = 10  # steps
PATIENCE = 10  # steps in a row that are not finite


def choose_settings(given: dict[str, Any], images: int, device: torch.device) -> Settings:
    """The options that were given, over the recipe for the task, the data and the device."""
    task = given.get("task", "shadow")
    generated = not (given.get("data") or given.get("train"))
    if given.get("init"):
        given = starting.inherited(given["init"], task) | given
    papers_setting = task != "court" and (generated or sources.is_soba(given))
    variant = given.get("variant", "d1" if papers_setting else "plus")

    recipe = base_recipe(task, variant == "plus", generated)
    recipe |= {"variant": variant, "holdout": True}
    if given.get("composite"):
        recipe["backbone"] = "imagenet"
    if variant == "plus" and not generated and device.type != "cpu":
        recipe["batch"] = 8
    pieces = machine.world()[1] * given.get("accumulate", 1)
    recipe["batch"] = pieces * math.ceil(recipe["batch"] / pieces)
    settings = Settings(**recipe | given)

    derived = derived_settings(settings, settings.scenes if generated else images, device)
    return replace(settings, **derived | given)


def base_recipe(task: str, plus: bool, generated: bool) -> dict[str, Any]:
    """The table above."""
    if generated and task == "court":
        return PAPER | COURT_DEMO | {"muon": plus}
    if generated:
        return PAPER | (PLUS_DEMO if plus else DEMO)
    if task == "court":
        return PAPER | (PLUS_COURT if plus else COURT)
    return PAPER | (PLUS if plus else {})


def derived_settings(settings: Settings, images: int, device: torch.device) -> dict[str, Any]:
    """The defaults that depend on the other settings, the amount of data and the device."""
    steps_per_epoch = math.ceil(images * settings.repeat / settings.batch)
    derived: dict[str, Any] = {}
    if settings.variant != "plus":
        is_long = settings.epochs * steps_per_epoch >= LONG_RUN
        derived["box_aware"] = settings.task == "shadow" and is_long
    elif not settings.generated:
        fewest, most = PLUS_STEPS["cpu" if device.type == "cpu" else "gpu"]
        views = VIEWS_A_FRAME if settings.task == "court" else VIEWS_A_PHOTO
        steps = min(max(views * images / settings.batch, fewest), most)
        derived["epochs"] = math.ceil(steps / steps_per_epoch)
        if settings.task != "court":
            derived["window"] = (settings.size or 0) // 32 * 32
    return derived


def learning_rate(step: int, steps: int) -> float:
    """The share of the peak rate: a linear warm-up, then a cosine down to zero."""
    warm_up = max(min(WARM_UP, steps // 10), 1)  # at most a tenth of a short run
    if step < warm_up:
        return (step + 1) / warm_up
    progress = (step - warm_up) / max(steps - warm_up, 1)
    return (1 + math.cos(math.pi * progress)) / 2


def freeze(model: FIS, settings: Settings) -> None:
    """Choose what does not learn."""
    for module in model.modules():
        if settings.pretrained and isinstance(module, nn.BatchNorm2d):
            module.requires_grad_(False)  # a few images a batch cannot estimate its statistics
    if isinstance(model.backbone, DinoBackbone):
        model.backbone.requires_grad_(False)
        model.backbone.vit.blocks[-4:].requires_grad_(True)
    if model.direction:
        model.direction.requires_grad_(settings.direction)


def make_optimizers(model: FIS, settings: Settings, dtype: torch.dtype) -> list[Any]:
    """The paper's AdamW and, if the recipe has it, Muon for the matrices outside the backbone."""
    groups: dict[tuple[float, float], list[Tensor]] = {}  # by rate and decay
    matrices = []
    for name, module in model.named_modules():
        pretrained = settings.pretrained and "backbone" in name
        rate = settings.lr * settings.backbone_lr if pretrained else settings.lr
        is_norm = isinstance(module, nn.BatchNorm2d | nn.GroupNorm | nn.LayerNorm)
        is_embedding = module is model.decoder  # its own parameters are its embeddings
        decay = 0 if is_norm or is_embedding else WEIGHT_DECAY
        for parameter in module.parameters(recurse=False):
            if not parameter.requires_grad:
                continue
            thinnest_side = min(len(parameter), parameter[0].numel())
            is_matrix = thinnest_side >= 16  # not a bias, or a last layer with a few outputs
            if settings.muon and is_matrix and not is_embedding and "backbone" not in name:
                matrices.append(parameter)
            else:
                groups.setdefault((rate, decay), []).append(parameter)

    adamw_groups = [
        {"params": parameters, "lr": rate, "weight_decay": decay}
        for (rate, decay), parameters in groups.items()
    ]
    optimizers: list[Any] = [torch.optim.AdamW(adamw_groups, fused=True)]
    if matrices:
        optimizers.append(Muon(matrices, MUON_RATE * settings.lr, WEIGHT_DECAY, dtype))
    return optimizers


# The step


class Objective(nn.Module):
    """Forward and loss in one module, so that DistributedDataParallel sees the guided pass."""

    def __init__(self, model: FIS, settings: Settings, dtype: torch.dtype, compile: bool) -> None:
        super().__init__()
        self.model = model
        self.settings = settings
        self.precision = partial(mixed_precision, model.mean.device, dtype, compile)
        self.network = torch.compile(model.forward) if compile else model.forward
        self.guided = torch.compile(model.decoder.guided) if compile else model.decoder.guided

    def forward(
        self, images: Tensor, targets: losses.Targets, count: float, box_aware: bool
    ) -> dict[str, Tensor]:
        """The named terms of the loss for images (B, 3, H, W), averaged over `count` instances."""
        with self.precision():
            output = self.network(images)
        terms = self.loss(output, targets, count, box_aware)
        if output.assistant:  # CBNet also trains its first backbone alone, at half the weight
            alone = self.loss(output.assistant, targets, count, box_aware)
            terms["assistant"] = 0.5 * torch.stack(list(alone.values())).sum()
        return terms

    def loss(
        self, output: Output, targets: losses.Targets, count: float, box_aware: bool
    ) -> dict[str, Tensor]:
        """Eq. 3, or our loss for `plus`."""
        if self.model.config.plus:
            return losses.plus_loss(output, targets, count)
        if not self.settings.direction:
            output = output._replace(direction=None)
        guided = self.precision()(self.guided)  # the same method, under mixed precision
        points = self.settings.points
        return losses.overall_loss(
            output, targets, guided, box_aware=box_aware, count=count, points=points
        )


class Trainer:
    """A model with its optimisers, for a run of `steps` steps."""

    def __init__(
        self,
        model: FIS,
        settings: Settings,
        steps: int,
        device: torch.device,
        compile: bool = False,
    ) -> None:
        self.settings = settings
        self.steps = steps
        self.device = device
        self.step = 0
        self.skipped = 0  # steps that were not finite
        self.streak = 0  # of those, in a row

        freeze(model, settings)
        self.model = model.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.average: AveragedModel | None = None
        dtype = machine.pick_dtype(settings.precision, device, training=True)
        self.scaler = torch.GradScaler(device.type, init_scale=256, enabled=dtype == torch.float16)
        self.optimizers = make_optimizers(model, settings, dtype)
        self.schedule_from(0)
        self.objective: Any = Objective(model, settings, dtype, compile)
        self.rank, self.processes = machine.world()
        if self.processes > 1:
            self.objective = DistributedDataParallel(self.objective)

    def schedule_from(self, step: int) -> None:
        """Put every optimiser on the schedule, `step` steps in."""
        self.schedules = [
            LambdaLR(optimizer, lambda later: learning_rate(step + later, self.steps))
            for optimizer in self.optimizers
        ]

    def update(self, chunks: list[data.Batch]) -> dict[str, float] | None:
        """Learn from a batch, given in chunks. Returns its loss terms, or None if not finite."""
        seed = self.settings.seed * 1_000_003 + self.step  # a resumed run draws the same points
        torch.manual_seed(seed * self.processes + self.rank)
        late = self.step >= LATE * self.steps
        box_aware = late and self.settings.box_aware
        statistics = [buffer.clone() for buffer in self.learned_statistics()]

        # Forward, loss and backward. Gradients are averaged over processes and chunks, so each
        # of those shares divides its mask losses by an equal share of the batch's instances.
        instances = torch.tensor(sum(len(chunk.labels) for chunk in chunks))
        shares = self.processes * len(chunks)
        count = max(int(machine.summed(instances, self.device)), 1) / shares
        total = torch.zeros((), device=self.device)
        for chunk in chunks:
            images, masks, labels = (x.to(self.device, non_blocking=True) for x in chunk[:3])
            targets = losses.Targets(masks, labels, chunk.counts)
            more_follow = self.processes > 1 and chunk is not chunks[-1]
            with self.objective.no_sync() if more_follow else nullcontext():
                terms = self.objective(images, targets, count, box_aware)
                values = torch.stack(list(terms.values()))
                self.scaler.scale(values.sum() / len(chunks)).backward()
            total = total + values.detach() / shares

        # Update, unless something overflowed.
        norm = self.clip_gradients()
        report = torch.hstack([machine.summed(total, self.device), norm]).tolist()
        broken = [name for name, x in zip([*terms, "gradient"], report) if not math.isfinite(x)]
        for optimizer, schedule in zip(self.optimizers, self.schedules):
            if not broken:
                self.scaler.step(optimizer)
            optimizer.zero_grad()
            schedule.step()
        self.scaler.update()
        self.step += 1

        self.recover(broken, statistics)
        if self.settings.swa and late and (self.steps - self.step) % AVERAGE_EVERY == 0:
            # Stochastic weight averaging: MISS, Section 4.2
            self.average = self.average or AveragedModel(self.model, use_buffers=True)
            self.average.update_parameters(self.model)
        return None if broken else dict(zip(terms, report))

    def clip_gradients(self) -> Tensor:
        """Returns their norm before clipping."""
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        parameters = [p for p in self.model.parameters() if p.grad is not None]
        norm = nn.utils.get_total_norm([p.grad for p in parameters])  # type: ignore[misc]
        if self.settings.clip:
            nn.utils.clip_grads_with_norm_(parameters, self.settings.clip, norm)
        return norm

    def learned_statistics(self) -> list[Tensor]:
        """The batch norms' buffers, which change only in training from scratch."""
        return [] if self.settings.pretrained else list(self.model.buffers())

    def recover(self, broken: list[str], statistics: list[Tensor]) -> None:
        """After a step with `broken` terms, undo what it did; after too many, give up."""
        self.streak = self.streak + 1 if broken else 0
        if not broken:
            return
        self.skipped += 1
        for buffer, before in zip(self.learned_statistics(), statistics):
            buffer.copy_(before)
        if self.streak >= min(PATIENCE, self.steps):
            raise FloatingPointError(
                f"{self.streak} steps in a row up to step {self.step} were not finite "
                f"({', '.join(broken)}); try a lower --lr, --clip 1 or --precision fp32"
            )

    def result(self) -> FIS:
        """A copy of the model for prediction: the average, once there is one."""
        model = copy.deepcopy(self.average.module if self.average else self.model)
        if self.processes > 1:  # every process must score the model that is saved
            for buffer in model.buffers():
                torch.distributed.broadcast(buffer, 0)
        return cast(FIS, model).cpu().eval()

    def state(self) -> dict[str, Any]:
        """What resuming needs besides `result`."""
        averaged = int(self.average.n_averaged) if self.average else 0
        states = [optimizer.state_dict() for optimizer in self.optimizers]
        return {
            "counters": [self.step, self.skipped, self.streak, averaged],
            "scaler": self.scaler.state_dict(),
            "unaveraged": self.model.state_dict() if averaged else None,
        } | dict(zip(("optimizer", "muon"), states))

    def restore(self, weights: dict[str, Tensor], state: dict[str, Any]) -> None:
        """Go on from a `result`'s weights and a `state`."""
        self.step, self.skipped, self.streak, averaged = state["counters"]
        self.model.load_state_dict(weights)
        if averaged:
            self.average = AveragedModel(self.model, use_buffers=True)
            self.average.n_averaged.fill_(averaged)
            self.model.load_state_dict(state["unaveraged"])
        for optimizer, name in zip(self.optimizers, ("optimizer", "muon")):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state[name]["state"]})
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.schedule_from(self.step)


# The loop


def fit(
    trainer: Trainer,
    batches: data.BatchDataset,
    run: Run,
    evaluate_every: int,
    save_every: float,
    workers: int | None,
) -> None:
    """Update until the run ends; score every so many steps, and save every so many seconds."""
    loader = sources.load(batches, range(trainer.step, trainer.steps), trainer.device, workers)
    saved_at = time.monotonic()
    with StopRequest() as stop, closing(loader), run.progress(trainer.step, trainer.steps) as bar:
        for chunks in loader:
            run.note_step(trainer.update(chunks), bar)

            evaluating = trainer.step % evaluate_every == 0 or trainer.step == trainer.steps
            wishes = torch.tensor([stop.signal, time.monotonic() - saved_at >= save_every])
            stopping, overdue = machine.summed(wishes, trainer.device).tolist()
            if not (evaluating or stopping or overdue):
                continue
            model = trainer.result()
            require_finite(model, chunks[0], trainer.device)
            if evaluating:
                epoch = trainer.step // batches.steps_per_epoch
                run.evaluate(model, epoch=epoch, step=trainer.step, skipped=trainer.skipped)
            run.save(model, trainer.state())
            if evaluating:
                run.publish(model)
            saved_at = time.monotonic()
            if stopping and trainer.step < trainer.steps:
                resume = f"{options.command('train')} --resume --out {shlex.quote(str(run.folder))}"
                message = f"Saved at step {trainer.step}. To go on: {resume}"
                raise Interrupted(message, stop.signal)


# Setting up a run


def make_batches(settings: Settings, labels: Labels, config: Config) -> data.BatchDataset:
    """The run's batches, in the view that goes with its task."""
    rank, processes = machine.world()
    if settings.batch % (processes * settings.accumulate):
        raise ValueError(f"--batch must be a multiple of {processes} processes x --accumulate")
    view: data.View
    if settings.task == "court":
        switches = {"style": settings.style, "gridmask": settings.gridmask}
        view = data.CourtView(labels.records, config, settings.window, settings.paste, **switches)
        found = sum(court.found for court in view.courts.values())
        print(f"A court in {found} of {len(view.courts)} frames; the others are used whole")
    elif settings.window:
        view = partial(data.window_view, config=config, side=settings.window)
    else:
        view = partial(data.paper_view, config=config, paste=settings.paste != "none")
    if settings.gridmask and settings.task != "court":
        view = partial(data.with_grid_mask, view)
    records = labels.records * settings.repeat
    mosaic_every = MOSAIC_EVERY if config.plus and settings.generated else 0
    return data.BatchDataset(
        records,
        view,
        settings.batch,
        settings.seed,
        chunks=settings.accumulate,
        rank=rank,
        processes=processes,
        mosaic_every=mosaic_every,
    )


def train(
    out: str | Path | None = None,
    *,
    resume: bool = False,
    device: str = "auto",
    compile: bool = False,
    eval_every: int | None = None,
    save_every: float = 300,
    workers: int | None = None,
    **settings: Any,
) -> Path:
    """Train a model, and return the run's folder. The keywords are the command's options."""
    on = machine.pick_device(device)
    with machine.current(on), machine.process_group(on), ExitStack() as stack:
        if machine.world()[0]:  # the first process speaks for all
            stack.enter_context(redirect_stdout(None))
        recipe = partial(choose_settings, device=on)
        opened = opening.open_run(out, check_options(settings), resume, recipe)
        folder, chosen, labelled, checkpoint = stack.enter_context(opened)

        torch.manual_seed(chosen.seed)
        config, weights, saved = checkpoint or (
            starting.configure(chosen, labelled.train),
            {},
            None,
        )
        model = FIS(config)
        if not saved:
            starting.initialise(model, chosen)
        batches = make_batches(chosen, labelled.train, config)
        trainer = Trainer(model, chosen, chosen.epochs * batches.steps_per_epoch, on, compile)
        run = Run(folder, labelled, saved, device=str(on), precision=chosen.precision)
        print(f"Recipe: {describe(chosen)}")
        if saved:
            trainer.restore(weights, saved)
            run.resume(trainer.result(), trainer.step, trainer.steps)
        else:
            run.begin([chunk for step in range(3) for chunk in batches[step]])
            print(f"Training on {on} for {trainer.steps} steps, into {folder}")

        epochs_apart = eval_every or math.ceil(chosen.epochs / 6)
        fit(trainer, batches, run, epochs_apart * batches.steps_per_epoch, save_every, workers)
        run.conclude(options.command("predict"))
        del trainer  # it holds the process group
    return folder


def main(argv: list[str] | None = None) -> None:
    """The command."""
    summary = __doc__.splitlines()[0]
    parser = ArgumentParser(description=summary, epilog="docs/training.md lists the defaults.")
    options.add_settings(parser)
    options.add_machine_options(parser, precision=False)
    add = parser.add_argument
    add("--out", type=Path, help="the run's folder (default: a new one under runs/)")
    add("--resume", action="store_true", help="continue the run in --out, or else the latest")
    add("--eval-every", type=options.number(int, 1), help="epochs (default: a sixth of the run)")
    add("--save-every", type=options.number(float, 0), default=300, help="seconds")
    add("--workers", type=options.number(int, 0), help="loader processes (default: 0 on a CPU)")
    train(**vars(parser.parse_args(argv)))


if __name__ == "__main__":
    options.run(main)
