import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from detection_assets.datasets.images import UnreadableImage, inspect_image, load_image
from detection_assets.datasets.photos import list_images
from detection_assets.errors import UserError
from detection_assets_tests.support import boxes, picture, read, voc_image, write, write_project


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("longest", [None, 20])
def test_exif_orientation_is_applied_once(tmp_path, suffix, longest):
    stored, exif, path = np.zeros((20, 40, 3), np.uint8), Image.Exif(), tmp_path / f"a.{suffix}"
    stored[:10, :10], exif[0x0112] = 255, 6
    Image.fromarray(stored).save(path, exif=exif)
    upright, size = load_image(path, longest)
    assert size == (20, 40)
    assert inspect_image(str(path)) == (20, 40, "", 6)
    assert upright.shape == ((20, 10, 3) if longest else (40, 20, 3))
    assert upright[1, -2].min() > 200 > upright[1, 1].max()


@pytest.mark.parametrize(
    ("values", "expected"), [([0, 1000, 30000, 65535], [0, 4, 117, 255]), ([0, 16, 2048, 4095], [0, 1, 128, 255])]
)
def test_deep_pixels_stay_distinct(tmp_path, values, expected):
    Image.fromarray(np.array([values], np.uint16)).save(tmp_path / "a.png")
    assert load_image(tmp_path / "a.png")[0][0, :, 1].tolist() == expected


@pytest.mark.parametrize("scale", [1, 16])
def test_deep_colour_is_stretched_like_grey(tmp_path, scale):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    row = b"\0" + (np.array([0, 16, 2048, 4095, 4095, 0]) * scale).astype(">u2").tobytes()
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 2, 1, 16, 2, 0, 0, 0))
    write(tmp_path / "a.png", b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(row)) + chunk(b"IEND", b""))
    assert load_image(tmp_path / "a.png")[0].tolist() == [[[0, 1, 128], [255, 255, 0]]]


@pytest.mark.parametrize("suffix", ["avif", "HEIC"])
def test_a_phones_photo_is_read_upright(tmp_path, suffix):
    pillow_heif.register_heif_opener()
    stored = Image.new("RGB", (128, 64))
    stored.paste((204, 51, 0), (0, 0, 32, 32))
    exif = Image.Exif()
    exif[0x0112] = 6
    stored.save(tmp_path / f"a.{suffix}", exif=exif.tobytes())
    [path] = list_images(tmp_path).path
    upright, size = load_image(path)
    assert size == inspect_image(path)[:2] == (64, 128)
    assert upright[8, -8].tolist() == pytest.approx([204, 51, 0], abs=6)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("P", "png"), ("RGBA", "png"), ("CMYK", "jpg"), ("CMYK", "tiff"), ("RGB", "webp"), ("RGB", "bmp"), ("L", "jpg")],
)
def test_every_mode_gives_the_right_colours(tmp_path, mode, suffix):
    Image.new("RGB", (16, 16), (204, 51, 0)).convert(mode).save(tmp_path / f"a.{suffix}")
    expected = [91, 91, 91] if mode == "L" else [204, 51, 0]
    assert load_image(tmp_path / f"a.{suffix}", 8)[0][4, 4].tolist() == pytest.approx(expected, abs=4)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp"])
@pytest.mark.parametrize("share", [0, 0.7])
def test_a_cut_or_empty_file_is_a_fault(tmp_path, suffix, share):
    path = picture(tmp_path / f"a.{suffix}", (300, 200))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    assert inspect_image(str(path)).fault
    with pytest.raises(UnreadableImage, match=f"a.{suffix}"):
        load_image(path)


def test_a_header_that_claims_a_trillion_pixels_is_refused(tmp_path):
    data = bytearray(picture(tmp_path / "a.png").read_bytes())
    data[16:24] = struct.pack(">II", 10**6, 10**6)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    assert "limit of 170,000,000 pixels" in inspect_image(str(write(tmp_path / "a.png", bytes(data)))).fault


def test_suffixes_accents_and_litter(tmp_path):
    for name in ("a.JPG", "b c.jpeg", "e\u0301.Png"):
        picture(tmp_path / "d" / name)
    for name in ("._a.jpg", ".DS_Store", "Thumbs.db", "__MACOSX/a.jpg"):
        write(tmp_path / "d" / name, "litter")
    write(tmp_path / "d/l.csv", "ImageId,EncodedPixels\na,1 1\nb c.jpg,1 1\n\u00e9.png,1 1\n")
    dataset, problems = read(tmp_path / "d")
    assert len(dataset.images) == 3
    assert problems.empty


def test_no_images_is_an_error(tmp_path):
    write(tmp_path / "d/l.csv", "ImageId,EncodedPixels\na,1 1\n")
    with pytest.raises(UserError, match="No images were found"):
        write_project(tmp_path, path="d").files()


def test_broken_and_missing_images_go_with_their_labels(tmp_path):
    for name in ("good", "empty", "gone"):
        voc_image(tmp_path, name)
    write(tmp_path / "JPEGImages/empty.png", "")
    (tmp_path / "JPEGImages/gone.png").unlink()
    dataset, problems = read(tmp_path)
    assert dataset.images.image_id.tolist() == ["good"]
    assert boxes(dataset) == [[0, 0, 10, 10]]
    assert {(row.kind, row.file.rpartition("/")[2]) for row in problems.itertuples()} == {
        ("missing_image", "gone.xml"),
        ("unreadable_image", "empty.png"),
    }
