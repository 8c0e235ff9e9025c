"""Images come out as a viewer shows them, or are refused with the cause."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from anytune.images.files import ImageError, as_png, decode
from tests.seeing import picture

UPRIGHT = picture(0)
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_90", 7: "TRANSVERSE"}


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def assert_shows(content, expected, within=0):
    for found in (decode(content), decode(as_png(Image.open(io.BytesIO(content))))):
        assert (found.mode, found.size) == ("RGB", expected.size)
        assert np.abs(np.asarray(found, int) - np.asarray(expected.convert("RGB"), int)).max() <= within


@pytest.mark.parametrize(("format", "within"), [("PNG", 0), ("TIFF", 0), ("JPEG", 6)])
@pytest.mark.parametrize(("orientation", "turn"), [*_TURNS.items(), (8, "ROTATE_270")])
def test_exif_turns_an_image_upright(orientation, turn, format, within):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"quality": 100, "subsampling": 0} if format == "JPEG" else {}
    assert_shows(saved(UPRIGHT.transpose(Image.Transpose[turn]), format, exif=exif, **options), UPRIGHT, within)


def test_transparency_lies_on_white():
    ink = Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 255], [0, 0, 0, 128]]], np.uint8))
    expected = Image.fromarray(np.array([[255, 0, 127]], np.uint8))
    for content in (saved(ink), saved(ink.convert("LA")), saved(ink, "WEBP", lossless=True), saved(ink, "TIFF")):
        assert_shows(content, expected)
    palette = Image.fromarray(np.array([[0, 1]], np.uint8)).convert("P")
    for format in ("PNG", "GIF"):
        assert_shows(saved(palette, format, transparency=0), Image.fromarray(np.array([[255, 1]], np.uint8)))


def test_grey_keeps_its_levels_in_any_depth():
    grey = UPRIGHT.convert("L")
    deep, floats = (
        Image.fromarray(np.asarray(grey).astype(np.uint16) * 257),
        Image.fromarray(np.asarray(grey, np.float32) / 255),
    )
    for content in (saved(grey), saved(deep), saved(deep, "TIFF"), saved(deep, "PPM"), saved(floats, "TIFF")):
        assert_shows(content, grey)
    for mode in "IF":
        assert_shows(saved(grey.convert(mode), "TIFF"), grey)
    assert_shows(saved(grey.convert("1")), grey.convert("1"))


def test_cmyk_becomes_rgb():
    assert_shows(saved(UPRIGHT.convert("CMYK"), "TIFF"), UPRIGHT)
    assert_shows(saved(UPRIGHT.convert("CMYK"), "JPEG", quality=100), UPRIGHT, within=4)


def test_a_profile_that_is_not_for_inks_is_passed_over():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for wrong in (profile, b"damaged"):
        assert_shows(saved(UPRIGHT.convert("CMYK"), "TIFF", icc_profile=wrong), UPRIGHT)


def png_claiming(width, height):
    content = saved(UPRIGHT)
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is damaged"),
        (b"<html>Not found</html>", "is none of JPEG, PNG"),
        (saved(UPRIGHT, "EPS"), "is none of JPEG, PNG"),
        (saved(UPRIGHT)[:-200], "is damaged"),
        (saved(UPRIGHT, "JPEG")[:-100], "is damaged"),
        (png_claiming(10_000, 10_000), "more than 80,000,000 pixels"),
        (png_claiming(100_000, 100_000), "more than 80,000,000 pixels"),
        (saved(UPRIGHT, "TIFF", save_all=True, append_images=[picture(1)]), "several frames or pages"),
        (saved(UPRIGHT, "GIF", save_all=True, append_images=[picture(1)]), "several frames or pages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(content, cause):
    with pytest.raises(ImageError, match=f"^scan.png .*{cause}"):
        decode(content, "scan.png")
