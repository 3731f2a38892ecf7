"""Files work when copied out alone, the docs' examples run, and so does the installed package."""

import os
import re
import shutil
import subprocess
import sys

import cv2
import pytest
from helpers import ROOT

import export
from fis import FIS

TINY = "fis.Config(dim=64, width=8, depths=(1, 1, 1, 1))"
# What each file is for, from end to end. losses.py is given the output of a copied fis.py.
USES = {
    "fis": f"""
        model = fis.FIS({TINY}).eval()
        model.save("a.pt")
        image = torch.rand(1, 3, 64, 64) * 255
        a, b = (m(image).predictions[-1].masks for m in (model, fis.FIS.load("a.pt")))
        assert a.shape == (1, 16, 2, 8, 8) and torch.equal(a, b)""",
    "losses fis": f"""
        model = fis.FIS({TINY})
        masks = torch.rand(2, 2, 64, 64) > 0.5
        targets = losses.Targets(masks, torch.zeros(2, dtype=torch.long), [2])
        output = model(torch.rand(1, 3, 64, 64) * 255)
        sum(losses.overall_loss(output, targets, model.decoder.guided).values()).backward()
        assert all(p.grad.isfinite().all() for p in model.parameters())""",
    "court miss synthetic": """
        image, masks, labels = synthetic.court_scene(rng)
        found = court.detect_court(image)
        donors = [miss.cut_out(image, m, 0, miss.Role.PLAYER, found.polygon) for m in masks]
        sample = image, masks, labels, found.polygon, donors, rng
        counts = [len(miss.augment(*sample)[1]) for _ in range(3)]
        assert found.found and max(counts) > len(masks)""",
    "metrics synthetic": """
        from pycocotools.mask import encode
        truth, found = metrics.Results(), metrics.Results()
        pair = [encode(np.asfortranarray(mask)) for mask in synthetic.shadow_scene(rng)[1][0]]
        truth.add(1, pair), found.add(1, pair[::-1], 0.9), found.add(1, pair, 0.8)
        assert metrics.score(truth, found)["soap_segm"] == 50""",
}


@pytest.mark.parametrize("names", USES)
def test_files_work_when_copied_out(names, tmp_path):
    siblings = "|".join([path.stem for path in ROOT.glob("*.py")] + ["support", "tools"])
    code = "import numpy as np; rng = np.random.default_rng(0)\n" + "import torch\n" * (
        "fis" in names
    )
    for name in names.split():
        source = (ROOT / f"{name}.py").read_text("utf-8")
        assert not re.search(rf"(?m)^(from|import) ({siblings})\b", source)
        (tmp_path / f"{name}.py").write_text(source, "utf-8")
        code += f"import {name}\n"
    subprocess.run(
        [sys.executable, "-E", "-c", f"{code}if True:{USES[names]}"], cwd=tmp_path, check=True
    )


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("index", range(3), ids=["decoder", "soap", "mask r-cnn"])
def test_the_ports_in_the_docs(index):
    exec(examples("docs/porting.md")[index], names := {})
    if index == 1:
        assert names["figures"]["soap50_segm"] == 100 > names["figures"]["soap_segm"]
    else:
        assert names["loss"].isfinite() and next(names["model"].parameters()).grad.any()


def install(folder):
    source, site = folder / "source", folder / "site"
    shutil.copytree(
        ROOT,
        source,
        ignore=shutil.ignore_patterns(".*", "runs", "predictions", "build", "*.egg-info"),
    )
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    subprocess.run([*pip, "--target", site, source], check=True)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "fastinstshadow"}
    return site


@pytest.fixture(scope="module")
def onnx_file(plus_run, tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "model.onnx"
    export.export(FIS.load(plus_run / "last.pt"), path)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("installed", [False, True], ids=["clone", "installed"])
def test_every_example_in_the_docs(installed, plus_run, onnx_file, scenes, tmp_path):
    work = tmp_path / "work"
    shutil.copytree(plus_run, work / "runs/plus")
    shutil.copytree(scenes[1], work / "photos")
    shutil.copy(scenes[0], work / "photos/labels.json")
    shutil.copy(scenes[1] / "train-00001.jpg", work / "photo.jpg")
    shutil.copy(onnx_file, work)
    writer = cv2.VideoWriter(
        str(work / "clip.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 10, (128, 128)
    )
    writer.write(cv2.imread(str(work / "photo.jpg")))
    writer.release()

    pages = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]
    code = "\n".join(example for page in pages for example in examples(page))
    modules = "|".join([path.stem for path in ROOT.glob("*.py")] + ["support"])
    code = re.sub(r"from fastinstshadow import", "import", code).replace(
        "from fastinstshadow.", "from "
    )
    path = ROOT
    if installed:
        path = install(tmp_path)
        code = re.sub(rf"(?m)^from ({modules})\b", r"from fastinstshadow.\1", code)
        code = re.sub(rf"(?m)^import ({modules})$", r"from fastinstshadow import \1", code)
        code += """
import importlib, pkgutil, sys, fastinstshadow
found = [m.name for m in pkgutil.walk_packages(fastinstshadow.__path__, "fastinstshadow.")]
assert len([importlib.import_module(name) for name in found]) > 40"""
        for name in modules.split("|"):  # a user's own files of the same names
            (work / f"{name}.py").write_text(f"raise SystemExit('imported the wrong {name}')")
    options = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(path)}, "check": True}
    subprocess.run([sys.executable, "-c", code], **options)
    assert cv2.imread(str(work / "seen.png")).shape == (128, 128, 3)
    alpha = cv2.imread(str(work / "cut-out.png"), cv2.IMREAD_UNCHANGED)[..., 3]
    assert alpha.max() > 200 and alpha.min() == 0

    if installed:
        for command in ("predict", "look"):
            subprocess.run(
                [path / "bin/fis", command, "photo.jpg", "--weights", "runs/plus/last.pt"],
                **options,
            )
        assert (work / "predictions/1/predictions.json").exists() and (work / "look.png").exists()


def test_imports_run_one_way():
    commands = "train|evaluate|predict|export|tools"
    for path in [*ROOT.glob("*.py"), *ROOT.glob("support/*.py")]:
        source = path.read_text("utf-8")
        assert not re.search(rf"(?m)^ *(from|import) ({commands})\b", source), path
        if path.stem not in [*commands.split("|"), "court", "options"]:
            assert not re.search(r"argparse|import.*\boptions\b|support\.options", source), path
