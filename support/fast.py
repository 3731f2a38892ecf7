"""The network made fast from outside, so that fis.py can stay as the paper describes it."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fis import FIS
from support.cpu_kernels import CpuKernels, fuse_bottlenecks
from support.machine import current

USES = 3  # an input shape is compiled or captured at its third use,
MAX_SHAPES = 8  # and only so many shapes are

Forward = Callable[[Tensor], tuple[Tensor, ...]]


def gathered_bag(index: Tensor, table: Tensor, per_sample_weights: Tensor, **unused: Any) -> Tensor:
    """F.embedding_bag as a gather, which compilers fuse and ONNX has."""
    return (table[index] * per_sample_weights[..., None]).sum(1)


class TraceableKernels(TorchFunctionMode):
    """Swaps the one operator that neither compiles nor exports well."""

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if function is F.embedding_bag:
            function = gathered_bag
        return function(*args, **kwargs or {})


def kernels(device: torch.device, compiled: bool = False) -> AbstractContextManager:
    """The context in which to run the network."""
    if device.type == "cpu" and not compiled:
        return CpuKernels()
    # Not cuDNN's attention, which plans anew for every shape.
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(backends)


@contextmanager
def mixed_precision(device: torch.device, dtype: torch.dtype, compiled: bool) -> Iterator[None]:
    """The context of a forward pass in training."""
    autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
    # Splitting the graph at DistributedDataParallel's buckets fails once shapes change.
    whole_graph = torch._dynamo.config.patch(optimize_ddp=False) if compiled else nullcontext()
    with autocast, kernels(device, compiled), whole_graph:
        yield


def frozen_copy(model: FIS) -> FIS:
    """A copy for prediction, with each batch norm merged into the convolution before it."""
    model = copy.deepcopy(model).eval()
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Conv2d) and module.bias is None:
            conv = module
        elif isinstance(module, nn.BatchNorm2d):
            fused = nn.utils.fuse_conv_bn_eval(conv, module)
            conv.weight = fused.weight
            conv.bias = fused.bias
            model.set_submodule(name, nn.Identity())
    return model.requires_grad_(False)


def last_outputs(model: FIS, images: Tensor) -> tuple[Tensor, ...]:
    """What prediction needs: the last classes and masks, then the makings of any fine masks."""
    output = model(images)
    fine = (output.fine.embeddings, output.fine.features) if output.fine else ()
    return *output.predictions[-1], *fine


def capture(forward: Forward, example: Tensor) -> Forward:
    """Record a CUDA graph: at batch 1 the GPU otherwise waits for Python."""
    images = example.clone()
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        forward(images)  # compilation and cuDNN's set-up must come before the recording
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        outputs = forward(images)

    def replay(batch: Tensor) -> tuple[Tensor, ...]:
        images.copy_(batch)
        graph.replay()
        return tuple(output.clone() for output in outputs)

    return replay


class Network:
    """A frozen model that maps images (B, 3, H, W) to their `last_outputs`."""

    def __init__(self, model: FIS, device: torch.device, dtype: torch.dtype, compile: bool) -> None:
        self.config = model.config
        self.compile = compile
        self.model = frozen_copy(model).to(device)
        for parameter in self.model.parameters():  # the buffers, which normalise, stay float32
            layout = torch.channels_last if parameter.ndim == 4 else torch.preserve_format
            parameter.data = parameter.data.to(dtype, memory_format=layout)
        if device.type == "cpu" and dtype != torch.float16:
            fuse_bottlenecks(self.model)
        self.uses: Counter[torch.Size] = Counter()
        self.fast: dict[torch.Size, Forward] = {}

    def eager(self, images: Tensor) -> tuple[Tensor, ...]:
        with kernels(images.device):
            return last_outputs(self.model, images)

    def traceable(self, images: Tensor) -> tuple[Tensor, ...]:
        with TraceableKernels(), kernels(images.device, compiled=True):
            return last_outputs(self.model, images)

    def compiled(self, device: torch.device) -> Forward:
        """A forward pass that compiles at its first call, for that shape alone."""
        if device.type != "cpu":
            return torch.compile(self.traceable, dynamic=False)
        from torch._inductor import config  # here, because it takes a second to import

        # Frozen weights are laid out for oneDNN once, and ReLUs and sums join their convolutions.
        return config.patch(freezing=True)(torch.compile(self.eager, dynamic=False))

    def __call__(self, images: Tensor) -> tuple[Tensor, ...]:
        images = images.contiguous(memory_format=torch.channels_last)
        self.uses[images.shape] += 1
        with current(images.device):
            if self.uses[images.shape] == USES and len(self.fast) < MAX_SHAPES:
                forward = self.compiled(images.device) if self.compile else self.eager
                self.fast[images.shape] = capture(forward, images) if images.is_cuda else forward
            return self.fast.get(images.shape, self.eager)(images)
