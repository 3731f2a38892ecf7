import os
from pathlib import Path

import pytest
from helpers import TINY_NETWORK

import fis
import train
from support import scenes as scene_files
from support.machine import keep_freed_memory

keep_freed_memory()


@pytest.fixture(scope="session", autouse=True)
def tiny_variants():
    """Every variant that training builds in this process is a tiny one."""
    with pytest.MonkeyPatch.context() as patch:
        for name, fields in fis.VARIANTS.items():
            patch.setitem(fis.VARIANTS, name, fields | TINY_NETWORK)
        yield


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
    scene_files.write_shadows(folder, 4, 1, size=128)
    (folder / "SOBA/val-00001.jpg").unlink()
    return folder / "annotations/SOBA_train_relation_v2.json", folder / "SOBA"


def overfit(scenes, folder, **options):
    file, images = scenes
    recipe = {"backbone": "none", "size": 128, "batch": 4, "clip": 1, "paste": "none"}
    data = {"train": file, "val": file, "images": images, "eval_every": 1000}
    return train.train(folder, device="cpu", **data, **recipe, **options)


@pytest.fixture(scope="session")
def run(scenes, tmp_path_factory):
    """The folder of a d1 run that has overfitted those scenes, from random weights."""
    folder = tmp_path_factory.mktemp("run")
    return overfit(scenes, folder, variant="d1", epochs=200, lr=2e-3, muon=True, points=512)


@pytest.fixture(scope="session")
def plus_run(scenes, tmp_path_factory):
    """The same for `plus`."""
    return overfit(scenes, tmp_path_factory.mktemp("plus"), epochs=120, lr=2e-3, window=0)
