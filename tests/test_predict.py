import json
import os
import shutil
import signal
import subprocess
import sys

import cv2
import numpy as np
import pytest
from helpers import ROOT, call, iou
from PIL import Image
from pycocotools import mask as coco

import evaluate
import export
import predict
from fis import FIS
from inference import Predictor
from support.images import read_image
from support.interrupts import Interrupted
from support.labels import read_annotations
from tools import look


def decoded(record):
    return np.array(
        [[coco.decode(mask) > 0 for mask in instance.masks] for instance in record.instances]
    )


def test_predictions_are_right_and_can_be_trained_on(plus_run, scenes, tmp_path):
    assert call(predict, scenes[1], "--weights", plus_run / "last.pt", "--out", tmp_path) == 0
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
            read_image(tmp_path / f"overlays/{record.path.name}.jpg")
            - read_image(record.path).astype(int)
        )
        assert changed[first[1]].mean() > 15
    assert all(
        0.5 <= a["score"] <= 1
        for a in json.loads((tmp_path / "predictions.json").read_text())["annotations"]
    )


def test_a_messy_folder(run, scenes, tmp_path, capsys):
    source, names = scenes[1] / "train-00001.jpg", ["a.jpg", "a.png", "sub/a.jpg", "é.JPEG"]
    (tmp_path / "sub").mkdir()
    for name in names:
        shutil.copy(source, tmp_path / name)
    (tmp_path / "0-cut.jpg").write_bytes(source.read_bytes()[:1500])
    (
        (tmp_path / "empty.png").touch(),
        (tmp_path / "empty.mp4").touch(),
        (tmp_path / "notes.txt").touch(),
    )
    for _ in range(2):  # the second time, earlier output lies among the photos
        assert call(predict, tmp_path, "--weights", run / "last.pt", "--out", tmp_path / "out") == 1
        printed, errors = capsys.readouterr()
        assert "1 .txt" in printed
        assert (
            all(name in errors for name in ("0-cut.jpg", "empty.png", "empty.mp4"))
            and "notes" not in errors
        )
        dataset = read_annotations(tmp_path / "out/predictions.json", tmp_path, pairs=True)
        assert [record.path for record in dataset.records] == [tmp_path / name for name in names]
        assert all(
            record.instances == dataset.records[0].instances != [] for record in dataset.records
        )
        assert all((tmp_path / f"out/overlays/{name}.jpg").exists() for name in names)


def test_a_video(run, scenes, tmp_path):
    writer = cv2.VideoWriter(
        str(tmp_path / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 12, (128, 128)
    )
    truth = read_annotations(*scenes, pairs=True).records
    for record in truth:
        writer.write(cv2.imread(str(record.path)))
    writer.release()
    assert (
        call(
            predict,
            tmp_path / "clip.avi",
            "--weights",
            run / "last.pt",
            "--out",
            tmp_path,
            "--frame-masks",
        )
        == 0
    )
    video = cv2.VideoCapture(str(tmp_path / "overlays/clip.avi.mp4"))
    assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)) == (4, 12)
    assert (tmp_path / "masks/clip.avi/000003/001-shadow.png").exists()
    for record, source in zip(
        read_annotations(tmp_path / "predictions.json", pairs=True).records, truth, strict=True
    ):
        assert iou(decoded(record).any((0, 1)), decoded(source).any((0, 1))) > 0.6
        a, b = (read_image(r.path, r.frame) for r in (record, source))
        assert np.abs(a - b.astype(int)).mean() < 5


def test_a_mistake_is_one_line_without_a_traceback(scenes):
    done = subprocess.run(
        [sys.executable, ROOT / "predict.py", scenes[1], "--weights", scenes[0]],
        capture_output=True,
        text=True,
    )
    assert (
        done.returncode == 1
        and done.stderr.count("\n") == 1
        and "is not a checkpoint" in done.stderr
    )


def test_look_shows_each_layer(run, scenes):
    figure = look.look(FIS.load(run / "last.pt"), read_image(scenes[1] / "train-00001.jpg"))
    titles = [axes.get_title().split(" (")[0] for axes in figure.axes]
    assert titles[1:] == [
        f"layer {i}: {half}" for i in (0, 1) for half in ("objects", "shadows")
    ] + ["direction field"]
    assert (
        len(figure.axes[0].collections[0].get_offsets()) == 64
    )  # every cell of this small image is a query


@pytest.mark.parametrize("option", ["--device nowhere", "--device cuda:99"])
def test_a_device_that_is_not_there(run, scenes, tmp_path, option):
    with pytest.raises(ValueError, match="cannot use device"):
        call(predict, scenes[1], "--weights", run / "last.pt", "--out", tmp_path, option)


@pytest.fixture
def photos(scenes, tmp_path, monkeypatch):
    """A working folder with two photos."""
    monkeypatch.chdir(tmp_path)
    for name in ("a.jpg", "b.jpg"):
        shutil.copy(scenes[1] / "train-00001.jpg", name)
    return tmp_path


def results(folder="out"):
    with open(f"{folder}/predictions.json") as file:
        return json.load(file)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("fixture", ["run", "plus_run"])
