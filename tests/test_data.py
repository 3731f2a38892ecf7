import json

import numpy as np
import pytest
from helpers import block, random_block
from PIL import Image
from pycocotools import mask as coco

import data
from data import Batches, Sample, augment, draw_mask, encode, find_soba, paste_pair, read_annotations, read_image

BOXES = [(2, 2, 12, 20), (12, 14, 30, 20), (35, 5, 45, 30), (45, 24, 58, 30)]  # object, shadow, object, shadow
PAIRS = {(block(*BOXES[i]).tobytes(), block(*BOXES[i + 1]).tobytes()) for i in (0, 2)}


def polygon(x0, y0, x1, y1):
    return [[x0, y0, x1, y0, x1, y1, x0, y1]]


def compressed(mask):
    return {"size": list(mask.shape), "counts": encode(mask)["counts"].decode()}


def plain(mask):
    edges = np.flatnonzero(np.diff(mask.ravel("F"), prepend=False))
    return {"size": list(mask.shape), "counts": np.diff(edges, prepend=0, append=mask.size).tolist()}


@pytest.fixture
def content():
    """The smallest valid file."""
    return {
        "images": [{"id": 1, "file_name": "é 影/a.png"}],
        "categories": [{"id": 1, "name": "object"}, {"id": 2, "name": "shadow"}],
        "annotations": [
            {"image_id": 1, "category_id": 1 + i % 2, "association": 1 + i // 2, "segmentation": polygon(*box)}
            for i, box in enumerate(BOXES)
        ],
    }


@pytest.fixture
def read(tmp_path):
    (tmp_path / "é 影").mkdir()
    Image.new("RGB", (60, 40)).save(tmp_path / "é 影/a.png")

    def read(content, encoding="utf-8", pairs=True):
        (tmp_path / "labels.json").write_text(json.dumps(content, ensure_ascii=False), encoding)
        return read_annotations(tmp_path / "labels.json", pairs=pairs)

    return read


def pairs_of(dataset):
    return {tuple(coco.decode(mask).astype(bool).tobytes() for mask in i.masks) for i in dataset.records[0].instances}


@pytest.mark.parametrize("seed", range(30))
def test_files_as_tools_save_them(content, read, seed):
    rng, clean = np.random.default_rng(seed), read(content)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    image, ids, first = pick(0, 17, "frame"), pick((0, 1), (9, 4), ("b", "a")), pick(0, 5)
    content["images"] = [{"id": image, "file_name": pick("é 影/a.png", "é 影\\a.png", "./é 影/a.png")}]
    content["images"][0] |= pick({}, {"width": 60, "height": 40}, {"width": "60", "height": 40.0})
    content["categories"] = [{"id": ids[1], "name": pick("Shadow", "SHADOWS ")}, {"id": ids[0], "name": "Person"}]
    content["categories"].insert(rng.integers(3), {"id": 99, "name": "shadow-project"})  # as Roboflow adds
    for i, (annotation, box) in enumerate(zip(content["annotations"], BOXES)):
        annotation["image_id"], annotation["category_id"] = pick(image, str(image)), ids[i % 2]
        annotation["association"] = pick(int, str, float)(first + i // 2)
        annotation["segmentation"] = pick(polygon(*box), polygon(*box)[0], compressed(block(*box)), plain(block(*box)))
        annotation |= pick({}, {"iscrowd": 0}, {"iscrowd": False}, {"iscrowd": "0", "bbox": [0, 0, 1, 1], "area": 0})
    rng.shuffle(content["annotations"])
    dataset = read(content, pick("utf-8", "utf-8-sig", "utf-16"))
    assert pairs_of(dataset) == PAIRS and not dataset.notes
    assert dataset.records[0].instances == clean.records[0].instances


def test_pairs_link_by_position_only_without_associations(content, read):
    a, b, c, d = content["annotations"]
    assert pairs_of(read(content | {"annotations": [a, c, d, b]})) == PAIRS
    for annotation in content["annotations"]:
        del annotation["association"]
    assert pairs_of(read(content | {"annotations": [a, c, b, d]})) == PAIRS
    with pytest.raises(ValueError, match=r"labels.json: image 1 .*2 objects and 1 shadows have no association"):
        read(content | {"annotations": [a, b, c]})


def test_classes_go_by_name_and_unused_ones_drop_out(content, read):
    content["categories"] = [{"id": 2, "name": "Ball"}, {"id": 0, "name": "all"}, {"id": 1, "name": "player"}]
    dataset = read(content, pairs=False)
    assert list(dataset.categories.items()) == [("ball", 2), ("player", 1)]
    assert {coco.toBbox(i.masks[0])[0]: i.label for i in dataset.records[0].instances} == {2: 1, 12: 0, 35: 1, 45: 0}


def test_flaws_are_named_and_handled(content, read):
    content["images"][0] |= {"width": 120, "height": 80}
    for annotation, box in zip(content["annotations"], BOXES):
        annotation["segmentation"] = polygon(*(2 * x for x in box))
    content["annotations"] += [
        {"id": 7, "image_id": 1, "category_id": 1, "association": 3, "segmentation": polygon(0, 0, 9, 9)},
        {"id": 8, "image_id": 1, "category_id": 1, "segmentation": []},
        {"id": 9, "image_id": 1, "category_id": 1, "iscrowd": 1, "segmentation": plain(block(0, 0, 9, 9))},
    ]
    dataset = read(content)
    assert pairs_of(dataset) == PAIRS
    assert sorted(extra.crowd for extra in dataset.records[0].extras) == [False, True]
    for note in ("recorded as 120x80 but is 60x40", "annotation 7 has no shadow", "annotation 8 has an empty mask"):
        assert note in dataset.summary()


@pytest.mark.parametrize("tool_follows_exif", [True, False])
def test_masks_of_a_rotated_photo_lie_on_what_a_viewer_shows(content, read, tmp_path, tool_follows_exif):
    shown, exif = block(*BOXES[0]), Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(shown)).convert("RGB").save(tmp_path / "é 影/a.png", exif=exif)
    labelled = shown if tool_follows_exif else np.rot90(shown)
    content["images"][0] |= {"height": labelled.shape[0], "width": labelled.shape[1]}
    content["annotations"] = [content["annotations"][0] | {"segmentation": compressed(labelled)}]
    (record,) = read(content, pairs=False).records
    assert (coco.decode(record.instances[0].masks[0]) == shown).all()
    assert ((read_image(record.path)[..., 0] > 0) == shown).all()


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("images", {"file_name": "gone.jpg"}, r"image 1 \(gone.jpg\): cannot read .*gone.jpg"),
        ("annotations", {"association": 2}, "2 objects and 1 shadows share association 2 .annotation number 1, "),
        ("annotations", {"image_id": 5}, "annotation number 1: its image_id 5 is not in the file"),
        ("annotations", {"category_id": 5}, "its category_id 5"),
        ("annotations", {"segmentation": {"size": [40, 60]}}, "annotation number 1: 'counts' is missing"),
        ("annotations", {"segmentation": compressed(block(0, 0, 5, 5)) | {"size": [80, 60]}}, "do not add up"),
        ("annotations", {"segmentation": [[0, 0, 5, float("nan"), 9, 9]]}, "not a position"),
        ("categories", {"id": 2}, "two categories have the id 2"),
    ],
)
def test_errors_name_the_file_and_the_record(content, read, section, change, message):
    content[section][0] |= change
    with pytest.raises(ValueError, match=f"labels.json: .*{message}"):
        read(content)


