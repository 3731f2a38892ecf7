import cv2
import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from support.scenes import write_courts, write_shadows
from synthetic import COURT_CLASSES, court_scene, shadow_scene

SOBA_FILES = ("annotations/SOBA_train_relation_v2.json", "annotations/SOBA_val_v2.json")


@pytest.fixture(scope="module")
def scenes():
    return [shadow_scene(np.random.default_rng(seed)) for seed in range(100)]


def centre(mask):
    return np.argwhere(mask).mean(0)


def grown(mask, pixels):
    return cv2.dilate(mask.astype(np.uint8), np.ones((2 * pixels + 1,) * 2, np.uint8)).astype(bool)


def read_rgb(path):
    return cv2.imdecode(np.frombuffer(path.read_bytes(), np.uint8), cv2.IMREAD_COLOR)[..., ::-1]


@pytest.mark.parametrize("scene", [shadow_scene, court_scene])
def test_the_seed_decides_the_scene(scene):
    first, again, other = (scene(np.random.default_rng(seed)) for seed in (1, 1, 2))
    assert all(np.array_equal(a, b) for a, b in zip(first, again))
    assert not np.array_equal(first[0], other[0])


@pytest.mark.parametrize("scene", [shadow_scene, court_scene])
def test_a_tiny_size_is_refused(scene):
    with pytest.raises(ValueError, match="at least 32"):
        scene(np.random.default_rng(0), 8)


@pytest.mark.parametrize("size", [32, 101, 192, 320])
def test_shadow_masks_are_large_and_objects_hide_the_rest(size):
    for seed in range(10):
        rgb, masks = shadow_scene(np.random.default_rng(seed), size)
        assert (rgb.shape, rgb.dtype) == ((size, size, 3), np.uint8)
        assert (masks.shape[1:], masks.dtype) == ((2, size, size), bool)
        assert masks.sum((2, 3)).min() >= 350 * (size / 192) ** 2
        assert (masks[:, 0].sum(0) + masks[:, 1].any(0)).max() == 1


def test_a_light_that_hides_every_shadow_is_drawn_again():
    # Seeds whose first draw, the light's angle, sends shadows straight behind their objects.
    seeds = [
        seed for seed in range(2000) if abs(np.random.default_rng(seed).random() - 0.75) < 0.005
    ]
    assert all(len(shadow_scene(np.random.default_rng(seed), 96)[1]) for seed in seeds)


def test_shadows_are_darker_than_the_ground_around_them(scenes):
    for rgb, masks in scenes:
        for shadow in masks[:, 1]:
            around = grown(shadow, 8) & ~masks.any((0, 1))
            assert rgb[shadow].mean() < 0.8 * rgb[around].mean()


def test_light_comes_from_all_sides(scenes):
    offsets = np.array([centre(masks[0, 1]) - centre(masks[0, 0]) for _, masks in scenes])
    counts, _ = np.histogram(np.arctan2(*offsets.T), bins=8, range=(-np.pi, np.pi))
    assert counts.min() >= 2


def test_pairing_is_a_real_problem(scenes):
    assert {len(masks) for _, masks in scenes} == {1, 2, 3, 4}
    detached = [
        not (grown(solid, 3) & shadow).any() for _, masks in scenes for solid, shadow in masks
    ]
    assert 0.1 < np.mean(detached) < 0.5
    assert sum(masks[:, 1].sum(0).max() > 1 for _, masks in scenes) >= 5  # overlapping shadows
    grounds = [rgb.mean(2)[~grown(masks.any((0, 1)), 4)] for rgb, masks in scenes]
    assert (
        sum((ground < 0.65 * np.median(ground)).sum() > 100 for ground in grounds) >= 50
    )  # stains


@pytest.mark.parametrize("size", [96, 384])
def test_court_masks_are_disjoint_and_hold_every_class(size):
    for seed in range(10):
        rgb, masks, labels = court_scene(np.random.default_rng(seed), size)
        assert (rgb.shape, rgb.dtype) == ((size, size * 4 // 3, 3), np.uint8)
        assert (masks.shape, masks.dtype) == ((len(labels), *rgb.shape[:2]), bool)
        assert masks.any((1, 2)).all() and masks.sum(0).max() == 1
        assert {COURT_CLASSES[label] for label in labels} == set(COURT_CLASSES)
        assert masks.any(1).sum(1).min() >= size / 32  # no sliver


def test_shadows_read_back_as_soba(tmp_path):
    folder = tmp_path / "тени 影"
    write_shadows(folder, train=3, val=2, size=96)
    for name, count in zip(SOBA_FILES, (3, 2)):
        coco = COCO(folder / name)
        assert len(coco.imgs) == count
        assert {i: category["name"] for i, category in coco.cats.items()} == {
            1: "Object",
            2: "Shadow",
        }
        assert coco.dataset["association"] == [{"id": 1, "name": "Association"}]
        assert len(coco.anns) == 2 * len(coco.dataset["association_anno"])
        for image in coco.imgs.values():
            assert read_rgb(folder / "SOBA" / image["file_name"]).shape == (
                image["height"],
                image["width"],
                3,
            )
            objects, shadows = (
                coco.loadAnns(coco.getAnnIds(image["id"], category)) for category in (1, 2)
            )
            unions = [
                union
                for union in coco.dataset["association_anno"]
                if union["image_id"] == image["id"]
            ]
            # The official tools pair by order, ours by number: the two must agree.
            for number, records in enumerate(zip(objects, shadows, unions, strict=True), 1):
                solid, shadow, union = masks = [
                    coco_mask.decode(record["segmentation"]) for record in records
                ]
                assert np.array_equal(solid | shadow, union)
                for record, mask in zip(records, masks):
                    assert (record["association"], record["area"]) == (number, mask.sum())
                    assert record["bbox"] == list(cv2.boundingRect(mask))


def test_courts_read_back_as_coco(tmp_path):
    folder = tmp_path / "球場"
    write_courts(folder, train=2, val=1)
    for name, count in ("train.json", 2), ("val.json", 1):
        coco = COCO(folder / name)
        assert len(coco.imgs) == count
        assert tuple(category["name"] for category in coco.cats.values()) == COURT_CLASSES
        balls = coco.loadAnns(coco.getAnnIds(catIds=coco.getCatIds(["ball"])))
        assert len(balls) >= count
        for ball in balls:
            rgb = read_rgb(folder / "images" / coco.imgs[ball["image_id"]]["file_name"])
            red, green, blue = rgb[coco.annToMask(ball) == 1].mean(0)
            assert (
                red > 2 * green > 2 * blue
            )  # orange: the mask fits, and the channels are in order


def test_val_depends_on_the_seed_alone_and_is_not_in_train(tmp_path):
    def write(train, seed):
        folder = tmp_path / f"{train}-{seed}"
        write_shadows(folder, train, val=2, size=64, seed=seed)
        splits = (COCO(folder / name).imgs.values() for name in SOBA_FILES)
        return [
            {(folder / "SOBA" / image["file_name"]).read_bytes() for image in images}
            for images in splits
        ]

    train, val = write(train=4, seed=0)
    assert len(train | val) == 6
    assert write(train=1, seed=0)[1] == val
    assert not write(train=1, seed=1)[1] & (train | val)
