"""JPEG compression: Pillow's codec forward, a smooth model of it backward."""

import io
import math
from functools import cache
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, JpegImagePlugin
from pydantic import Field
from torch import Tensor

from robaudit.fields import Range
from robaudit.steps.base import constant
from robaudit.steps.rounding import Rounding, from_levels, to_levels

_TO_YCC = ((0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312))
_TO_RGB = ((1, 0, 1.402), (1, -0.344136, -0.714136), (1, 1.772, 0))
_DCT = tuple(
    tuple(math.cos((2 * n + 1) * k * math.pi / 16) / (2 if k else 8**0.5) for n in range(8))
    for k in range(8)
)
_LEAST_SLOPE = 0.3  # or a flat block, whose coefficients are all exactly 0, would have no gradient
_FINE_STEP = 4  # in levels: an attack's move jumps over thresholds this close, so they are ignored


class Jpeg(Rounding):
    """Compresses and decodes at Pillow's default chroma subsampling, 4:2:0."""

    name = "jpeg"
    aliases = ("jpg",)

    quality: Annotated[int, Field(ge=1, le=100)] = 75

    def exact(self, x: Tensor, value_range: Range) -> Tensor:
        self._require_images(x)
        levels = to_levels(x, value_range, 255).to("cpu", torch.uint8)
        images = levels.permute(0, 2, 3, 1).contiguous().numpy()
        for pixels in images.squeeze(3) if x.shape[1] == 1 else images:
            pixels[...] = np.asarray(_compressed(Image.fromarray(pixels), self.quality))
        decoded = torch.empty_like(x).copy_(torch.from_numpy(images).permute(0, 3, 1, 2))
        return from_levels(decoded, value_range, 255)

    def surrogate(self, x: Tensor, value_range: Range) -> Tensor:
        self._require_images(x)
        (low, high), (height, width) = value_range, x.shape[2:]
        luma_steps, chroma_steps = _quantization_steps(self.quality)
        # In 16 bits, a coefficient's distance from its rounding threshold would be noise.
        with torch.autocast(x.device.type, enabled=False):
            y = (x.to(torch.promote_types(x.dtype, torch.float32)) - low) * (255 / (high - low))
            y = F.pad(y - 128, (0, -width % 16, 0, -height % 16), mode="replicate")
            if x.shape[1] == 1:
                y = _soft_blocks(y, luma_steps)
            else:
                luma, chroma = _mix(y, _TO_YCC).split([1, 2], dim=1)
                chroma = _soft_blocks(F.avg_pool2d(chroma, 2), chroma_steps)
                chroma = F.interpolate(chroma, scale_factor=2, mode="bilinear")
                y = _mix(torch.cat([_soft_blocks(luma, luma_steps), chroma], dim=1), _TO_RGB)
        return from_levels(y[:, :, :height, :width] + 128, value_range, 255).to(x.dtype)

    def _require_images(self, x: Tensor) -> None:
        if x.ndim != 4 or x.shape[1] not in (1, 3):
            raise self.misfit(x, "which are not grey or RGB images; remove the step")


def _compressed(image: Image.Image, quality: int) -> JpegImagePlugin.JpegImageFile:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    file.seek(0)
    return JpegImagePlugin.JpegImageFile(file)


@cache
def _quantization_steps(quality: int) -> list[tuple[int, ...]]:
    tables = _compressed(Image.new("RGB", (8, 8)), quality).quantization
    return [tuple(tables[0]), tuple(tables[1])]


def _mix(x: Tensor, matrix: tuple) -> Tensor:
    return (constant(matrix, x.device, x.dtype) @ x.flatten(2)).view(x.shape)


def _soft_blocks(x: Tensor, steps: tuple[int, ...]) -> Tensor:
    """Rounds each 8 x 8 block's coefficients along a curve that is steepest at the thresholds.

    The gradient then favours the coefficients that a small change can tip over.
    """
    dct = constant(_DCT, x.device, x.dtype)
    basis, step = torch.kron(dct, dct), constant(steps, x.device, x.dtype)
    blocks = x.unflatten(3, (-1, 8)).unflatten(2, (-1, 8)).transpose(3, 4)
    coefficients = blocks.flatten(4) @ (basis.T / step)
    whole = coefficients.round()
    rest = coefficients - whole
    slope = (_FINE_STEP / step).clamp(_LEAST_SLOPE, 1)
    soft = whole + rest * (slope + 4 * (1 - slope) * rest.square())
    return (soft @ (basis * step[:, None])).view(blocks.shape).transpose(3, 4).reshape(x.shape)
