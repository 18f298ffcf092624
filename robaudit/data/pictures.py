"""Image files, decoded to 8-bit pixels."""

import re
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from robaudit.errors import InputError

SUFFIXES = frozenset(
    ".png .jpg .jpeg .jpe .jfif .bmp .gif .tif .tiff .webp .avif .ppm .pgm .pbm".split()  # noqa: SIM905
)
# Named, because for some other formats Pillow starts an outside program.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")


@dataclass(frozen=True)
class Picture:
    name: str
    content: bytes | Image.Image

    @classmethod
    def from_file(cls, path: Path) -> "Picture":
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
            # Pillow reports 16-bit colour as RGB and drops the low byte; only its decoder knows.
            decoders = " ".join(str(tile.args) for tile in getattr(image, "tile", ()))
            deep = image.mode[0] in "IF" or re.search(r";16[BLN]|'RGB', 65535", decoders)
            image = image.convert("RGBA") if image.mode == "P" else image
            pixels = np.atleast_3d(np.asarray(image.convert(mode)))
        except Exception as error:  # a damaged file makes the decoders raise nearly anything
            cause = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
            message = f"is corrupt or no image ({cause}); replace or remove it"
            raise InputError(f"{self.name} {message}") from None
        if deep:
            raise InputError(
                f"{self.name} has more than 8 bits a channel; convert it to 8 bits, or give the "
                "values as an .npz file with their data.range"
            )
        return pixels.transpose(2, 0, 1)[None]
