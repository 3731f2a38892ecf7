"""What can be known about the GPU path without a GPU."""

import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, TINY_NETWORK
from torch._subclasses import FakeTensorMode

import losses
from fis import FIS, Config


@pytest.mark.parametrize("plus", [False, True])
def test_network_and_losses_stay_on_the_device_and_never_wait_for_it(plus, monkeypatch):
    """Fake CUDA tensors refuse a tensor of another device, and have no values for .item()."""

    def hungarian(costs):  # the one step that is meant to wait
        assert all(cost.is_cuda for cost in costs)
        return losses.Match(*torch.zeros(3, 3, dtype=torch.long, device="cuda"))

    monkeypatch.setattr(losses, "hungarian", hungarian)
    model = FIS(Config(plus=plus, **TINY_NETWORK)).requires_grad_(False)
    with FakeTensorMode(), torch.no_grad():
        for module in model.modules():
            for store in (module._parameters, module._buffers):
                for name, x in store.items():
                    store[name] = (
                        x if x is None else torch.empty(x.shape, dtype=x.dtype, device="cuda")
                    )
        output = model(torch.zeros(2, 3, 96, 64, dtype=torch.uint8, device="cuda"))
        masks = torch.zeros(3, 2, 96, 64, dtype=torch.bool, device="cuda")
        targets = losses.Targets(masks, torch.zeros(3, dtype=torch.long, device="cuda"), [3, 0])
        if plus:
            terms = losses.plus_loss(output, targets)
        else:
            terms = losses.overall_loss(output, targets, model.decoder.guided, box_aware=True)
        assert len(terms) >= 4 and all(term.is_cuda for term in terms.values())


# Trains on five shapes with a compiler that only counts its graphs.
COUNT_GRAPHS = f"""
import functools, torch, data, fis, train
from support import machine

graphs = []
torch.compile = functools.partial(torch.compile, backend=lambda g, _: graphs.append(g) or g.forward)
cpu = torch.device("cpu")
with machine.process_group(cpu):
    settings = train.choose_settings({{"precision": "fp32", "points": 64}}, 0, cpu)
    trainer = train.Trainer(fis.FIS(fis.Config(**{TINY_NETWORK})), settings, 100, cpu, compile=True)
    counts = []
    for size in [(192, 224), (224, 256), (256, 192), (288, 320), (192, 352)]:
        masks = torch.rand(2, 2, *size) > 0.5
        batch = data.Batch(torch.rand(2, 3, *size) * 255, masks, torch.zeros(2).long(), [1, 1])
        assert trainer.update([batch])
        counts.append(len(graphs))
    assert counts[0] > 0 and counts[1] == counts[-1], counts
    weights = machine.gathered(trainer.model.decoder.auxiliary.detach())
    assert len(weights) == 2 and torch.equal(*weights)
    del trainer
"""

# Lists gloo's threads while a run lasts, and after it.
LIST_THREADS = """
import pathlib, sys, train

def gloo_threads():
    return [f for f in pathlib.Path("/proc/self/task").glob("*/comm") if "gloo" in f.read_text()]

def fit(*args, fit=train.fit):
    assert gloo_threads()
    fit(*args)

train.fit = fit
train.main(sys.argv[1:])
assert not gloo_threads()
"""


def in_two_processes(script, folder, *arguments):
    (folder / "script.py").write_text(script)
    launch = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    line = [sys.executable, *launch, folder / "script.py", *arguments]
    subprocess.run(line, check=True, env=environment)


@pytest.mark.slow
def test_compiled_training_in_two_processes_stops_compiling_after_the_second_shape(tmp_path):
    in_two_processes(COUNT_GRAPHS, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_training_leaves_no_thread_that_could_abort_the_exit(tmp_path):
    options = "--device cpu --backbone none --size 64 --scenes 4 --epochs 1 --points 64"
    in_two_processes(LIST_THREADS, tmp_path, *options.split(), "--out", tmp_path / "run")
