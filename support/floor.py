"""What a court's floor says about detections. These rules are ours, not MISS's."""

import cv2
import numpy as np
import torch
from torch import Tensor

from court import Court
from support.candidates import OUTSIDE

SPECK = 0.1  # a piece of a mask this much smaller than its largest is stray
DOUBT = 0.4  # off the floor a score loses up to this share,
REACH = 0.03  # over this share of the frame's longer side
CUT = 0.3  # what is left of the score of someone who stands below the crop


def largest_pieces(logits: Tensor) -> Tensor:
    """Logits (N, 1, h, w) without stray cells, which would misplace the feet."""
    stray = np.zeros(logits.shape, bool)
    for i, mask in enumerate((logits[:, 0] > 0).byte().cpu().numpy()):
        _, pieces, statistics, _ = cv2.connectedComponentsWithStats(mask)
        areas = statistics[1:, cv2.CC_STAT_AREA]
        is_speck = np.append(False, areas < SPECK * areas.max(initial=0))
        stray[i, 0] = is_speck[pieces]
    return logits.masked_fill(torch.from_numpy(stray).to(logits.device), OUTSIDE)


def trust(feet: tuple[float, float], court: Court, size: tuple[int, int]) -> float:
    """People off the floor are mostly spectators. The loss is partial, as the outline can err."""
    if court.crop[3] <= feet[1] < size[0]:  # cut by the crop's near edge, so farther out still
        return CUT
    beyond = max(-cv2.pointPolygonTest(court.polygon, feet, True), 0)
    return 1 - DOUBT * (1 - np.exp(-beyond / (REACH * max(size))))
