"""One training step: forward, match, guided pass, loss, update."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

import cli
import losses
from data import Batch
from fis import FIS
from inference import pick_dtype
from recipe import Settings

TERMS = "proposal", "class", "bce", "dice", "direction"
WARM_UP, WEIGHT_DECAY = 1000, 0.05
LATE = 0.75  # the box-aware loss and weight averaging start at this share of the run
AVERAGE_EVERY = 10  # steps
PATIENCE = 10  # non-finite steps in a row


@contextmanager
def mixed_precision(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Autocast. On a CPU, 16-bit attention as plain products trains faster than the fused kernel."""
    half = dtype != torch.float32
    if plain := half and device.type == "cpu":
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # despite its name, this holds for CPUs too
    with torch.autocast(device.type, dtype, enabled=half), sdpa_kernel(SDPBackend.MATH) if plain else nullcontext():
        yield


class Objective(nn.Module):
    """Eq. 3. It is one module so that DistributedDataParallel sees the guided pass too."""

    def __init__(self, model: FIS, dtype: torch.dtype, points: int) -> None:
        super().__init__()
        self.model, self.dtype, self.points = model, dtype, points
        self.guided, self.prediction_loss = model.decoder.guided, losses.prediction_loss  # --compile replaces them

    def forward(self, images: Tensor, targets: losses.Targets, count: float, box_aware: bool) -> Tensor:
        """The weighted TERMS. `count` is the number of instances that this part of the batch stands for."""
        with mixed_precision(images.device, self.dtype):
            output = self.model(images)
        cells, matches = losses.match(output, targets, self.points)
        with mixed_precision(images.device, self.dtype):
            guided = self.guided(output, losses.guide_masks(output, targets, matches[-1]))
            head = self.model.direction
            field = head(output.e3) if head and head.weight.requires_grad else None

        passes = [*zip(output.predictions, matches), *((prediction, matches[-1]) for prediction in guided)]
        layers = [self.prediction_loss(p, targets, m, count, box_aware, self.points) for p, m in passes]  # Eq. 5
        proposal = losses.proposal_loss(output.activation, targets, cells)  # Eq. 4
        direction = torch.zeros_like(proposal)
        if field is not None:
            direction = losses.direction_loss(field, output.predictions[-1], targets, matches[-1]) / count  # Eq. 1
        return torch.hstack([proposal, torch.stack(layers).sum(0), direction])