def test_a_roboflow_export(reference):
    dataset = read_annotations(reference / "data/court-outlines/_annotations.coco.json", pairs=False)
    assert (len(dataset.records), sum(len(r.instances) for r in dataset.records)) == (66, 237)
    assert dataset.categories["basketball-court"] == 3


def test_soba_is_found_from_above_and_in_version_1(tmp_path):
    root = tmp_path / "SOBA"
    (root / "annotations").mkdir(parents=True)
    files = [root / "annotations" / name for name in ("SOBA_train.json", "SOBA_val.json")]
    with pytest.raises(ValueError, match="is not SOBA"):
        find_soba(root)
    for file in files:
        file.touch()
    assert find_soba(tmp_path) == find_soba(root) == (*files, root / "SOBA")


@pytest.mark.parametrize("seed", range(10))
def test_draw_mask_is_nearest_neighbour_resizing(seed):
    rng = np.random.default_rng(seed)
    mask = random_block(rng, (400, 601)) ^ (rng.random((400, 601)) < seed % 2 / 10)
    assert (draw_mask(encode(mask), mask.shape) == mask).all()
    assert (
        draw_mask(encode(mask), (800, 1803), (5, 7, 900, 300)) == mask.repeat(2, 0).repeat(3, 1)[7:300, 5:900]
    ).all()
    assert (draw_mask(encode(mask), (80, 601)) == mask[2::5]).all()


