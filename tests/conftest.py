import os
from pathlib import Path

import pytest

import cli
import synthetic
import train

cli.keep_freed_memory()


@pytest.fixture(scope="session")
def reference():
    """The folder of reference numbers and real images, which does not ship with the project."""
    if "FIS_REFERENCE_DATA" not in os.environ:
        pytest.skip("FIS_REFERENCE_DATA is not set")
    return Path(os.environ["FIS_REFERENCE_DATA"]).resolve()


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """The annotation file and the image folder of four small shadow scenes."""
    folder = tmp_path_factory.mktemp("scenes")
    synthetic.write_shadows(folder, 4, 1, size=128)
    return folder / "annotations/SOBA_train_relation_v2.json", folder / "SOBA"


@pytest.fixture(scope="session")
def run(scenes, tmp_path_factory):
    """The folder of a run that has overfitted those scenes, from random weights."""
    folder, (file, images) = tmp_path_factory.mktemp("run"), scenes
    recipe = "--backbone none --size 128 --epochs 200 --eval-every 200 --lr 6e-4 --clip 1 --points 512 --paste none"
    train.main([*recipe.split(), *map(str, ["--train", file, "--val", file, "--images", images, "--out", folder])])
    return folder
