import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from helpers import ROOT, TINY_NETWORK, call
from safetensors.torch import save_file

import evaluate
import train
from fis import FIS, Config, read_checkpoint
from support import run_folder, starting
from support.interrupts import Interrupted
from support.labels import read_annotations
from support.muon import Muon
from support.scenes import write_shadows
from tools import soup
from train import PATIENCE, Trainer, learning_rate

TINY = "--variant d1 --backbone none --size 64 --points 64 --device cpu --precision fp32"
CPU = torch.device("cpu")


def rows(folder):
    return list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))


def settings_for(images=100, device="cpu", **given):
    return train.choose_settings(given, images, torch.device(device))


@pytest.mark.parametrize("fixture", ["run", "plus_run"])
def test_a_tiny_run_overfits(fixture, request):
    run = request.getfixturevalue(fixture)
    assert float(rows(run)[-1]["soap_segm"]) >= 40 and float(rows(run)[-1]["soap50_segm"]) >= 90
    files = {
        "last.pt",
        "best.pt",
        "settings.json",
        "metrics.csv",
        "curves.png",
        "samples.jpg",
        "predictions.jpg",
    }
    assert {path.name for path in run.glob("[!.]*")} == files


def test_weights_and_their_result_files_score_as_in_training(run, scenes, tmp_path):
    labels = ["--annotations", scenes[0], "--json", tmp_path / "scores.json"]
    for source in (
        ["--weights", run / "last.pt", "--images", scenes[1], "--out", tmp_path],
        ["--results", tmp_path],
    ):
        call(evaluate, *labels, *source)
        figures = json.loads((tmp_path / "scores.json").read_text())
        for key in (
            "soap_segm",
            "soap_bbox",
            "association_segm",
            "association_bbox",
            "instance_segm",
            "instance_bbox",
        ):
            assert figures[key] == pytest.approx(float(rows(run)[-1][key]), abs=1e-4)


def test_a_finished_run_is_kept(run, capsys):
    before = (run / "last.pt").stat().st_mtime_ns
    with pytest.raises(ValueError, match="already holds a run"):
        call(train, "--out", run)
    with pytest.raises(ValueError, match=r"--epochs was 200, not 3; --lr was 0.002, not 0.1$"):
        call(train, "--resume --lr 0.1 --epochs 3 --size 128 --out", run)
    call(train, "--resume --out", run)
    assert (
        "is finished" in capsys.readouterr().out and (run / "last.pt").stat().st_mtime_ns == before
    )


