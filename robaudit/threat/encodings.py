"""The form in which a service accepts its input, and in which a counterexample is kept."""

from io import BytesIO
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import Field
from torch import Tensor

from robaudit.fields import Choice, OneOf, Range

_JPEG_ROWS = 8192  # well under the format's limit


class Encoding(Choice):
    """`encode` and `decode` take one input, channels first; `round_trip` takes a batch."""

    suffix: ClassVar[str] = ".npy"
    eight_bit: ClassVar[bool] = False
    images_only: ClassVar[bool] = False
    lossy: ClassVar[bool] = False  # whether it changes even inputs that are on its grid

    def encode(self, point: Tensor, bounds: Range) -> bytes:
        return _npy(point.cpu().numpy())

    def decode(self, content: bytes, bounds: Range) -> Tensor:
        return torch.from_numpy(np.load(BytesIO(content)))

    def round_trip(self, points: Tensor, bounds: Range) -> Tensor:
        """What decoding would give. The search uses this shortcut; the judge uses the bytes."""
        return points


class Float(Encoding):
    name = "float"
    aliases = ("float32",)


class Uint8(Encoding):
    name = "uint8"
    eight_bit = True

    def encode(self, point: Tensor, bounds: Range) -> bytes:
        return self._write(_to_levels(point, bounds).to("cpu", torch.uint8).numpy())

    def decode(self, content: bytes, bounds: Range) -> Tensor:
        return _from_levels(torch.from_numpy(self._read(content)), bounds)

    def round_trip(self, points: Tensor, bounds: Range) -> Tensor:
        return _from_levels(_to_levels(points, bounds), bounds)

    def _write(self, levels: np.ndarray) -> bytes:
        return _npy(levels)

    def _read(self, content: bytes) -> np.ndarray:
        return np.load(BytesIO(content))


class Png(Uint8):
    name = "png"
    suffix = ".png"
    images_only = True

    def _options(self) -> dict[str, Any]:
        return {"compress_level": 1}

    def _write(self, levels: np.ndarray) -> bytes:
        file = BytesIO()
        pixels = levels[0] if len(levels) == 1 else levels.transpose(1, 2, 0)
        Image.fromarray(pixels).save(file, self.name, **self._options())
        return file.getvalue()

    def _read(self, content: bytes) -> np.ndarray:
        pixels = np.atleast_3d(np.asarray(Image.open(BytesIO(content), formats=[self.name])))
        return pixels.transpose(2, 0, 1).copy()


class Jpeg(Png):
    name = "jpeg"
    aliases = ("jpg",)
    suffix = ".jpg"
    lossy = True

    quality: Annotated[int, Field(ge=1, le=100)]

    def _options(self) -> dict[str, Any]:
        # The attacker writes the file, and would not throw colour detail away.
        return {"quality": self.quality, "subsampling": 0}

    def round_trip(self, points: Tensor, bounds: Range) -> Tensor:
        """Blocks of 8 x 8 are coded apart, so many images can go through as one tall one."""
        _, channels, height, width = points.shape
        # The codec itself would fill the last blocks in this way.
        padded = F.pad(points, (0, 0, 0, -height % 8), mode="replicate")
        decoded = []
        for some in padded.split(max(1, _JPEG_ROWS // padded.shape[2])):
            tall = self.decode(self.encode(some.transpose(0, 1).flatten(1, 2), bounds), bounds)
            decoded.append(tall.view(channels, len(some), -1, width).transpose(0, 1))
        return torch.cat(decoded)[:, :, :height].to(points.device)


AnyEncoding = Annotated[Encoding, OneOf(Float, Uint8, Png, Jpeg)]


def _npy(array: np.ndarray) -> bytes:
    file = BytesIO()
    np.save(file, np.ascontiguousarray(array))
    return file.getvalue()


def _to_levels(points: Tensor, bounds: Range) -> Tensor:
    low, high = bounds
    return (points - low).mul_(255 / (high - low)).round_().clamp_(0, 255)


def _from_levels(levels: Tensor, bounds: Range) -> Tensor:
    low, high = bounds
    return (levels / (255 / (high - low))).add_(low).clamp_(low, high)
