import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
from helpers import ROOT, call, iou
from PIL import Image
from pycocotools import mask as coco

import look
import predict
from data import augment, read_annotations, read_image
from fis import FIS


def decoded(record):
    return np.array([[coco.decode(mask) > 0 for mask in instance.masks] for instance in record.instances])


def test_predictions_are_right_and_can_be_trained_on(run, scenes, tmp_path):
    assert call(predict, scenes[1], "--weights", run / "last.pt", "--out", tmp_path) == 0
    dataset = read_annotations(tmp_path / "predictions.json", pairs=True)
    for record, truth in zip(dataset.records, read_annotations(*scenes, pairs=True).records):
        assert record.path == truth.path and len(record.instances) == len(truth.instances)
        assert all(iou(decoded(record), pair).min(1).max() > 0.5 for pair in decoded(truth))
        first = [
            np.array(Image.open(tmp_path / "masks" / record.path.name / f"001-{half}.png"))
            for half in ("object", "shadow")
        ]
        assert iou(decoded(record), first).min(1).max() == 1
        changed = np.abs(
            read_image(tmp_path / f"overlays/{record.path.name}.jpg") - read_image(record.path).astype(int)
        )
        assert changed[first[1]].mean() > 15
    assert all(0.5 <= a["score"] <= 1 for a in json.loads((tmp_path / "predictions.json").read_text())["annotations"])


def test_a_messy_folder(run, scenes, tmp_path, capsys):
    source, names = scenes[1] / "train-00001.jpg", ["a.jpg", "a.png", "sub/a.jpg", "é.JPEG"]
    (tmp_path / "sub").mkdir()
    for name in names:
        shutil.copy(source, tmp_path / name)
    (tmp_path / "0-cut.jpg").write_bytes(source.read_bytes()[:1500])
    (tmp_path / "empty.png").touch(), (tmp_path / "empty.mp4").touch(), (tmp_path / "notes.txt").touch()
    for _ in range(2):  # the second time, earlier output lies among the photos
        assert call(predict, tmp_path, "--weights", run / "last.pt", "--out", tmp_path / "out") == 1
        errors = capsys.readouterr().err
        assert all(name in errors for name in ("0-cut.jpg", "empty.png", "empty.mp4")) and "notes" not in errors
        dataset = read_annotations(tmp_path / "out/predictions.json", tmp_path, pairs=True)
        assert [record.path for record in dataset.records] == [tmp_path / name for name in names]
        assert all(record.instances == dataset.records[0].instances != [] for record in dataset.records)
        assert all((tmp_path / f"out/overlays/{name}.jpg").exists() for name in names)


def test_a_video(run, scenes, tmp_path):
    writer = cv2.VideoWriter(str(tmp_path / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 12, (128, 128))
    truth = read_annotations(*scenes, pairs=True).records
    for record in truth:
        writer.write(cv2.imread(str(record.path)))
    writer.release()
    assert call(predict, tmp_path / "clip.avi", "--weights", run / "last.pt", "--out", tmp_path, "--frame-masks") == 0
    video = cv2.VideoCapture(str(tmp_path / "overlays/clip.avi.mp4"))
    assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)) == (4, 12)
    assert (tmp_path / "masks/clip.avi/000003/001-shadow.png").exists()
    for record, source in zip(read_annotations(tmp_path / "predictions.json", pairs=True).records, truth, strict=True):
        assert iou(decoded(record).any((0, 1)), decoded(source).any((0, 1))) > 0.6
        a, b = (augment(r, np.random.default_rng(0), 2, 128, 128, paste=False).image for r in (record, source))
        assert np.abs(a - b.astype(int)).mean() < 5


def test_a_mistake_is_one_line_without_a_traceback(scenes):
    done = subprocess.run(
        [sys.executable, ROOT / "predict.py", scenes[1], "--weights", scenes[0]], capture_output=True, text=True
    )
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "is not a checkpoint" in done.stderr


def test_look_shows_each_layer(run, scenes):
    figure = look.look(FIS.load(run / "last.pt"), read_image(scenes[1] / "train-00001.jpg"))
    titles = [axes.get_title().split(" (")[0] for axes in figure.axes]
    assert titles[1:] == [f"layer {i}: {half}" for i in (0, 1) for half in ("objects", "shadows")] + ["direction field"]
    assert len(figure.axes[0].collections[0].get_offsets()) == 64  # every cell of this small image is a query


@pytest.mark.parametrize("option", ["--device nowhere", "--device cuda:99"])
def test_a_device_that_is_not_there(run, scenes, tmp_path, option):
    with pytest.raises(ValueError, match="cannot use device"):
        call(predict, scenes[1], "--weights", run / "last.pt", "--out", tmp_path, option)
