"""MISS, Section 3.5: inference on the region of interest, with what the court says about the detections."""

from dataclasses import replace

import cv2
import numpy as np
import torch

from court import Court, detect_court
from inference import OUTSIDE, Found, Predictor
from miss import Role, named_role

SPECK = 0.1  # a piece of a mask this much smaller than its largest is stray
DOUBT, REACH = 0.4, 0.03  # off the floor a score loses up to this share, over this share of the frame's longer side
CUT = 0.3  # what is left of the score of someone who stands below the crop


def without_specks(found: Found) -> Found:
    """A stray cell hardly changes a mask, but it ruins the box and the position of the feet."""
    stray = np.zeros(found.logits.shape, bool)
    for own, mask in zip(stray[:, 0], (found.logits[:, 0] > 0).byte().cpu().numpy()):
        _, pieces, statistics, _ = cv2.connectedComponentsWithStats(mask)
        areas = statistics[1:, cv2.CC_STAT_AREA]
        own[:] = np.r_[False, areas < SPECK * areas.max(initial=0)][pieces]
    return replace(found, logits=found.logits.masked_fill(torch.from_numpy(stray).to(found.logits.device), OUTSIDE))


def weigh_by_floor(found: Found, court: Court, classes: tuple[str, ...]) -> Found:
    """People off the floor are mostly spectators. The loss is partial, as the outline can be wrong. Balls may fly."""
    weights = []
    for (x0, _, x1, y1), label in zip(found.boxes[:, 0].tolist(), found.labels.tolist()):
        beyond = max(-cv2.pointPolygonTest(court.polygon, ((x0 + x1) / 2, y1), True), 0)
        doubt = DOUBT * (1 - np.exp(-beyond / (REACH * max(found.size))))
        cut = found.crop[3] <= y1 < found.size[0]  # by the crop's near edge, so the feet are farther out still
        weights.append(1 if named_role(classes[label]) == Role.BALL else CUT if cut else 1 - doubt)
    return replace(found, mask_scores=found.mask_scores * found.mask_scores.new_tensor(weights)[:, None])


def detect(predictor: Predictor, rgb: np.ndarray, crop: bool = True) -> Found:
    """What the commands run. A model that was not trained on a court's region sees the image as it is."""
    if not (crop and predictor.config.crop):
        return predictor(rgb)
    court = detect_court(rgb)
    found = without_specks(predictor(rgb, court.crop))
    return weigh_by_floor(found, court, predictor.config.classes).best(predictor.threshold, predictor.limit)
