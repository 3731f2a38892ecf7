"""train.py with one part of `plus` switched off, for `ablate plus`: knock_out PART [options].

The network has no switches for these. A part is held at the weights with which it does nothing,
so the checkpoint is an ordinary one.
"""

import sys

import torch
from torch import Tensor

import losses
import train
from fis import FIS
from support import options
from support.settings import Settings


def main() -> None:
    part, *arguments = sys.argv[1:]
    freeze = train.freeze
    quality_loss = losses.quality_loss

    def freeze_part(model: FIS, settings: Settings) -> None:
        freeze(model, settings)
        decoder = model.get_submodule("decoder")
        if part in ("votes", "anchors"):  # each cell votes for itself
            decoder.get_submodule("vote").requires_grad_(False)
        if part == "anchors":  # the longest reach, which is longer than an image
            for mlp in decoder.get_submodule("anchor").requires_grad_(False).children():
                mlp.get_parameter("4.bias").view(-1, 4)[:, 2:] = 3
        if part == "fine":
            model.get_submodule("fine").requires_grad_(False)

    def best_query_alone(logits: Tensor, quality: Tensor, labels: Tensor) -> Tensor:
        """The paper's target: 1 for one query an object, and 0 for the others."""
        is_best = (quality == quality.amax(1, keepdim=True)) & (quality > 0)
        return quality_loss(logits, is_best.to(torch.float32), labels)

    train.freeze = freeze_part
    if part == "queries":
        losses.QUERIES_AN_OBJECT = 1
    if part == "quality":
        losses.quality_loss = best_query_alone
    train.main(arguments)


if __name__ == "__main__":
    options.run(main)
