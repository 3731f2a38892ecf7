"""The two tools that run other commands."""

import json

import pytest
from helpers import call

from tools import ablate, bench

pytestmark = pytest.mark.slow


def test_ablate_runs_the_papers_rows_on_both_of_sobas_splits(run, scenes, tmp_path, capsys):
    soba = tmp_path / "SOBA"
    (soba / "annotations").mkdir(parents=True)
    (soba / "SOBA").symlink_to(scenes[1])
    content = json.loads(scenes[0].read_text())
    for name in ("train_relation", "val"):
        (soba / f"annotations/SOBA_{name}_v2.json").write_text(json.dumps(content))
    for image in content["images"]:  # the wrong picture for every label
        image["file_name"] = f"train-0000{image['id'] % 4 + 1}.jpg"
    (soba / "annotations/SOBA_challenge_v2.json").write_text(json.dumps(content))

    scores = []
    for split in ("", "--split challenge"):
        options = f"shadow --only d1 box --seeds 1 --epochs 1 --lr 0 --points 64 {split} --data"
        call(ablate, options, soba, "--init", run / "last.pt", "--out", tmp_path)
        scores.append(float(capsys.readouterr().out.split("| d1 |")[1].split("|")[0]))
    assert scores[0] > 30 and scores[1] < 5
    settings = json.loads((tmp_path / "shadow/box-0/settings.json").read_text())
    assert (settings["variant"], settings["box_aware"], settings["direction"]) == (
        "d3",
        True,
        False,
    )


def test_bench_scores_the_fast_paths_beside_the_plain_one(run, scenes, tmp_path):
    options = "--weights", run / "last.pt", "--labels", scenes[0], "--json", tmp_path / "a.json"
    call(bench, "--only accuracy", *options)
    figures = json.loads((tmp_path / "a.json").read_text())["figures"]
    plain, float32, default = (figure["figure"] for figure in figures)
    assert plain > 30 and float32 == pytest.approx(plain, abs=0.3) and default > 30


def test_bench_reports_its_figures(run, tmp_path):
    call(bench, "--only parts --weights", run / "last.pt", "--json", tmp_path / "a.json")
    figures = json.loads((tmp_path / "a.json").read_text())["figures"]
    assert [(figure["part"], figure["unit"]) for figure in figures] == [("parts", "x")] * 3
