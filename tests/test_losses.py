from itertools import product
from math import exp, log

import pytest
import torch
from helpers import TINY_NETWORK
from pytest import approx

import losses
from fis import FIS, Config, Output, Prediction
from losses import Match, Targets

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
    """Logits of 1 against tiny masks: nearly every point is a false positive outside the box."""
    torch.manual_seed(0)
    prediction = Prediction(torch.tensor([[[1.0, 0], [2, 0]]]), torch.ones(1, 2, 2, 256, 256))
    prediction.masks[..., [0, -1], :] = prediction.masks[..., [0, -1]] = (
        3  # so that the border is no less certain
    )
    terms = losses.prediction_loss(
        prediction, pairs([(8, 8, 9, 9), (30, 30, 31, 31)]), FIRST, 4, box_aware
    )
    assert terms[0] == approx(2 * (softplus(-1) + 0.1 * softplus(2)) / 1.1)
    assert terms[1] == approx(5 * 2 * weight * softplus(1) / 4, rel=0.01)
    assert terms[2] == approx(5 * 2 * 1 / 4, rel=0.01)


def test_direction_loss():
    masks = -torch.ones(1, 1, 2, 8, 8)
    masks[0, 0, 0, 1:3, 1:3] = (
        1  # the predicted object's centre is at (2, 2) cells, away from the true one's
    )
    field = torch.zeros(1, 2, 8, 8)
    field[0, 0], field[0, 1] = torch.arange(8) + 0.5, 2.8  # V there is (2, 2.8)
    targets = pairs([(0, 0, 8, 8), (40, 32, 56, 48)])  # the shadow's centre is at (6, 5)
    loss = losses.direction_loss(field, Prediction(None, masks), targets, FIRST)
    assert loss == approx(0.1 * ((2 - 0.5 * 0.5) + 0.5 * 0.2**2 / 0.5))
    cut_off = pairs([(0, 0, 8, 8), (0, 0, 0, 0)])
    assert losses.direction_loss(field, Prediction(None, masks), cut_off, FIRST) == 0


def output_with(masks, cells):
    prediction = Prediction(torch.zeros(1, len(cells), 2), masks[None])
    return Output(torch.zeros(1, 2, 4, 4), torch.tensor([cells]), [], [prediction])


def test_matching_looks_at_objects_and_never_at_shadows():
    targets = pairs([(0, 32, 16, 48), (16, 32, 32, 48)], [(32, 32, 48, 48), (48, 32, 64, 48)])
    logits = 20 * targets.masks[..., ::8, ::8] - 10
    crossed = torch.stack(
        [logits.flip(0)[:, 0], logits[:, 1]], dim=1
    )  # objects say 1, 0; shadows say 0, 1
    for shadows in (
        targets.masks[:, 1],
        targets.masks.flip(0)[:, 1],
        torch.rand(2, 64, 64).round(),
    ):
        changed = targets._replace(masks=torch.stack([targets.masks[:, 0], shadows], dim=1))
        cells, (matched,) = losses.match(output_with(crossed, [0, 1]), changed)
        assert (matched.target.tolist(), matched.query.tolist(), cells.query.tolist()) == (
            [0, 1],
            [1, 0],
            [8, 10],
        )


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
    targets, matched = (
        pairs([(0, 0, 16, 8), (8, 8, 16, 16)]),
        FIRST._replace(query=torch.tensor([1])),
    )
    guide = losses.guide_masks(output_with(torch.zeros(2, 2, 8, 8), [0, 1]), targets, matched)
    assert guide.nonzero().tolist() == [[0, 1, 0, 0, 0], [0, 1, 0, 0, 1], [0, 1, 1, 1, 1]]


def test_points_outside_a_box():
    masks = pairs([(8, 4, 24, 64), (0, 0, 1, 2)]).masks[0]
    points = torch.tensor([[7.9, 30], [8.1, 4.1], [23.9, 63.9], [24.1, 30], [9, 3.9], [0.9, 1.9]])
    outside = losses.outside_box(masks, points.expand(2, -1, -1) / 64)
    assert outside.int().tolist() == [[1, 0, 0, 1, 1, 1], [1, 1, 1, 1, 1, 0]]


