import numpy as np
import pytest
from helpers import block, iou
from PIL import Image

import data
from data import Sample, paste_pair
from fis import Config
from support.labels import Instance, Record
from support.masks import encode


@pytest.mark.parametrize("seed", range(10))
def test_a_pasted_pair_stands_behind_and_darkens_the_ground(seed):
    thing, shadow = block(80, 80, 120, 160, (200, 240)), block(120, 140, 200, 160, (200, 240))
    image = np.full((200, 240, 3), 200, np.uint8)
    image[:, ::2] = 160  # a texture that the old shadow lacks
    image[thing], image[shadow] = (255, 0, 0), (45, 54, 90)
    pasted, masks, labels = paste_pair(
        Sample(image, np.array([[thing, shadow]]), np.array([0])), np.random.default_rng(seed), 50
    )
    assert labels.tolist() == [0, 0] and masks.sum((0, 1)).max() == 1
    assert (masks[0, 0] == thing).all() and (
        (pasted == (255, 0, 0)).all(2) == masks[:, 0].any(0)
    ).all()
    assert (
        np.abs(pasted[masks[1, 1]].mean(0) - (45, 54, 90)).max() < 1
        and pasted[masks[1, 1]].std(0).min() > 4
    )
    assert (pasted == image)[~masks[1].any(0)].all()


@pytest.fixture
def record(tmp_path):
    """Two white objects with their shadows, on black."""
    pairs = [
        (block(2, 2, 12, 20), block(12, 14, 30, 20)),
        (block(35, 5, 45, 30), block(45, 24, 58, 30)),
    ]
    pairs = np.array(pairs).repeat(4, 2).repeat(4, 3)
    Image.fromarray(pairs[:, 0].any(0)).convert("RGB").save(tmp_path / "a.png")
    instances = [Instance(tuple(map(encode, pair)), 0) for pair in pairs]
    return Record(1, tmp_path / "a.png", (160, 240), instances=instances)


def test_windows_keep_masks_on_their_pixels(record, monkeypatch):
    monkeypatch.setattr(data, "relight", lambda image, _: image)
    areas = []
    for seed in range(40):
        image, masks, _ = data.window_view(
            record, np.random.default_rng(seed), Config(size=160), 160
        )
        assert image.shape == (160, 160, 3) and iou(image.min(2) > 160, masks[:, 0].any(0)) > 0.9
        areas.append(masks[:, 0].sum((1, 2)).max())
    assert max(areas) > 3 * min(areas)


def test_the_papers_view_keeps_masks_on_their_pixels(record):
    heights, counts = set(), set()
    for seed in range(40):
        image, masks, _ = data.paper_view(
            record, np.random.default_rng(seed), Config(size=200), paste=True
        )
        objects = masks[:, 0].any(0)
        assert ((image[..., 0] > 127) != objects).sum() < 0.03 * objects.sum() and masks.any(
            (2, 3)
        ).all()
        heights.add(len(image)), counts.add(len(masks))
    assert heights == {160, 168, 176, 184, 192, 200} and counts == {2, 3}


def test_an_epoch_shows_each_image_and_processes_split_each_batch():
    records = [Record(i, None, (10, 5 + i)) for i in range(12)]

    def view(record, rng):
        image = np.full((*record.size, 3), rng.integers(256), np.uint8)
        return Sample(image, np.ones((1, 1, *record.size), bool), np.array([record.id]))

    def shown(step, **options):
        parts = data.BatchDataset(records, view, 4, **options)[step]
        return [
            (int(label), int(image[0, 0, 0]))
            for part in parts
            for label, image in zip(part.labels, part.images)
        ]

    assert sorted(label for step in (3, 4, 5) for label, _ in shown(step)) == list(range(12))
    assert sorted(shown(1)) == sorted(
        x for rank in (0, 1) for x in shown(1, chunks=2, rank=rank, processes=2)
    )
    assert shown(1) != shown(1, seed=1)


@pytest.mark.parametrize(("count", "canvas"), [(4, (64, 128)), (3, (32, 192))])
def test_a_mosaic_keeps_each_mask_on_its_pixels(count, canvas):
    samples = []
    for i in range(count):
        masks = np.zeros((i, 1, 32, 64), bool)  # the first has none
        masks[..., 3:9, 5 + i : 20] = True
        image = np.zeros((32, 64, 3), np.uint8)
        image[3:9, 5 + i : 20] = i
        samples.append(data.Sample(image, masks, np.full(i, i)))
    images, masks, labels, counts = data.mosaic(data.collate(samples))
    assert images.shape == (1, 3, *canvas) and counts == [sum(range(count))]
    for mask, label in zip(masks, labels):
        assert (mask[0] == (images[0, 0] == label)).all()
