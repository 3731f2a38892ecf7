import subprocess
import sys

import cv2
import numpy as np
import pytest
from helpers import ROOT, block, random_block
from PIL import Image

from support.images import read_image
from support.masks import Patch, draw_mask, encode
from support.video import Video


@pytest.mark.parametrize("seed", range(10))
def test_draw_mask_is_nearest_neighbour_resizing(seed):
    rng = np.random.default_rng(seed)
    mask = random_block(rng, (400, 601)) ^ (rng.random((400, 601)) < seed % 2 / 10)
    assert (draw_mask(encode(mask), mask.shape) == mask).all()
    assert (
        draw_mask(encode(mask), (800, 1803), (5, 7, 900, 300))
        == mask.repeat(2, 0).repeat(3, 1)[7:300, 5:900]
    ).all()
    assert Patch.from_rle(encode(mask)).rle(400, 601) == encode(mask)
    assert (draw_mask(encode(mask), (80, 601)) == mask[2::5]).all()


@pytest.mark.parametrize(
    "name", ["L.png", "P.png", "RGBA.png", "LA.png", "16.png", "16.tif", "CMYK.JPG", "RGB.webp"]
)
def test_images_read_as_a_viewer_shows_them(tmp_path, name):
    shown = np.where(block(0, 0, 32, 40), 255, 102).astype(np.uint8)
    mode, image = name.split(".")[0], Image.fromarray(shown)
    if mode == "16":
        image = Image.fromarray(shown.astype(np.uint16) * 257)
    elif mode.endswith("A"):  # black, but transparent, where a viewer shows white
        image = Image.fromarray(
            np.dstack([shown % 255, 255 * (shown < 255)]).astype(np.uint8)
        ).convert(mode)
    else:
        image = image.convert(mode)
    image.save(tmp_path / name, lossless=True, quality=100)
    rgb = read_image(tmp_path / name)
    assert rgb.dtype == np.uint8 and np.abs(rgb - np.dstack([shown] * 3).astype(int)).max() <= 1


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    (tmp_path / "huge.ppm").write_bytes(b"P6 20000 20000 255 ")
    with pytest.raises(ValueError, match=r"huge.ppm: 20000x20000 is over the limit of 250,000,000"):
        read_image(tmp_path / "huge.ppm")


@pytest.mark.parametrize(
    ("dtype", "white"), [("float32", 1), ("float32", 255), ("int32", 255), ("int32", 65535)]
)
def test_deep_tiffs(tmp_path, dtype, white):
    shown = np.where(block(0, 0, 32, 40), 204, 102)
    Image.fromarray((shown * white / 255).astype(dtype)).save(tmp_path / "a.tif")
    assert (read_image(tmp_path / "a.tif") == shown[..., None]).all()


def test_pillows_own_limit_is_left_alone(tmp_path):
    code = "from PIL import Image; a = Image.MAX_IMAGE_PIXELS; import support.images as m, sys\n"
    code += "m.read_image(sys.argv[1]); assert Image.MAX_IMAGE_PIXELS == a"
    Image.new("L", (2, 2)).save(tmp_path / "a.png")
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.png"], cwd=ROOT, check=True)


def write_video(path, codec, frames=30):
    """Frame k has the grey level 8 k."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 25, (64, 48))
    for k in range(frames):
        writer.write(np.full((48, 64, 3), 8 * k, np.uint8))
    writer.release()


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mpg", "PIM1"), ("a.webm", "VP80"), ("a.mkv", "mp4v")]
)
def test_a_frames_number_is_its_place_in_the_video(tmp_path, name, codec):
    write_video(tmp_path / name, codec)
    frames = list(Video(tmp_path / name, every=7))
    assert (
        [frame.number for frame in frames]
        == [round(frame.rgb.mean() / 8) for frame in frames]
        == [0, 7, 14, 21, 28]
    )
    assert frames[2].time - frames[1].time == pytest.approx(7 / 25)
    for frame in frames[::-1] + frames:
        assert (read_image(tmp_path / name, frame.number) == frame.rgb).all()


def test_a_phones_rotation(tmp_path):
    write_video(path := tmp_path / "a.mp4", "mp4v", 2)
    content = bytearray(path.read_bytes())
    matrix = content.index(b"tkhd") + 44
    content[matrix : matrix + 20] = np.array([0, 1 << 16, 0, -1 << 16, 0], ">i4").tobytes()
    path.write_bytes(content)
    assert read_image(path, 1).shape == (64, 48, 3)


def test_a_video_that_is_cut_short_is_named(tmp_path):
    write_video(path := tmp_path / "a.avi", "MJPG")
    path.write_bytes(path.read_bytes()[:-4000])
    with pytest.raises(ValueError, match=r"a.avi is cut short, at frame \d+ of 30"):
        list(Video(path))
