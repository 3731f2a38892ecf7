"""The FastInstShadow network in the paper's order; then, set apart, what is ours; then weights.

A query owns P masks, its parts. With an object and its shadow (P = 2) this is FastInstShadow.
With one mask (P = 1) it is FastInst, the segmenter that we put under MISS.

Shapes
    B     images of H x W pixels, padded to multiples of 32
    h, w  cells at stride 8; L = h * w
    Q     IA-guided queries (N_a); N counts the auxiliary ones too, so the paper's Q is (N, D)
    P     masks a query
    C     classes; shadow pairs are a single class
    D     channels, 256 in the paper (the D of its Eq. 5 is our `layers`)
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VARIANTS: dict[str, dict[str, Any]] = {
    "d1": {"layers": 1},
    "d2": {"layers": 2},
    "d3": {"layers": 3},
    "plus": {"layers": 2, "dim": 128, "plus": True},  # ours
}
QUERIES = 100  # N_a
AUXILIARY_QUERIES = 8  # N_b
HEAD_DIM = 32  # so 8 attention heads at D = 256


@dataclass(frozen=True)
class Config:
    """All that prediction needs besides the weights. The defaults are FIS-D1."""

    layers: int = 1  # association layers: the digit in FIS-D1
    task: str = "shadow"  # or "instances", or "court"
    classes: tuple[str, ...] = ("pair",)
    category_ids: tuple[int | str, ...] = (1,)
    size: int = 800  # images are resized to this short edge,
    max_size: int = 1333  # or less, to keep the long edge within this
    window: int = 0  # predict in square windows of this side; 0 for whole images
    crop: bool = False  # predict in the court's region alone
    dim: int = 256  # D
    width: int = 64  # of the backbone's first stage
    depths: tuple[int, ...] = (3, 4, 6, 3)  # blocks in each of its stages
    plus: bool = False  # ours: anchored and fine masks
    dinov2: bool = False  # ours: DINOv2 in place of the backbone's last two stages
    composite: bool = False  # a second backbone, as in MISS's CBNet
    generated: bool = False  # whether it was trained on generated scenes

    @property
    def parts(self) -> int:
        """P."""
        return 2 if self.task == "shadow" else 1

    @property
    def variant(self) -> str:
        return "plus" if self.plus else f"d{self.layers}"


def resize(x: Tensor, like: Tensor) -> Tensor:
    """Maps (B, D, ., .) at the height and width of `like`."""
    return F.interpolate(x, like.shape[-2:], mode="bilinear", align_corners=False)


def flatten(x: Tensor) -> Tensor:
    """Maps (B, D, h, w) as a sequence (B, L, D)."""
    return x.permute(0, 2, 3, 1).flatten(1, 2)


# Section 3.1: backbone


class ResNet50d(nn.Module):
    """ResNet-50-d with deformable convolutions in its last two stages. The names are timm's."""

    def __init__(self, width: int = 64, depths: Sequence[int] = (3, 4, 6, 3)) -> None:
        super().__init__()
        self.channels = [width, 4 * width, 8 * width, 16 * width, 32 * width]  # of C1 to C5
        half = width // 2
        self.conv1 = nn.Sequential(
            nn.Conv2d(3, half, 3, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(half),
            nn.ReLU(inplace=True),
            nn.Conv2d(half, half, 3, padding=1, bias=False),
            nn.BatchNorm2d(half),
            nn.ReLU(inplace=True),
            nn.Conv2d(half, width, 3, padding=1, bias=False),
        )
        self.bn1 = nn.BatchNorm2d(width)
        self.pool = nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1 = stage(width, width, depths[0], stride=1, deformable=False)
        self.layer2 = stage(4 * width, 2 * width, depths[1], stride=2, deformable=False)
        self.layer3 = stage(8 * width, 4 * width, depths[2], stride=2, deformable=True)
        self.layer4 = stage(16 * width, 8 * width, depths[3], stride=2, deformable=True)

    def stem(self, images: Tensor) -> Tensor:
        """Normalised images (B, 3, H, W) to C1 (B, 64, H/2, W/2)."""
        return self.bn1(self.conv1(images)).relu_()

    def forward(self, images: Tensor) -> list[Tensor]:
        """Normalised images (B, 3, H, W) to C1 ... C5, where Ci has stride 2^i."""
        c1 = self.stem(images)
        c2 = self.layer1(self.pool(c1))  # (B, 256, H/4, W/4)
        c3 = self.layer2(c2)  # (B, 512, H/8, W/8)
        c4 = self.layer3(c3)  # (B, 1024, H/16, W/16)
        c5 = self.layer4(c4)  # (B, 2048, H/32, W/32)
        return [c1, c2, c3, c4, c5]

    def train(self, mode: bool = True) -> Self:
        """A batch norm whose parameters are frozen keeps its statistics too."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d) and not module.weight.requires_grad:
                module.eval()
        return self


def stage(inputs: int, width: int, blocks: int, stride: int, deformable: bool) -> nn.Sequential:
    """One of the backbone's four stages. It gives 4 * width channels."""
    first = Bottleneck(inputs, width, stride, deformable)
    rest = [Bottleneck(4 * width, width, 1, deformable) for _ in range(blocks - 1)]
    return nn.Sequential(first, *rest)


class Bottleneck(nn.Module):
    """ResNet's residual block."""

    def __init__(self, inputs: int, width: int, stride: int, deformable: bool) -> None:
        super().__init__()
        outputs = 4 * width
        convolution = DeformConv if deformable else nn.Conv2d
        self.conv1 = nn.Conv2d(inputs, width, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = convolution(width, width, 3, stride, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = nn.Conv2d(width, outputs, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(outputs)
        nn.init.constant_(self.bn3.weight, 0.1)  # near the identity, for training from scratch
        self.downsample = nn.Sequential()
        if inputs != outputs:
            self.downsample.append(nn.AvgPool2d(2) if stride == 2 else nn.Identity())
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        """(B, inputs, rows, cols) to (B, 4 * width, rows / stride, cols / stride)."""
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y)).relu_()
        y = self.bn3(self.conv3(y))
        y += self.downsample(x)
        return y.relu_()


class DeformConv(nn.Conv2d):
    """A 3x3 convolution whose nine taps move by learned offsets (Dai et al., 2017).

    It equals torchvision's deform_conv2d, and is faster on a CPU: see `bench --only parts`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.offset = nn.Conv2d(self.in_channels, 18, 3, self.stride[0], padding=1)
        start_at_zero(self.offset)

    def forward(self, x: Tensor) -> Tensor:
        """(B, channels, rows, cols) to (B, channels, rows / stride, cols / stride)."""
        offset = self.offset(x).permute(0, 2, 3, 1)  # (dy, dx) of each tap of each output cell
        offset = offset.float()  # 16 bits cannot hold a coordinate
        batch, height, width, _ = offset.shape

        # Where the taps of a plain convolution lie, and then where they have moved to.
        tap = torch.arange(9, device=x.device)
        rows = self.stride[0] * torch.arange(height, device=x.device)
        cols = self.stride[1] * torch.arange(width, device=x.device)
        rows = rows[:, None, None] + tap // 3 - 1  # (height, 1, 9)
        cols = cols[:, None] + tap % 3 - 1  # (width, 9)
        taps = sample(x, rows + offset[..., 0::2], cols + offset[..., 1::2])

        taps = taps.view(batch, height, width, -1)  # 9 * channels a cell
        kernel = self.weight.permute(0, 2, 3, 1).flatten(1)
        return F.linear(taps, kernel, self.bias).permute(0, 3, 1, 2)


def sample(x: Tensor, rows: Tensor, cols: Tensor) -> Tensor:
    """Read x (B, D, h, w) bilinearly at rows and cols (B, ...). Gives (points, D).

    A point is a weighted sum of the four cells around it, which is what embedding_bag computes.
    """
    batch, channels, height, width = x.shape
    row, row_weight = neighbours(rows.reshape(batch, -1), height)  # (2, B, points an image)
    col, col_weight = neighbours(cols.reshape(batch, -1), width)
    row = row + height * torch.arange(batch, device=x.device)[:, None]  # images are stacked
    cells = (row[:, None] * width + col).reshape(4, -1).T  # (points, 4)
    weights = (row_weight[:, None] * col_weight).reshape(4, -1).T

    table = flatten(x).reshape(-1, channels)
    if torch.is_grad_enabled():
        table = table.float()  # embedding_bag has no bf16 gradient on CUDA
    weights = weights.contiguous().to(table.dtype)
    points = F.embedding_bag(cells.contiguous(), table, per_sample_weights=weights, mode="sum")
    return points.to(x.dtype)


def neighbours(position: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The two cells on either side of each position, and their weights: zero off the map."""
    low = position.detach().floor()
    index = torch.stack([low, low + 1]).long()
    weight = torch.stack([low + 1 - position, position - low])
    inside = (index >= 0) & (index < length)
    return index.clamp(0, length - 1), weight * inside


def start_at_zero(layer: nn.Module) -> None:
    """For a layer that should add nothing until it has learned something."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)


# Section 3.1: pixel decoder


class PPMFPN(nn.Module):
    """A feature pyramid (FPN) with a pyramid pooling module (PPM) on its coarsest level."""

    def __init__(self, channels: Sequence[int] = (512, 1024, 2048), dim: int = 256) -> None:
        super().__init__()

        def conv_norm(inputs: int, kernel: int) -> nn.Sequential:
            conv = nn.Conv2d(inputs, dim, kernel, padding="same", bias=False)
            return nn.Sequential(conv, nn.GroupNorm(32, dim))

        def pool(bins: int) -> nn.Sequential:
            return nn.Sequential(AveragePool(bins), nn.Conv2d(dim, dim // 4, 1), nn.ReLU())

        self.laterals = nn.ModuleList(conv_norm(inputs, 1) for inputs in channels)
        self.outputs = nn.ModuleList(conv_norm(dim, 3) for _ in channels)
        self.pools = nn.ModuleList(pool(bins) for bins in (1, 2, 3, 6))
        self.bottleneck = nn.Conv2d(2 * dim, dim, 1)

    def forward(self, c3: Tensor, c4: Tensor, c5: Tensor) -> tuple[Tensor, Tensor]:
        """Maps at strides 8, 16 and 32 to E3 (B, D, h, w) and E4 (B, D, h/2, w/2)."""
        x3 = self.laterals[0](c3)
        x4 = self.laterals[1](c4)
        x5 = self.laterals[2](c5)

        # PPM: each cell also learns what the image holds at four coarser scales.
        context = [resize(pool(x5), x5) for pool in self.pools]
        x5 = self.bottleneck(torch.cat([*context, x5], dim=1)).relu()

        # FPN: from coarse to fine.
        e5 = self.outputs[2](x5).relu_()
        e4 = self.outputs[1](x4 + resize(e5, x4)).relu_()
        e3 = self.outputs[0](x3 + resize(e4, x3)).relu_()
        return e3, e4


class AveragePool(nn.Module):
    """nn.AdaptiveAvgPool2d as two matrix products, which compile and export for any size."""

    def __init__(self, bins: int) -> None:
        super().__init__()
        self.bins = bins

    def overlaps(self, length: int, like: Tensor) -> Tensor:
        """(bins, length): 1 where a bin overlaps a cell."""
        cell = self.bins * torch.arange(length, device=like.device)
        start = length * torch.arange(self.bins, device=like.device)[:, None]
        return ((cell + self.bins > start) & (cell < start + length)).to(like.dtype)

    def forward(self, x: Tensor) -> Tensor:
        """(B, D, rows, cols) to (B, D, bins, bins)."""
        down = self.overlaps(x.shape[2], x)
        across = self.overlaps(x.shape[3], x)
        sums = torch.einsum("ir,bdrc,jc->bdij", down, x, across)
        return sums / down.sum(1).outer(across.sum(1))


# Section 3.1: instance activation-guided (IA-guided) queries


def select_cells(activation: Tensor) -> Tensor:
    """The Q most object-like cells of the logits (B, C + 1, h/2, w/2), as flat indices (B, Q).

    Local maxima come first, so that one large object cannot take all the queries.
    """
    foreground = activation.float().softmax(1)[:, :-1]  # (B, C, h/2, w/2)

    # A cell keeps its best class alone, and so competes only with neighbours of that class.
    is_best_class = foreground == foreground.amax(1, keepdim=True)
    probability = foreground * is_best_class
    best_nearby = F.max_pool2d(probability, 3, stride=1, padding=1)
    is_peak = (probability == best_nearby) & (probability > 1e-6)

    score = probability + is_peak  # adding 1 ranks the peaks first
    score = score.amax(1).flatten(1)  # (B, L/4)
    count = torch.sym_min(QUERIES, score.shape[1])  # a tiny image has fewer cells
    return score.topk(count).indices


def gather_queries(maps: Tensor, cells: Tensor, auxiliary: Tensor) -> Tensor:
    """The vectors of maps (B or 1, D, h/2, w/2) at cells (B, Q), then the learned ones (N_b, D).

    Gives (B, N, D).
    """
    batch = cells.shape[0]
    vectors = flatten(maps).expand(batch, -1, -1)
    index = cells[..., None].expand(-1, -1, maps.shape[1])
    return torch.cat([vectors.gather(1, index), auxiliary.expand(batch, -1, -1)], dim=1)


# Section 3.2: association transformer decoder


class Attention(nn.Module):
    """Multi-head attention, with a residual and a norm after it."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.q = nn.Linear(dim, dim)
        self.k = nn.Linear(dim, dim)
        self.v = nn.Linear(dim, dim)
        self.out = nn.Linear(dim, dim)
        self.norm = nn.LayerNorm(dim)
        for linear in (self.q, self.k, self.v, self.out):
            gain = 1 if linear is self.out else 0.5**0.5  # as if q, k and v were one matrix
            nn.init.xavier_uniform_(linear.weight, gain)
            nn.init.zeros_(linear.bias)

    def forward(
        self,
        x: Tensor,
        x_position: Tensor,
        memory: Tensor,
        memory_position: Tensor,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Update x (B, n, D) from memory (B, m, D), where mask (B, 1, n, m) is true."""
        q = split_heads(self.q(x + x_position))
        k = split_heads(self.k(memory + memory_position))
        v = split_heads(self.v(memory))  # positions steer attention, and are not passed on
        attended = F.scaled_dot_product_attention(q, k, v, mask)
        attended = attended.transpose(1, 2).flatten(2)  # (B, n, D)
        return self.norm(x + self.out(attended))


def split_heads(x: Tensor) -> Tensor:
    """(B, n, D) to (B, heads, n, D / heads)."""
    return x.unflatten(2, (-1, HEAD_DIM)).transpose(1, 2)


class FeedForward(nn.Module):
    """Two linear layers, with a residual and a norm after them."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.linear1 = nn.Linear(dim, 4 * dim)
        self.linear2 = nn.Linear(4 * dim, dim)
        self.norm = nn.LayerNorm(dim)
        nn.init.xavier_uniform_(self.linear1.weight)
        nn.init.xavier_uniform_(self.linear2.weight)

    def forward(self, x: Tensor) -> Tensor:
        """(B, n, D) to the same."""
        hidden = self.linear1(x).relu_()
        return self.norm(x + self.linear2(hidden))


class DualPathBlock(nn.Module):
    """The dual-path transformer decoder on the right of Fig. 2.

    Its two paths are the pixels' update and the queries' update, not object and shadow.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.pixel_attention = Attention(dim)
        self.pixel_ffn = FeedForward(dim)
        self.masked_attention = Attention(dim)
        self.self_attention = Attention(dim)
        self.query_ffn = FeedForward(dim)

    def forward(
        self, q: Tensor, q_position: Tensor, x: Tensor, x_position: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Update queries q (B, N, D) and pixels x (B, L, D). The mask is (B, 1, N, L)."""
        # The pixels read the queries.
        x = self.pixel_attention(x, x_position, q, q_position)
        x = self.pixel_ffn(x)
        # Each query reads the pixels under its mask, and then the other queries.
        q = self.masked_attention(q, q_position, x, x_position, mask)
        q = self.self_attention(q, q_position, q, q_position)
        q = self.query_ffn(q)
        return q, x


class State(NamedTuple):
    """What one association layer hands to the next."""

    queries: Tensor  # (B, N, D)
    pixels: tuple[Tensor, ...]  # P of (B, L, D): X_o and X_s
    query_position: Tensor  # (B, N, D)
    pixel_position: Tensor  # (1, L, D)


class AssociationLayer(nn.Module):
    """One association transformer decoder: a block for objects, then a block for shadows.

    The same queries pass through both, and that is what pairs a shadow with its object.
    """

    def __init__(self, parts: int, dim: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(DualPathBlock(dim) for _ in range(parts))

    def forward(self, state: State, visible: Tensor) -> State:
        """The next state. `visible` (B, Q, P, h, w) marks the pixels that a query may read."""
        visible = visible.flatten(3)  # (B, Q, P, L)
        visible = F.pad(visible, (0, 0, 0, 0, 0, AUXILIARY_QUERIES))  # they get empty masks
        visible = visible | ~visible.any(3, keepdim=True)  # a query with no mask reads all

        queries = state.queries
        pixels = []
        for part, block in enumerate(self.blocks):
            mask = visible[:, None, :, part]  # the same for all heads
            x = state.pixels[part]
            queries, x = block(queries, state.query_position, x, state.pixel_position, mask)
            pixels.append(x)
        return State(queries, tuple(pixels), state.query_position, state.pixel_position)


class Prediction(NamedTuple):
    """What one layer says of each IA-guided query."""

    classes: Tensor  # (B, Q, C + 1) logits, background last
    masks: Tensor  # (B, Q, P, h, w) logits


def mlp(dim: int, outputs: int) -> nn.Sequential:
    """The paper's three-layer MLP."""
    return nn.Sequential(
        nn.Linear(dim, dim),
        nn.ReLU(),
        nn.Linear(dim, dim),
        nn.ReLU(),
        nn.Linear(dim, outputs),
    )


class Head(nn.Module):
    """The last paragraph of Section 3.2: a mask is a query's embedding times the mask features."""

    def __init__(self, classes: int, parts: int, dim: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.classify = mlp(dim, classes + 1)
        self.embed = mlp(dim, dim)
        self.project: Any = nn.ModuleList(nn.Linear(dim, dim) for _ in range(parts))

    def forward(self, state: State, grid: Sequence[int]) -> Prediction:
        """Classes (B, Q, C + 1) and masks (B, Q, P, h, w), where `grid` is (h, w)."""
        queries = state.queries[:, :-AUXILIARY_QUERIES]  # the auxiliary ones predict nothing
        queries = self.norm(queries)
        embedding = self.embed(queries)  # (B, Q, D), one for both object and shadow

        masks = []
        for linear, pixels in zip(self.project, state.pixels):
            # A pixel x has the mask features W x + b, and e . (W x + b) = (e W) . x + e . b.
            # The right side projects Q embeddings in place of L pixels.
            weight = embedding @ linear.weight  # (B, Q, D)
            bias = embedding @ linear.bias[:, None]  # (B, Q, 1)
            masks.append(torch.baddbmm(bias, weight, pixels.mT))  # (B, Q, L)
        return Prediction(self.classify(queries), torch.stack(masks, dim=2).unflatten(3, grid))


class Output(NamedTuple):
    """All that the losses need. The result is `predictions[-1]`."""

    activation: Tensor  # (B, C + 1, h/2, w/2) logits of the instance activation map
    cells: Tensor  # (B, Q) where on that map each query came from
    states: list[State]  # after each association layer
    predictions: list[Prediction]  # of layer 0, then of each association layer
    direction: Tensor | None = None  # (B, 2, h, w) the offset map V, in training
    anchors: Anchors | None = None  # ours
    fine: FineMasks | None = None  # ours
    assistant: Output | None = None  # a composite backbone's first copy alone, in training


class AssociationDecoder(nn.Module):
    """From E3 and E4 to a class and P masks for each query.

    `paths` is another keyword for `parts`, and has nothing to do with the dual path.
    """

    select_cells = staticmethod(select_cells)  # Section 3.1, above; `plus` has its own

    def __init__(
        self, layers: int = 1, classes: int = 1, parts: int = 2, dim: int = 256, *, paths: int = 0
    ) -> None:
        super().__init__()
        self.parts = paths or parts
        self.activate = nn.Sequential(
            nn.Conv2d(dim, dim, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(dim, classes + 1, 1),
        )
        # One 10 x 10 table of position embeddings (the root of Q), stretched over any image.
        # It starts at zero, because random values would swamp the features at first.
        self.positions = nn.Parameter(torch.zeros(1, dim, 10, 10))
        self.auxiliary = nn.Parameter(torch.randn(AUXILIARY_QUERIES, dim))
        self.auxiliary_at = nn.Parameter(torch.randn(AUXILIARY_QUERIES, dim))  # their positions
        self.layers = nn.ModuleList(AssociationLayer(self.parts, dim) for _ in range(layers))
        self.heads = nn.ModuleList(Head(classes, self.parts, dim) for _ in range(layers + 1))

    def ia_guided_queries(self, e3: Tensor, e4: Tensor) -> tuple[Tensor, Tensor, State]:
        """Section 3.1: the activation map, its best cells, and the state that starts from them."""
        activation = self.activate(e4)
        cells = self.select_cells(activation.detach())
        queries = gather_queries(e4, cells, self.auxiliary)
        query_position = gather_queries(resize(self.positions, e4), cells, self.auxiliary_at)
        state = State(
            queries=queries.to(e4.dtype),
            pixels=(flatten(e3),) * self.parts,  # X_o and X_s start out equal
            query_position=query_position.to(e4.dtype),
            pixel_position=flatten(resize(self.positions, e3)).to(e3.dtype),
        )
        return activation, cells, state

    def forward(self, e3: Tensor, e4: Tensor) -> Output:
        """Decode E3 (B, D, h, w) and E4 (B, D, h/2, w/2)."""
        grid = e3.shape[-2:]
        activation, cells, state = self.ia_guided_queries(e3, e4)
        states = []
        predictions = [self.heads[0](state, grid)]
        for i, layer in enumerate(self.layers, start=1):
            state = layer(state, predictions[-1].masks >= 0)  # attend within the last masks
            states.append(state)
            predictions.append(self.heads[i](state, grid))
        return Output(activation, cells, states, predictions)

    def guided(self, output: Output, true_masks: Tensor) -> list[Prediction]:
        """GT mask-guided learning (Sections 2.3 and 3.3.3): one more prediction a layer.

        Each layer runs again on its own output, attending within true_masks (B, Q, P, h, w).
        Its output, not its input: that is what FastInst's code does.
        """
        grid = true_masks.shape[-2:]
        predictions = []
        for i, layer in enumerate(self.layers):
            state = layer(output.states[i], true_masks)
            predictions.append(self.heads[i + 1](state, grid))
        return predictions


# Fig. 2: the whole network


class FIS(nn.Module):
    """Backbone, pixel decoder and association transformer decoder."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        mean = torch.tensor([123.675, 116.28, 103.53])  # ImageNet's
        std = torch.tensor([58.395, 57.12, 57.375])
        self.register_buffer("mean", mean.view(3, 1, 1), persistent=False)
        self.register_buffer("std", std.view(3, 1, 1), persistent=False)

        backbone = DinoBackbone if config.dinov2 else ResNet50d
        decoder = AnchoredDecoder if config.plus else AssociationDecoder
        self.backbone = backbone(config.width, config.depths)
        self.pixel_decoder = PPMFPN(self.backbone.channels[2:], config.dim)
        self.decoder = decoder(config.layers, len(config.classes), config.parts, config.dim)
        self.direction = None
        if config.parts == 2 and not config.plus:  # Section 3.3.1: E3 to the offset map V
            self.direction = nn.Conv2d(config.dim, 2, 3, padding=1)

        # Not in FastInstShadow, and explained further down.
        self.fine = FineHead(self.backbone.channels, config) if config.plus else None
        self.assistant = Assistant(config) if config.composite else None

    def forward(self, images: Tensor) -> Output:
        """Segment RGB images (B, 3, H, W) in 0..255, of any dtype and size."""
        x = self.normalise(images)
        if self.assistant:
            features, assistants = self.assistant(x, self.backbone)
            alone = self.decode(*assistants) if self.training else None
            return self.decode(*features)._replace(assistant=alone)
        return self.decode(*self.backbone(x))

    def normalise(self, images: Tensor) -> Tensor:
        """Images (B, 3, H, W) with zero mean, padded right and bottom to multiples of 32."""
        x = (images - self.mean) / self.std
        x = x.to(self.decoder.positions.dtype)
        height, width = x.shape[-2:]
        bottom = (height + 31) // 32 * 32 - height
        right = (width + 31) // 32 * 32 - width
        return F.pad(x, (0, right, 0, bottom))

    def decode(self, c1: Tensor, c2: Tensor, c3: Tensor, c4: Tensor, c5: Tensor) -> Output:
        """All that follows the backbone. The paper uses C3, C4 and C5 alone."""
        e3, e4 = self.pixel_decoder(c3, c4, c5)
        output = self.decoder(e3, e4)
        if self.direction and self.training:  # only Eq. 1 reads V
            output = output._replace(direction=self.direction(e3))
        if self.fine:
            output = output._replace(fine=self.fine(output, c1, c2, e3))
        return output

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """The model in one of our checkpoints or in FastInst's, on the CPU, ready to predict."""
        config, weights, _ = read_checkpoint(path)
        model = cls(config)
        missing, unused = transfer(model, config, weights)
        if missing:
            raise ValueError(f"{path} does not fit this network: {missing[0]} is one that differs")
        if unused:
            print(f"{path}: {len(unused)} tensors were not loaded, such as {unused[0]}")
        return model.eval()

    def save(self, path: str | Path, training: dict[str, Any] | None = None) -> None:
        """Write a checkpoint. `training` is what resuming needs, as tensors and plain values."""
        write_checkpoint(path, self.config, self.state_dict(), training)


# Ours, for --variant plus. FastInstShadow ends here: its reader can skip to "Weights".


class Anchors(NamedTuple):
    """Where the masks lie, as x and y in cells."""

    centres: list[Tensor]  # of each layer, (B, Q, P, 2): where a query expects its masks
    votes: Tensor  # (B, P, 2, h, w): the centre of the mask that each cell thinks it is in


class AnchoredDecoder(AssociationDecoder):
    """The paper's decoder, with each mask tied to a place.

    A dot product cannot tell look-alikes apart, so the paper's query also claims a neighbour of
    the same kind, or one far away in a large image. Here each cell votes for the centre of its
    mask, and a query's logit falls with the distance of that vote from the query's own guess.
    """

    UNIT = 8  # cells

    def __init__(self, layers: int, classes: int, parts: int, dim: int) -> None:
        super().__init__(layers, classes, parts, dim)
        self.vote = nn.Sequential(
            nn.Conv2d(dim, 64, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(64, 2 * parts, 1),
        )
        self.anchor: Any = nn.ModuleList(mlp(dim, 4 * parts) for _ in range(layers + 1))
        for branch in (self.vote, *self.anchor):
            start_at_zero(branch[-1])

    @staticmethod
    def select_cells(activation: Tensor) -> Tensor:
        """The Q likeliest cells (B, Q), with no more than a head start for local maxima.

        A large image has over Q maxima in its background. If those came first, as in the paper,
        two people who touch would share one query.
        """
        probability = activation.float().softmax(1)[:, :-1].amax(1)  # (B, h/2, w/2)
        is_peak = probability == F.max_pool2d(probability, 3, stride=1, padding=1)
        score = (probability * (1 + 10 * is_peak)).flatten(1)
        return score.topk(torch.sym_min(QUERIES, score.shape[1])).indices

    def forward(self, e3: Tensor, e4: Tensor) -> Output:
        """Decode E3 (B, D, h, w) and E4 (B, D, h/2, w/2)."""
        activation, cells, state = self.ia_guided_queries(e3, e4)
        home = 2 * cell_centres(e4).flatten(1).T[cells]  # (B, Q, 2) where each query came from
        offsets = self.vote(e3).float().unflatten(1, (self.parts, 2))
        votes = cell_centres(e3) + self.UNIT * offsets

        states = []
        predictions: list[Prediction] = []
        centres = []
        for i, head in enumerate(self.heads):
            if i:
                state = self.layers[i - 1](state, predictions[-1].masks >= 0)
                states.append(state)
            classes, masks = head(state, e3.shape[-2:])
            anchor = self.anchor[i](state.queries[:, :-AUXILIARY_QUERIES])
            shift, log_reach = anchor.float().unflatten(2, (self.parts, 4)).chunk(2, dim=3)
            centre = home[:, :, None] + self.UNIT * shift  # (B, Q, P, 2)
            reach = self.UNIT * log_reach.clamp(-3, 3).exp()
            predictions.append(Prediction(classes, masks - squared_distance(votes, centre, reach)))
            centres.append(centre)
        return Output(activation, cells, states, predictions, anchors=Anchors(centres, votes))


def cell_centres(like: Tensor) -> Tensor:
    """(2, h, w): the x and y of each cell of a map (..., h, w)."""
    rows = torch.arange(like.shape[-2], device=like.device) + 0.5
    cols = torch.arange(like.shape[-1], device=like.device) + 0.5
    return torch.stack(torch.meshgrid(cols, rows, indexing="xy"))


def squared_distance(votes: Tensor, centre: Tensor, reach: Tensor) -> Tensor:
    """From votes (B, P, 2, h, w) to centres (B, Q, P, 2), in units of reach: (B, Q, P, h, w).

    With k = 1 / reach^2, k (v - c)^2 = k v^2 - 2 k c v + k c^2: one product gives all pairs.
    """
    k = reach.pow(-2)
    of_queries = torch.cat([k, -2 * k * centre, k * centre.square()], dim=3)  # (B, Q, P, 6)
    of_cells = torch.cat([votes.square(), votes, torch.ones_like(votes)], dim=2)  # (B, P, 6, h, w)
    with torch.autocast(votes.device.type, enabled=False):  # the terms nearly cancel
        distance = of_queries.transpose(1, 2) @ of_cells.flatten(3)  # (B, P, Q, L)
    return distance.transpose(1, 2).unflatten(3, votes.shape[3:])


class FineMasks(NamedTuple):
    """The makings of masks at stride 2, which are too large to compute for every query."""

    coarse: Tensor  # (B, Q, P, h, w) the last layer's logits
    embeddings: Tensor  # (B, Q, P, 16)
    features: Tensor  # (B, 16, H/2, W/2)

    def of(self, image: int, queries: Tensor) -> Tensor:
        """The logits (n, P, H/2, W/2) of n queries of one image."""
        features = self.features[image]
        coarse = self.coarse[image, queries].clamp(min=-30)  # far cells must not pull edges in
        detail = self.embeddings[image, queries] @ features.flatten(1)
        return resize(coarse, features) + detail.unflatten(2, features.shape[1:])


class FineHead(nn.Module):
    """Many shadows are thinner than a cell, so the last masks gain detail from C1 and C2."""

    def __init__(self, channels: Sequence[int], config: Config) -> None:
        super().__init__()
        self.from_c2 = nn.Sequential(nn.Conv2d(channels[1], 32, 1), nn.GroupNorm(4, 32))
        self.from_e3 = nn.Conv2d(config.dim, 32, 1)
        self.stride4 = nn.Sequential(
            nn.Conv2d(32, 32, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(32, 32, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(32, 16, 1),
        )
        self.from_c1 = nn.Conv2d(channels[0], 16, 1)
        self.stride2 = nn.Sequential(
            nn.ReLU(inplace=True),
            nn.Conv2d(16, 16, 3, padding=1),
            nn.ReLU(inplace=True),
        )
        self.embed = mlp(config.dim, 16 * config.parts)
        start_at_zero(self.embed[-1])

    def forward(self, output: Output, c1: Tensor, c2: Tensor, e3: Tensor) -> FineMasks:
        """Refine the output's last masks with C1, C2 and E3, at strides 2, 4 and 8."""
        x = self.stride4(self.from_c2(c2) + resize(self.from_e3(e3), c2))
        x = self.stride2(self.from_c1(c1) + resize(x, c1))
        queries = output.states[-1].queries[:, :-AUXILIARY_QUERIES]
        embeddings = self.embed(queries).unflatten(2, (-1, 16))
        return FineMasks(output.predictions[-1].masks, embeddings.to(x.dtype), x)


class DinoBackbone(ResNet50d):
    """The paper's backbone up to C3, and DINOv2 for C4 and C5.

    A hundred photos cannot teach what objects are, and DINOv2 already knows.
    """

    NAME = "vit_small_patch14_reg4_dinov2.lvd142m"
    BLOCKS = (5, 8, 11)  # the ones whose outputs make C4

    def __init__(self, width: int, depths: Sequence[int]) -> None:
        import timm  # here, because it takes seconds to import

        super().__init__(width, (*depths[:2], 1, 1))
        del self.layer3, self.layer4
        vit: Any = timm.create_model(self.NAME)
        self.vit = vit
        self.channels[3:] = [len(self.BLOCKS) * vit.embed_dim, vit.embed_dim]

    def forward(self, images: Tensor) -> list[Tensor]:
        """Normalised images (B, 3, H, W) to C1 ... C5, where Ci has stride 2^i."""
        c1 = self.stem(images)
        c2 = self.layer1(self.pool(c1))
        c3 = self.layer2(c2)
        maps = self.vit_maps(images)
        return [c1, c2, c3, torch.cat(maps, dim=1), F.avg_pool2d(maps[-1], 2)]

    def vit_maps(self, images: Tensor) -> list[Tensor]:
        """The outputs of BLOCKS, each (B, 384, H/16, W/16)."""
        vit = self.vit
        rows = images.shape[2] // 16
        cols = images.shape[3] // 16
        images = F.interpolate(images, (14 * rows, 14 * cols), mode="bilinear")  # its patch is 14
        patches = vit.patch_embed.proj(images)
        table = vit.pos_embed.mT.unflatten(2, vit.patch_embed.grid_size)
        patches = patches + resize(table, patches).to(patches.dtype)
        prefix = torch.cat([vit.cls_token, vit.reg_token], dim=1).to(patches.dtype)
        tokens = torch.cat([prefix.expand(images.shape[0], -1, -1), flatten(patches)], dim=1)

        maps = []
        for i in range(self.BLOCKS[-1] + 1):
            tokens = vit.blocks[i](tokens)
            if i in self.BLOCKS:
                x = F.layer_norm(tokens[:, prefix.shape[1] :], [vit.embed_dim])
                maps.append(x.unflatten(1, (rows, cols)).permute(0, 3, 1, 2))
        return maps


# MISS, Section 2: the composite backbone, for --composite


class Assistant(nn.Module):
    """CBNet (Liang et al., 2022), which MISS's network is built on: a second copy of the backbone.

    It runs first. Each stage of the lead backbone then also receives the assistant's outputs of
    that stage and of all later ones.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.backbone = ResNet50d(config.width, config.depths)
        channels = self.backbone.channels
        self.links: Any = nn.ModuleList(
            nn.ModuleList(nn.Conv2d(later, channels[i], 1) for later in channels[i + 1 :])
            for i in range(4)
        )
        start_at_zero(self.links)

    def forward(self, images: Tensor, lead: ResNet50d) -> tuple[list[Tensor], list[Tensor]]:
        """Normalised images (B, 3, H, W) to C1 ... C5 of the lead, and of the assistant."""
        assistants = self.backbone(images)
        features = [lead.stem(images)]
        x = lead.pool(features[0])
        for i, layer in enumerate([lead.layer1, lead.layer2, lead.layer3, lead.layer4]):
            for link, later in zip(self.links[i], assistants[i + 1 :]):
                x = x + F.interpolate(link(later), x.shape[-2:], mode="nearest")
            x = layer(x)
            features.append(x)
        return features, assistants


# Weights

FORMAT = 2  # of checkpoints. Format 1 lacks the config's fields from `dim` on.
Weights = dict[str, Tensor]


def transfer(model: FIS, source: Config, weights: Weights) -> tuple[list[str], list[str]]:
    """Load what fits from a model of any task or variant, as the paper does from FastInst.

    Returns the model's names that were left as they were, and the source's that were not used.
    """
    taken = {}
    missing = []
    used = set()
    for name, tensor in model.state_dict().items():
        origin = name
        if source.parts == 1:  # its one block a layer fills both of ours
            origin = re.sub(r"(decoder.*\.(blocks|project))\.1\.", r"\1.0.", origin)
        if not source.composite:
            origin = origin.replace("assistant.backbone", "backbone")
        fits = origin in weights and weights[origin].shape == tensor.shape
        if source.classes != model.config.classes and re.search(r"classify\.4|activate\.2", name):
            fits = False
        if fits:
            taken[name] = weights[origin]
            used.add(origin)
        elif not name.endswith("num_batches_tracked"):
            missing.append(name)
    model.load_state_dict(taken, strict=False)
    return missing, [name for name in weights if name not in used]


def write_checkpoint(
    path: str | Path, config: Config, weights: Weights, training: dict[str, Any] | None
) -> None:
    """Replace `path` atomically."""
    content = {"format": FORMAT, "config": asdict(config), "weights": weights, "training": training}
    partial = Path(f"{path}.partial")
    try:
        with partial.open("wb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save wraps a failed write
        cause = error.__context__ or error
        raise OSError(f"cannot write {path}, which is left as it was: {cause}") from error
    finally:
        partial.unlink(missing_ok=True)


def read_checkpoint(path: str | Path) -> tuple[Config, Weights, dict[str, Any] | None]:
    """The config, the weights under our names, and the training state if there is one."""
    with open(path, "rb") as file:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # the kind depends on where the file stops making sense
            cause = "is cut short, or is not a checkpoint of tensors and plain values"
            raise ValueError(f"{path} {cause}") from error

    training = None
    match content:
        case {"format": int(version)} if version > FORMAT:
            raise ValueError(f"{path} has format {version}; this version reads up to {FORMAT}")
        case {"format": int(), "config": dict(fields), "weights": dict(weights)}:
            unknown = sorted(fields.keys() - asdict(Config()).keys())
            if unknown:
                raise ValueError(f"{path} has settings that this version does not know: {unknown}")
            config = Config(**fields)
            training = content.get("training")
        case {"model": {"sem_seg_head.predictor.meta_pos_embed": _} as published}:
            config, weights = from_fastinst(published)
        case _:
            raise ValueError(f"{path} is neither a FastInstShadow checkpoint nor a FastInst one")

    for name, tensor in weights.items():
        if not tensor.sum().isfinite():
            raise ValueError(f"{path} is damaged: {name} holds NaN or infinity")
    return config, weights, training


FASTINST_NAMES: dict[str, Any] = {  # patterns for re.sub, applied in order
    r"^sem_seg_head\.predictor": "decoder",
    r"^sem_seg_head\.": "",
    r"conv2_offset": "conv2.offset",
    r"\.adapter_(\d)": r".laterals.\1",
    r"\.layer_(\d)": r".outputs.\1",
    r"(laterals|outputs)\.(\d)\.weight": r"\1.\2.0.weight",
    r"(laterals|outputs)\.(\d)\.norm": r"\1.\2.1",
    r"(laterals|outputs)\.(\d)": lambda m: f"{m[1]}.{int(m[2]) - 1}",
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
    r"class_embed_layers\.(\d+)": r"heads.\1.classify",
    r"mask_embed_layers\.(\d+)": r"heads.\1.embed",
    r"(classify|embed)\.layers\.(\d)": lambda m: f"{m[1]}.{2 * int(m[2])}",
    r"mask_features_layers\.(\d+)": r"heads.\1.project.0",
}


def from_fastinst(published: Weights) -> tuple[Config, Weights]:
    """Rename FastInst's tensors. Its files name no classes: 80 are COCO's, others are numbered."""
    weights = {}
    for name, tensor in published.items():
        for pattern, replacement in FASTINST_NAMES.items():
            name = re.sub(pattern, replacement, name)
        if "in_proj_" in name:  # q, k and v in one matrix
            for letter, chunk in zip("qkv", tensor.chunk(3)):
                weights[name.replace("in_proj_", f"{letter}.")] = chunk
        elif "criterion" not in name:
            weights[name] = tensor

    classes = len(weights["decoder.activate.2.bias"]) - 1
    names = {i: str(i) for i in range(classes)}
    if classes == 80:
        from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights

        coco = MaskRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
        names = {i: name for i, name in enumerate(coco) if i and name != "N/A"}
    config = Config(
        layers=sum(name.endswith("query_ffn.norm.bias") for name in weights),
        task="instances",
        classes=tuple(names.values()),
        category_ids=tuple(names),
        size=640,
        max_size=853,
    )
    return config, weights
