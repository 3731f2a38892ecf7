import cv2
import numpy as np
import pytest
import torch
from helpers import block, iou
from pycocotools.mask import decode

import miss
import synthetic
import train
from miss import Role
from support import scenes, starting
from support.labels import read_annotations

FLOOR = np.array([(0, 100), (400, 100), (400, 300), (0, 300)], np.float32)
SIZE = 320, 400


def figure(colour, role=Role.PLAYER, depth=0.5):
    return miss.Cutout(
        np.full((60, 20, 3), colour, np.uint8), np.ones((60, 20), bool), colour, role, depth
    )


def test_the_band_is_a_fifth_of_the_floor():
    roles = [
        miss.role_of((x, y), FLOOR)
        for x in np.arange(0.5, 400, 2)
        for y in np.arange(100.5, 300, 2)
    ]
    assert roles.count(Role.OFFICIAL) / len(roles) == pytest.approx(0.2, abs=0.01)
    assert miss.role_of((200, 50), FLOOR) == Role.OFFICIAL


def test_a_named_role_wins_over_the_guess():
    names = ["Referee", "head_coach", "basketball", "Ball", "human", "ballboy"]
    assert [miss.role_of((200, 200), FLOOR, name) for name in names] == [1, 1, 2, 2, 0, 0]
    assert miss.role_of((200, 50), FLOOR, "basketball player") == Role.PLAYER


@pytest.mark.parametrize("role", Role)
@pytest.mark.parametrize("seed", range(5))
def test_style_changes_its_mask_and_nothing_else(role, seed):
    rng = np.random.default_rng(seed)
    image, masks, _ = synthetic.court_scene(rng, 128)
    before = image.copy()
    changed = (miss.restyle(image, masks[0], role, rng) != before).any(2)
    assert (
        changed[masks[0]].mean() > 0.5 and not changed[~masks[0]].any() and (image == before).all()
    )


@pytest.mark.parametrize("role", Role)
def test_each_role_is_placed_in_its_region_and_scaled_for_its_depth(role):
    rng = np.random.default_rng(0)
    spots = [
        spot
        for _ in range(100)
        if (spot := miss.place(figure(9, role), SIZE, FLOOR, rng, growth=1))
    ]
    assert len(spots) > 50
    for _, feet, scale in spots:
        assert miss.within(FLOOR, feet) and role in (Role.BALL, miss.role_of(feet, FLOOR))
        assert scale == pytest.approx((1 + (feet[1] - 100) / 200) / 1.5)
    assert miss.place(figure(9, role), SIZE, FLOOR + 1000, rng) is None


def test_growth_is_fitted_to_the_people():
    people = [
        figure(1, depth=d)._replace(mask=np.ones((round(100 + 80 * d), 9)))
        for d in np.linspace(0, 1, 21)
    ]
    assert miss.fit_growth(people) == pytest.approx(0.8)


@pytest.mark.parametrize("seed", range(20))
def test_pasted_masks_match_the_pixels(seed):
    """Each figure has its label as its colour."""
    rng, standing = np.random.default_rng(seed), block(150, 130, 250, 200, SIZE)
    image = np.dstack([standing * np.uint8(200)] * 3)
    placed = [
        spot for i in range(1, 40) if (spot := miss.place(figure(i, Role(i % 3)), SIZE, FLOOR, rng))
    ]
    pasted, masks, labels = miss.paste(image, standing[None], np.array([200]), placed)
    assert masks.any((1, 2)).all() and masks.sum(0).max() == 1 and len(masks) > 20
    assert (pasted[..., 0] == (masks * labels[:, None, None]).sum(0)).all()


@pytest.mark.parametrize(("on_top", "colours"), [(False, [1, 7, 2]), (True, [1, 1, 2])])
def test_the_nearer_covers_the_farther(on_top, colours):
    standing = block(190, 140, 210, 200, SIZE)
    placed = [miss.Placed(figure(2), (200, 230), 1), miss.Placed(figure(1), (200, 180), 1)]
    image, _, _ = miss.paste(
        np.dstack([standing * np.uint8(7)] * 3), standing[None], np.array([7]), placed, on_top
    )
    assert image[[130, 160, 175], 200, 0].tolist() == colours


