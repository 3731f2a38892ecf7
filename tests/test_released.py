"""What was stored or written with an earlier release still works. Its code comes from git."""

import io
import re
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import torch
from helpers import ROOT, iou

import train
from fis import FIS, read_checkpoint
from inference import Predictor
from support.labels import read_annotations

pytestmark = pytest.mark.slow

# Trains from the given options, keeps the state after all steps but the last, and predicts.
SCRIPT = """
import shutil, sys, torch, data, fis, inference, predict, roi, train, trainer
from pathlib import Path

update = trainer.Trainer.update
def keep_a_copy(self, parts):
    if self.step == self.steps - 1:
        shutil.copytree("run", "unfinished")
    return update(self, parts)
trainer.Trainer.update = keep_a_copy
train.main([*sys.argv[1:], "--out", "run"])
image = next(Path("run/scenes").rglob("val-00001.jpg"))
model = fis.FIS.load("run/last.pt")
predictor = inference.Predictor(model, threshold=0, precision="fp32")
found = roi.detect(predictor, data.read_image(image))
torch.save([str(image), found.scores, found.masks, found.crop], "found.pt")
predict.main([str(image), "--weights", "run/last.pt", "--threshold", "0", "--out", "out"])
"""


def checked_out(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("the history of the repository is not here")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """0.1.0, which wrote format 1."""
    return checked_out("843ccbc", tmp_path_factory.mktemp("release"))


@pytest.mark.parametrize("index", range(3))
def test_its_porting_examples_run_unchanged(release, index):
    page = (release / "docs/porting.md").read_text("utf-8")
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[index], names := {})
    assert names["figures"]["soap50_segm"] == 100 if index == 1 else names["loss"].isfinite()


@pytest.mark.parametrize("task", ["--size 64", "--task court --size 96 --window 64 --repeat 1"])
def test_its_runs_predict_the_same_and_resume(release, tmp_path, task, monkeypatch):
    options = f"{task} --backbone none --scenes 4 --epochs 11 --batch 4 --swa --points 64"
    options += " --precision fp32 --device cpu --eval-every 11 --save-every 0 --lr 1e-6"
    code = f"import sys; sys.path.insert(0, {str(release)!r})\n{SCRIPT}"
    subprocess.run([sys.executable, "-c", code, *options.split()], cwd=tmp_path, check=True)

    image, scores, masks, crop = torch.load(tmp_path / "found.pt")
    monkeypatch.setattr("court.crop_box", lambda *_: crop)  # it is not part of what was stored
    found = Predictor(tmp_path / "run/last.pt", threshold=0, precision="fp32")(tmp_path / image)
    assert len(found) > 0
    np.testing.assert_allclose(found.scores, scores, atol=1e-3)
    for pair in masks[:3]:
        assert np.nan_to_num(iou(found.masks, pair), nan=1).min(1).max() > 0.99
    assert read_annotations(tmp_path / "out/predictions.json", pairs="court" not in task).fates

    start = read_checkpoint(tmp_path / "unfinished/last.pt")[2]
    train.train(tmp_path / "unfinished", resume=True, device="cpu")
    ours, theirs = (
        read_checkpoint(tmp_path / name / "last.pt")[2] for name in ("unfinished", "run")
    )
    assert start["counters"][0] == 10 and ours["counters"] == theirs["counters"]
    moments = [
        [state["exp_avg_sq"].sum() for state in run["optimizer"]["state"].values()]
        for run in (ours, theirs)
    ]
    assert np.median(np.divide(*moments)) == pytest.approx(1, abs=0.1)
    assert ours["log"]["rows"][0]["loss"] == pytest.approx(
        theirs["log"]["rows"][0]["loss"], rel=0.05
    )


def test_a_plus_run_of_0_2_0_predicts_the_same_and_resumes(tmp_path):
    script = """
import shutil, torch, fis, train

update = train.Trainer.update
def keep_a_copy(self, chunks):
    if self.step == 2:
        shutil.copytree("run", "unfinished")
    return update(self, chunks)
train.Trainer.update = keep_a_copy
recipe = dict(variant="plus", backbone="none", size=64, scenes=4, epochs=3)
train.train("run", save_every=0, eval_every=3, device="cpu", **recipe)
images = torch.randint(256, (1, 3, 64, 96))
torch.save([images, *fis.FIS.load("run/last.pt")(images).predictions[-1]], "found.pt")
"""
    subprocess.run([sys.executable, "-c", script], cwd=checked_out("0826048", tmp_path), check=True)
    images, *theirs = torch.load(tmp_path / "found.pt")
    ours = FIS.load(tmp_path / "run/last.pt")(images).predictions[-1]
    for a, b in zip(ours, theirs):  # the queries come in another order
        torch.testing.assert_close(a.sort(1).values, b.sort(1).values, atol=1e-3, rtol=1e-4)
    train.train(tmp_path / "unfinished", resume=True, device="cpu")
    assert read_checkpoint(tmp_path / "unfinished/last.pt")[2]["counters"][0] == 3
