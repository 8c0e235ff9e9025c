"""Gets the bytes of the images that rows name: files, data URLs, and on request web addresses."""

import base64
import binascii
import functools
import http.client
import os
import posixpath
import re
import unicodedata
import urllib.parse
import urllib.request
from dataclasses import replace
from pathlib import Path

from anytune.data.readers.files import FileSource
from anytune.data.readers.hub import HubFile
from anytune.data.readers.rows import Source
from anytune.errors import InputError, first_line
from anytune.images.files import MAX_BYTES, EncodedImage, ImageError, digest_of, file_content, too_many_bytes
from anytune.notices import abridged
from anytune.version import __version__

# Some data sets and APIs leave out a data URL's header. These start PNG, JPEG, GIF, WebP, BMP and TIFF in base64.
_BARE_BASE64 = re.compile(r"(iVBORw0K|/9j/|R0lGOD|UklGR|Qk[0-3]|SUkq|TU0A)[A-Za-z0-9+/=\s]{32,}")
_WEB = re.compile("https?://", re.IGNORECASE)
_SECONDS_TO_WAIT = 30
_LONGEST_SHOWN = 120
# Rows about one image usually follow each other, though threads take them a little out of order.
_DOWNLOADS_KEPT = 4


def is_embedded(name: str) -> bool:
    return name[:5].lower() == "data:" or _BARE_BASE64.fullmatch(name) is not None


def shown(name: str) -> str:
    """What a message calls an image."""
    return "an embedded image" if is_embedded(name) else f"image {abridged(name, _LONGEST_SHOWN)!r}"


def embedded_image(name: str) -> EncodedImage:
    if not is_embedded(name):
        raise ImageError(f"{shown(name)} is no data URL. Give the image itself, as data:image/png;base64,...")
    try:
        return EncodedImage.of(base64.b64decode(name.rpartition(",")[2] + "==", altchars="-_"))
    except (binascii.Error, ValueError) as error:
        raise ImageError(f"an embedded image is not valid base64: {first_line(error)}") from error


def folder_of(source: Source | None) -> Path:
    """Where a source's relative paths start: beside its file, or else in the working folder."""
    return Path(source.name).absolute().parent if type(source) is FileSource else Path.cwd()


class ImageFinder:
    """Finds the images of one source's rows, for several threads. Without a source, they are the user's own words."""

    def __init__(
        self, source: Source | None = None, fetches: bool = False, files: dict[str, str] | None = None
    ) -> None:
        """`files` gains the digest of each local file that is asked for, and "" for one that cannot be read."""
        self.source, self._fetches, self._files = source, fetches, {} if files is None else files
        self._downloaded = functools.lru_cache(_DOWNLOADS_KEPT)(_download)

    def __call__(self, name: str) -> EncodedImage:
        if is_embedded(name):
            return embedded_image(name)
        if _WEB.match(name):
            if not self._fetches:
                raise ImageError(f"{shown(name)} is a web address, and those are downloaded only with --fetch-images")
            return self._downloaded(name)
        self._files[path := str(self.located(name))] = ""
        image = EncodedImage.of(file_content(path), path)
        self._files[path] = image.digest
        return image

    def exists(self, name: str) -> bool:
        """Whether a local file has this name."""
        return not isinstance(self.source, HubFile) and os.path.isfile(self.located(name))  # noqa: PTH113 (it never raises)

    def located(self, name: str) -> Path:
        if name.startswith("file://"):
            name = urllib.request.url2pathname(name.removeprefix("file://"))
        # A table that was made on Windows names the same files anywhere.
        name = name.replace("\\", "/")
        if not isinstance(source := self.source, HubFile):
            # macOS finds a file under either spelling of an accent, so its tables may have the other one.
            spellings = dict.fromkeys([name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))])
            paths = [folder_of(source) / os.path.expanduser(x) for x in spellings]  # noqa: PTH111 (Path's raises)
            return next(filter(os.path.isfile, paths), paths[0])
        # A stranger's rows must not name the user's own files.
        path = posixpath.normpath(posixpath.join(posixpath.dirname(source.path), name))
        if path.startswith(("/", "../")) or ":" in path:
            raise ImageError(f"{shown(name)} lies outside the data set '{source.repository}'")
        try:
            return replace(source, name=f"{source.repository}/{path}", path=path).locate()
        except InputError as error:
            # Any other failure is the connection's, for which no row should be skipped.
            if type(error.__cause__).__name__ != "RemoteEntryNotFoundError":
                raise
            raise ImageError(f"{shown(name)} was not found in the data set '{source.repository}'") from error


def _download(address: str) -> EncodedImage:
    try:
        quoted = urllib.parse.quote(address, safe="%/:?#[]@!$&'()*+,;=")
        request = urllib.request.Request(quoted, headers={"User-Agent": f"anytune/{__version__}"})
        with urllib.request.urlopen(request, timeout=_SECONDS_TO_WAIT) as response:
            content = response.read(MAX_BYTES + 1)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ImageError(f"{shown(address)} cannot be downloaded: {first_line(error)}") from error
    if len(content) > MAX_BYTES:
        raise too_many_bytes(shown(address))
    return EncodedImage.of(content)


def are_unchanged(files: dict[str, str]) -> bool:
    """Whether each file still has the digest that an `ImageFinder` noted."""

    def digest_now(path: str) -> str:
        try:
            return digest_of(file_content(path))
        except ImageError:
            return ""

    return all(digest_now(path) == digest for path, digest in files.items())
