"""The FastInstShadow network, top to bottom in the paper's order, with its config and its weights.

A query owns P masks. P = 2 (object, shadow) is FastInstShadow; P = 1 is FastInst.

Shapes: B images of H x W pixels, h x w = L cells at stride 8, Q queries (N with the auxiliary ones),
P masks a query, C classes, D channels.
"""

import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VARIANTS = {"d1": 1, "d2": 2, "d3": 3}  # association layers
DIM, HEADS, HIDDEN = 256, 8, 1024
QUERIES, AUXILIARY_QUERIES = 100, 8
FORMAT = 1  # of checkpoints


@dataclass(frozen=True)
class Config:
    """All that prediction needs besides the weights."""

    layers: int = 1
    task: str = "shadow"  # or "instances", "court"
    classes: tuple[str, ...] = ("pair",)
    category_ids: tuple[int | str, ...] = (1,)
    size: int = 800  # images are resized to this short edge,
    max_size: int = 1333  # or less, to keep the long edge within this
    window: int = 0  # side of the square windows that training saw; 0 for whole images
    crop: bool = False  # whether training saw the court's region alone

    @property
    def paths(self) -> int:
        return 2 if self.task == "shadow" else 1


def resize(x: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(x, like.shape[-2:], mode="bilinear", align_corners=False)


def flatten(x: Tensor) -> Tensor:
    return x.flatten(2).transpose(1, 2)  # (B, D, h, w) -> (B, L, D)


# Section 3.1: backbone


class DeformConv(nn.Conv2d):
    """A 3x3 convolution whose nine taps move by learned offsets (Dai et al., 2017)."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__(channels, channels, 3, stride, padding=1, bias=False)
        self.offset = nn.Conv2d(channels, 18, 3, stride, padding=1)  # (dy, dx) of each tap
        for parameter in self.offset.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        offset = self.offset(x).permute(0, 2, 3, 1).float()  # half precision cannot hold a coordinate
        b, h, w, _ = offset.shape
        tap = torch.arange(9, device=x.device)
        rows = torch.arange(h, device=x.device)[:, None, None] * self.stride[0] + tap // 3 - 1
        cols = torch.arange(w, device=x.device)[:, None] * self.stride[1] + tap % 3 - 1
        taps = sample(x, rows + offset[..., 0::2], cols + offset[..., 1::2])  # (B * h * w * 9, D)
        kernel = self.weight.permute(0, 2, 3, 1).flatten(1)  # (D, 9 * D)
        return F.linear(taps.view(b, h, w, -1), kernel, self.bias).permute(0, 3, 1, 2)


def sample(x: Tensor, rows: Tensor, cols: Tensor) -> Tensor:
    """Read x (B, D, h, w) bilinearly at rows, cols (B, ...), with zeros outside. Gives (points, D)."""
    b, d, h, w = x.shape

    def neighbours(at: Tensor, length: int) -> tuple[Tensor, Tensor]:
        at = at.reshape(b, -1)
        low = at.detach().floor()
        index, weight = torch.stack([low, low + 1]).long(), torch.stack([low + 1 - at, at - low])  # (2, B, points)
        return index.clamp(0, length - 1), weight * ((index >= 0) & (index < length))

    (row, row_weight), (col, col_weight) = neighbours(rows, h), neighbours(cols, w)
    row = row + torch.arange(b, device=x.device)[:, None] * h
    index = (row[:, None] * w + col).reshape(4, -1).T.contiguous()  # (points, 4) rows of the table
    weight = (row_weight[:, None] * col_weight).reshape(4, -1).T.contiguous()
    table = flatten(x).reshape(-1, d)
    if torch.compiler.is_compiling():  # plain gathers fuse, and export as standard operators
        return (table[index] * weight[..., None]).sum(1).to(x.dtype)
    if torch.is_grad_enabled():
        table = table.float()  # embedding_bag has no bf16 backward on CUDA
    return F.embedding_bag(index, table, per_sample_weights=weight.to(table.dtype), mode="sum")


class Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int, deformable: bool) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, width, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = DeformConv(width, stride) if deformable else nn.Conv2d(width, width, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = nn.Conv2d(width, 4 * width, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(4 * width)
        nn.init.constant_(self.bn3.weight, 0.1)  # near the identity, for training from scratch
        self.downsample = nn.Sequential()
        if channels != 4 * width:
            pool = nn.AvgPool2d(2) if stride == 2 else nn.Identity()
            self.downsample.extend([pool, nn.Conv2d(channels, 4 * width, 1, bias=False), nn.BatchNorm2d(4 * width)])

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y)).relu_()
        return self.bn3(self.conv3(y)).add_(self.downsample(x)).relu_()


class ResNet50d(nn.Module):
    """ResNet-50-d with deformable convolutions in its last two stages. The names are timm's."""

    def __init__(self) -> None:
        super().__init__()

        def stage(channels: int, width: int, blocks: int, stride: int, deformable: bool = False) -> nn.Sequential:
            first = Bottleneck(channels, width, stride, deformable)
            return nn.Sequential(first, *(Bottleneck(4 * width, width, 1, deformable) for _ in range(blocks - 1)))

        self.conv1 = nn.Sequential(
            *(nn.Conv2d(3, 32, 3, 2, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU(inplace=True)),
            *(nn.Conv2d(32, 32, 3, 1, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU(inplace=True)),
            nn.Conv2d(32, 64, 3, 1, 1, bias=False),
        )
        self.bn1 = nn.BatchNorm2d(64)
        self.pool = nn.MaxPool2d(3, 2, 1)
        self.layer1 = stage(64, 64, 3, stride=1)
        self.layer2 = stage(256, 128, 4, stride=2)
        self.layer3 = stage(512, 256, 6, stride=2, deformable=True)
        self.layer4 = stage(1024, 512, 3, stride=2, deformable=True)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = self.pool(self.bn1(self.conv1(x))).relu_()
        c3 = self.layer2(self.layer1(x))
        c4 = self.layer3(c3)
        return c3, c4, self.layer4(c4)

    def train(self, mode: bool = True) -> Self:
        """A batch norm whose parameters are frozen keeps its statistics too."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d) and not module.weight.requires_grad:
                module.eval()
        return self


# Section 3.1: pixel decoder


class PPMFPN(nn.Module):
    """A feature pyramid, with pyramid pooling on its coarsest level."""

    def __init__(self, channels: tuple[int, int, int] = (512, 1024, 2048)) -> None:
        super().__init__()

        def conv_norm(inputs: int, kernel: int) -> nn.Sequential:
            return nn.Sequential(nn.Conv2d(inputs, DIM, kernel, padding=kernel // 2, bias=False), nn.GroupNorm(32, DIM))

        self.laterals = nn.ModuleList(conv_norm(inputs, 1) for inputs in channels)
        self.outputs = nn.ModuleList(conv_norm(DIM, 3).append(nn.ReLU(inplace=True)) for _ in channels)
        self.pools = nn.ModuleList(
            nn.Sequential(nn.AdaptiveAvgPool2d(bins), nn.Conv2d(DIM, DIM // 4, 1), nn.ReLU()) for bins in (1, 2, 3, 6)
        )
        self.bottleneck = nn.Conv2d(2 * DIM, DIM, 1)

    def forward(self, *features: Tensor) -> tuple[Tensor, Tensor]:
        x3, x4, x5 = (lateral(c) for lateral, c in zip(self.laterals, features))
        context = [resize(pool(x5), x5) for pool in self.pools]
        e5 = self.outputs[2](self.bottleneck(torch.cat([*context, x5], dim=1)).relu())
        e4 = self.outputs[1](x4 + resize(e5, x4))
        e3 = self.outputs[0](x3 + resize(e4, x3))
        return e3, e4


# Section 3.1: instance activation-guided queries


def select_cells(activation: Tensor) -> Tensor:
    """The Q most object-like cells of the logits (B, C + 1, h/2, w/2), local maxima first, as flat indices."""
    foreground = activation.float().softmax(1)[:, :-1]
    best = foreground.amax(1, keepdim=True)
    own = foreground * (foreground == best)  # a cell competes only with neighbours of its own class
    peak = (own > 1e-6) & (own == F.max_pool2d(own, 3, 1, 1))
    score = (own + peak).amax(1).flatten(1)
    return score.topk(torch.sym_min(QUERIES, score.shape[1])).indices


# Section 3.2: association transformer decoder


class Attention(nn.Module):
    """x attends to a memory, with a residual and post-norm. Positions go into queries and keys, never values."""

    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(DIM, DIM) for _ in range(4))
        self.norm = nn.LayerNorm(DIM)
        for linear in (self.q, self.k, self.v, self.out):
            nn.init.xavier_uniform_(linear.weight, gain=1 if linear is self.out else 0.5**0.5)  # as if one matrix
            nn.init.zeros_(linear.bias)

    def forward(self, x: Tensor, x_at: Tensor, memory: Tensor, memory_at: Tensor, mask: Tensor | None = None) -> Tensor:
        projected = self.q(x + x_at), self.k(memory + memory_at), self.v(memory)
        q, k, v = (t.unflatten(2, (HEADS, -1)).transpose(1, 2) for t in projected)  # (B, heads, length, D / heads)
        attended = F.scaled_dot_product_attention(q, k, v, mask)
        return self.norm(x + self.out(attended.transpose(1, 2).flatten(2)))


class FeedForward(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear1, self.linear2 = nn.Linear(DIM, HIDDEN), nn.Linear(HIDDEN, DIM)
        self.norm = nn.LayerNorm(DIM)
        for linear in (self.linear1, self.linear2):
            nn.init.xavier_uniform_(linear.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x + self.linear2(self.linear1(x).relu()))


class State(NamedTuple):
    """What one association layer hands to the next."""

    queries: Tensor  # (B, N, D)
    pixels: tuple[Tensor, ...]  # P of (B, L, D): X_o and X_s
    query_at: Tensor  # (B, N, D) position embeddings
    pixel_at: Tensor  # (1, L, D)


class DualPathBlock(nn.Module):
    """The right side of Fig. 2: the queries update the pixels, then the pixels update the queries."""

    def __init__(self) -> None:
        super().__init__()
        self.pixel_attention, self.pixel_ffn = Attention(), FeedForward()
        self.masked_attention, self.self_attention, self.query_ffn = Attention(), Attention(), FeedForward()

    def forward(self, q: Tensor, q_at: Tensor, x: Tensor, x_at: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        x = self.pixel_ffn(self.pixel_attention(x, x_at, q, q_at))
        q = self.masked_attention(q, q_at, x, x_at, mask)
        return self.query_ffn(self.self_attention(q, q_at, q, q_at)), x


class AssociationLayer(nn.Module):
    """The same queries pass through the object's block and then the shadow's, which is what pairs the two."""

    def __init__(self, paths: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(DualPathBlock() for _ in range(paths))

    def forward(self, state: State, visible: Tensor) -> State:
        """`visible` (B, Q, P, h, w) marks the pixels that each query may attend to."""
        visible = F.pad(visible.flatten(3), (0, 0, 0, 0, 0, AUXILIARY_QUERIES))  # (B, N, P, L)
        visible = visible | ~visible.any(3, keepdim=True)  # a query with no pixels sees all
        queries, pixels = state.queries, []
        for p, block in enumerate(self.blocks):
            queries, x = block(queries, state.query_at, state.pixels[p], state.pixel_at, visible[:, None, :, p])
            pixels.append(x)
        return State(queries, tuple(pixels), state.query_at, state.pixel_at)


class Prediction(NamedTuple):
    classes: Tensor  # (B, Q, C + 1) logits, background last
    masks: Tensor  # (B, Q, P, h, w) logits


class Head(nn.Module):
    def __init__(self, classes: int, paths: int) -> None:
        super().__init__()

        def mlp(outputs: int) -> nn.Sequential:
            return nn.Sequential(
                nn.Linear(DIM, DIM), nn.ReLU(), nn.Linear(DIM, DIM), nn.ReLU(), nn.Linear(DIM, outputs)
            )

        self.norm = nn.LayerNorm(DIM)
        self.classify, self.embed = mlp(classes + 1), mlp(DIM)
        self.project = nn.ModuleList(nn.Linear(DIM, DIM) for _ in range(paths))

    def forward(self, state: State, grid: torch.Size) -> Prediction:
        queries = self.norm(state.queries[:, :-AUXILIARY_QUERIES])
        e = self.embed(queries)
        # e . (W x + b) = (e W) . x + e . b, which projects Q embeddings in place of L pixels
        masks = [
            torch.baddbmm(e @ bias[:, None], e @ weight, x.mT)
            for (weight, bias), x in zip((linear.parameters() for linear in self.project), state.pixels)
        ]
        return Prediction(self.classify(queries), torch.stack(masks, dim=2).unflatten(3, grid))


class Output(NamedTuple):
    e3: Tensor  # (B, D, h, w)
    activation: Tensor  # (B, C + 1, h/2, w/2) logits of the instance activation map
    cells: Tensor  # (B, Q) where on that map each query came from
    states: list[State]  # after each association layer
    predictions: list[Prediction]  # layer 0, then each association layer


class AssociationDecoder(nn.Module):
    """From feature maps of D channels at strides 8 and 16 to a class and P masks for each query."""

    def __init__(self, layers: int = 1, classes: int = 1, paths: int = 2) -> None:
        super().__init__()
        self.paths = paths
        self.activate = nn.Sequential(nn.Conv2d(DIM, DIM, 3, padding=1), nn.ReLU(), nn.Conv2d(DIM, classes + 1, 1))
        self.positions = nn.Parameter(torch.zeros(1, DIM, 10, 10))  # noise here would drown the features at first
        self.auxiliary = nn.Parameter(torch.randn(AUXILIARY_QUERIES, DIM))
        self.auxiliary_at = nn.Parameter(torch.randn(AUXILIARY_QUERIES, DIM))
        self.layers = nn.ModuleList(AssociationLayer(paths) for _ in range(layers))
        self.heads = nn.ModuleList(Head(classes, paths) for _ in range(layers + 1))

    def forward(self, e3: Tensor, e4: Tensor) -> Output:
        activation = self.activate(e4)
        cells = select_cells(activation.detach())

        def pick(x: Tensor, auxiliary: Tensor) -> Tensor:
            chosen = flatten(x).expand(e4.shape[0], -1, -1).gather(1, cells[..., None].expand(-1, -1, DIM))
            return torch.cat([chosen, auxiliary.expand(e4.shape[0], -1, -1)], dim=1).to(e4.dtype)

        queries, query_at = pick(e4, self.auxiliary), pick(resize(self.positions, e4), self.auxiliary_at)
        state = State(queries, (flatten(e3),) * self.paths, query_at, flatten(resize(self.positions, e3)).to(e3.dtype))
        states, predictions = [], [self.heads[0](state, e3.shape[-2:])]
        for i, layer in enumerate(self.layers, start=1):
            state = layer(state, predictions[-1].masks >= 0)
            states.append(state)
            predictions.append(self.heads[i](state, e3.shape[-2:]))
        return Output(e3, activation, cells, states, predictions)

    def guided(self, output: Output, true_masks: Tensor) -> list[Prediction]:
        """GT mask-guided learning: each layer runs again on its own output, attending within (B, Q, P, h, w)."""
        return [
            self.heads[i](layer(state, true_masks), true_masks.shape[-2:])
            for i, (layer, state) in enumerate(zip(self.layers, output.states), start=1)
        ]


class FIS(nn.Module):
    """Fig. 2. Takes RGB images (B, 3, H, W) in 0..255, of any dtype and size."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("mean", torch.tensor([123.675, 116.28, 103.53]).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor([58.395, 57.12, 57.375]).view(3, 1, 1), persistent=False)
        self.backbone = ResNet50d()
        self.pixel_decoder = PPMFPN()
        self.decoder = AssociationDecoder(config.layers, len(config.classes), config.paths)
        # Section 3.3.1: E3 to the offset map V. Only the loss reads it.
        self.direction = nn.Conv2d(DIM, 2, 3, padding=1) if config.paths == 2 else None

    def forward(self, images: Tensor) -> Output:
        x = ((images - self.mean) / self.std).to(self.decoder.positions.dtype)
        h, w = x.shape[-2:]
        x = F.pad(x, (0, (w + 31) // 32 * 32 - w, 0, (h + 31) // 32 * 32 - h))
        return self.decoder(*self.pixel_decoder(*self.backbone(x)))

    # Weights

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """The model in one of our checkpoints or in FastInst's, on the CPU and in evaluation mode."""
        config, weights, _ = read_checkpoint(path)
        model = cls(config)
        missing, unused = model.transfer(config, weights)
        if missing:
            raise ValueError(f"{path} does not fit this network: {len(missing)} tensors, such as {missing[0]}, differ")
        if unused:
            print(f"{path}: {len(unused)} tensors were not loaded, such as {unused[0]}")
        return model.eval()

    def transfer(self, source: Config, weights: dict[str, Tensor]) -> tuple[list[str], list[str]]:
        """Take what fits from any task or variant. Returns the names left as they were, and the names not used."""
        taken, missing, used = {}, [], set()
        for name, own in self.state_dict().items():
            origin = name if source.paths == 2 else re.sub(r"(blocks|project)\.1\.", r"\1.0.", name)
            other_classes = source.classes != self.config.classes and re.search(r"(classify\.4|activate\.2)\.", name)
            if origin in weights and weights[origin].shape == own.shape and not other_classes:
                taken[name] = weights[origin]
                used.add(origin)
            elif not name.endswith("num_batches_tracked"):
                missing.append(name)
        self.load_state_dict(taken, strict=False)
        return missing, [name for name in weights if name not in used]

    def save(self, path: str | Path, training: dict[str, Any] | None = None) -> None:
        """Replace `path` atomically. `training` holds what resuming needs, as tensors and plain values."""
        content = {"format": FORMAT, "config": asdict(self.config), "weights": self.state_dict(), "training": training}
        partial = Path(f"{path}.partial")
        try:
            with partial.open("wb") as file:
                torch.save(content, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except (OSError, RuntimeError) as error:  # torch.save wraps a failed write in a RuntimeError
            partial.unlink(missing_ok=True)
            raise OSError(f"cannot write {path}, which is left as it was: {error.__context__ or error}") from error


def read_checkpoint(path: str | Path) -> tuple[Config, dict[str, Tensor], dict[str, Any] | None]:
    """The config, the weights under our names, and the training state if there is one."""
    with open(path, "rb") as file:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # the kind depends on where the file stops making sense
            raise ValueError(f"{path} is cut short, or is not a checkpoint of tensors and plain values") from error
    match content:
        case {"format": int(version)} if version > FORMAT:
            raise ValueError(f"{path} has format {version}, and this version reads up to {FORMAT}: please upgrade")
        case {"format": int(), "config": config, "weights": weights, "training": training}:
            return Config(**config), weights, training
        case {"model": {"sem_seg_head.predictor.meta_pos_embed": _} as weights}:
            return *from_fastinst(weights), None
    raise ValueError(f"{path} is neither a FastInstShadow checkpoint nor a FastInst one")


FASTINST_NAMES = {  # patterns for re.sub, applied in order
    r"^sem_seg_head\.predictor": "decoder",
    r"^sem_seg_head\.": "",
    r"conv2_offset": "conv2.offset",
    r"\.adapter_(\d)": r".laterals.\1",
    r"\.layer_(\d)": r".outputs.\1",
    r"(laterals|outputs)\.(\d)(\.norm)?": lambda m: f"{m[1]}.{int(m[2]) - 1}.{1 if m[3] else 0}",
    r"ppm\.stages": "pools",
    r"ppm\.bottleneck": "bottleneck",
    r"query_proposal\.conv_proposal_cls_logits": "activate",
    r"meta_pos_embed": "positions",
    r"empty_query_features\.weight": "auxiliary",
    r"empty_query_pos_embed\.weight": "auxiliary_at",
    r"transformer_(\w+)_layers\.(\d+)": r"layers.\2.blocks.0.\1",
    r"mask_cross_attention": "pixel_attention",
    r"mask_ffn": "pixel_ffn",
    r"query_cross_attention": "masked_attention",
    r"query_self_attention": "self_attention",
    r"(multihead|self)_attn\.": "",
    r"out_proj": "out",
    r"decoder_query_norm_layers\.(\d+)": r"heads.\1.norm",
    r"class_embed_layers\.(\d+)\.layers\.(\d)": lambda m: f"heads.{m[1]}.classify.{2 * int(m[2])}",
    r"mask_embed_layers\.(\d+)\.layers\.(\d)": lambda m: f"heads.{m[1]}.embed.{2 * int(m[2])}",
    r"mask_features_layers\.(\d+)": r"heads.\1.project.0",
}


def from_fastinst(published: dict[str, Tensor]) -> tuple[Config, dict[str, Tensor]]:
    """Rename FastInst's tensors. Its files name no classes: 80 of them are COCO's, and others are numbered."""
    weights: dict[str, Tensor] = {}
    for name, tensor in published.items():
        for pattern, replacement in FASTINST_NAMES.items():
            name = re.sub(pattern, replacement, name)  # type: ignore[call-overload]
        if "in_proj_" in name:
            weights |= {name.replace("in_proj_", f"{part}."): chunk for part, chunk in zip("qkv", tensor.chunk(3))}
        elif "criterion" not in name:
            weights[name] = tensor
    names = {i: str(i) for i in range(len(weights["decoder.activate.2.bias"]) - 1)}
    if len(names) == 80:
        from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights

        coco = MaskRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
        names = {i: name for i, name in enumerate(coco) if i and name != "N/A"}
    layers = sum(name.endswith("query_ffn.norm.bias") for name in weights)
    return Config(layers, "instances", tuple(names.values()), tuple(names), size=640, max_size=853), weights
