from dataclasses import replace

import cv2
import numpy as np
import pytest
from helpers import call, iou

import export
from data import read_image
from fis import FIS
from inference import Predictor

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


@pytest.mark.parametrize("task", ["shadow", "instances"])
def test_onnx_runtime_matches_pytorch(run, scenes, tmp_path, task):
    trained = FIS.load(run / "last.pt")
    model = FIS(replace(trained.config, task=task))
    assert model.transfer(trained.config, trained.state_dict())[0] == []
    model.save(tmp_path / "model.pt")
    call(export, "--weights", tmp_path / "model.pt", "--out", tmp_path / "model.onnx", "--threshold 0.1")
    assert {node.domain for node in onnx.load(tmp_path / "model.onnx").graph.node} == {""}
    session, counts = onnxruntime.InferenceSession(tmp_path / "model.onnx"), []
    for size in [(128, 128), (168, 136), (256, 208), (8, 8)]:
        rgb = cv2.resize(read_image(scenes[1] / "train-00001.jpg"), size)
        found = Predictor(model, threshold=0.1, size=min(size), device="cpu", precision="fp32")(rgb)
        scores, labels, masks = session.run(None, {"image": rgb})
        np.testing.assert_allclose(scores, found.scores, atol=1e-3, rtol=0)
        assert labels.tolist() == found.labels.tolist() and masks.shape == found.masks.shape
        assert (np.nan_to_num(iou(masks, found.masks), nan=1) >= 0.99).all()
        counts.append(len(found))
    assert min(counts[:2]) > 0