@pytest.mark.parametrize("name", ["L.png", "P.png", "RGBA.png", "LA.png", "16.png", "16.tif", "CMYK.JPG", "RGB.webp"])
def test_images_read_as_a_viewer_shows_them(tmp_path, name):
    shown = np.where(block(0, 0, 32, 40), 255, 102).astype(np.uint8)
    mode, image = name.split(".")[0], Image.fromarray(shown)
    if mode == "16":
        image = Image.fromarray(shown.astype(np.uint16) * 257)
    elif mode.endswith("A"):  # black, but transparent, where a viewer shows white
        image = Image.fromarray(np.dstack([shown % 255, 255 * (shown < 255)]).astype(np.uint8)).convert(mode)
    else:
        image = image.convert(mode)
    image.save(tmp_path / name, lossless=True, quality=100)
    rgb = read_image(tmp_path / name)
    assert rgb.dtype == np.uint8 and np.abs(rgb - np.dstack([shown] * 3).astype(int)).max() <= 1


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    (tmp_path / "huge.ppm").write_bytes(b"P6 20000 20000 255 ")
    with pytest.raises(ValueError, match=r"huge.ppm: 20000x20000 is over the limit of 250,000,000"):
        read_image(tmp_path / "huge.ppm")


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
    assert (masks[0, 0] == thing).all() and ((pasted == (255, 0, 0)).all(2) == masks[:, 0].any(0)).all()
    assert np.abs(pasted[masks[1, 1]].mean(0) - (45, 54, 90)).max() < 1 and pasted[masks[1, 1]].std(0).min() > 4
    assert (pasted == image)[~masks[1].any(0)].all()


def test_augmentation_keeps_masks_on_their_pixels(content, read, tmp_path):
    Image.fromarray(block(*BOXES[0]) | block(*BOXES[2])).convert("RGB").save(tmp_path / "é 影/a.png")
    (record,), heights, counts = read(content).records, set(), set()
    for seed in range(40):
        image, masks, _ = augment(record, np.random.default_rng(seed), 2, 200, 1333, paste=True)
        objects = masks[:, 0].any(0)
        assert ((image[..., 0] > 127) != objects).sum() < 0.03 * objects.sum() and masks.any((2, 3)).all()
        heights.add(len(image)), counts.add(len(masks))
    assert heights == {160, 168, 176, 184, 192, 200} and counts == {2, 3}


def test_an_epoch_shows_each_image_and_processes_split_each_batch():
    records = [data.Record(i, None, (10, 5 + i)) for i in range(12)]

    def view(record, rng):
        image = np.full((*record.size, 3), rng.integers(256), np.uint8)
        return Sample(image, np.ones((1, 1, *record.size), bool), np.array([record.id]))

    def shown(step, **options):
        parts = Batches(records, view, 4, **options)[step]
        return [(int(label), int(image[0, 0, 0])) for part in parts for label, image in zip(part.labels, part.images)]

    assert sorted(label for step in (3, 4, 5) for label, _ in shown(step)) == list(range(12))
    assert sorted(shown(1)) == sorted(x for rank in (0, 1) for x in shown(1, parts=2, rank=rank, processes=2))
    assert shown(1) != shown(1, seed=1)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", [2, 3, 6, 8])
def test_exif_rotation(content, read, tmp_path, suffix, orientation):
    shown, exif = block(0, 0, 16, 8), Image.Exif()
    exif[274] = orientation
    stored = np.fliplr(shown) if orientation == 2 else np.rot90(shown, {3: 2, 6: 1, 8: -1}[orientation])
    Image.fromarray(stored).convert("RGB").save(tmp_path / f"a.{suffix}", exif=exif)
    (record,) = read(content | {"images": [{"id": 1, "file_name": f"a.{suffix}"}]}).records
    assert record.size == shown.shape and ((read_image(record.path)[..., 0] > 127) == shown).all()


def test_a_damaged_image_stops_the_check(content, read, tmp_path):
    Image.effect_noise((60, 40), 50).save(path := tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(ValueError, match=r"image 1 \(a.jpg\): cannot read .*truncated"):
        read(content | {"images": [{"id": 1, "file_name": "a.jpg"}]})
