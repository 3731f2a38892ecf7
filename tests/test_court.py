import json
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import pytest

from court import detect_court, draw_court, main, read_rgb

FLOOR = np.array([(0.25, 0.45), (0.9, 0.42), (0.97, 0.8), (0.04, 0.84)])  # in shares of the frame
WOOD = (215, 170, 115)


def arena(width: int, height: int, colour: tuple[int, int, int] = WOOD) -> np.ndarray:
    """An unevenly lit floor with a painted key, a line, a player, a crowd and a wooden board."""

    def pixels(*points: tuple[float, float]) -> np.ndarray:
        return (np.array(points) * (width, height)).round().astype(np.int32)

    crowd = np.random.default_rng(0).integers(0, 110, (60, 80, 3), np.uint8)
    rgb = cv2.resize(crowd, (width, height), interpolation=cv2.INTER_NEAREST)
    cv2.fillConvexPoly(rgb, pixels((0, 0.4), (1, 0.38), (1, 0.86), (0, 0.9)), (30, 50, 130))
    cv2.fillConvexPoly(rgb, pixels(*FLOOR), colour)
    cv2.fillConvexPoly(rgb, pixels((0.5, 0.32), (0.65, 0.32), (0.65, 0.37), (0.5, 0.37)), colour)
    cv2.fillConvexPoly(
        rgb, pixels((0.196, 0.55), (0.4, 0.54), (0.36, 0.68), (0.12, 0.69)), (170, 30, 40)
    )
    cv2.polylines(
        rgb, [pixels((0.7, 0.43), (0.75, 0.81))], False, (255, 255, 255), max(width // 400, 1)
    )
    cv2.fillConvexPoly(
        rgb, pixels((0.8, 0.31), (0.82, 0.31), (0.82, 0.44), (0.8, 0.44)), (20, 20, 20)
    )
    return (rgb * np.linspace(0.75, 1, width)[:, None]).astype(np.uint8)


def iou(ours: np.ndarray, truth: list[np.ndarray], shape: tuple[int, ...]) -> float:
    a, b = (
        cv2.fillPoly(
            np.zeros(shape[:2], np.uint8),
            [polygon.round().astype(np.int32) for polygon in polygons],
            1,
        )
        for polygons in ([ours], truth)
    )
    return np.logical_and(a, b).sum() / np.logical_or(a, b).sum()


@pytest.mark.parametrize("colour", [WOOD, (200, 200, 210), (90, 170, 120)])
@pytest.mark.parametrize("width, height", [(320, 240), (1920, 1080), (601, 599)])
def test_drawn_court(width: int, height: int, colour: tuple[int, int, int]) -> None:
    rgb = arena(width, height, colour)
    court = detect_court(rgb)
    assert court.found
    assert court.polygon.dtype == np.float32 and cv2.isContourConvex(court.polygon)
    assert iou(court.polygon, [FLOOR * (width, height)], rgb.shape) > 0.93
    assert court.lines.shape[1] == 4

    x0, y0, x1, y1 = court.crop
    assert all(type(value) is int for value in court.crop)
    assert 0 <= x0 <= 0.04 * width and 0.97 * width <= x1 <= width
    assert (
        0.15 * height < y0 <= 0.31 * height
    )  # drops the roof but keeps the head of the player on the far edge
    assert 0.44 * height < y1 < height  # and the feet


@pytest.mark.parametrize("rows, feet", [(480, 390), (480, 424), (400, 395)])
def test_crop_drops_bare_floor_but_nobody_on_it_or_just_before_it(rows: int, feet: int) -> None:
    rgb = arena(640, 480)[:rows]
    assert detect_court(rgb).crop[3] < feet
    rgb[feet - 60 : feet, 300:314] = 20
    assert detect_court(rgb).crop[3] >= feet


def test_repeatable_and_leaves_the_frame_alone() -> None:
    rgb = arena(640, 480)[:, ::-1]  # a view, as a flip gives
    before = rgb.copy()
    first, second = detect_court(rgb), detect_court(rgb)
    assert first.crop == second.crop
    assert np.array_equal(first.polygon, second.polygon) and np.array_equal(
        first.lines, second.lines
    )
    assert not np.array_equal(draw_court(rgb, first), rgb)
    assert np.array_equal(rgb, before)


@pytest.mark.parametrize("content", ["black", "white", "noise", "horizon"])
@pytest.mark.parametrize(
    "width, height", [(640, 480), (9, 5), (1, 1), (32, 32), (4000, 33), (33, 4000)]
)
def test_no_court_gives_the_whole_frame(width: int, height: int, content: str) -> None:
    rgb = np.full((height, width, 3), 255 * (content != "black"), np.uint8)
    if content == "noise":
        rgb = np.random.default_rng(0).integers(0, 256, rgb.shape, np.uint8)
    if content == "horizon":
        rgb[height // 2 :] = (60, 90, 40)
    court = detect_court(rgb)
    assert not court.found
    assert court.crop == (0, 0, width, height)
    assert court.polygon.tolist() == [[0, 0], [width, 0], [width, height], [0, height]]
    assert court.lines.shape[1] == 4
    assert draw_court(rgb, court).shape == rgb.shape


@pytest.mark.parametrize(
    "frame",
    [
        None,
        np.zeros((8, 8, 3)),
        *(np.zeros(shape, np.uint8) for shape in [(8, 8), (8, 8, 4), (0, 8, 3)]),
    ],
)
def test_other_input_is_refused(frame: np.ndarray) -> None:
    with pytest.raises(ValueError, match="uint8 RGB"):
        detect_court(frame)


def test_command(tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    (tmp_path / "deep").mkdir()
    cv2.imwrite(str(tmp_path / "frame.png"), arena(640, 480)[..., ::-1])
    cv2.imwrite(str(tmp_path / "deep/frame.PNG"), np.zeros((5, 9), np.uint8))
    out = tmp_path / "out"
    for _ in range(2):  # the second run must not take the first one's drawings for frames
        assert main([str(tmp_path), "--out", str(out)]) == 0
        assert sorted(read_rgb(path).shape for path in out.iterdir()) == [(5, 9, 3), (480, 640, 3)]
        printed = capsys.readouterr().out
        assert printed.count("no court") == 1 and "mean of 2" in printed


def test_command_names_what_it_skips(tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    cv2.imwrite(str(tmp_path / "good.png"), arena(320, 240))
    (tmp_path / "text.jpg").write_text("not an image")
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "folder").mkdir()
    bad = ["text.jpg", "empty.jpg", "folder", "missing.jpg"]
    assert (
        main(
            [*(str(tmp_path / name) for name in [*bad, "good.png"]), "--out", str(tmp_path / "out")]
        )
        == 1
    )
    errors = capsys.readouterr().err
    assert all(f"{name}: skipped" in errors for name in bad)
    assert len(list((tmp_path / "out").iterdir())) == 1

    with pytest.raises(SystemExit):
        main([str(tmp_path), "--out", str(tmp_path / "good.png")])
    assert "output folder" in capsys.readouterr().err


def labelled_frames(
    path: Path, images: Path, category: str | None = None
) -> Iterator[tuple[np.ndarray, list[dict]]]:
    coco = json.loads(path.read_text())
    ids = {entry["id"] for entry in coco["categories"] if category in (None, entry["name"])}
    for image in coco["images"]:
        labels = [
            a
            for a in coco["annotations"]
            if a["image_id"] == image["id"] and a["category_id"] in ids
        ]
        yield read_rgb(images / image["file_name"]), labels


@pytest.mark.parametrize("split, area", [("train.json", 0.55), ("val.json", 0.65)])
def test_real_crops_keep_people_whole(reference: Path, split: str, area: float) -> None:
    folder = reference / "data/basketball"
    whole, areas = [], []
    for rgb, people in labelled_frames(folder / split, folder / "images"):
        x0, y0, x1, y1 = detect_court(rgb).crop
        areas.append((x1 - x0) * (y1 - y0) / rgb[..., 0].size)
        boxes = [person["bbox"] for person in people]
        whole += [x0 <= x and y0 <= y and x + w <= x1 and y + h <= y1 for x, y, w, h in boxes]
    print(f"{sum(whole)} of {len(whole)} people whole, in {np.mean(areas):.1%} of the area")
    assert np.mean(whole) >= 0.99
    assert np.mean(areas) <= area


def test_real_floors_match_their_outlines(reference: Path) -> None:
    folder = reference / "data/court-outlines"
    scores = []
    for rgb, courts in labelled_frames(
        folder / "_annotations.coco.json", folder, "basketball-court"
    ):
        truth = [np.reshape(part, (-1, 2)) for court in courts for part in court["segmentation"]]
        scores.append(iou(detect_court(rgb).polygon, truth, rgb.shape))
    assert np.median(scores) >= 0.70


def test_real_photos_have_no_court(reference: Path) -> None:
    photos = sorted((reference / "data/photos").glob("*.jpg"))
    assert photos and not any(detect_court(read_rgb(path)).found for path in photos)
