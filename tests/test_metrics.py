import json

import numpy as np
import pytest
from helpers import block, call, random_block
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pycocotools.mask import area
from pytest import approx

import evaluate
from metrics import Results, score
from support.masks import encode

MAIN = [
    f"{name}_{kind}" for name in ("soap", "association", "instance") for kind in ("segm", "bbox")
]
A, B = (block(0, 0, 9, 9), block(9, 0, 19, 9)), (block(30, 20, 39, 29), block(39, 20, 49, 29))


def results(*pairs):
    made = Results()
    for i, pair in enumerate(pairs):
        made.add(1, [encode(mask) for mask in pair], 1 - i / 100)
    return made


@pytest.mark.parametrize("name", ["lisa", "crowded"])
def test_official_figures(reference, name, tmp_path):
    folder = reference / "reference/soap"
    call(
        evaluate,
        "--annotations",
        folder / "annotations.json",
        "--results",
        folder / name,
        "--json",
        tmp_path / "a",
    )
    figures, expected = (
        json.loads((tmp_path / "a").read_text()),
        json.loads((folder / "expected.json").read_text()),
    )
    assert {key: figures[key] for key in expected[name]} == approx(expected[name], abs=0.01)


def test_truth_scores_100_and_nothing_scores_0():
    assert [score(results(A, B), results(A, B))[key] for key in MAIN] == [100] * 6
    assert [score(results(A, B), results())[key] for key in MAIN] == [0] * 6


def test_swapped_partners_lose_soap_but_not_instance_ap():
    figures = score(results(A, B), results((A[0], B[1]), (B[0], A[1])))
    assert (figures["soap_segm"], figures["soap_bbox"], figures["instance_segm"]) == (0, 0, 100)


def test_the_worst_of_object_shadow_and_union_decides():
    figures = score(
        results(A), results((A[0], block(9, 0, 19, 6)))
    )  # shadow IoU 0.67, union IoU 0.82
    assert (figures["soap_segm"], figures["association_segm"]) == approx((40, 70))


@pytest.mark.parametrize(
    ("wrong", "soap", "association"), [(9, 10, 10), (10, 100 / 11, 0), (19, 5, 0), (20, 0, 0)]
)
def test_only_the_best_20_and_10_pairs_count(wrong, soap, association):
    figures = score(results(A), results(*[B] * wrong, A))
    assert (figures["soap_segm"], figures["association_segm"]) == approx((soap, association))


@pytest.mark.parametrize("seed", range(8))
def test_instance_ap_is_cocoevals(seed):
    rng, size, truth, found = np.random.default_rng(seed), (240, 300), Results(), Results()
    for image in range(1, 13):
        for _ in range(rng.integers(6)):
            mask, category = random_block(rng, size), int(rng.integers(3))
            truth.add(image, [encode(mask)], category_id=category, crowd=rng.random() < 0.15)
            for guess in (
                np.roll(mask, rng.integers(8), 0),
                np.roll(mask, rng.integers(8), 1),
                random_block(rng, size),
            ):
                found.add(
                    image, [encode(guess)], round(rng.random(), 1), category_id=category
                )  # with ties

    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": i, "height": size[0], "width": size[1]} for i in range(1, 13)],
        "categories": [{"id": i} for i in range(3)],
        "annotations": [
            {"id": i, "iscrowd": 0, "area": area(e["segmentation"])} | e
            for i, e in enumerate(truth.instances, 1)
        ],
    }
    coco.createIndex()
    figures = score(truth, found)
    for kind, other in (("segm", "bbox"), ("bbox", "segmentation")):
        official = COCOeval(
            coco, coco.loadRes([{k: e[k] for k in e if k != other} for e in found.instances]), kind
        )
        official.evaluate(), official.accumulate(), official.summarize()
        keys = [f"instance{at}_{kind}" for at in ("", 50, 75)]
        keys += [f"instance_{kind}_{size}" for size in ("small", "medium", "large")]
        assert [-100 if figures[key] is None else figures[key] for key in keys] == approx(
            100 * official.stats[:6]
        )


@pytest.mark.parametrize("seed", range(5))
def test_soap_ignores_order_and_never_rises_with_a_false_pair(seed):
    rng = np.random.default_rng(seed)
    pairs = [(random_block(rng), random_block(rng)) for _ in range(6)]
    guesses = [(a, np.roll(b, rng.integers(3), 0)) for a, b in pairs]
    truth, found = results(*pairs), results(*guesses)
    figures = score(truth, found)
    assert 0 < figures["soap_segm"] <= 100
    assert (
        score(results(*pairs[::-1]), Results(found.instances[::-1], found.associations[::-1]))
        == figures
    )
    assert (
        score(truth, results((block(0, 0, 1, 1),) * 2, *guesses))["soap_segm"]
        < figures["soap_segm"]
    )
