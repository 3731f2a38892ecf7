"""Operators that give what PyTorch's give, and are faster on a CPU at this network's shapes."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fis import Bottleneck, DeformConv

LOGITS_AT_ONCE = 2**21  # of an attention, so that they stay in the cache


def plain_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, **unused: Any
) -> Tensor:
    """scaled_dot_product_attention as two products, for a slice of the queries at a time."""
    rows = max(LOGITS_AT_ONCE // k[..., 0].numel(), 128)
    count = k.shape[2]
    padding = 0, 0, 0, -count % 32  # softmax is slow on rows that do not fill its vectors
    keys = F.pad(k, padding).contiguous().mT
    values = F.pad(v, padding).contiguous()
    pieces = []
    for start in range(0, q.shape[2], rows):
        logits = (q[:, :, start : start + rows] * q.shape[3] ** -0.5) @ keys
        logits[..., count:] = -1e6
        if attn_mask is not None:
            allowed = attn_mask[:, :, start : start + rows].view(torch.uint8).to(logits.dtype)
            logits[..., :count].add_(allowed - 1, alpha=1e6)
        pieces.append(logits.softmax(-1) @ values)
    return torch.cat(pieces, dim=2) if len(pieces) > 1 else pieces[0]


def compiled_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, **unused: Any
) -> Tensor:
    """The same for torch.compile, which makes one kernel of all between the two products."""
    logits = (q * q.shape[3] ** -0.5) @ stored(k).mT
    if attn_mask is not None:  # reading booleans within that kernel makes it 15 times as slow
        logits = logits + stored(1e6 * (attn_mask.to(q.dtype) - 1))
    logits = logits - logits.amax(-1, keepdim=True)
    weights = torch.exp2(logits * math.log2(math.e))  # faster than exp
    return (weights @ stored(v)) / weights.sum(-1, keepdim=True)


def stored(x: Tensor) -> Tensor:
    """Make the compiler write x out in order, where it would compute it anew at each use."""
    x = x.contiguous()
    return x.as_strided(x.shape, x.stride())


def transposed_baddbmm(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """torch.baddbmm with the long side first. The compiler gets the result's order for free."""
    return bias + (right.mT @ left.mT).mT


def linear_as_convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear through oneDNN, whose convolutions outrun the matrix products on AMD processors."""
    column = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    y = F.conv2d(column, weight[..., None, None], bias)
    return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class CpuKernels(TorchFunctionMode):
    """Within it, those take the place of PyTorch's."""

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        compiling = torch.compiler.is_compiling()
        if function is F.scaled_dot_product_attention and args[0].dtype == torch.bfloat16:
            function = compiled_attention if compiling else plain_attention
        elif function is torch.baddbmm and compiling:
            function = transposed_baddbmm
        elif (
            function is F.linear
            and args[0].numel() > 2**18
            and not torch.is_autocast_enabled("cpu")
        ):
            function = linear_as_convolution
        return function(*args, **kwargs or {})


def arguments(conv: nn.Conv2d) -> tuple:
    """A convolution as oneDNN's operators take it."""
    return conv.weight, conv.bias, conv.padding, conv.stride, conv.dilation, conv.groups


def conv_relu(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """conv(x).relu() in one pass over the memory."""
    if isinstance(conv, DeformConv):
        return conv(x).relu_()
    return torch.ops.mkldnn._convolution_pointwise(x, *arguments(conv), "relu", [], "")


class FusedBottleneck(nn.Module):
    """A frozen block whose convolutions also add and rectify. It may overwrite its input."""

    def __init__(self, block: Bottleneck) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor) -> Tensor:
        block = self.block
        if torch.compiler.is_compiling():  # it fuses them itself, and lays out the weights too
            return block(x)
        y = conv_relu(block.conv2, conv_relu(block.conv1, x))
        add_into = torch.ops.mkldnn._convolution_pointwise_.binary
        return add_into(block.downsample(x), y, *arguments(block.conv3), "add", 1, "relu", [], "")


def fuse_bottlenecks(model: nn.Module) -> None:
    """Swap the blocks of a `fast.frozen_copy`, on the processors where that is known to pay."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return
    for name, module in list(model.named_modules()):
        if isinstance(module, Bottleneck):
            model.set_submodule(name, FusedBottleneck(module))