def test_soft_pasting_blurs_the_outlines_of_copies_alone():
    standing = block(50, 140, 70, 200, SIZE)
    image = np.dstack([standing * np.uint8(200)] * 3)
    scene = image, standing[None], np.array([7]), [miss.Placed(figure(200), (200, 230), 1)]
    hard, masks, _ = miss.paste(*scene)
    soft, soft_masks, _ = miss.paste(*scene, soft=True)
    outline = cv2.morphologyEx(masks[1].astype(np.uint8), cv2.MORPH_GRADIENT, np.ones((3, 3))) > 0
    assert (masks == soft_masks).all()
    assert ((hard != soft).any(2) == outline).all()


def test_grid_mask_varies_in_strength():
    images = [
        miss.grid_mask(np.full((*SIZE, 3), 9, np.uint8), np.random.default_rng(seed))
        for seed in range(20)
    ]
    hidden = [(image == 0).mean() for image in images]
    assert (
        0.01 < min(hidden) < 0.08
        and 0.17 < max(hidden) < 0.3
        and np.unique(images).tolist() == [0, 9]
    )


def test_soups():
    ingredients = [{"w": torch.tensor(w), "steps": torch.tensor(4)} for w in (9.0, 1.0, -2.0, 4.0)]
    assert miss.uniform_soup(ingredients) == {"w": 3, "steps": 4}
    assert miss.greedy_soup(ingredients, lambda weights: -abs(float(weights["w"])))["w"] == -0.5
    with pytest.raises(ValueError, match="same architecture"):
        miss.uniform_soup([ingredients[0], {"w": torch.zeros(2)}])


@pytest.fixture(scope="module")
def courts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("courts")
    scenes.write_courts(folder, 4, 1)
    return read_annotations(folder / "train.json", folder / "images", pairs=False)


def views_of(dataset, **options):
    settings = train.choose_settings({"task": "court", **options}, 4, torch.device("cpu"))
    return train.make_batches(settings, dataset, starting.configure(settings, dataset)).view


@pytest.mark.parametrize("options", [{}, {"window": 0}, {"paste": "simple", "crop": False}])
def test_court_views_are_consistent(courts, options):
    views = views_of(courts, **options)
    assert {(views.config.classes[d.label], d.role) for d in views.donors} == {
        ("ball", 2),
        ("player", 0),
        ("referee", 1),
    }
    for seed in range(30):
        image, masks, labels = views(courts.records[seed % 4], np.random.default_rng(seed))
        assert masks.shape == (len(labels), 1, *image.shape[:2]) and max(image.shape) <= (
            views.side or 640
        )
        assert masks.any((1, 2, 3)).all() and masks.sum(0).max() <= 1


def test_court_views_keep_masks_on_their_pixels(courts, monkeypatch):
    views, record = views_of(courts, style=False), courts.records[0]
    white = np.dstack([255 * sum(decode(instance.masks[0]) for instance in record.instances)] * 3)
    views.donors = [donor._replace(image=np.full_like(donor.image, 255)) for donor in views.donors]
    views.frames[record.id] = white
    monkeypatch.setattr("data.relight", lambda image, _: image)
    for seed in range(20):
        image, masks, _ = views(record, np.random.default_rng(seed))
        assert (
            iou(image[..., 0] > 127, masks.any((0, 1))) > 0.93
            if masks.sum() > 500
            else (image > 127).sum() < 1800
        )


def test_the_cache_of_frames_is_bounded_in_bytes(courts, monkeypatch):
    cached = views_of(courts)
    monkeypatch.setattr("data.CourtView.CACHE", 384 * 512 * 3)
    views, record = views_of(courts), courts.records[3]
    assert len(views.frames) == 1 and len(cached.frames) == 4
    a, b = (view(record, np.random.default_rng(0)) for view in (views, cached))
    assert (a.image == b.image).all()


def test_the_pipeline_restyles_pastes_on_the_floor_and_has_switches():
    standing = block(190, 140, 210, 200, SIZE)
    start = np.full((*SIZE, 3), 90, np.uint8), standing[None], np.array([7])
    counts, restyled = set(), set()
    for seed in range(20):
        rng = np.random.default_rng(seed)
        image, masks, labels = miss.augment(*start, FLOOR, [figure(9)], rng, copies=3)
        assert (image[~masks.any(0)] == 90).all() and set(labels) <= {7, 9}
        assert all(mask[100:].any() and not mask[300:].any() for mask in masks)
        counts.add(len(masks))
        restyled.add(bool((image[masks[0]] != 90).any()))
        assert (miss.augment(*start, FLOOR, [], rng, style=False)[0] == 90).all()
    assert counts == {1, 2, 3, 4} and restyled == {True, False}
