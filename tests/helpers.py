from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
TINY_NETWORK = {"dim": 64, "width": 8, "depths": (1, 1, 1, 1)}


def block(x0, y0, x1, y1, size=(40, 60)):
    mask = np.zeros(size, bool)
    mask[y0:y1, x0:x1] = True
    return mask


def random_block(rng, size=(40, 60)):
    x, y = rng.integers(size[1] - 4), rng.integers(size[0] - 4)
    return block(x, y, x + rng.integers(3, size[1] // 2), y + rng.integers(3, size[0] // 2), size)


def iou(a, b):
    a, b = np.asarray(a), np.asarray(b)
    return (a & b).sum((-2, -1)) / (a | b).sum((-2, -1))


def call(command, *arguments):
    """Run a command's main() on any mix of paths, numbers and strings of options."""
    return command.main(
        [word for a in arguments for word in (a.split() if isinstance(a, str) else [str(a)])]
    )
