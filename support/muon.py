"""Muon (Jordan et al., 2024): momentum whose matrices are made orthogonal before each step.

torch.optim.Muon takes no convolution kernels and always computes in bf16, which most laptops
emulate slowly. This one takes both, and treats the matrices of one shape as a batch.
"""

from collections import defaultdict

import torch
from torch import Tensor

MOMENTUM = 0.9


def orthogonalise(x: Tensor) -> Tensor:
    """Bring the singular values of matrices (n, rows, cols) near 1, by Newton-Schulz steps."""
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT).mT
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    def __init__(
        self, parameters: list[Tensor], lr: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})
        self.dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        by_shape = defaultdict(list)
        for parameter in group["params"]:
            state = self.state[parameter]
            if not state:
                state["momentum"] = torch.zeros_like(parameter)
            state["momentum"].lerp_(parameter.grad, 1 - MOMENTUM)
            ahead = parameter.grad.lerp(state["momentum"], MOMENTUM)  # Nesterov's
            matrix = ahead.to(self.dtype).flatten(1)
            by_shape[matrix.shape].append((parameter, matrix))

        for shape, members in by_shape.items():
            parameters, matrices = zip(*members)
            size = 0.2 * max(shape) ** 0.5  # makes a step about as large as AdamW's
            for parameter, update in zip(parameters, orthogonalise(torch.stack(matrices))):
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.add_(update.reshape(parameter.shape), alpha=-group["lr"] * size)
