import base64
import io
import json

import numpy as np
import pytest
from helpers import block
from PIL import Image
from pycocotools import mask as coco

from support.images import read_image
from support.labels import read_annotations
from support.layouts import find_split, require_split
from support.masks import encode
from support.sources import read_sources

BOXES = [
    (2, 2, 12, 20),
    (12, 14, 30, 20),
    (35, 5, 45, 30),
    (45, 24, 58, 30),
]  # object, shadow, object, shadow
PAIRS = {(block(*BOXES[i]).tobytes(), block(*BOXES[i + 1]).tobytes()) for i in (0, 2)}


def polygon(x0, y0, x1, y1):
    return [[x0, y0, x1, y0, x1, y1, x0, y1]]


def compressed(mask):
    return {"size": list(mask.shape), "counts": encode(mask)["counts"].decode()}


def plain(mask):
    edges = np.flatnonzero(np.diff(mask.ravel("F"), prepend=False))
    return {
        "size": list(mask.shape),
        "counts": np.diff(edges, prepend=0, append=mask.size).tolist(),
    }


@pytest.fixture
def content():
    """The smallest valid file."""
    return {
        "images": [{"id": 1, "file_name": "é 影/a.png"}],
        "categories": [{"id": 1, "name": "object"}, {"id": 2, "name": "shadow"}],
        "annotations": [
            {
                "image_id": 1,
                "category_id": 1 + i % 2,
                "association": 1 + i // 2,
                "segmentation": polygon(*box),
            }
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
    return {
        tuple(coco.decode(mask).astype(bool).tobytes() for mask in i.masks)
        for i in dataset.records[0].instances
    }


@pytest.mark.parametrize("seed", range(30))
def test_files_as_tools_save_them(content, read, seed):
    rng, clean = np.random.default_rng(seed), read(content)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    image, ids, first = pick(0, 17, "frame"), pick((0, 1), (9, 4), ("b", "a")), pick(0, 5)
    content["images"] = [
        {"id": image, "file_name": pick("é 影/a.png", "é 影\\a.png", "./é 影/a.png")}
    ]
    content["images"][0] |= pick({}, {"width": 60, "height": 40}, {"width": "60", "height": 40.0})
    content["categories"] = [
        {"id": ids[1], "name": pick("Shadow", "SHADOWS ")},
        {"id": ids[0], "name": "Person"},
    ]
    content["categories"].insert(
        rng.integers(3), {"id": 99, "name": "shadow-project"}
    )  # as Roboflow adds
    for i, (annotation, box) in enumerate(zip(content["annotations"], BOXES)):
        annotation["image_id"], annotation["category_id"] = pick(image, str(image)), ids[i % 2]
        annotation["association"] = pick(int, str, float)(first + i // 2)
        annotation["segmentation"] = pick(
            polygon(*box), polygon(*box)[0], compressed(block(*box)), plain(block(*box))
        )
        annotation |= pick(
            {},
            {"iscrowd": 0},
            {"iscrowd": False},
            {"iscrowd": "0", "bbox": [0, 0, 1, 1], "area": 0},
        )
    rng.shuffle(content["annotations"])
    dataset = read(content, pick("utf-8", "utf-8-sig", "utf-16"))
    assert pairs_of(dataset) == PAIRS and not dataset.notes
    assert dataset.records[0].instances == clean.records[0].instances


def test_classes_go_by_name_and_unused_ones_drop_out(content, read):
    content["categories"] = [
        {"id": 2, "name": "Ball"},
        {"id": 0, "name": "all"},
        {"id": 1, "name": "player"},
    ]
    dataset = read(content, pairs=False)
    assert list(dataset.categories.items()) == [("ball", 2), ("player", 1)]
    assert {coco.toBbox(i.masks[0])[0]: i.label for i in dataset.records[0].instances} == {
        2: 1,
        12: 0,
        35: 1,
        45: 0,
    }


def test_flaws_are_named_and_handled(content, read):
    content["images"][0] |= {"width": 120, "height": 80}
    for annotation, box in zip(content["annotations"], BOXES):
        annotation["segmentation"] = polygon(*(2 * x for x in box))
    content["annotations"] += [
        {
            "id": 7,
            "image_id": 1,
            "category_id": 1,
            "association": 3,
            "segmentation": polygon(0, 0, 9, 9),
        },
        {"id": 8, "image_id": 1, "category_id": 1, "segmentation": []},
        {
            "id": 9,
            "image_id": 1,
            "category_id": 1,
            "iscrowd": 1,
            "segmentation": plain(block(0, 0, 9, 9)),
        },
    ]
    dataset = read(content)
    assert pairs_of(dataset) == PAIRS
    assert sorted(extra.crowd for extra in dataset.records[0].extras) == [False, True]
    for note in (
        "recorded as 120x80 but is 60x40",
        "annotation 7 has no shadow",
        "annotation 8 has an empty mask",
        "7 annotations: 4 trained on, 1 crowd, 1 unpaired, 1 empty",
    ):
        assert note in dataset.summary()


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("tool_follows_exif", [True, False])
def test_masks_of_a_rotated_photo_lie_on_what_a_viewer_shows(
    content, read, tmp_path, tool_follows_exif, orientation
):
    shown, exif = block(*BOXES[0]), Image.Exif()
    exif[274] = orientation
    stored = {5: shown.T, 6: np.rot90(shown), 7: np.rot90(shown, 2).T, 8: np.rot90(shown, -1)}[
        orientation
    ]
    Image.fromarray(stored).convert("RGB").save(tmp_path / "é 影/a.png", exif=exif)
    labelled = shown if tool_follows_exif else stored
    content["images"][0] |= {"height": labelled.shape[0], "width": labelled.shape[1]}
    content["annotations"] = [content["annotations"][0] | {"segmentation": compressed(labelled)}]
    (record,) = read(content, pairs=False).records
    assert (coco.decode(record.instances[0].masks[0]) == shown).all()
    assert ((read_image(record.path)[..., 0] > 0) == shown).all()


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        (
            "images",
            {"file_name": "gone.jpg"},
            r"cannot find 1 of its 1 images, such as gone.jpg, in .*--images",
        ),
        (
            "annotations",
            {"association": 2},
            "2 objects and 1 shadows share association 2 .annotation number 1, ",
        ),
        ("annotations", {"image_id": 5}, "annotation number 1: its image_id 5 is not in the file"),
        ("annotations", {"category_id": 5}, "its category_id 5"),
        (
            "annotations",
            {"segmentation": {"size": [40, 60]}},
            "annotation number 1: 'counts' is missing",
        ),
        (
            "annotations",
            {"segmentation": compressed(block(0, 0, 5, 5)) | {"size": [80, 60]}},
            "do not add up",
        ),
        ("annotations", {"segmentation": [[0, 0, 5, float("nan"), 9, 9]]}, "not a position"),
        ("images", {"width": float("inf"), "height": 40}, "infx40 is not the size of an image"),
        ("categories", {"id": 2}, "two categories have the id 2"),
    ],
)
def test_errors_name_the_file_and_the_record(content, read, section, change, message):
    content[section][0] |= change
    with pytest.raises(ValueError, match=f"labels.json: .*{message}"):
        read(content)


def test_a_roboflow_export(reference):
    dataset = read_annotations(
        reference / "data/court-outlines/_annotations.coco.json", pairs=False
    )
    assert (len(dataset.records), sum(len(r.instances) for r in dataset.records)) == (66, 237)
    assert dataset.categories["basketball-court"] == 3


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", [2, 3, 6, 8])
def test_exif_rotation(content, read, tmp_path, suffix, orientation):
    shown, exif = block(0, 0, 16, 8), Image.Exif()
    exif[274] = orientation
    stored = (
        np.fliplr(shown) if orientation == 2 else np.rot90(shown, {3: 2, 6: 1, 8: -1}[orientation])
    )
    Image.fromarray(stored).convert("RGB").save(tmp_path / f"a.{suffix}", exif=exif)
    (record,) = read(content | {"images": [{"id": 1, "file_name": f"a.{suffix}"}]}).records
    assert record.size == shown.shape and ((read_image(record.path)[..., 0] > 127) == shown).all()


def test_a_damaged_image_stops_the_check(content, read, tmp_path):
    Image.effect_noise((60, 40), 50).save(path := tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(ValueError, match=r"image 1 \(a.jpg\): cannot read .*truncated"):
        read(content | {"images": [{"id": 1, "file_name": "a.jpg"}]})


def relinked(content, link):
    """The file with `link(value)` in place of each association, and its shadows swapped."""
    records = [
        {k: v for k, v in a.items() if k != "association"} | link(a["association"])
        for a in content["annotations"]
    ]
    return content | {"annotations": [records[i] for i in (0, 3, 2, 1)]}


@pytest.mark.parametrize(
    "link",
    [
        lambda v: {"metadata": {"association": v}},
        lambda v: {"attributes": {"occluded": False, "Association": f" {v}"}},
        lambda v: {"attributes": [{"name": "association", "value": v}, "other"]},
        lambda v: {"association_id": v, "attributes": [{"name": "x"}]},
        lambda v: {"association": None, "group_id": v - 1},
    ],
)
def test_a_link_is_read_wherever_it_is_and_beats_position(content, read, link):
    content["annotations"][1]["association"], content["annotations"][3]["association"] = 2, 1
    crossed = {
        (block(*BOXES[i]).tobytes(), block(*BOXES[j]).tobytes()) for i, j in ((0, 3), (2, 1))
    }
    assert pairs_of(read(relinked(content, link))) == crossed


@pytest.mark.parametrize("unset", [-1, "", "__undefined__", None])
def test_an_unset_link_is_none(content, read, unset):
    labels = read(relinked(content, lambda v: {"association": unset if v == 1 else v}))
    assert len(pairs_of(labels)) == 1 and "2 trained on, 0 crowd, 2 unpaired" in labels.summary()
    assert pairs_of(read(relinked(content, lambda _: {"association": unset}))) == PAIRS


def test_a_tools_default_of_zero_is_no_link(content, read):
    assert pairs_of(read(relinked(content, lambda _: {"attributes": {"association": 0}}))) == PAIRS


def unlinked(content, *boxes):
    records = [
        {"image_id": 1, "category_id": kind, "segmentation": polygon(*box)} for kind, box in boxes
    ]
    return content | {"annotations": records}


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 2, 1), (2, 0, 1, 3), (1, 3, 2, 0)])
def test_without_links_position_pairs_in_any_order(content, read, order):
    labels = read(unlinked(content, *[(1 + i % 2, BOXES[i]) for i in order]))
    assert pairs_of(labels) == PAIRS and "position" in labels.summary()


