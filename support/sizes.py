"""The one rule by which an image is resized, in training, in prediction and in ONNX."""

from collections.abc import Sequence
from typing import Any, cast

import torch

STRIDE = 8  # pixels a cell


def scaled_size(
    size: Sequence[int], short: float, long: float, region: Sequence[int] = (), unit: int = 1
) -> tuple[int, int]:
    """`size` (H, W) with its short edge at `short`, or less to keep its long edge within `long`.

    With `region`, the size of that part of the image. Sides are rounded to whole units.
    """
    # The sym_ functions are min and max that also work on the sizes of a graph being exported.
    shorter: Any = torch.sym_min(*size)
    longer: Any = torch.sym_max(*size)

    def scaled(length: int) -> int:
        units: Any = torch.sym_min(
            length * short / (shorter * unit), length * long / (longer * unit)
        )
        return cast(int, unit * torch.sym_max(round(units), 1))

    height, width = region or size
    return scaled(height), scaled(width)
