"""The limits on a request's images. A small file may hold a huge image, so all are measured before any is decoded."""

from collections.abc import Sequence

from anytune.data.readers.images import embedded_image
from anytune.images.files import ImageError, opened

# Decoding and processing take about 32 bytes for each pixel. A phone's 24 megapixels fit.
MOST_IMAGES, MOST_PIXELS = 32, 25_000_000
# Scaling takes memory for each pixel of a side, however thin the image is.
LONGEST_SIDE = 16_384
# OpenAI's. The decoders of the other formats that training reads are not for strangers.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def check_images(names: Sequence[str]) -> None:
    """Raises ImageError unless these are data URLs of images within the limits."""
    if len(names) > MOST_IMAGES:
        raise ImageError(f"there are {len(names):,} images, and the limit is {MOST_IMAGES}")
    pixels = 0
    for number, name in enumerate(names, start=1):
        with opened(embedded_image(name).read(), f"image {number}", _FORMATS, MOST_PIXELS) as image:
            width, height = image.size
        if max(width, height) > LONGEST_SIDE:
            raise ImageError(f"image {number} has a side of more than {LONGEST_SIDE:,} pixels. Scale it down")
        if (pixels := pixels + width * height) > MOST_PIXELS:
            raise ImageError(
                f"the images have more than {MOST_PIXELS:,} pixels in all, which is the limit. Scale them down"
            )
