"""Image files, decoded to 8-bit pixels."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from robaudit.errors import InputError

SUFFIXES = frozenset(
    ".png .jpg .jpeg .jpe .jfif .bmp .gif .tif .tiff .webp .avif .ppm .pgm .pbm".split()  # noqa: SIM905
)
UNREADABLE = frozenset(
    ".heic .heif .jxl .jp2 .dng .cr2 .cr3 .nef .arw .raf .orf .rw2 .tga .exr .dcm".split()  # noqa: SIM905
)
# Named, because for some other formats Pillow starts an outside program.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")


@contextmanager
def strict_decoding() -> Iterator[None]:
    """Training code often tells Pillow, for the whole process, to pad out cut-off files."""
    lenient, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = lenient


def _is_deep(image: Image.Image) -> bool:
    """Pillow reports 16-bit colour as RGB and drops the low byte; only its decoder knows."""
    decoders = " ".join(str(tile.args) for tile in getattr(image, "tile", ()))
    tops = re.findall(r"'RGB', (\d+)", decoders) if image.format == "PPM" else []
    wide = any(int(top) > 255 for top in tops) or re.search(";16[BLN]", decoders)
    return image.mode[0] in "IF" or bool(wide)


@dataclass(frozen=True)
class Picture:
    name: str
    content: bytes | Image.Image

    @classmethod
    def from_file(cls, path: Path) -> Picture:
        try:
            return cls(str(path), path.read_bytes())
        except OSError as error:
            raise InputError(f"{path}: cannot read this image ({error.strerror})") from None

    @property
    def is_large(self) -> bool:
        return isinstance(self.content, bytes) and len(self.content) > 2**14

    def decode(self, mode: str) -> NDArray[np.uint8]:
        """A batch of one, channels first. `mode` is Pillow's."""
        try:
            image = self.content
            if isinstance(image, bytes):
                image = Image.open(BytesIO(image), formats=_FORMATS)
            deep = _is_deep(image)
            image = image.convert("RGBA") if image.mode == "P" else image
            pixels = np.atleast_3d(np.asarray(image.convert(mode)))
        except Image.DecompressionBombError:
            raise InputError(f"{self.name} has over 178 million pixels; shrink it") from None
        except Exception as error:  # a damaged file makes the decoders raise nearly anything
            cause = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
            message = f"is corrupt, or cannot be decoded ({cause}); replace or remove it"
            raise InputError(f"{self.name} {message}") from None
        if deep:
            raise InputError(
                f"{self.name} has more than 8 bits a channel; convert it to 8 bits, or give the "
                "values as an .npz file with their data.range"
            )
        return pixels.transpose(2, 0, 1)[None]
