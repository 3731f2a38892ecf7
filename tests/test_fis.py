import zlib
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import TINY_NETWORK
from torchvision.ops import deform_conv2d

import fis
from fis import FIS, VARIANTS, Config, DeformConv, read_checkpoint, select_cells, transfer
from support.fast import TraceableKernels


@pytest.fixture(scope="module")
def model():
    return FIS(Config()).eval()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("task", "parts", "classes"), [("shadow", 2, 1), ("instances", 1, 3)])
@torch.no_grad()
def test_shapes(variant, task, parts, classes):
    output = FIS(Config(task=task, classes=tuple("abc"[:classes]), **VARIANTS[variant])).eval()(
        torch.zeros(2, 3, 150, 170)
    )
    assert output.activation.shape == (2, classes + 1, 10, 12)
    assert len(output.predictions) == VARIANTS[variant]["layers"] + 1
    for prediction in output.predictions:
        assert prediction.classes.shape == (2, 100, classes + 1)
        assert prediction.masks.shape == (2, 100, parts, 20, 24)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("compiling", [False, True])
def test_deformable_convolution_is_torchvisions(stride, compiling):
    torch.manual_seed(0)
    conv = DeformConv(6, 6, 3, stride, padding=1, bias=False)
    for parameter in conv.offset.parameters():
        torch.nn.init.normal_(
            parameter, std=0.4
        )  # offsets of several cells, many of them off the map
    x = torch.randn(2, 6, 9, 7, requires_grad=True)
    with TraceableKernels() if compiling else nullcontext():
        ours = conv(x)
    theirs = deform_conv2d(x, conv.offset(x), conv.weight, stride=stride, padding=1)
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)
    upstream, inputs = torch.randn_like(theirs), [x, *conv.parameters()]
    for a, b in zip(
        torch.autograd.grad(ours, inputs, upstream), torch.autograd.grad(theirs, inputs, upstream)
    ):
        torch.testing.assert_close(a, b, atol=1e-4, rtol=1e-4)


def test_a_weak_peak_comes_before_a_strong_slope():
    activation = torch.zeros(1, 2, 1, 5)
    activation[0, 0, 0] = torch.tensor([3.0, 2, -3, -1, -2])
    assert select_cells(activation).tolist() == [[0, 3, 1, 4, 2]]


def test_plus_takes_a_strong_slope_before_a_faint_peak():
    probability = torch.tensor([0.9, 0.6, 0.001, 0.01, 0.002, 0.2])
    activation = torch.stack([probability, 1 - probability]).log().view(1, 2, 1, 6)
    assert fis.AnchoredDecoder.select_cells(activation)[0, :4].tolist() == [0, 5, 1, 3]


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
        (
            Config(task="instances", classes=("person",)),
            ["activate.2.", "classify.4."],
        ),  # as many, but others
    ],
)
def test_transfer_across_variants_tasks_and_classes(model, config, fresh):
    other, weights = FIS(config), model.state_dict()
    missing, _ = transfer(other, model.config, weights)
    assert missing == [name for name in other.state_dict() if any(part in name for part in fresh)]
    assert all(
        torch.equal(tensor, weights[name])
        for name, tensor in other.state_dict().items()
        if name not in missing
    )


def test_checkpoint_round_trip(tmp_path):
    saved = FIS(
        replace(
            Config(), task="court", classes=("é", "b"), category_ids=("x", 0), window=64, crop=True
        )
    )
    saved.save(tmp_path / "a.pt")
    loaded = FIS.load(tmp_path / "a.pt")
    assert loaded.config == saved.config
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), atol=0, rtol=0)
    assert torch.load(tmp_path / "a.pt", weights_only=True)["format"] == 2


def test_format_1_keeps_its_layout(model):
    """Stored checkpoints hold these names and shapes. A change needs a migration."""
    layout = sorted((name, tuple(tensor.shape)) for name, tensor in model.state_dict().items())
    assert zlib.crc32(repr(layout).encode()) == 2377603401