def test_pairwise_costs_are_the_losses_of_every_pair():
    logits, truth = torch.randn(3, 50), torch.rand(2, 50).round()
    for t, q in product(range(2), range(3)):
        x, y = logits[q, None], truth[t, None]
        assert losses.pairwise_bce(logits, truth)[t, q] == approx(
            losses.box_aware_bce(x, y).item(), abs=1e-5
        )
        assert losses.pairwise_dice(logits, truth)[t, q] == approx(
            losses.dice_loss(x, y).item(), abs=1e-5
        )


TWO = pairs([(0, 0, 20, 30), (20, 20, 50, 40)], [(40, 0, 60, 20), (40, 44, 60, 60)])


def tiny(plus=False):
    torch.manual_seed(0)
    return FIS(Config(layers=2, plus=plus, **TINY_NETWORK))


def loss_of(model, targets):
    torch.manual_seed(0)
    output = model(torch.rand(len(targets.counts), 3, 64, 64) * 255)
    if model.config.plus:
        return losses.plus_loss(output, targets)
    return losses.overall_loss(output, targets, model.decoder.guided, box_aware=True, points=64)


def test_eq_3_has_the_papers_terms_and_takes_boolean_masks():
    terms = loss_of(tiny(), TWO)
    assert list(terms) == ["proposal", "prediction", "guided", "direction"]
    assert terms == loss_of(tiny(), TWO._replace(masks=TWO.masks.bool()))


def test_eq_3_guides_with_the_true_masks():
    model, guides = tiny(), []
    output = model(torch.rand(1, 3, 64, 64) * 255)
    losses.overall_loss(output, TWO, lambda o, g: guides.append(g) or model.decoder.guided(o, g))
    given = {guide.numpy().tobytes() for guide in guides[0][0] if guide.any()}
    assert given == {masks[:, ::8, ::8].bool().numpy().tobytes() for masks in TWO.masks}


@pytest.mark.parametrize("plus", [False, True])
def test_every_parameter_learns(plus):
    model = tiny(plus)
    for _ in range(2):  # some layers start at zero, and pass nothing back at first
        model.zero_grad()
        sum(loss_of(model, TWO).values()).backward()
        torch.optim.SGD(model.parameters(), 1e-3).step()
    assert [
        name for name, p in model.named_parameters() if p.grad is None or not p.grad.any()
    ] == []


@pytest.mark.parametrize("plus", [False, True])
@pytest.mark.parametrize(
    "targets",
    [
        pairs(),
        TWO._replace(counts=[0, 2]),
        pairs([(0, 0, 0, 0), (0, 0, 0, 0)]),
        pairs(*[[(i % 60, i // 60, 64, 64)] * 2 for i in range(130)]),
    ],
    ids=["no labels", "one image without", "empty masks", "more instances than queries"],
)
def test_odd_targets_give_finite_losses_and_gradients(targets, plus):
    model = tiny(plus)
    total = sum(loss_of(model, targets._replace(masks=targets.masks.bool())).values())
    total.backward()
    assert total.isfinite() and all(p.grad.isfinite().all() for p in model.parameters())


def test_quality_is_the_objects_iou_lowered_by_the_shadows():
    truth = pairs([(0, 0, 8, 8), (8, 0, 16, 8)]).masks
    guesses = pairs(*[[(0, 0, 8, h), (8, 0, 16, g)] for h, g in ((8, 8), (4, 8), (8, 4), (8, 0))])
    quality = losses.pairwise_quality(60 * guesses.masks - 30, truth)
    assert quality[0].tolist() == approx([1, 0.5, 0.65, 0.3], abs=1e-3)


def test_an_object_gets_a_few_queries_of_its_own_from_inside_it():
    inside = torch.tensor([[1] * 6 + [0] * 2, [0] * 5 + [1] * 2 + [0], [0] * 8]).bool()
    quality = torch.zeros(3, 8)
    quality[1, 5] = 0.9  # query 5 lies in both, and fits the second better
    queries, weight = losses.choose_queries(quality, inside)
    assert weight.tolist() == [[0.25] * 4, [0.5, 0.5, 0, 0], [0] * 4]
    assert queries[0].max() < 5 and queries[1, :2].tolist() == [5, 6]