def learning_rate(step: int, steps: int) -> float:
    """The share of the peak rate: a linear warm-up, then a cosine."""
    warm_up = max(min(WARM_UP, steps // 10), 1)
    return min((step + 1) / warm_up, (1 + math.cos(math.pi * max(step - warm_up, 0) / max(steps - warm_up, 1))) / 2)


def make_optimizer(model: FIS, lr: float, backbone_share: float) -> torch.optim.AdamW:
    """Norms and embeddings do not decay. The decoder's own parameters are its embeddings."""
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for path, module in model.named_modules():
        rate = lr * backbone_share if path.startswith("backbone") else lr
        exempt = module is model.decoder or isinstance(module, nn.BatchNorm2d | nn.GroupNorm | nn.LayerNorm)
        if trained := [parameter for parameter in module.parameters(recurse=False) if parameter.requires_grad]:
            groups.setdefault((rate, 0 if exempt else WEIGHT_DECAY), []).extend(trained)
    return torch.optim.AdamW(
        [{"params": own, "peak": rate, "weight_decay": decay} for (rate, decay), own in groups.items()], fused=True
    )


class Trainer:
    """A model with its optimiser. The backbone's batch norms train only where it has no pretrained weights."""

    def __init__(self, model: FIS, settings: Settings, steps: int, device: torch.device, compile: bool = False) -> None:
        self.settings, self.steps, self.device = settings, steps, device
        self.step = self.skipped = self.streak = self.averaged = 0
        self.average: dict[str, Tensor] = {}

        pretrained = bool(settings.init) or settings.backbone != "none"
        for module in model.modules():
            if pretrained and isinstance(module, nn.BatchNorm2d):
                module.requires_grad_(False)
        if model.direction:
            model.direction.requires_grad_(settings.direction)
        self.model = model.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.statistics = [] if pretrained else list(model.backbone.buffers())

        self.optimizer = make_optimizer(model, settings.lr, settings.backbone_lr if pretrained else 1)

        dtype = pick_dtype(settings.precision, device)
        if settings.precision == "auto" and device.type == "cuda" and torch.cuda.is_bf16_supported(False):
            dtype = torch.bfloat16  # its range needs no loss scaling
        self.scaler = torch.GradScaler(device.type, init_scale=256, enabled=dtype == torch.float16)
        objective = Objective(model, dtype, settings.points)
        if compile:
            objective.model = torch.compile(model)  # type: ignore[assignment]
            objective.guided = torch.compile(objective.guided)
            objective.prediction_loss = torch.compile(objective.prediction_loss, dynamic=True)
        self.objective: Any = DistributedDataParallel(objective) if dist.is_initialized() else objective

    def backward(self, parts: list[Batch], box_aware: bool) -> Tensor:
        """Accumulate the gradients of one batch. Returns its TERMS, over all processes."""
        processes = cli.world()[1]
        instances = self.summed(torch.tensor(sum(len(part.labels) for part in parts))).item()
        count, terms = max(instances, 1) / processes / len(parts), torch.zeros(len(TERMS), device=self.device)
        for part in parts:
            images, masks, labels = (tensor.to(self.device, non_blocking=True) for tensor in part[:3])
            targets = losses.Targets(masks.float(), labels, part.counts)
            with self.objective.no_sync() if dist.is_initialized() and part is not parts[-1] else nullcontext():
                loss = self.objective(images, targets, count, box_aware) / len(parts)
                self.scaler.scale(loss.sum()).backward()
            terms += loss.detach()
        self.scaler.unscale_(self.optimizer)
        return self.summed(terms) / processes

    def update(self, parts: list[Batch]) -> Tensor | None:
        """Learn from one batch. Returns its TERMS, or None if the step was not finite and changed nothing."""
        rank, processes = cli.world()
        torch.manual_seed((self.settings.seed * 1_000_003 + self.step) * processes + rank)  # as in an unbroken run
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * learning_rate(self.step, self.steps)
        late = self.step >= LATE * self.steps
        statistics = [buffer.clone() for buffer in self.statistics]

        terms = self.backward(parts, box_aware=late and self.settings.box_aware)
        norm = nn.utils.get_total_norm([p.grad for p in self.model.parameters() if p.grad is not None], foreach=True)
        if self.settings.clip:
            nn.utils.clip_grads_with_norm_(self.model.parameters(), self.settings.clip, norm, foreach=True)
        report = torch.hstack([terms, norm]).cpu()  # the same in every process
        broken = [name for name, finite in zip([*TERMS, "gradient"], report.isfinite()) if not finite]

        if broken:
            self.skipped, self.streak = self.skipped + 1, self.streak + 1
            for buffer, before in zip(self.statistics, statistics):
                buffer.copy_(before)
        else:
            self.streak = 0
            self.scaler.step(self.optimizer)
        for buffer in self.statistics if processes > 1 else ():
            dist.broadcast(buffer, 0)  # so that every process evaluates the model that is saved
        self.scaler.update()
        self.optimizer.zero_grad()
        self.step += 1
        if self.streak >= PATIENCE or (broken and self.streak == self.steps):
            raise FloatingPointError(
                f"{self.streak} steps in a row up to step {self.step} were not finite ({', '.join(broken)}); "
                "try a lower --lr, --clip 1 or --precision fp32"
            )
        if self.settings.swa and late and (self.steps - self.step) % AVERAGE_EVERY == 0:
            self.add_to_average()
        return None if broken else report[:-1]

    def summed(self, value: Tensor) -> Tensor:
        """Over all processes."""
        if dist.is_initialized():
            dist.all_reduce(value := value.to(self.device))
        return value

    def add_to_average(self) -> None:
        """Stochastic weight averaging (MISS, Section 4.2), of the batch norms' statistics too."""
        self.averaged += 1
        for name, tensor in self.model.state_dict().items():
            if tensor.is_floating_point():
                self.average.setdefault(name, tensor.clone()).lerp_(tensor, 1 / self.averaged)

    def result(self) -> FIS:
        """A copy of the model for prediction: the average, once there is one."""
        model = FIS(self.model.config)
        model.load_state_dict(self.model.state_dict() | self.average)
        return model.eval()

    def state(self) -> dict[str, Any]:
        """What resuming needs besides `result`."""
        return {
            "counters": [self.step, self.skipped, self.streak, self.averaged],
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "unaveraged": self.model.state_dict() if self.averaged else None,
        }

    def restore(self, weights: dict[str, Tensor], state: dict[str, Any]) -> None:
        self.step, self.skipped, self.streak, self.averaged = state["counters"]
        self.model.load_state_dict(state["unaveraged"] or weights)
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        if self.averaged:
            own = self.model.state_dict()
            self.average = {k: own[k].clone().copy_(v) for k, v in weights.items() if v.is_floating_point()}
