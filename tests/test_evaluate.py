"""Result files that fit the labels are scored, and those that do not are explained."""

import json
import random
import shutil

import pytest
import torch
from helpers import call

import evaluate
from metrics import FILES
from support import options
from support.labels import read_annotations
from support.scoring import ground_truth


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (0, lambda _: None, "expected a list of COCO results, not None"),
        (0, lambda entries: [None, *entries], "expected a list"),
        (
            0,
            lambda entries: [e | {"category_id": e["category_id"] - 1} for e in entries],
            "category 0 is not one of",
        ),
        (
            0,
            lambda entries: [e | {"association_id": None} for e in entries],
            "shares an 'association_id'",
        ),
        (
            1,
            lambda entries: [e | {"bbox": [1, 2]} for e in entries],
            "result 1: .*bbox of four numbers",
        ),
        (1, lambda entries: [e | {"score": None} for e in entries], "result 1: "),
        (1, lambda entries: [e | {"segmentation": None} for e in entries], "segmentation is null"),
        (
            1,
            lambda entries: [e | {"image_id": 99} for e in entries],
            "image 99 is not in the label file",
        ),
        (1, None, "soba_association_results.json is missing"),
    ],
)
def test_results_that_do_not_fit(scenes, tmp_path, file, change, message):
    ground_truth(read_annotations(scenes[0], pairs=True)).write(tmp_path)
    assert evaluate.evaluate(scenes[0], results=tmp_path)["soap_segm"] == 100
    path = tmp_path / FILES[file]
    path.write_text(json.dumps(change(json.loads(path.read_text())))) if change else path.unlink()
    with pytest.raises(ValueError, match=message):
        evaluate.evaluate(scenes[0], results=tmp_path)


def test_results_for_an_unlabelled_file_carry_its_ids(plus_run, scenes, tmp_path):
    content = {
        "images": [{"id": 40, "file_name": "train-00001.jpg"}],
        "categories": [],
        "annotations": [],
    }
    (tmp_path / "test.json").write_text(json.dumps(content))
    command = (
        evaluate,
        "--annotations",
        tmp_path / "test.json",
        "--images",
        scenes[1],
        "--weights",
        plus_run / "last.pt",
    )
    with pytest.raises(ValueError, match="no labels to score on; --out"):
        call(*command)
    call(*command, "--out", tmp_path)
    assert {entry["image_id"] for entry in json.loads((tmp_path / FILES[1]).read_text())} == {40}


def test_sobas_challenge_split(plus_run, scenes, tmp_path, capsys):
    shutil.copytree(scenes[1], tmp_path / "SOBA")
    (tmp_path / "annotations").mkdir()
    shutil.copy(scenes[0], tmp_path / "annotations/SOBA_challenge_v2.json")
    call(evaluate, "--data", tmp_path, "--split challenge --weights", plus_run / "last.pt")
    printed = capsys.readouterr().out
    assert "SOBA_challenge_v2.json: 4 images" in printed and "soap_segm" in printed


def test_a_lack_of_memory_or_of_a_compiler_is_one_line(monkeypatch):
    monkeypatch.setattr("warnings.formatwarning", None)
    monkeypatch.setattr("gc.freeze", lambda: None)
    with pytest.raises(SystemExit, match="error: out of memory; lower --size"):
        options.run(lambda: torch.empty(2**60, dtype=torch.uint8))
    with (
        torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}),
        pytest.raises(SystemExit, match="error: --compile needs a C"),
    ):
        options.run(lambda: torch.compile(lambda x: x + 1)(torch.ones(3)))


@pytest.mark.parametrize("seed", range(3))
def test_real_labels_without_links_score_as_with_them(reference, tmp_path, seed):
    folder = reference / "data/shadow-photos"
    content = json.loads((folder / "val.json").read_text())
    for annotation in content["annotations"]:
        del annotation["association"]
    random.Random(seed).shuffle(content["annotations"])
    (tmp_path / "val.json").write_text(json.dumps(content))
    linked, unlinked = (
        evaluate.evaluate(f / "val.json", results=folder / "lisa") for f in (folder, tmp_path)
    )
    assert unlinked["soap_segm"] == pytest.approx(linked["soap_segm"], abs=1)


@pytest.mark.parametrize(
    "labels",
    [
        "link-lost-on-export/coco/annotations.json",
        "link-lost-on-export/labelme",
        "link-in-file-ignored/labels.json",
        "cvat-unset-link/annotations/instances_default.json",
        "label-studio-portrait/result.json",
    ],
)
def test_files_from_the_tools_own_exporters(reference, labels):
    case = reference / "cases" / labels.split("/")[0]
    images = case / "images/default" if "cvat" in labels else (reference / "cases" / labels).parent
    images = case / "labelme" if labels.endswith("labelme") else images
    figures = evaluate.evaluate(reference / "cases" / labels, results=case / "right", images=images)
    assert figures["soap50_segm"] == 100 and figures["soap_segm"] >= 90