def test_without_links_a_spare_object_is_named(content, read):
    labels = read(unlinked(content, (1, BOXES[2]), (1, BOXES[0]), (2, BOXES[1])))
    assert pairs_of(labels) < PAIRS and "number 1 has no shadow" in labels.summary()


def test_sobas_order_pairs_birds_that_fly_over_each_others_shadows(content, read):
    boxes = (1, (2, 2, 8, 8)), (2, (40, 30, 48, 34)), (1, (40, 2, 46, 8)), (2, (2, 30, 10, 34))
    wanted = {(block(*boxes[i][1]).tobytes(), block(*boxes[i + 1][1]).tobytes()) for i in (0, 2)}
    labels = read(unlinked(content, *boxes))
    assert pairs_of(labels) == wanted and "order and position disagree" in labels.summary()


def test_a_tie_stops(content, read):
    boxes = (1, (5, 15, 15, 25)), (1, (45, 15, 55, 25)), (2, (25, 0, 35, 10)), (2, (25, 30, 35, 40))
    with pytest.raises(
        ValueError, match=r"labels.json: image 1 .*ambiguous pairing.*'association'"
    ):
        read(unlinked(content, *boxes))


@pytest.mark.parametrize(("linked", "pairs"), [(True, True), (False, True), (False, False)])
def test_cvats_brush_masks_are_no_crowds(content, read, linked, pairs):
    content = relinked(
        content,
        lambda v: {
            "iscrowd": 1,
            "attributes": {"occluded": False, "association": v if linked else ""},
        },
    )
    assert "4 trained on, 0 crowd" in read(content, pairs=pairs).summary()


