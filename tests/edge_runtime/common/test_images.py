"""The image reader, with Pillow as the oracle."""

import io

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from edge_runtime.common import images
from edge_runtime.common.images import find_images, read_image
from edge_runtime.errors import FrameError, UserError
from tests.support.tiny_model import SHARED

FORMATS = SHARED / "data/formats"
UNSUPPORTED = {"hpredict_cmyk.tiff", "pal4rle.bmp"}
NOISE = np.random.default_rng(0).integers(0, 256, (64, 80, 3), np.uint8)


def assert_matches_pillow(path):
    actual = read_image(path)
    with Image.open(path) as file:
        upright = ImageOps.exif_transpose(file)
    if upright.mode.startswith("I"):
        expected = np.array(upright)
    else:  # Pillow keeps only the high byte of 16-bit colour.
        expected = np.array(upright.convert("RGBA"))[..., 2::-1]
        actual = np.atleast_3d(actual >> 8 if actual.dtype == np.uint16 else actual)
    assert actual.shape[:2] == expected.shape[:2], path.name
    tolerance = 2 if path.suffix == ".jpg" else 0
    assert np.abs(actual.astype(int) - expected).max() <= tolerance, path.name


@pytest.mark.parametrize("format_name", ["bmp", "exif-orientation", "jpeg", "pngsuite", "tiff"])
def test_format_samples_match_pillow_or_are_rejected(format_name):
    if not FORMATS.is_dir():
        pytest.skip("the format samples are not in ../shared/data/formats")
    paths = find_images(FORMATS / format_name)
    assert paths
    for path in paths:
        if path.name in UNSUPPORTED:
            with pytest.raises(FrameError, match=path.name):
                read_image(path)
        else:
            assert_matches_pillow(path)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(NOISE).save(tmp_path / "turned.jpg", exif=exif, subsampling=0)
    assert_matches_pillow(tmp_path / "turned.jpg")


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
def test_twelve_bit_values_are_preserved(tmp_path, suffix):
    pixels = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    Image.fromarray(pixels).save(tmp_path / f"deep{suffix}")
    np.testing.assert_array_equal(read_image(tmp_path / f"deep{suffix}"), pixels, strict=True)


