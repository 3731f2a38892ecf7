"""With one mask a query, the network and its losses are FastInst's."""

import json
import runpy

import numpy as np
import pytest
import torch

import losses
from fis import FIS, Config, read_checkpoint, transfer
from inference import Predictor


@pytest.fixture(scope="module")
def checkpoint(reference, tmp_path_factory):
    weights = runpy.run_path(str(reference / "reference/fastinst/make_checkpoint.py"))[
        "state_dict"
    ]()
    path = tmp_path_factory.mktemp("fastinst") / "model.pth"
    torch.save({"model": weights, "iteration": 0}, path)
    return path


@pytest.fixture(scope="module")
def expected(reference):
    return np.load(reference / "reference/fastinst/expected.npz")


@pytest.fixture(scope="module")
def image(expected):
    return torch.from_numpy(expected["image"]).permute(2, 0, 1)[None]


@torch.no_grad()
def test_arrays(checkpoint, expected, image):
    model = FIS.load(checkpoint)
    features = model.backbone((image - model.mean) / model.std)[2:]
    maps = zip(["c3", "c4", "c5", "e3", "e4"], [*features, *model.pixel_decoder(*features)])
    output = model(image)
    ours = {name: x[0, :8] for name, x in maps} | {
        "proposal_logits": output.activation[0],
        "query_cells": output.cells[0],
        "mask_logits_layer0": output.predictions[0].masks[0, :, 0],
        "mask_logits": output.predictions[-1].masks[0, :, 0],
        "class_logits": output.predictions[-1].classes[0],
    }
    for name, array in ours.items():
        np.testing.assert_allclose(array, expected[name], rtol=0, atol=1e-3, err_msg=name)


def test_scores(checkpoint, expected):
    found = Predictor(FIS.load(checkpoint), threshold=0, size=224, device="cpu", precision="fp32")(
        expected["image"]
    )
    np.testing.assert_allclose(found.scores, expected["scores"], rtol=0, atol=1e-3)


@torch.no_grad()
def test_losses(reference, checkpoint, expected, image):
    model = FIS.load(checkpoint)
    masks, labels = (
        torch.from_numpy(expected["target_masks"]),
        torch.from_numpy(expected["target_labels"]),
    )
    targets = losses.Targets(masks[:, None].float(), labels, [3])
    output = model(image)
    torch.manual_seed(0)
    draws = []
    for _ in range(10):
        cells, matches = losses.match(output, targets)
        guided = model.decoder.guided(output, losses.guide_masks(output, targets, matches[-1]))
        passes = {f"layer_{i}": pair for i, pair in enumerate(zip(output.predictions, matches))}
        passes |= {
            f"guided_{i}": (prediction, matches[-1]) for i, prediction in enumerate(guided, start=1)
        }
        terms = {("proposal",): losses.proposal_loss(output.activation, targets, cells)}
        for name, (prediction, matched) in passes.items():
            values = losses.prediction_loss(prediction, targets, matched, count=3, box_aware=False)
            terms |= {
                (name, term): value for term, value in zip(["class", "mask_ce", "dice"], values)
            }
        draws.append(terms | {("total",): sum(terms.values())})
    published = json.loads((reference / "reference/fastinst/expected_losses.json").read_text())
    assert len(draws[0]) == 17
    totals = [
        sum(losses.overall_loss(output, targets, model.decoder.guided).values()) for _ in range(5)
    ]
    assert np.mean(totals) == pytest.approx(
        published["total"]["mean"], abs=3 * published["total"]["std"]
    )
    for key in draws[0]:
        wanted = published[key[0]][key[1]] if len(key) == 2 else published[key[0]]
        mean = np.mean([draw[key] for draw in draws])
        assert mean == pytest.approx(wanted["mean"], abs=3 * wanted["std"] + 1e-3), key


def test_a_fastinst_layer_fills_both_paths(checkpoint):
    config, weights, _ = read_checkpoint(checkpoint)
    model = FIS(Config(layers=1))
    missing, unused = transfer(model, config, weights)
    published = torch.load(checkpoint)["model"][
        "sem_seg_head.predictor.transformer_mask_ffn_layers.0.linear1.weight"
    ]
    for block in model.decoder.layers[0].blocks:
        assert torch.equal(block.pixel_ffn.linear1.weight, published)
    assert {name.rsplit(".", 1)[0] for name in missing} == {
        "decoder.activate.2",
        "decoder.heads.0.classify.4",
        "decoder.heads.1.classify.4",
        "direction",
    }
    assert "decoder.layers.1.blocks.0.query_ffn.norm.bias" in unused
