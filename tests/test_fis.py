import zlib
from dataclasses import replace

import pytest
import torch
from torchvision.ops import deform_conv2d

import fis
from fis import FIS, VARIANTS, Config, DeformConv, read_checkpoint, select_cells


@pytest.fixture(scope="module")
def model():
    return FIS(Config()).eval()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("task", "paths", "classes"), [("shadow", 2, 1), ("instances", 1, 3)])
@torch.no_grad()
def test_shapes(variant, task, paths, classes):
    output = FIS(Config(VARIANTS[variant], task, tuple("abc"[:classes]))).eval()(torch.zeros(2, 3, 150, 170))
    assert output.activation.shape == (2, classes + 1, 10, 12)
    assert len(output.predictions) == VARIANTS[variant] + 1
    for prediction in output.predictions:
        assert prediction.classes.shape == (2, 100, classes + 1)
        assert prediction.masks.shape == (2, 100, paths, 20, 24)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("compiling", [False, True])
def test_deformable_convolution_is_torchvisions(stride, compiling, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: compiling)
    torch.manual_seed(0)
    conv = DeformConv(6, stride)
    for parameter in conv.offset.parameters():
        torch.nn.init.normal_(parameter, std=0.4)  # offsets of several cells, many of them off the map
    x = torch.randn(2, 6, 9, 7, requires_grad=True)
    ours, theirs = conv(x), deform_conv2d(x, conv.offset(x), conv.weight, stride=stride, padding=1)
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)
    upstream, inputs = torch.randn_like(theirs), [x, *conv.parameters()]
    for a, b in zip(torch.autograd.grad(ours, inputs, upstream), torch.autograd.grad(theirs, inputs, upstream)):
        torch.testing.assert_close(a, b, atol=1e-4, rtol=1e-4)


def test_a_weak_peak_comes_before_a_strong_slope():
    activation = torch.zeros(1, 2, 1, 5)
    activation[0, 0, 0] = torch.tensor([3.0, 2, -3, -1, -2])
    assert select_cells(activation).tolist() == [[0, 3, 1, 4, 2]]


@torch.no_grad()
def test_an_image_does_not_depend_on_its_batch(model):
    images = torch.randint(256, (2, 3, 64, 96), generator=torch.Generator().manual_seed(0))
    together, alone = model(images).predictions[-1], model(images[:1]).predictions[-1]
    torch.testing.assert_close(together.masks[:1], alone.masks, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("config", "fresh"),
    [
        (Config(), []),
        (Config(layers=2), ["decoder.layers.1.", "decoder.heads.2."]),
        (Config(task="court", classes=("a", "b")), ["activate.2.", "classify.4."]),
        (Config(task="instances", classes=("person",)), ["activate.2.", "classify.4."]),  # as many, but others
    ],
)
def test_transfer_across_variants_tasks_and_classes(model, config, fresh):
    other, weights = FIS(config), model.state_dict()
    missing, _ = other.transfer(model.config, weights)
    assert missing == [name for name in other.state_dict() if any(part in name for part in fresh)]
    assert all(torch.equal(tensor, weights[name]) for name, tensor in other.state_dict().items() if name not in missing)


def test_checkpoint_round_trip(tmp_path):
    saved = FIS(replace(Config(), task="court", classes=("é", "b"), category_ids=("x", 0), window=64, crop=True))
    saved.save(tmp_path / "a.pt")
    loaded = FIS.load(tmp_path / "a.pt")
    assert loaded.config == saved.config
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), atol=0, rtol=0)
    assert torch.load(tmp_path / "a.pt", weights_only=True)["format"] == 1


def test_format_1_keeps_its_layout(model):
    """Stored checkpoints hold these names and shapes. A change here needs a new FORMAT and a migration."""
    layout = sorted((name, tuple(tensor.shape)) for name, tensor in model.state_dict().items())
    assert (fis.FORMAT, zlib.crc32(repr(layout).encode())) == (1, 2377603401)


@pytest.mark.parametrize(
    ("content", "cut", "message"),
    [
        ({"format": 1, "weights": torch.zeros(999)}, 900, "cut short"),
        ({}, 0, "cut short"),
        ({"model": Config()}, None, "plain values"),
        ({"state_dict": {"w": torch.zeros(1)}}, None, "neither"),
        ({"format": 2}, None, "format 2"),
    ],
)
def test_bad_checkpoints_get_one_line(tmp_path, content, cut, message):
    path = tmp_path / "bad.pt"
    torch.save(content, path)
    path.write_bytes(path.read_bytes()[:cut])
    with pytest.raises(ValueError, match=message) as error:
        read_checkpoint(path)
    assert "\n" not in str(error.value) and "bad.pt" in str(error.value)


def test_a_failed_write_leaves_the_last_checkpoint(model, tmp_path):
    resource = pytest.importorskip("resource")
    path, limits = tmp_path / "last.pt", resource.getrlimit(resource.RLIMIT_FSIZE)
    path.write_bytes(b"whole")
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, limits[1]))  # stands in for a full disk
    try:
        with pytest.raises(OSError, match=r"left as it was.*too large"):
            model.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == b"whole" and list(tmp_path.iterdir()) == [path]