@pytest.mark.parametrize(
    ("format_name", "options"),
    [
        ("JPEG", {}),
        ("JPEG", {"progressive": True}),
        ("JPEG", {"comment": b"a thumbnail ends like this: \xff\xd9"}),
        ("PNG", {}),
        ("BMP", {}),
        ("TIFF", {}),
        ("TIFF", {"compression": "tiff_lzw"}),
        ("WEBP", {}),
        ("PPM", {}),
    ],
)
def test_truncated_file_never_gives_other_pixels(tmp_path, format_name, options):
    buffer, path = io.BytesIO(), tmp_path / "part"
    Image.fromarray(NOISE).save(buffer, format_name, **options)
    content = buffer.getvalue()
    path.write_bytes(content)
    complete = read_image(path)
    for length in [*range(0, len(content), len(content) // 40), len(content) - 1]:
        path.write_bytes(content[:length])
        try:
            np.testing.assert_array_equal(read_image(path), complete)
        except FrameError as error:
            assert error.reason == "unreadable"
            assert str(path) in str(error)


@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_trailer_is_ignored(tmp_path, progressive):
    path = tmp_path / "part.jpg"
    Image.fromarray(NOISE).save(path, progressive=progressive, restart_marker_rows=1)
    expected = read_image(path)
    path.write_bytes(path.read_bytes() + b"ftypmp42\xff\xd8\xff\xda\x00\x08")
    np.testing.assert_array_equal(read_image(path), expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(
    "layout",
    [{}, {"compression": "lzw", "predictor": True}, {"tile": (16, 32)}, {"byteorder": ">"}],
    ids=str,
)
def test_tiff_variants_give_the_same_pixels(tmp_path, dtype, layout):
    max_level = np.iinfo(dtype).max
    rgb = NOISE.astype(dtype) // 3 * 3 * (max_level // 255)
    grey, alpha = rgb[..., 0], np.full_like(rgb[..., 0], max_level // 3)
    for samples, tags in [
        (rgb, {}),
        (np.moveaxis(rgb, 2, 0), {"photometric": "rgb", "planarconfig": "separate"}),
        (np.dstack([rgb, alpha]), {"extrasamples": ["unassalpha"]}),
        (np.dstack([rgb // 3, alpha]), {"extrasamples": ["assocalpha"]}),
        (max_level - grey, {"photometric": "miniswhite"}),
        (np.dstack([grey, alpha]), {"photometric": "minisblack", "extrasamples": ["unassalpha"]}),
    ]:
        tifffile.imwrite(tmp_path / "part.tif", samples, **tags, **layout)
        expected = grey if "minis" in tags.get("photometric", "") else rgb[..., ::-1]
        np.testing.assert_array_equal(read_image(tmp_path / "part.tif"), expected, strict=True)


@pytest.mark.parametrize("mode", ["1", "P", "LA", "CMYK"])
def test_tiff_modes_match_pillow(tmp_path, mode):
    Image.fromarray(NOISE).convert(mode).save(tmp_path / "part.tif")
    assert_matches_pillow(tmp_path / "part.tif")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_orientation_matches_exif(tmp_path, orientation):
    tifffile.imwrite(tmp_path / "part.tif", NOISE, extratags=[(0x0112, "H", 1, orientation)])
    image = Image.fromarray(NOISE)
    image.getexif()[0x0112] = orientation
    expected = np.array(ImageOps.exif_transpose(image))[..., ::-1]
    np.testing.assert_array_equal(read_image(tmp_path / "part.tif"), expected)


def test_pgm_is_scaled_by_its_white_level(tmp_path):
    (tmp_path / "part.pgm").write_bytes(b"P5\n# 7 levels\n3 1\n15\n\x00\x05\x0f")
    assert read_image(tmp_path / "part.pgm").tolist() == [[0, 85, 255]]


def test_huge_tiff_is_rejected_before_decoding(tmp_path):
    tifffile.imwrite(tmp_path / "huge.tif", NOISE)
    with tifffile.TiffFile(tmp_path / "huge.tif", mode="r+b") as file:
        for name in ("ImageWidth", "ImageLength"):
            file.pages.first.tags[name].overwrite(60_000)
    with pytest.raises(FrameError, match="more than the limit"):
        read_image(tmp_path / "huge.tif")


def test_broken_directory_link_is_an_error(tmp_path):
    (tmp_path / "lot2").symlink_to("/unmounted/lot2")
    with pytest.raises(UserError, match="lot2 -> /unmounted/lot2"):
        find_images(tmp_path)


def test_float_pixels_are_rejected(tmp_path):
    Image.fromarray(np.ones((4, 4), np.float32)).save(tmp_path / "height.tif")
    with pytest.raises(FrameError, match="float32 pixels; save it with 8 or 16 bits"):
        read_image(tmp_path / "height.tif")


@pytest.mark.parametrize("limit", ["MAX_PIXELS", "MAX_FILE_BYTES"])
def test_limits_are_exact(tmp_path, monkeypatch, limit):
    path = tmp_path / "part.png"
    cv2.imwrite(str(path), NOISE)
    size = 64 * 80 if limit == "MAX_PIXELS" else path.stat().st_size
    monkeypatch.setattr(images, limit, size)
    read_image(path)
    monkeypatch.setattr(images, limit, size - 1)
    with pytest.raises(FrameError, match="than the limit"):
        read_image(path)


def test_find_images_skips_metadata_and_link_cycles(tmp_path):
    expected = ["a/x2.PNG", "a/x10.png", "b/ü ber.Jpeg"]
    metadata_names = [
        "Thumbs.db",
        ".DS_Store",
        "a/._x2.PNG",
        "__MACOSX/x.png",
        "@eaDir/x.png",
        "a.txt",
    ]
    for name in expected + metadata_names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/up").symlink_to(tmp_path)
    (tmp_path / "c").symlink_to("b")
    actual = [path.relative_to(tmp_path).as_posix() for path in find_images(tmp_path)]
    assert actual == [*expected, "c/ü ber.Jpeg"]
