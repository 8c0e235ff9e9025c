"""An image as the bytes of a file, and as the RGB pixels that a viewer shows for those."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from anytune.errors import InputError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

# Decoding takes up to 12 bytes for each pixel.
MAX_PIXELS, MAX_BYTES = 80_000_000, 256 << 20
# Pillow reads others too, and runs Ghostscript for one of them.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
# What white may be in the modes that have more than 8 bits. The least that no pixel exceeds is taken.
_WHITES = {"I;16": (65535,), "I": (255, 65535), "F": (1, 255, 65535)}


class ImageError(InputError):
    """An image cannot be used. The message has no full stop, so that it can follow a row's origin."""


@dataclass(frozen=True)
class EncodedImage:
    """An image's file, which is read when it is needed. Two are equal if their bytes are."""

    digest: str
    read: Callable[[], bytes] = field(compare=False, repr=False)
    # The absolute path of a local file. It is empty for bytes from anywhere else.
    path: str = field(default="", compare=False)

    @classmethod
    def of(cls, content: bytes, path: str = "") -> "EncodedImage":
        return cls(digest_of(content), lambda: content, path)

    @classmethod
    def at(cls, path: str, digest: str) -> "EncodedImage":
        """The local file that had this digest when it was first read."""

        def read() -> bytes:
            if digest_of(content := file_content(path)) != digest:
                raise ImageError(f"image {path!r} has changed since the data was read")
            return content

        return cls(digest, read, path)

    def pixels(self) -> "Image":
        return decode(self.read())


def digest_of(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def file_content(path: str) -> bytes:
    try:
        # A pipe or a device might never end.
        if not Path(path).is_file():
            raise ImageError(f"image {path!r} was not found")
        if Path(path).stat().st_size > MAX_BYTES:
            raise too_many_bytes(f"image {path!r}")
        return Path(path).read_bytes()
    except OSError as error:
        raise ImageError(f"image {path[:200]!r} cannot be read: {error.strerror}") from error


def too_many_bytes(name: str) -> ImageError:
    return ImageError(f"{name} is larger than {MAX_BYTES >> 20} MiB, which is the limit. Scale it down")


def data_url(content: bytes, media_type: str = "image/*") -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode('ascii')}"


def as_file(image: "Image") -> bytes:
    """The bytes of an image from Python. One that Pillow has not loaded is still its file, which is far smaller."""
    if getattr(image, "tile", None) and image.format in FORMATS and (file := getattr(image, "fp", None)):
        file.seek(0)
        return bytes(file.read(MAX_BYTES + 1))
    return as_png(image)


def as_png(image: "Image") -> bytes:
    """A file that decodes to what a viewer shows for this image."""
    _check_size(image, "the image", MAX_PIXELS)
    _as_shown(image, "the image").save(file := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()


def generated_image(width: int, height: int) -> EncodedImage:
    """Blotches of colour, always the same, with which to try a processor or a model."""
    import numpy as np
    from PIL import Image

    coarse = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    return EncodedImage.of(as_png(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)))


def decode(content: bytes, name: str = "an image") -> "Image":
    """The pixels, in RGB. `name` starts the message of an ImageError."""
    with opened(content, name) as image:
        return _as_shown(image, name)


@contextmanager
def opened(
    content: bytes, name: str, formats: tuple[str, ...] = FORMATS, most_pixels: int = MAX_PIXELS
) -> Iterator["Image"]:
    """The image with only its header read. Whatever goes wrong with it, there or later, becomes an ImageError."""
    from PIL import Image, UnidentifiedImageError

    # Pillow warns of sizes just above our limit. `catch_warnings` is not safe in the threads that decode.
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    try:
        _check_size(image := Image.open(io.BytesIO(content), formats=formats), name, most_pixels)
        yield image
    except UnidentifiedImageError as error:
        raise ImageError(f"{name} is damaged, or is none of {', '.join(formats)}. Save it as PNG or JPEG") from error
    except Image.DecompressionBombError as error:
        raise _too_many_pixels(name, most_pixels) from error
    except ImageError:
        raise
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise ImageError(f"{name} is damaged: {first_line(error)}. Save it again") from error


def _check_size(image: "Image", name: str, most_pixels: int) -> None:
    if image.width * image.height > most_pixels:
        raise _too_many_pixels(name, most_pixels)


def _too_many_pixels(name: str, most_pixels: int) -> ImageError:
    return ImageError(f"{name} has more than {most_pixels:,} pixels, which is the limit. Scale it down")


def _as_shown(image: "Image", name: str) -> "Image":
    """The image upright, in 8-bit RGB, and on white where it is transparent."""
    import numpy as np
    from PIL import Image, ImageCms, ImageOps

    # A camera's JPEG may hold a preview or a depth map as a second frame.
    if getattr(image, "is_animated", False) and image.format != "MPO":
        raise ImageError(f"{name} has several frames or pages, of which the model would see one. Save each by itself")
    image = ImageOps.exif_transpose(image)
    if whites := _WHITES.get(image.mode[:4]):
        # Pillow's own conversion clips at 255, which leaves a 16-bit image white.
        levels = np.nan_to_num(np.asarray(image, np.float32))
        # Resampling overshoots a little.
        white = next((x for x in whites if levels.max() <= 1.5 * x), whites[-1])
        image = Image.fromarray((levels * (255 / white)).clip(0, 255).round().astype(np.uint8))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        # A viewer too passes over a profile that it cannot use.
        with suppress(ImageCms.PyCMSError):
            screen = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
