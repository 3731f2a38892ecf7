from math import exp, log

import pytest
import torch
from pytest import approx

import losses
from fis import FIS, Config, Output, Prediction
from losses import Match, Targets
from trainer import Objective

FIRST = Match(*torch.zeros(3, 1, dtype=torch.long))  # query 0 of image 0 answers for instance 0


def pairs(*boxes):
    """One 64 x 64 image's targets, from each pair's object box and shadow box."""
    masks = torch.zeros(len(boxes), 2, 64, 64)
    for own, pair in zip(masks, boxes):
        for mask, (x0, y0, x1, y1) in zip(own, pair):
            mask[y0:y1, x0:x1] = 1
    return Targets(masks, torch.zeros(len(boxes), dtype=torch.long), [len(boxes)])


def softplus(x):
    return log(1 + exp(x))


def test_box_aware_bce_weighs_only_false_positives_outside_the_box():
    logits, truth = torch.tensor([[2.0, 2, -1, 3]]), torch.tensor([[0.0, 0, 0, 1]])
    outside = torch.tensor([[True, False, True, False]])
    rest = softplus(2) + softplus(-1) + softplus(-3)
    assert losses.box_aware_bce(logits, truth) == approx((softplus(2) + rest) / 4)
    assert losses.box_aware_bce(logits, truth, outside) == approx((50 * softplus(2) + rest) / 4)


def test_dice():
    loss = losses.dice_loss(torch.tensor([[0.0, log(3), -log(3)]]), torch.tensor([[1.0, 1, 0]]))
    assert loss == approx(1 - (2 * 1.25 + 1) / (1.5 + 2 + 1))


def test_proposal_loss():
    activation = torch.tensor([[1.0, 2], [0, 0]]).view(1, 2, 1, 2)
    loss = losses.proposal_loss(activation, pairs([(0, 0, 8, 8)] * 2), FIRST)
    assert loss == approx(20 * (softplus(-1) + softplus(2)) / 2)


@pytest.mark.parametrize(("box_aware", "weight"), [(False, 1), (True, 50)])
def test_prediction_loss(box_aware, weight):
    """Logits of 1 everywhere, against masks so small that nearly every point is a false positive outside the box."""
    torch.manual_seed(0)
    prediction = Prediction(torch.tensor([[[1.0, 0], [2, 0]]]), torch.ones(1, 2, 2, 256, 256))
    prediction.masks[..., [0, -1], :] = prediction.masks[..., [0, -1]] = 3  # so that the border is no less certain
    terms = losses.prediction_loss(prediction, pairs([(8, 8, 9, 9), (30, 30, 31, 31)]), FIRST, 4, box_aware)
    assert terms[0] == approx(2 * (softplus(-1) + 0.1 * softplus(2)) / 1.1)
    assert terms[1] == approx(5 * 2 * weight * softplus(1) / 4, rel=0.01)
    assert terms[2] == approx(5 * 2 * 1 / 4, rel=0.01)


def test_boxes():
    assert (64 * losses.boxes_of(pairs([(8, 4, 24, 64), (0, 0, 1, 2)]).masks[0])).tolist() == [
        [8, 4, 24, 64],
        [0, 0, 1, 2],
    ]


def test_direction_loss():
    masks = -torch.ones(1, 1, 2, 8, 8)
    masks[0, 0, 0, 1:3, 1:3] = 1  # the predicted object's centre is at (2, 2) cells, away from the true one's
    field = torch.zeros(1, 2, 8, 8)
    field[0, 0], field[0, 1] = torch.arange(8) + 0.5, 2.8  # V there is (2, 2.8)
    targets = pairs([(0, 0, 8, 8), (40, 32, 56, 48)])  # the shadow's centre is at (6, 5)
    loss = losses.direction_loss(field, Prediction(None, masks), targets, FIRST)
    assert loss == approx(0.1 * ((2 - 0.5 * 0.5) + 0.5 * 0.2**2 / 0.5))


def output_with(masks, cells):
    prediction = Prediction(torch.zeros(1, len(cells), 2), masks[None])
    return Output(None, torch.zeros(1, 2, 4, 4), torch.tensor([cells]), [], [prediction])


def test_matching_looks_at_objects_and_never_at_shadows():
    targets = pairs([(0, 32, 16, 48), (16, 32, 32, 48)], [(32, 32, 48, 48), (48, 32, 64, 48)])
    logits = 20 * targets.masks[..., ::8, ::8] - 10
    crossed = torch.stack([logits.flip(0)[:, 0], logits[:, 1]], dim=1)  # objects say 1, 0; shadows say 0, 1
    for shadows in (targets.masks[:, 1], targets.masks.flip(0)[:, 1], torch.rand(2, 64, 64).round()):
        changed = targets._replace(masks=torch.stack([targets.masks[:, 0], shadows], dim=1))
        cells, (matched,) = losses.match(output_with(crossed, [0, 1]), changed)
        assert (matched.target.tolist(), matched.query.tolist(), cells.query.tolist()) == ([0, 1], [1, 0], [8, 10])


def test_a_query_inside_the_object_beats_a_better_mask():
    targets = pairs([(16, 16, 32, 32), (32, 32, 48, 48)])
    perfect = 20 * targets.masks[0, :, ::8, ::8] - 10
    _, (matched,) = losses.match(output_with(torch.stack([perfect, -perfect]), [0, 5]), targets)
    assert matched.query.tolist() == [1]


def test_costs_that_are_not_finite_still_match():
    masks = torch.tensor([torch.nan, torch.inf]).view(2, 1, 1, 1).expand(2, 2, 8, 8)
    _, (matched,) = losses.match(output_with(masks, [0, 1]), pairs(*[[(0, 0, 8, 8)] * 2] * 2))
    assert sorted(matched.query.tolist()) == [0, 1]


def test_guide_masks():
    targets, matched = pairs([(0, 0, 16, 8), (8, 8, 16, 16)]), FIRST._replace(query=torch.tensor([1]))
    guide = losses.guide_masks(output_with(torch.zeros(2, 2, 8, 8), [0, 1]), targets, matched)
    assert guide.nonzero().tolist() == [[0, 1, 0, 0, 0], [0, 1, 0, 0, 1], [0, 1, 1, 1, 1]]


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return FIS(Config(layers=2)).eval()


def test_every_parameter_gets_a_gradient(model):
    model.zero_grad()
    targets = pairs([(0, 0, 20, 30), (20, 20, 50, 40)], [(40, 0, 60, 20), (40, 44, 60, 60)])
    Objective(model, torch.float32, 256)(torch.rand(1, 3, 64, 64) * 255, targets, 2, True).sum().backward()
    assert [name for name, p in model.named_parameters() if p.grad is None or not p.grad.any()] == []


@pytest.mark.parametrize(
    "targets",
    [pairs(), pairs([(0, 0, 0, 0), (0, 0, 0, 0)]), pairs(*[[(i % 60, i // 60, 64, 64)] * 2 for i in range(130)])],
    ids=["no labels", "empty masks", "more instances than queries"],
)
def test_odd_targets_give_finite_losses_and_gradients(model, targets):
    model.zero_grad()
    terms = Objective(model, torch.float32, 64)(torch.rand(1, 3, 64, 64) * 255, targets, 1, True)
    terms.sum().backward()
    assert terms.isfinite().all() and all(p.grad.isfinite().all() for p in model.parameters())