@pytest.fixture
def short(scenes, tmp_path, monkeypatch):
    """Trains for a few steps in a working folder that has its own copy of the data."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(scenes[1].parent, "data")
    monkeypatch.setattr("support.run.write_curves", lambda path, _: path.touch())
    recipe = {
        "train": "data/annotations/SOBA_train_relation_v2.json",
        "backbone": "none",
        "size": 64,
    }
    return lambda *out, **options: train.train(
        *out, **recipe | {"epochs": 1, "batch": 4, "device": "cpu"} | options
    )


def stop_at(step, number, monkeypatch):
    update = Trainer.update

    def signalled(self, chunks):
        if self.step == step:
            signal.raise_signal(number)
        return update(self, chunks)

    monkeypatch.setattr(Trainer, "update", signalled)


def test_default_folders_are_numbered_and_a_bare_resume_takes_the_latest(short):
    folders = [short(), short(), short(variant="d3", points=64)]
    assert [folder.name for folder in folders] == ["plus", "plus-2", "d3"]
    assert (
        train.train(resume=True) == folders[2]
        and train.train(resume=True, variant="plus") == folders[1]
    )


@pytest.mark.parametrize(("number", "workers"), [(signal.SIGINT, 0), (signal.SIGTERM, 1)])
def test_a_signal_saves_the_run_which_resumes_even_after_its_data_has_moved(
    short, monkeypatch, number, workers
):
    unbroken = short("unbroken", epochs=4, eval_every=4, swa=True)
    stop_at(1, number, monkeypatch)
    with pytest.raises(Interrupted, match=r"Saved at step 2\. .*train.py --resume --out run"):
        short("run", epochs=4, eval_every=4, swa=True, workers=workers)
    os.rename("data", "moved")
    folder = train.train(
        "run", resume=True, eval_every=4, train="moved/annotations/SOBA_train_relation_v2.json"
    )
    torch.testing.assert_close(
        *(read_checkpoint(f / "last.pt")[1] for f in (folder, unbroken)), atol=0, rtol=0
    )
    assert "moved" in run_folder.stored_settings(folder).train


def test_changed_labels_do_not_resume(short):
    folder = short()
    with open("data/annotations/SOBA_train_relation_v2.json", "a") as file:
        file.write(" ")
    with pytest.raises(ValueError, match="its training labels have changed"):
        train.train(folder, resume=True)


def test_without_last_pt_nothing_starts_again(short):
    folder = short()
    (folder / "last.pt").unlink()
    before = (folder / "best.pt").stat().st_mtime_ns
    with pytest.raises(ValueError, match=r"has no last.pt.*--init .*best.pt"):
        short(folder, resume=True)
    assert (folder / "best.pt").stat().st_mtime_ns == before


def test_a_folder_takes_one_process_at_a_time(short):
    folder = short()
    with run_folder.locked(folder), pytest.raises(OSError, match="another process is training"):
        short(folder, resume=True)


@pytest.mark.parametrize(
    "mistake", [{"train": "nowhere.json"}, {"init": "nowhere.pt"}, {"backbone": "nowhere"}]
)
def test_a_mistyped_option_leaves_nothing_behind(short, tmp_path, mistake):
    with pytest.raises((OSError, ValueError), match="nowhere"):
        short("runs/mine", **mistake)
    assert os.listdir(tmp_path) == ["data"]


def test_a_users_file_is_not_taken_for_a_runs(short, tmp_path):
    (tmp_path / "settings.json").write_text("{}")
    with pytest.raises(ValueError, match=r"a file named settings\.json"):
        short(".")
    assert (tmp_path / "settings.json").read_text() == "{}"


def test_a_report_that_cannot_be_written_does_not_stop_the_run(short, monkeypatch, capsys):
    def open_elsewhere(*_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("support.run.write_metrics", open_elsewhere)
    assert read_checkpoint(short(epochs=2) / "last.pt")[2]["counters"][0] == 2
    assert "metrics.csv, and going on" in capsys.readouterr().err


def test_without_val_some_images_are_held_out(short, tmp_path, capsys):
    write_shadows(tmp_path / "data", 14, 1, size=64)
    folder = short(epochs=7, eval_every=7)
    printed = capsys.readouterr().out
    assert all(
        text in printed
        for text in (
            "holding out 2 images",
            "for 21 steps",
            "Recipe: --variant plus",
            "Expected time",
        )
    )
    assert (
        len((folder / "held-out.txt").read_text().splitlines()) == 2
        and "soap_segm" in rows(folder)[0]
    )
    assert (
        "soap_segm" not in rows(short(holdout=False))[0]
        and "for 4 steps" in capsys.readouterr().out
    )


def test_the_recipe_follows_the_data_and_the_device():
    def steps(images, device="cpu"):
        settings = settings_for(images, device, train="a.json")
        assert settings.variant == "plus" and not settings.box_aware
        return settings.epochs * -(-images // settings.batch)

    assert steps(10) < steps(60) < steps(500) <= 1.1 * steps(5000) and steps(5000) < steps(
        5000, "cuda"
    )
    assert [settings_for(n, train="a.json", variant="d1").box_aware for n in (92, 840)] == [
        False,
        True,
    ]
    court = settings_for(42, train="a.json", task="court")
    assert (court.variant, court.backbone, court.size, court.epochs) == (
        "plus",
        "imagenet",
        None,
        200,
    )


def test_init_keeps_the_variant_and_the_size_unless_told_otherwise(run):
    kept = settings_for(train="a.json", init=run / "last.pt")
    told = settings_for(train="a.json", init=run / "last.pt", variant="d2", size=64)
    assert (kept.variant, kept.size, told.variant, told.size) == ("d1", 128, "d2", 64)


def test_muon_is_pytorchs_on_a_matrix():
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.ones(48, 32)) for _ in range(2))
    reference = torch.optim.Muon(
        [theirs], 0.1, weight_decay=0.05, momentum=0.9, adjust_lr_fn="match_rms_adamw"
    )
    optimizers = Muon([ours], 0.1, 0.05, torch.float32), reference
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(48, 32)
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - 1).norm()


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    options = f"{TINY} --scenes 8 --epochs 6 --swa --gridmask --eval-every 6".split()
    options += [
        "--train",
        str(tmp_path / "annotations/SOBA_train_relation_v2.json"),
        "--images",
        str(tmp_path / "SOBA"),
    ]
    write_shadows(tmp_path, 6, 1, size=64)
    FIS(Config(**TINY_NETWORK)).save(tmp_path / "tiny.pt")
    options += ["--init", str(tmp_path / "tiny.pt"), "--no-holdout", "--muon"]
    killed = tmp_path / "killed"
    process = subprocess.Popen(
        [sys.executable, ROOT / "train.py", *options, "--save-every", "0", "--out", killed]
    )
    while process.poll() is None and not (
        (killed / "last.pt").exists() and (killed / "last.pt.partial").exists()
    ):
        time.sleep(0.005)
    process.kill()  # in the middle of a save
    process.wait()
    assert 0 < read_checkpoint(killed / "last.pt")[2]["counters"][0] < 12
    call(train, *options, "--resume --out", killed)
    call(train, *options, "--out", tmp_path / "unbroken")
    weights = [read_checkpoint(tmp_path / name / "last.pt")[1] for name in ("killed", "unbroken")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert rows(killed) == rows(tmp_path / "unbroken")


@pytest.mark.slow
def test_two_processes_are_one_larger_batch(run, scenes, tmp_path):
    """At rate 0 the scores must be equal, and the losses differ only by their random points."""
    data = [
        "--train",
        scenes[0],
        "--val",
        scenes[0],
        "--images",
        scenes[1],
        "--init",
        run / "last.pt",
    ]
    options = [
        *TINY.split(),
        *map(str, data),
        *["--size", "128", "--points", "4096", "--epochs", "2", "--lr", "0"],
    ]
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
    assert (
        float(two["soap_segm"]) == pytest.approx(float(one["soap_segm"]))
        and float(one["soap_segm"]) > 0
    )
    assert float(two["loss"]) == pytest.approx(float(one["loss"]), rel=0.05)
    moments = [
        read_checkpoint(tmp_path / name / "last.pt")[2]["optimizer"]["state"]
        for name in ("one", "two")
    ]
    a, b = (
        torch.cat([state["exp_avg"].flatten() for state in own.values()]).double()
        for own in moments
    )
    assert torch.cosine_similarity(a, b, 0) > 0.95 and 0.9 < b.norm() / a.norm() < 1.1


@pytest.mark.slow
def test_the_court_task_learns_on_generated_courts(tmp_path, capsys):
    recipe = "--size 192 --window 128 --scenes 8 --epochs 80 --repeat 1 --eval-every 80 --lr 2e-3"
    call(train, "--task court --backbone none", recipe, "--out", tmp_path)
    config = FIS.load(tmp_path / "last.pt").config
    assert (config.classes, config.category_ids) == (("ball", "player", "referee"), (3, 1, 2))
    assert (config.plus, config.crop, config.window, config.generated) == (True, True, 0, True)
    assert float(rows(tmp_path)[-1]["instance50_segm"]) > 20
    printed = capsys.readouterr().out
    assert "generated scenes" in printed and "python predict.py" in printed


def test_soup_of_a_good_and_an_untrained_model(run, scenes, tmp_path):
    good = FIS.load(run / "last.pt")
    (untrained := FIS(good.config)).save(tmp_path / "untrained.pt")
    both = tmp_path / "untrained.pt", run / "last.pt"
    call(soup, *both, "--out", tmp_path / "uniform.pt")
    call(
        soup,
        *both,
        "--out",
        tmp_path / "greedy.pt",
        "--annotations",
        scenes[0],
        "--images",
        scenes[1],
    )
    uniform, greedy = (
        FIS.load(tmp_path / f"{name}.pt").decoder.auxiliary for name in ("uniform", "greedy")
    )
    assert torch.equal(uniform, (good.decoder.auxiliary + untrained.decoder.auxiliary) / 2)
    assert torch.equal(greedy, good.decoder.auxiliary)


@pytest.fixture
def make_trainer(scenes):
    def make(steps=40, device=CPU, compile=False, **options):
        settings = settings_for(
            **{"backbone": "none", "size": 64, "points": 64, "batch": 2, "precision": "fp32"}
            | options
        )
        dataset = read_annotations(*scenes, pairs=True)
        config = starting.configure(settings, dataset)
        return Trainer(FIS(config), settings, steps, device, compile), train.make_batches(
            settings, dataset, config
        )

    return make


def test_steps_that_are_not_finite_change_nothing_and_then_stop_the_run(make_trainer):
    trainer, batches = make_trainer()
    (good,) = batches[0]
    bad = [good._replace(images=good.images * torch.nan)]
    before = {name: tensor.clone() for name, tensor in trainer.model.state_dict().items()}
    assert trainer.update(bad) is None
    torch.testing.assert_close(trainer.model.state_dict(), before, atol=0, rtol=0)
    assert trainer.update([good]) and (trainer.skipped, trainer.streak) == (1, 0)
    trainer.streak = PATIENCE - 1
    with pytest.raises(FloatingPointError, match=r"10 steps in a row .* not finite .proposal"):
        trainer.update(bad)


def test_a_diverged_model_never_replaces_a_checkpoint(scenes, tmp_path):
    with pytest.raises(FloatingPointError, match="not saved"):
        call(
            train,
            TINY,
            "--lr 1e30 --train",
            scenes[0],
            "--images",
            scenes[1],
            "--save-every 0 --out",
            tmp_path,
        )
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
    torch.testing.assert_close(
        trainer.result().decoder.auxiliary, sum(seen[1:]) / 3, atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("variant", ["d1", "plus"])
def test_both_copies_of_a_composite_backbone_learn(make_trainer, variant):
    trainer, batches = make_trainer(composite=True, variant=variant, lr=1e-3)
    terms = [trainer.update(batches[0]) for _ in range(12)]
    assert (
        terms[-1]["assistant"] < 0.8 * terms[0]["assistant"]
        and terms[-1]["proposal"] < terms[0]["proposal"]
    )
    model, (batch,) = trainer.model.eval(), batches[0]
    model(batch.images).predictions[-1].masks.sum().backward()  # the lead's result depends on both
    for backbone in (model.backbone, model.assistant.backbone):
        assert all(parameter.grad.any() for parameter in backbone.layer4.parameters())


def test_the_strategies_have_switches(make_trainer):
    def terms(step, **options):
        torch.manual_seed(0)
        trainer, batches = make_trainer(**options)
        trainer.step = step
        return trainer.update(batches[0])

    both, neither, early = (
        terms(30, box_aware=True),
        terms(30, direction=False),
        terms(29, box_aware=True),
    )
    assert both["direction"] > 0 and "direction" not in neither
    assert both["prediction"] > 5 * neither["prediction"] and early["prediction"] == pytest.approx(
        neither["prediction"], rel=0.05
    )


def test_soba_gets_the_papers_recipe(make_trainer, scenes):
    settings = settings_for(840, data=scenes[1].parent)
    assert (
        settings.variant == "d1" and settings.box_aware and not (settings.muon or settings.window)
    )
    assert (settings.epochs, settings.batch, settings.lr, settings.size, settings.points) == (
        100,
        4,
        1e-4,
        800,
        12544,
    )
    assert [learning_rate(step, 21000) for step in (0, 999, 11000, 21000)] == pytest.approx(
        [1e-3, 1, 0.5, 0]
    )
    trainer, _ = make_trainer(backbone="imagenet", data=scenes[1].parent)
    groups = {
        id(p): (g["initial_lr"], g["weight_decay"])
        for g in trainer.optimizers[0].param_groups
        for p in g["params"]
    }
    model = trainer.model
    assert groups[id(model.backbone.layer3[0].conv2.weight)] == pytest.approx((1e-5, 0.05))
    assert (
        groups[id(model.decoder.positions)]
        == groups[id(model.decoder.heads[0].norm.weight)]
        == (1e-4, 0)
    )
    assert id(model.backbone.bn1.weight) not in groups and not model.backbone.bn1.training


def test_a_backbone_that_cannot_be_had_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "support.scenes.write_shadows", lambda folder, *_: write_shadows(folder, 1, 1, 32)
    )

    def offline(*_):
        raise ConnectionError("offline")

    monkeypatch.setattr(starting, "hf_hub_download", offline)
    with pytest.raises(ValueError, match=r"offline.*--backbone FILE.*--backbone none"):
        call(train, "--scenes 1 --size 32 --out", tmp_path / "runs/d1")
    assert not list(tmp_path.iterdir())


def test_a_local_backbone_file(tmp_path):
    source, model = FIS(Config()).backbone.state_dict(), FIS(Config())
    save_file(
        {name: tensor for name, tensor in source.items() if "offset" not in name},
        tmp_path / "model.safetensors",
    )
    starting.initialise(model, settings_for(backbone=str(tmp_path / "model.safetensors")))
    torch.testing.assert_close(model.backbone.state_dict(), source)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("precision", "compile"), [("auto", False), ("fp16", False), ("auto", True)]
)
def test_training_on_the_gpu_learns(make_trainer, precision, compile):
    trainer, batches = make_trainer(
        device=torch.device("cuda"), precision=precision, compile=compile, box_aware=False
    )
    totals = [
        sum(terms.values()) for _ in range(40) if (terms := trainer.update(batches[0])) is not None
    ]
    assert len(totals) > 30 and totals[-1] < 0.7 * totals[0]