def test_all_three_interfaces_give_the_same_detections(fixture, request, scenes, tmp_path):
    weights = request.getfixturevalue(fixture) / "last.pt"
    call(predict, scenes[1], "--weights", weights, "--out", tmp_path, "--threshold 0")
    wanted = Predictor(weights, threshold=0)(scenes[1] / "train-00001.jpg").to_coco()
    assert [a | {"id": 0} for a in results(tmp_path)["annotations"] if a["image_id"] == 1] == [
        a | {"id": 0} for a in wanted
    ]
    direct = evaluate.evaluate(str(scenes[0]), str(weights))
    for source in (tmp_path, tmp_path / "predictions.json"):
        assert evaluate.evaluate(scenes[0], results=source)["soap_segm"] == pytest.approx(
            direct["soap_segm"]
        )
    assert direct["soap_segm"] > 30


@pytest.mark.parametrize(
    "name", ["predictions.json", "masks/a.jpg/001-object.png", "overlays/b.jpg.jpg"]
)
def test_corrected_output_is_never_replaced_unasked(plus_run, photos, name):
    command = predict, "a.jpg b.jpg --out out --weights", plus_run / "last.pt"
    call(*command)
    (photos / "out/masks/a.jpg/001-object-fixed.png").write_text("mine")
    call(*command)
    (photos / "out" / name).write_text("corrected")
    before = snapshot(photos)
    with pytest.raises(
        ValueError, match=f"{name} exists, and is not unchanged output.*--overwrite"
    ):
        call(*command)
    assert snapshot(photos) == before
    call(*command, "--overwrite --threshold 1")
    assert (
        os.listdir("out/masks/a.jpg") == ["001-object-fixed.png"] and not results()["annotations"]
    )


def test_no_command_replaces_an_input_or_a_strangers_file(run, scenes, photos):
    shutil.copy(scenes[0], "labels.json"), shutil.copy(run / "best.pt", "other.pt")
    before, weights = snapshot(photos), ("--weights", run / "last.pt")
    for command, message in (
        ((evaluate, "--annotations labels.json --json labels.json --overwrite"), "is an input"),
        ((evaluate, "--annotations", scenes[0], "--json labels.json"), "not unchanged output"),
        ((look, "a.jpg --out a.jpg"), "is an input"),
        ((export, "--out other.pt"), "not unchanged output"),
    ):
        with pytest.raises(ValueError, match=message):
            call(*command, *weights)
    assert snapshot(photos) == before


def test_earlier_output_is_not_read_again(run, photos):
    shutil.copytree(run, "runs/d1")
    call(look, "a.jpg --weights runs/d1/last.pt")
    for number in (1, 2):
        call(predict, ". --weights runs/d1/last.pt")
        assert [image["file_name"] for image in results(f"predictions/{number}")["images"]] == [
            "a.jpg",
            "b.jpg",
        ]


def test_a_long_name_and_a_long_strip(run, photos):
    shutil.copy("a.jpg", "x" * 248 + ".jpg")
    Image.new("RGB", (70_000, 8)).save("strip.png")
    assert call(predict, ". --out out --weights", run / "last.pt") == 0
    assert len(results()["images"]) == len(os.listdir("out/overlays")) == 4


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_valid_results_marked_as_partial(run, photos, monkeypatch, number):
    record = predict.Job.record
    monkeypatch.setattr(predict.Job, "record", lambda *a: (signal.raise_signal(number), record(*a)))
    with pytest.raises(Interrupted, match="1 images are in out, marked as partial"):
        call(predict, ". --out out --weights", run / "last.pt")
    assert results()["info"]["partial"] and results()["annotations"]
    assert len(read_annotations("out/predictions.json", pairs=True).records) == 1


def noise_video(frames):
    writer = cv2.VideoWriter("clip.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, (128, 128))
    for rgb in np.random.default_rng(0).integers(256, size=(frames, 128, 128, 3), dtype=np.uint8):
        writer.write(rgb)
    writer.release()


def test_every_third_frame(run, photos):
    noise_video(8)
    call(predict, "clip.avi --every 3 --out out --weights", run / "last.pt")
    assert [(image["frame"], image["time"]) for image in results()["images"]] == [
        (0, 0),
        (3, 0.3),
        (6, 0.6),
    ]
    assert "partial" not in results()["info"]


def test_a_full_disk_during_a_video_is_an_error(run, photos):
    resource = pytest.importorskip("resource")
    noise_video(20)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match="is the disk full"):
            call(predict, "clip.avi --threshold 1 --out out --weights", run / "last.pt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not os.listdir("out/overlays") and results()["info"]["partial"]


def test_look_draws_labels_with_arrows(scenes, tmp_path):
    call(look, "--labels", scenes[0], "--out", tmp_path)
    record = read_annotations(scenes[0], pairs=True).records[0]
    changed = np.abs(
        read_image(tmp_path / "0001-train-00001.jpg") - read_image(record.path).astype(int)
    )
    assert (
        changed[decoded(record).any((0, 1))].mean() > 15 and len(list(tmp_path.glob("*.jpg"))) == 4
    )
