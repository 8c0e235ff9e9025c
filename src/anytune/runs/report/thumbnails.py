"""Small copies of a row's images, which run.json holds in base64 so that a report needs no other file."""

import base64
import io
from contextlib import suppress
from typing import Any

from anytune.images.files import EncodedImage, ImageError
from anytune.images.spans import Spans

MOST_THUMBNAILS = 4
# What a thumbnail looks like in run.json: a JPEG in base64, and so neither markup nor an address.
THUMBNAIL_PATTERN, MOST_CHARACTERS = r"^/9j/[A-Za-z0-9+/]*={0,2}$", 1 << 17
_LONGEST_SIDE, _QUALITY = 192, 80


def thumbnails_of(spans: Spans, known: dict[str, str] | None = None) -> dict[str, Any]:
    """The fields that show a row's images; empty if it has none. `known` has thumbnails by digest, and gains these."""
    known, found = {} if known is None else known, []
    for image in (span.image for span in spans[:MOST_THUMBNAILS]):
        # A file that has changed since it was read is no reason to end a run.
        with suppress(ImageError):
            known[image.digest] = known.get(image.digest) or _thumbnail(image)
            found.append(known[image.digest])
    return {"images": len(spans), "thumbnails": found} if spans else {}


def _thumbnail(image: EncodedImage) -> str:
    pixels = image.pixels()
    pixels.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    # Pillow would write some of the file's metadata again.
    pixels.info.clear()
    pixels.save(file := io.BytesIO(), "JPEG", quality=_QUALITY)
    return base64.b64encode(file.getvalue()).decode("ascii")
