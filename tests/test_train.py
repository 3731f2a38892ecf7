import csv
import json
import os
import subprocess
import sys
import time

import pytest
import torch
from helpers import ROOT, call
from safetensors.torch import save_file

import evaluate
import prepare
import recipe
import run_folder
import soup
import synthetic
import train
from data import read_annotations
from fis import FIS, Config, read_checkpoint
from trainer import PATIENCE, Trainer, learning_rate

TINY = "--backbone none --size 64 --points 64 --device cpu --precision fp32"
CPU = torch.device("cpu")


def rows(folder):
    return list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))


def test_a_tiny_run_overfits(run):
    assert float(rows(run)[-1]["soap_segm"]) >= 40 and float(rows(run)[-1]["soap50_segm"]) >= 90
    files = {"last.pt", "best.pt", "settings.json", "metrics.csv", "curves.png", "samples.jpg", "predictions.jpg"}
    assert {path.name for path in run.iterdir()} == files


def test_weights_and_their_result_files_score_as_in_training(run, scenes, tmp_path):
    labels = ["--annotations", scenes[0], "--json", tmp_path / "scores.json"]
    for source in (["--weights", run / "last.pt", "--images", scenes[1], "--out", tmp_path], ["--results", tmp_path]):
        call(evaluate, *labels, *source)
        figures = json.loads((tmp_path / "scores.json").read_text())
        for key in ("soap_segm", "soap_bbox", "association_segm", "association_bbox", "instance_segm", "instance_bbox"):
            assert figures[key] == pytest.approx(float(rows(run)[-1][key]), abs=1e-4)


def test_a_finished_run_is_kept(run, capsys):
    before = (run / "last.pt").stat().st_mtime_ns
    with pytest.raises(ValueError, match="already holds a run"):
        call(train, "--out", run)
    with pytest.raises(ValueError, match=r"--epochs was 200, not 3; --lr was 0.0006, not 0.1$"):
        call(train, "--resume --lr 0.1 --epochs 3 --size 128 --out", run)
    call(train, "--resume --out", run)
    assert "is finished" in capsys.readouterr().out and (run / "last.pt").stat().st_mtime_ns == before


def test_default_folders_are_numbered_and_the_latest_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("d1", "d1-2", "d1-3"):
        folder, settings = run_folder.claim(None, {}, resume=False)
        assert folder.name == name and run_folder.claim(None, {}, resume=True) == (folder, settings)