def test_pairs_that_cvat_merged_stop(content, read):
    merged = [
        {
            "image_id": 1,
            "category_id": 1 + i // 2,
            "attributes": {"occluded": False},
            "segmentation": polygon(*BOXES[i]) + polygon(*BOXES[i + 1]),
        }
        for i in (0, 2)
    ]
    with pytest.raises(ValueError, match=r"Group tool.*attribute named 'association'"):
        read(content | {"annotations": merged})


def test_a_shadow_in_two_records_and_a_box_among_masks(content, read):
    first = content["annotations"][1]
    content["annotations"][1:2] = [
        first | {"segmentation": polygon(x, 14, x + 9, 20)} for x in (12, 21)
    ]
    content["annotations"] += [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 5, 5]}]
    labels = read(content)
    assert (
        pairs_of(labels) == PAIRS
        and "5 trained on, 0 crowd, 0 unpaired, 1 empty" in labels.summary()
    )


@pytest.mark.parametrize(
    "names",
    [("object", "object_shadow"), ("shadow caster", "cast-shadow"), ("post", "shadow of object")],
)
def test_the_shadow_is_known_by_name(content, read, names):
    content["categories"] = [{"id": i, "name": name} for i, name in enumerate(names, 1)]
    assert pairs_of(read(content)) == PAIRS
    content["categories"][1]["name"] = "Schatten"
    with pytest.raises(ValueError, match="rename the shadows' category to 'shadow'"):
        read(content)


def test_label_studio_stretches_and_does_not_turn(content, read, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (40, 60)).save(tmp_path / "é 影/a.png", exif=exif)
    content["images"][0] |= {"width": 40, "height": 60}
    content["annotations"] = [content["annotations"][0] | {"segmentation": polygon(4, 6, 12, 30)}]
    (record,) = read(content | {"info": {"contributor": "Label Studio"}}, pairs=False).records
    assert coco.toBbox(record.instances[0].masks[0]).tolist() == [6, 4, 12, 16]