@pytest.mark.parametrize(
    ("content", "cut", "message"),
    [
        ({"format": 1, "weights": torch.zeros(999)}, 900, "cut short"),
        ({}, 0, "cut short"),
        ({"model": Config()}, None, "plain values"),
        ({"state_dict": {"w": torch.zeros(1)}}, None, "neither"),
        ({"format": 3}, None, "format 3"),
        ({"format": 2, "config": {"colour": 1}, "weights": {}}, None, "does not know: .'colour"),
        (
            {"format": 2, "config": {}, "weights": {"w": torch.tensor([1, torch.nan])}},
            None,
            "w holds NaN",
        ),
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


@pytest.mark.parametrize("bins", [1, 2, 3, 6])
@pytest.mark.parametrize("size", [(1, 1), (5, 7), (25, 38)])
def test_pooling_by_matrices_is_adaptive_pooling(bins, size):
    x = torch.randn(2, 3, *size)
    torch.testing.assert_close(fis.AveragePool(bins)(x), F.adaptive_avg_pool2d(x, bins))


class TestAssociationLayer:
    """Section 3.2, with one query whose object is the left half and whose shadow is the right."""

    @pytest.fixture(autouse=True)
    def layer(self):
        torch.manual_seed(0)
        self.layer = fis.AssociationLayer(parts=2, dim=32)
        pixels = tuple(torch.randn(1, 8, 32, requires_grad=True) for _ in range(2))
        self.state = fis.State(
            torch.randn(1, 9, 32), pixels, torch.randn(1, 9, 32), torch.randn(1, 8, 32)
        )
        left = torch.arange(8) < 4
        self.visible = torch.stack([left, ~left]).view(1, 1, 2, 1, 8)

    @pytest.mark.parametrize("part", [0, 1])
    def test_each_block_attends_within_its_own_mask(self, part):
        read = []
        self.layer.blocks[part].masked_attention.register_forward_hook(
            lambda *call: read.append(call[2])
        )
        self.layer(self.state, self.visible)
        for query, wanted in (
            (0, self.visible[0, 0, part, 0]),
            (1, torch.ones(8, dtype=torch.bool)),
        ):
            (gradient,) = torch.autograd.grad(
                read[0][0, query, 0], self.state.pixels[part], retain_graph=True
            )
            assert torch.equal(gradient[0].any(1), wanted)  # query 1 is auxiliary, and reads all

    def test_the_shadow_block_sees_the_queries_that_the_object_block_updated(self):
        objects, shadows = self.layer(self.state, self.visible).pixels
        inputs = self.state.pixels
        assert torch.autograd.grad(shadows[..., 0].sum(), inputs[0], retain_graph=True)[0].any()
        assert torch.autograd.grad(objects[..., 0].sum(), inputs[1], allow_unused=True) == (None,)


def test_each_layer_attends_within_the_last_masks_and_the_guided_pass_within_the_true_ones():
    decoder, calls = fis.AssociationDecoder(layers=2, dim=32), []
    for layer in decoder.layers:
        layer.register_forward_pre_hook(lambda _, arguments: calls.append(arguments))
    output = decoder(torch.randn(1, 32, 8, 8), torch.randn(1, 32, 4, 4))
    truth = torch.rand(1, 16, 2, 8, 8) > 0.5
    guided = decoder.guided(output, truth)
    for i in (0, 1):
        assert torch.equal(calls[i][1], output.predictions[i].masks >= 0)
        assert calls[2 + i][0] is output.states[i] and calls[2 + i][1] is truth
    assert len(guided) == 2 and not torch.equal(
        guided[1].masks, decoder.guided(output, ~truth)[1].masks
    )


@torch.no_grad()
def test_an_anchored_mask_does_not_claim_a_distant_twin():
    torch.manual_seed(0)
    e3, e4 = torch.randn(1, 32, 8, 8).tile(1, 1, 1, 8), torch.randn(1, 32, 4, 4).tile(1, 1, 1, 8)
    paper = fis.AssociationDecoder(dim=32)(e3, e4).predictions[0].masks
    torch.testing.assert_close(paper[..., :8], paper[..., 56:])
    output = fis.AnchoredDecoder(1, 1, 2, 32)(e3, e4)
    on_the_left = output.cells[0] % 32 < 4
    assert on_the_left.any() and output.predictions[0].masks[0, on_the_left, ..., 56:].max() < -20


@pytest.mark.slow
@torch.no_grad()
def test_the_dinov2_backbone_gives_timms_features():
    torch.manual_seed(0)
    backbone = fis.DinoBackbone(8, (1, 1)).eval()
    images = torch.randn(1, 3, 592, 592)  # 37 x 37 patches, as it was trained
    resized = F.interpolate(images, 518, mode="bilinear")
    theirs = backbone.vit.forward_intermediates(
        resized, list(backbone.BLOCKS), intermediates_only=True
    )
    for ours, wanted in zip(backbone.vit_maps(images), theirs, strict=True):
        torch.testing.assert_close(
            ours, F.layer_norm(wanted.movedim(1, 3), [384]).movedim(3, 1), atol=1e-4, rtol=0
        )


@torch.no_grad()
def test_a_composite_backbone_starts_as_the_single_one():
    single = FIS(Config(**TINY_NETWORK)).eval()
    composite = FIS(replace(single.config, composite=True)).eval()
    missing, _ = transfer(composite, single.config, single.state_dict())
    assert all(name.startswith("assistant.links") for name in missing)
    images = torch.rand(1, 3, 64, 64) * 255
    torch.testing.assert_close(composite(images).predictions, single(images).predictions)


def test_a_half_precision_model_runs_with_gradients():
    output = FIS(Config(**TINY_NETWORK)).eval().bfloat16()(torch.zeros(1, 3, 64, 64))
    assert output.predictions[-1].masks.requires_grad
