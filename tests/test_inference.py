import io
import shutil
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import block, iou, random_block
from PIL import Image
from pycocotools import mask as coco
from scipy import ndimage

import inference
from court import Court
from fis import FIS, Config, Output, Prediction
from inference import Found, Predictor
from support import candidates, floor, upsampling
from support.cpu_kernels import compiled_attention, plain_attention
from support.fast import MAX_SHAPES, Network
from support.images import read_image
from support.labels import read_annotations
from support.masks import Patch
from support.scoring import score_model

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Blobs(torch.nn.Module):
    """A perfect segmenter of bright blobs, so that any error is the Predictor's."""

    def __init__(self, probability=0.9, **config):
        super().__init__()
        self.config, self.probability = Config(task="court", **config), probability

    def forward(self, images):
        cells = F.avg_pool2d(images[:, 0].float(), 8) / 255 - 0.5
        classes, masks = (
            torch.tensor([0.0, 1]).repeat(len(images), 10, 1),
            torch.full((len(images), 10, 1, *cells.shape[1:]), -9.0),
        )
        for b, own in enumerate(cells):
            blobs, count = ndimage.label(own > 0)
            for q in range(count):
                classes[b, q] = torch.tensor([self.probability, 1 - self.probability])
                masks[b, q, 0] = torch.where(
                    torch.from_numpy(ndimage.binary_dilation(blobs == q + 1)), 40 * own, -20
                )
        return Output(None, None, [], [Prediction(classes.log(), masks)])


def picture(*masks):
    return np.dstack([np.any(masks, 0) * np.uint8(255)] * 3)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(
    "views", [{}, {"flip": True, "scales": (1, 1.25)}], ids=["plain", "augmented"]
)
def test_a_person_is_found_once_wherever_the_seams_fall(seed, views):
    rng = np.random.default_rng(seed)
    x, y = 8 * rng.integers(26), 8 * rng.integers(20)
    people = (
        block(x, y, x + 48, y + 104, (256, 400)),
        block(336, 8, 384, 72, (256, 400)),
    )  # the first is over half a window
    found = Predictor(Blobs(size=256, window=128), threshold=0.2, device="cpu", **views)(
        picture(*people)
    )
    assert len(found) == 2 and found.scores.min() > 0.85
    assert all(iou(found.masks[:, 0], person).max() > 0.93 for person in people)


@pytest.mark.parametrize("window", [0, 64])
@pytest.mark.parametrize("seed", range(5))
def test_crop_and_map_back_are_exact(seed, window):
    x, y = np.random.default_rng(seed).integers(40, size=2).tolist()
    person, outsider = (
        block(x + 40, y + 24, x + 72, y + 80, (200, 300)),
        block(270, 170, 300, 200, (200, 300)),
    )
    predict = Predictor(Blobs(size=200, window=window), device="cpu")
    found = predict(picture(person, outsider), crop=(x, y, x + 160, y + 120))
    assert found.boxes.tolist() == [[[x + 40, y + 24, x + 72, y + 80]]]
    assert found.masks.shape == (1, 1, 200, 300) and iou(found.masks[0, 0], person) > 0.98