def test_a_photo_upside_down_by_exif_is_named(content, read, tmp_path):
    exif = Image.Exif()
    exif[274] = 3
    Image.new("RGB", (60, 40)).save(tmp_path / "é 影/a.png", exif=exif)
    assert "a.png): has EXIF orientation 3" in read(content).summary()


def test_a_labelme_folder(tmp_path):
    Image.new("RGB", (60, 40)).save(tmp_path / "a.png")
    Image.new("1", (13, 6), 1).save(bitmap := io.BytesIO(), "PNG")
    shapes = [
        {"label": "post", "group_id": 0, "shape_type": "rectangle", "points": [[12, 10], [2, 2]]},
        {
            "label": "Shadow",
            "group_id": 5,
            "shape_type": "mask",
            "points": [[45, 24], [57, 29]],
            "mask": base64.b64encode(bitmap.getvalue()).decode(),
        },
        {"label": "post", "group_id": 0, "shape_type": "rectangle", "points": [[2, 10], [12, 20]]},
        {"label": "post", "group_id": 5, "points": [[35, 5], [45, 5], [45, 30], [35, 30]]},
        {
            "label": "shadow",
            "group_id": 0,
            "shape_type": "rectangle",
            "points": [[12, 14], [30, 20]],
        },
        {"label": "post", "group_id": None, "shape_type": "point", "points": [[1, 1]]},
    ]
    (tmp_path / "labels").mkdir()
    file = {"shapes": shapes, "imagePath": "..\\a.png", "imageHeight": 40, "imageWidth": 60}
    (tmp_path / "labels/a.json").write_text(json.dumps(file), "utf-8-sig")
    labels = read_annotations(str(tmp_path / "labels"), pairs=True)
    assert (
        pairs_of(labels) == PAIRS
        and "paired by 'group_id'" in labels.summary()
        and labels.fates["empty"] == 1
    )


LAYOUTS = {
    "roboflow": ["train/_annotations.coco.json", "train", "valid/_annotations.coco.json", "valid"],
    "cvat": [
        "annotations/instances_Train.json",
        "images/Train",
        "annotations/instances_Validation.json",
        "images/Validation",
    ],
    "coco": [
        "annotations/instances_train2017.json",
        "train2017",
        "annotations/instances_val2017.json",
        "val2017",
    ],
}


def lay_out(folder, content, layout, name="a.png"):
    for i in (0, 2):
        file, images = folder / layout[i], folder / layout[i + 1]
        file.parent.mkdir(exist_ok=True), images.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (60, 40), (i, i, i)).save(images / "a.png")
        file.write_text(
            json.dumps(
                content
                | {
                    "images": [{"id": 1, "file_name": name}],
                    "annotations": content["annotations"][i:],
                }
            )
        )


@pytest.mark.parametrize("name", ["a.png", "/data/upload/4/a.png", "..\\..\\media\\a.png"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_split_reads_its_own_pictures(content, tmp_path, layout, name):
    lay_out(tmp_path, content, LAYOUTS[layout], name)
    sources = read_sources({"data": tmp_path})
    assert [read_image(labels.records[0].path).max() for labels in sources[:2]] == [0, 2]


def test_the_training_folder_is_not_taken_for_the_validation_one(content, tmp_path):
    lay_out(tmp_path, content, ["t.json", "one", "v.json", "two"])
    options = {"train": tmp_path / "t.json", "val": tmp_path / "v.json", "images": tmp_path / "one"}
    with pytest.raises(ValueError, match="--val-images"):
        read_sources(options)
    assert (
        read_sources(options | {"val_images": tmp_path / "two"}).val.records[0].path.parent.name
        == "two"
    )


def test_other_classes_are_not_matched_by_id(content, read, tmp_path):
    for file, names in (("t.json", ("cat", "dog")), ("v.json", ("car", "truck"))):
        categories = [{"id": i, "name": name} for i, name in enumerate(names, 1)]
        (tmp_path / file).write_text(json.dumps(content | {"categories": categories}))
    with pytest.raises(ValueError, match=r"'cat', 'dog'.*'car', 'truck'"):
        read_sources(
            {"train": tmp_path / "t.json", "val": tmp_path / "v.json", "task": "instances"}
        )


def test_soba_is_found_from_above_and_in_version_1(tmp_path):
    root = tmp_path / "SOBA"
    (root / "annotations").mkdir(parents=True)
    with pytest.raises(ValueError, match="holds no 'train' labels"):
        require_split(root, "train")
    for split, name in (
        ("train", "SOBA_train"),
        ("val", "SOBA_val"),
        ("challenge", "SOBA_challenge_v2"),
    ):
        (file := root / f"annotations/{name}.json").touch()
        assert find_split(tmp_path, split) == find_split(root, split) == file
