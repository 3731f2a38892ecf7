"""Each library file works alone, the ports in the docs run, and the package installs."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

USES = {
    "fis": "assert fis.FIS(fis.Config()).eval()(fis.torch.zeros(1, 3, 32, 32)).predictions[1].masks.shape[2] == 2",
    "losses": "assert losses.dice_loss(losses.torch.zeros(1, 2), losses.torch.ones(1, 2)) == 0.25",
    "data": "assert data.draw_mask(data.encode(np.eye(2)), (4, 4)).sum() == 8",
    "court": "assert court.detect_court(np.zeros((90, 160, 3), np.uint8)).crop == (0, 0, 160, 90)",
    "miss": "assert miss.role_of((5, 5), np.array([(0, 0), (9, 0), (9, 9), (0, 9)])) == miss.Role.PLAYER",
    "metrics": "r = metrics.Results(); r.add(1, [{'size': [2, 2], 'counts': '04'}] * 2)\n"
    "assert metrics.score(r, r)['soap_segm'] == 100",
    "inference": "assert inference.mask_quality(inference.torch.full((1, 1, 2, 2), 30.0)) == 1",
    "synthetic": "assert synthetic.shadow_scene(np.random.default_rng(0), 64)[1].any()",
}


@pytest.mark.parametrize("name", USES)
def test_a_library_file_works_alone(name, tmp_path):
    shutil.copy(ROOT / f"{name}.py", tmp_path)
    subprocess.run([sys.executable, "-E", "-c", f"import {name}, numpy as np\n{USES[name]}"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("index", range(3), ids=["decoder", "soap", "mask r-cnn"])
def test_the_ports_in_the_docs(index):
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/porting.md").read_text(encoding="utf-8"), re.DOTALL)[index]
    exec(code, names := {})
    if index == 1:
        assert names["figures"]["soap50_segm"] == 100 > names["figures"]["soap_segm"]
    else:
        assert names["loss"].isfinite() and next(names["model"].parameters()).grad.any()


def test_the_installed_package(run, scenes, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for path in ROOT.iterdir():
        if path.is_file():
            shutil.copy(path, source)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", site, source], check=True)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "fastinstshadow"}
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "check": True}
    subprocess.run([sys.executable, "-c", "from fastinstshadow.fis import FIS"], **options)
    subprocess.run([site / "bin/fis", "predict", scenes[1], "--weights", run / "last.pt"], **options)
    assert (tmp_path / "predictions/1/predictions.json").exists()