def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    options = f"{TINY} --scenes 8 --epochs 6 --swa --gridmask --eval-every 6".split()
    options += [
        "--train",
        str(tmp_path / "annotations/SOBA_train_relation_v2.json"),
        "--images",
        str(tmp_path / "SOBA"),
    ]
    synthetic.write_shadows(tmp_path, 6, 1, size=64)
    killed = tmp_path / "killed"
    process = subprocess.Popen([sys.executable, ROOT / "train.py", *options, "--save-every", "0", "--out", killed])
    while process.poll() is None and not ((killed / "last.pt").exists() and (killed / "last.pt.partial").exists()):
        time.sleep(0.005)
    process.kill()  # in the middle of a save
    process.wait()
    assert 0 < read_checkpoint(killed / "last.pt")[2]["counters"][0] < 12
    call(train, *options, "--resume --out", killed)
    call(train, *options, "--out", tmp_path / "unbroken")
    weights = [read_checkpoint(tmp_path / name / "last.pt")[1] for name in ("killed", "unbroken")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert rows(killed) == rows(tmp_path / "unbroken")


def test_two_processes_are_one_larger_batch(run, scenes, tmp_path):
    """At rate 0 the weights stay, so the scores must be equal, and the losses differ only by their random points."""
    data = ["--train", scenes[0], "--val", scenes[0], "--images", scenes[1], "--init", run / "last.pt"]
    options = [*TINY.split(), *map(str, data), *["--size", "128", "--points", "4096", "--epochs", "2", "--lr", "0"]]
    options += ["--eval-every", "2"]
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    two = [*launch, ROOT / "train.py", *options, "--accumulate", "2", "--out", tmp_path / "two"]
    subprocess.run(two, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    call(train, *options, "--out", tmp_path / "one")
    (one,), (two,) = rows(tmp_path / "one"), rows(tmp_path / "two")
    assert float(two["soap_segm"]) == pytest.approx(float(one["soap_segm"])) and float(one["soap_segm"]) > 0
    assert float(two["loss"]) == pytest.approx(float(one["loss"]), rel=0.05)
    moments = [read_checkpoint(tmp_path / name / "last.pt")[2]["optimizer"]["state"] for name in ("one", "two")]
    a, b = (torch.cat([state["exp_avg"].flatten() for state in own.values()]).double() for own in moments)
    assert torch.cosine_similarity(a, b, 0) > 0.95 and 0.9 < b.norm() / a.norm() < 1.1


def test_the_court_task_runs_on_generated_courts(run, tmp_path, capsys):
    call(
        train,
        TINY,
        "--task court --size 128 --window 128 --scenes 2 --epochs 1 --repeat 2 --out",
        tmp_path,
        "--init",
        run / "best.pt",
    )
    classes = {"classes": ("ball", "player", "referee"), "category_ids": (3, 1, 2)}
    assert FIS.load(tmp_path / "last.pt").config == Config(
        1, "court", size=128, max_size=170, window=128, crop=True, **classes
    )
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("generated scenes", "6 tensors start afresh", "python predict.py"))


def test_soup_of_a_good_and_an_untrained_model(run, scenes, tmp_path):
    good = FIS.load(run / "last.pt")
    (untrained := FIS(good.config)).save(tmp_path / "untrained.pt")
    both = tmp_path / "untrained.pt", run / "last.pt"
    call(soup, *both, "--out", tmp_path / "uniform.pt")
    call(soup, *both, "--out", tmp_path / "greedy.pt", "--annotations", scenes[0], "--images", scenes[1])
    uniform, greedy = (FIS.load(tmp_path / f"{name}.pt").decoder.auxiliary for name in ("uniform", "greedy"))
    assert torch.equal(uniform, (good.decoder.auxiliary + untrained.decoder.auxiliary) / 2)
    assert torch.equal(greedy, good.decoder.auxiliary)


@pytest.fixture
def make_trainer(scenes):
    def make(steps=40, device=CPU, compile=False, **options):
        settings = recipe.resolve(
            {"backbone": "none", "size": 64, "points": 64, "batch": 2, "precision": "fp32"} | options
        )
        dataset = read_annotations(*scenes, pairs=True)
        config = prepare.configure(settings, dataset)
        return Trainer(FIS(config), settings, steps, device, compile), prepare.make_batches(settings, dataset, config)

    return make


def test_steps_that_are_not_finite_change_nothing_and_then_stop_the_run(make_trainer):
    trainer, batches = make_trainer()
    (good,) = batches[0]
    bad = [good._replace(images=good.images * torch.nan)]
    before = {name: tensor.clone() for name, tensor in trainer.model.state_dict().items()}
    assert trainer.update(bad) is None
    torch.testing.assert_close(trainer.model.state_dict(), before, atol=0, rtol=0)
    assert trainer.update([good]).isfinite().all() and (trainer.skipped, trainer.streak) == (1, 0)
    trainer.streak = PATIENCE - 1
    with pytest.raises(FloatingPointError, match=r"10 steps in a row .* not finite .proposal"):
        trainer.update(bad)


def test_a_diverged_model_never_replaces_a_checkpoint(scenes, tmp_path):
    with pytest.raises(FloatingPointError, match="not saved"):
        call(train, TINY, "--lr 1e30 --train", scenes[0], "--images", scenes[1], "--save-every 0 --out", tmp_path)
    assert not list(tmp_path.glob("*.pt"))


def test_swa_is_the_mean_of_the_late_weights_and_survives_resuming(make_trainer):
    trainer, batches = make_trainer(steps=100, swa=True, lr=0.01)
    seen = []
    for step in (59, 79, 89, 99):
        if step == 89:
            weights, state = trainer.result().state_dict(), trainer.state()
            trainer, _ = make_trainer(steps=100, swa=True, lr=0.01)
            trainer.restore(weights, state)
            assert torch.equal(trainer.model.decoder.auxiliary, seen[-1])
        trainer.step = step
        trainer.update(batches[step])
        seen.append(trainer.model.decoder.auxiliary.detach().clone())
    torch.testing.assert_close(trainer.result().decoder.auxiliary, sum(seen[1:]) / 3, atol=1e-6, rtol=0)


def test_the_strategies_have_switches(make_trainer):
    def terms(step, **options):
        torch.manual_seed(0)
        trainer, batches = make_trainer(**options)
        trainer.step = step
        return trainer.update(batches[0])

    both, neither, early = terms(30, box_aware=True), terms(30, direction=False), terms(29, box_aware=True)
    assert both[4] > 0 == neither[4] and both[2] > 5 * neither[2] and both[2] > 5 * early[2] and both[3] == neither[3]


def test_real_data_gets_the_papers_recipe(make_trainer):
    settings = recipe.resolve({"data": "SOBA"})
    assert (settings.epochs, settings.batch, settings.lr, settings.size, settings.points) == (100, 4, 1e-4, 800, 12544)
    assert [learning_rate(step, 21000) for step in (0, 999, 11000, 21000)] == pytest.approx([1e-3, 1, 0.5, 0])
    trainer, _ = make_trainer(backbone="imagenet", data="SOBA")
    groups = {id(p): (g["peak"], g["weight_decay"]) for g in trainer.optimizer.param_groups for p in g["params"]}
    model = trainer.model
    assert groups[id(model.backbone.layer3[0].conv2.weight)] == pytest.approx((1e-5, 0.05))
    assert groups[id(model.decoder.positions)] == groups[id(model.decoder.heads[0].norm.weight)] == (1e-4, 0)
    assert id(model.backbone.bn1.weight) not in groups and not model.backbone.bn1.training


def test_a_backbone_that_cannot_be_had_stops_the_run(tmp_path, monkeypatch):
    def offline(*_):
        raise ConnectionError("offline")

    monkeypatch.setattr(prepare, "hf_hub_download", offline)
    with pytest.raises(ValueError, match=r"offline.*--backbone FILE.*--backbone none"):
        call(train, "--scenes 1 --size 32 --out", tmp_path)
    assert not run_folder.holds_run(tmp_path)


def test_a_local_backbone_file(tmp_path):
    source, model = FIS(Config()).backbone.state_dict(), FIS(Config())
    save_file({name: tensor for name, tensor in source.items() if "offset" not in name}, tmp_path / "model.safetensors")
    prepare.initialise(model, recipe.Settings(backbone=str(tmp_path / "model.safetensors")))
    torch.testing.assert_close(model.backbone.state_dict(), source)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("precision", "compile"), [("auto", False), ("fp16", False), ("auto", True)])
def test_training_on_the_gpu_learns(make_trainer, precision, compile):
    trainer, batches = make_trainer(device=torch.device("cuda"), precision=precision, compile=compile, box_aware=False)
    totals = [terms.sum() for _ in range(40) if (terms := trainer.update(batches[0])) is not None]
    assert len(totals) > 30 and totals[-1] < 0.7 * totals[0]
