from dataclasses import replace

import cv2
import numpy as np
import pytest
from helpers import call, iou

import export
from fis import FIS, transfer
from inference import Predictor
from support.images import read_image

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("fixture", "task"), [("run", "instances"), ("plus_run", "shadow")])
def test_onnx_runtime_matches_pytorch_at_any_size(fixture, task, request, scenes, tmp_path):
    trained = FIS.load(request.getfixturevalue(fixture) / "last.pt")
    model = FIS(replace(trained.config, task=task))
    assert transfer(model, trained.config, trained.state_dict())[0] == []
    model.save(tmp_path / "model.pt")
    call(export, "--weights", tmp_path / "model.pt", "--out", tmp_path / "model.onnx")
    assert {node.domain for node in onnx.load(tmp_path / "model.onnx").graph.node} == {""}
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert [output.name for output in session.get_outputs()] == [
        "scores",
        "labels",
        "masks",
        "boxes",
    ]
    predict = Predictor(model, device="cpu", precision="fp32")
    for size in [(128, 128), (141, 133), (960, 901), (90, 97)]:
        rgb = cv2.resize(read_image(scenes[1] / "train-00001.jpg"), size)
        found = predict(rgb)
        scores, labels, masks, boxes = session.run(None, {"image": rgb})
        assert len(found) > 0 and labels.tolist() == found.labels.tolist()
        exact = size == (128, 128)  # the two resize a few pixels to another grey level
        np.testing.assert_allclose(scores, found.scores, atol=1e-3 if exact else 0.02, rtol=0)
        assert (iou(masks[:, None], found.masks).min(2).max(1) >= (0.99 if exact else 0.95)).all()
        np.testing.assert_allclose(np.sort(boxes, 0), np.sort(found.boxes, 0), atol=size[0] / 100)
    for size in [(8, 8), (30, 900)]:
        blank = np.zeros((*size, 3), np.uint8)
        assert session.run(None, {"image": blank})[2].shape == predict(blank).masks.shape