def test_an_ensemble_votes():
    image, models = (
        picture(block(8, 8, 40, 32)),
        [Blobs(p, size=40, max_size=64) for p in (0.9, 0.5)],
    )
    a, b, both = (
        Predictor(*own, threshold=0.1, device="cpu")(image).scores
        for own in (models[:1], models[1:], models)
    )
    assert both == pytest.approx((a + b) / 2)
    with pytest.raises(ValueError, match="same task and classes"):
        Predictor(models[0], Blobs(classes=("other",)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
@pytest.mark.parametrize("size", [(5, 9), (96, 128), (333, 257)])
def test_masks_are_bilinear_upsampling(size, device):
    torch.manual_seed(0)
    logits = F.avg_pool2d(torch.randn(6, 2, 12, 16), 3, 1, 1) * 9 - torch.arange(0, 24, 2).view(
        6, 2, 1, 1
    )
    found = Found(
        torch.zeros(6),
        torch.ones(6, 2),
        logits.to(device),
        (0, 0, *size[::-1]),
        np.zeros((*size, 3)),
    )
    masks = F.interpolate(logits, size, mode="bilinear") > 0
    assert torch.equal(found.masks.cpu(), masks) and masks[0].any() and not masks[-1].any()
    for patches, own, boxes in zip(found.patches(), masks.numpy(), found.boxes.tolist()):
        for patch, mask, box in zip(patches, own, boxes):
            rle = coco.encode(np.asfortranarray(mask))
            assert patch.rle(*size) == rle and coco.toBbox(rle).tolist() == [
                *box[:2],
                box[2] - box[0],
                box[3] - box[1],
            ]
    p = F.interpolate(logits, scale_factor=8, mode="bilinear").sigmoid()
    quality = ((p * (p > 0.5)).sum((2, 3)) / (p > 0.5).sum((2, 3))).nan_to_num()
    certain = candidates.Candidates(torch.ones(6, device=device), None, logits.to(device))
    torch.testing.assert_close(
        candidates.mask_scores(certain, plus=False).cpu(), quality, atol=1e-4, rtol=0
    )
    assert torch.equal(found.soft_masks.cpu() > 0.5, masks) and found.soft_masks[0].std() > 0.1


def test_a_gpus_whole_pieces_are_the_same_upsampling(monkeypatch):
    monkeypatch.setattr(upsampling, "PIXELS_AT_ONCE", 2 * 50 * 70)
    logits = torch.randn(5, 12, 16)
    pieces = [piece.logits for piece in upsampling.upsample(logits, 50, 70, whole=True)]
    assert list(map(len, pieces)) == [2, 2, 1]
    wanted = F.interpolate(logits[None], (50, 70), mode="bilinear")[0]
    torch.testing.assert_close(torch.cat(pieces), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("attention", [plain_attention, compiled_attention])
def test_our_attention_is_pytorchs(attention, monkeypatch):
    monkeypatch.setattr("support.cpu_kernels.LOGITS_AT_ONCE", 1)
    q, k, v = torch.randn(3, 2, 2, 300, 8)
    mask = torch.rand(2, 1, 300, 300) > 0.5
    torch.testing.assert_close(
        attention(q, k, v, mask), F.scaled_dot_product_attention(q, k, v, mask)
    )


@pytest.mark.parametrize("size", [(1, 8, 8), (1, 72, 104), (3, 32, 64)])
@pytest.mark.parametrize("composite", [False, True])
def test_the_fast_network_gives_the_plain_ones_maps(size, composite):
    model = FIS(Config(width=8, depths=(2, 2, 2, 2), dim=64, composite=composite)).eval()
    images = torch.randint(256, (size[0], 3, *size[1:]), dtype=torch.uint8)
    network = Network(model, torch.device("cpu"), torch.float32, compile=False)
    maps = []
    for each in (model, network.model):
        each.pixel_decoder.register_forward_hook(lambda _, inputs, __: maps.append(inputs))
    with torch.no_grad():
        model(images)
        network(images)
    torch.testing.assert_close(maps[1], maps[0], atol=1e-4, rtol=1e-4)


def test_rle_of_masks_that_touch_the_borders():
    rng = np.random.default_rng(0)
    for mask in [
        block(0, 0, 60, 40),
        block(5, 0, 9, 40),
        *(random_block(rng) ^ random_block(rng) for _ in range(50)),
    ]:
        assert Patch.of(mask).rle(40, 60) == coco.encode(np.asfortranarray(mask))


@pytest.mark.parametrize(
    "image", [np.zeros((9, 9), np.uint8), np.zeros((9, 9, 3)), np.zeros((0, 9, 3), np.uint8)]
)
def test_other_arrays_are_refused(image):
    with pytest.raises(ValueError, match="expected an RGB image"):
        Predictor(Blobs())(image)


def test_only_a_few_repeated_shapes_are_compiled(monkeypatch):
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda forward, **_: compiled.append(forward) or forward)
    predict = Predictor(Blobs(size=32), compile=True, device="cpu")
    for repeat in range(4):
        for width in range(32, 200, 8):
            predict(np.zeros((32, width, 3), np.uint8))
        assert len(compiled) == (MAX_SHAPES if repeat >= 2 else 0)


@pytest.fixture(scope="module", params=["run", "plus_run"])
def model(request):
    return FIS.load(request.getfixturevalue(request.param) / "last.pt")


@pytest.mark.parametrize("size", [(5, 9), (1, 1), (60, 9000)])
@pytest.mark.parametrize("threshold", [0, 1])
def test_odd_sizes_and_no_detections(model, size, threshold):
    found = Predictor(model, threshold=threshold, flip=size == (5, 9))(
        np.zeros((*size, 3), np.uint8)
    )
    assert found.masks.shape == (len(found), 2, *size) and found.boxes.shape == (len(found), 2, 4)
    assert found.scores.isfinite().all() and found.plot().size == size[::-1]
    assert len(found.to_coco()) == 2 * len(found)
    if size != (5, 9):  # fused views keep only what has a mask
        assert (len(found) > 0) == (threshold == 0)


@torch.no_grad()
def test_folding_the_norms_changes_nothing(model, scenes):
    image = torch.from_numpy(read_image(scenes[1] / "train-00001.jpg")).permute(2, 0, 1)[None]
    _, masks, *_ = Predictor(model, device="cpu", precision="fp32").networks[0](image)
    torch.testing.assert_close(
        masks[:, :5], model(image).predictions[-1].masks[:, :5], atol=0.01, rtol=1e-3
    )


@pytest.mark.slow
def test_the_compiled_path_traces_as_one_graph_and_gives_the_same(model, scenes, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    predict = Predictor(model, compile=True, device="cpu", precision="fp32")
    first, _, third = (predict(scenes[1] / "train-00001.jpg") for _ in range(3))
    assert predict.networks[0].fast and len(first) > 0
    torch.testing.assert_close(third.scores, first.scores, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_models_compiled_for_a_cpu_keep_their_own_weights_and_masks(plus_run, scenes):
    """Compiling freezes the weights into the graph, which a second model must not be given."""
    photo = scenes[1] / "train-00001.jpg"
    model = FIS.load(plus_run / "last.pt")
    results = []
    for _ in range(2):
        predict = Predictor(model, threshold=0, compile=True, device="cpu", precision="bf16")
        eager, _, compiled = (predict(photo) for _ in range(3))
        assert abs(compiled.scores[0] - eager.scores[0]) < 0.02
        assert iou(compiled.masks, eager.masks[0]).min(1).max() > 0.9
        results.append(compiled.scores[0])
        model.decoder.heads[-1].classify[-1].bias.data[-1] += 4  # more of everything is background
    assert results[1] < results[0] - 0.1


@gpu
@pytest.mark.parametrize("compile", [False, True])
def test_graphs_on_the_gpu_match_the_cpu(model, scenes, compile):
    plain, fast = (
        Predictor(model, device="cpu", precision="fp32"),
        Predictor(model, device="cuda", compile=compile),
    )
    for path in sorted(scenes[1].glob("train*")) * 2:
        wanted, found = plain(read_image(path)), fast(read_image(path))
        assert len(found) == len(wanted)
        assert all(iou(found.masks.cpu(), pair).min(1).max() > 0.97 for pair in wanted.masks)
    assert fast.networks[0].fast


def test_half_precision_and_flipping_keep_the_score(model, scenes):
    dataset = read_annotations(*scenes, pairs=True)
    for options in ({"precision": "fp32"}, {"precision": "bf16"}, {"flip": True}):
        assert score_model(Predictor(model, threshold=0, **options), dataset)["soap50_segm"] >= 90


def test_only_a_repeat_of_both_masks_is_dropped():
    thing, shadow, other = block(0, 0, 20, 20), block(20, 0, 40, 20), block(0, 20, 20, 40)
    pairs = torch.tensor(
        np.array([(thing, shadow), (thing, other), (np.roll(thing, 1, 0), shadow), (thing, shadow)])
    )
    scores = torch.tensor([[4.0, 4], [3, 3], [2, 2], [1, 1]])
    found = Found(
        torch.tensor([0, 0, 0, 1]), scores, pairs.float() - 0.5, (0, 0, 60, 40), picture(thing)
    )
    assert found.distinct().scores.tolist() == [4, 3, 1]


def test_a_court_model_trusts_the_floor(monkeypatch):
    polygon = np.array([(0, 100), (300, 100), (300, 200), (0, 200)], np.float32)
    monkeypatch.setattr(
        inference, "detect_court", lambda _: Court((0, 16, 304, 200), polygon, None, True)
    )
    boxes = (
        (16, 24, 48, 56),
        (96, 96, 128, 160),
        (200, 0, 240, 16),
    )  # a spectator, a player, one outside the crop
    image = picture(*(block(*box, (200, 304)) for box in boxes))
    people, balls = (
        Predictor(Blobs(size=200, crop=True, classes=(name,)), device="cpu")
        for name in ("human", "ball")
    )
    found = people(image)
    assert found.boxes[:, 0].tolist() == [list(boxes[1]), list(boxes[0])]
    assert float(found.scores[1] / found.scores[0]) == pytest.approx(0.6, abs=0.02)
    assert found.roles == ["player", "official"] and found.to_coco()[0]["foot"] == [112, 160]
    assert (
        balls(image).scores.min() > 0.85
        and len(Predictor(Blobs(size=200, crop=True), court=False)(image)) == 3
    )
    assert len(people(np.zeros_like(image))) == 0
    monkeypatch.setattr(
        inference, "detect_court", lambda _: Court((0, 16, 304, 144), polygon, None, True)
    )
    assert people(image).boxes[:, 0].tolist() == [list(boxes[0])]  # the crop now cuts the other off


def test_specks_go_and_limbs_stay():
    person = block(0, 0, 10, 20) | block(12, 0, 16, 10)
    logits = torch.from_numpy((person | block(50, 30, 52, 32)) - 0.5).float()[None, None]
    assert ((floor.largest_pieces(logits)[0, 0] > 0).numpy() == person).all()
    thin = block(0, 0, 20, 20) | block(20, 9, 45, 10)
    logits = torch.from_numpy((thin | block(55, 0, 57, 2) | block(0, 36, 2, 38)) - 0.5).float()
    assert ((candidates.without_specks(logits[None, None])[0, 0] > 0).numpy() == thin).all()


def test_a_small_piece_stays_if_it_is_sure():
    body, piece = block(0, 0, 20, 20), block(50, 30, 53, 33)  # as of a shadow beyond a leg
    for logit, kept in ((5, body | piece), (1, body)):
        logits = torch.from_numpy(6.0 * body + (logit + 1) * piece - 1).float()
        assert ((candidates.without_specks(logits[None, None])[0, 0] > 0).numpy() == kept).all()


def test_a_threshold_only_shortens_the_list(model, scenes):
    everything, likely = (
        Predictor(model, threshold=t)(scenes[1] / "train-00002.jpg") for t in (0, 0.5)
    )
    assert 0 < len(likely) < len(everything)
    assert torch.equal(everything[everything.scores >= 0.5].masks, likely.masks)


def test_every_form_of_an_image_gives_the_same(plus_run, scenes, tmp_path):
    rgb, exif = read_image(scenes[1] / "train-00001.jpg"), Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(rgb)).save(path := tmp_path / "turned.png", exif=exif)
    predict, tensor = Predictor(str(plus_run / "last.pt")), torch.from_numpy(rgb).permute(2, 0, 1)
    wanted = predict(rgb)
    assert len(wanted) > 0
    for source in (
        path,
        str(path),
        Image.open(path),
        Image.fromarray(rgb).convert("RGBA"),
        tensor,
        tensor / 255,
    ):
        assert torch.equal(predict(source).masks, wanted.masks)
    with pytest.raises(ValueError, match=r"floats in 0\.\.1"):
        predict(tensor.float())


def test_found_is_a_sequence_with_a_picture(plus_run, scenes):
    found = Predictor(plus_run / "last.pt", threshold=0, limit=3)(scenes[1] / "train-00002.jpg")
    a, b, c = scores = found.scores.tolist()
    for which, wanted in (
        (0, [a]),
        (-1, [c]),
        (slice(1, None), [b, c]),
        (slice(None, None, -1), [c, b, a]),
        (slice(0), []),
        ([2, 0], [c, a]),
        (found.scores > b, [a]),
        (np.array([False, True, True]), [b, c]),
    ):
        assert found[which].scores.tolist() == wanted
    assert [one.scores.item() for one in found] == scores and torch.equal(
        found[1].masks[0], found.masks[1]
    )
    assert repr(found[:1]) == f"Found(1 pair in 128x128: [{a:.2f}])"
    shown = np.asarray(Image.open(io.BytesIO(found[0]._repr_png_())))
    assert (shown != found.image).any(2)[found.masks[0].any(0)].mean() > 0.95
    records = found.to_coco(7)
    assert [(r["image_id"], r["category_id"], r["association"]) for r in records[2:4]] == [
        (7, 1, 2),
        (7, 2, 2),
    ]
    assert (coco.decode(records[3]["segmentation"]) == found.masks[1, 1].numpy()).all()


def test_dropping_repeats_leaves_the_others_fine_masks_as_they_are(plus_run, scenes):
    every, distinct = (
        Predictor(plus_run / "last.pt", threshold=0, precision="fp32", keep_repeats=keep)(
            scenes[1] / "train-00001.jpg"
        )
        for keep in (True, False)
    )
    assert 1 < len(distinct) < len(every)
    for logits in distinct.logits:
        assert (every.logits - logits).abs().flatten(1).amax(1).min() < 1e-3
    assert distinct.scores[0] > every.scores[0] - 0.02


def test_plus_goes_in_windows_when_the_input_is_too_large(plus_run, scenes, monkeypatch):
    rgb, predict = read_image(scenes[1] / "train-00001.jpg"), Predictor(plus_run / "last.pt")
    wanted = predict(rgb)
    monkeypatch.setattr(inference, "ONE_PASS", 128 * 128)
    monkeypatch.setattr(inference, "LARGE_WINDOW", 128)
    wide = predict(np.pad(rgb, ((0, 0), (0, 8), (0, 0)), "edge"))
    assert (2, 3, 128, 128) in predict.networks[0].uses
    assert iou(wide.masks[:, 0, :, :128], wanted.masks[0, 0]).max() > 0.7


def test_a_model_of_generated_scenes_says_so_on_other_images(scenes):
    predict = Predictor(Blobs(size=32, generated=True))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        predict(scenes[1] / "train-00001.jpg")
        assert not caught
        predict(np.zeros((32, 32, 3), np.uint8)), predict(np.zeros((32, 32, 3), np.uint8))
    assert ["trained on generated scenes" in str(warning.message) for warning in caught] == [True]
