"""Steps whose true gradient is zero: the real thing forward, a surrogate backward."""

import io
from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, Self

import numpy as np
import torch
from PIL import Image
from pydantic import Field, model_validator
from torch import Tensor

from robaudit.steps.base import Range, Step


class _Substitute(torch.autograd.Function):
    """Has the value of `exact(x)` and the gradient of `smooth`."""

    @staticmethod
    def forward(ctx: Any, smooth: Tensor, x: Tensor, exact: Callable[[Tensor], Tensor]) -> Tensor:
        return exact(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None


class Rounding(Step):
    @abstractmethod
    def exact(self, x: Tensor, value_range: Range) -> Tensor: ...

    def apply(self, x: Tensor, value_range: Range) -> Tensor:
        needs_gradient = x.requires_grad and torch.is_grad_enabled()
        smooth = self.surrogate(x, value_range) if needs_gradient else x
        return _Substitute.apply(smooth, x, lambda x: self.exact(x, value_range))

    def surrogate(self, x: Tensor, value_range: Range) -> Tensor:
        return x

    def range_after(self, value_range: Range) -> Range:
        self.require_bounds(value_range)
        return value_range


def _to_levels(x: Tensor, value_range: Range, top: int) -> Tensor:
    low, high = value_range
    return ((x - low) * (top / (high - low))).round().clamp(0, top)


def _from_levels(levels: Tensor, value_range: Range, top: int) -> Tensor:
    low, high = value_range
    return levels / (top / (high - low)) + low


class Quantize(Rounding):
    """Rounds to evenly spaced levels over the range: 8 bits, unless told otherwise."""

    name = "quantize"
    aliases = ("quantise",)

    bits: Annotated[int, Field(ge=1)] | None = None
    levels: Annotated[int, Field(ge=2, le=2**16)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.bits and (self.levels or self.bits > 16):
            raise ValueError("give either up to 16 bits, as `quantize: 4`, or {levels: 16}")
        return self

    def exact(self, x: Tensor, value_range: Range) -> Tensor:
        top = (self.levels or 2 ** (self.bits or 8)) - 1
        return _from_levels(_to_levels(x, value_range, top), value_range, top)


class Jpeg(Rounding):
    """Compresses and decodes with Pillow, at its default chroma subsampling (4:2:0)."""

    name = "jpeg"
    aliases = ("jpg",)

    quality: Annotated[int, Field(ge=1, le=100)] = 75

    def exact(self, x: Tensor, value_range: Range) -> Tensor:
        if x.ndim != 4 or x.shape[1] not in (1, 3):
            raise self.misfit(x, "which are not grey or RGB images; remove the step")
        levels = _to_levels(x, value_range, 255).to("cpu", torch.uint8)
        images = levels.permute(0, 2, 3, 1).contiguous().numpy()
        for pixels in images.squeeze(3) if x.shape[1] == 1 else images:
            file = io.BytesIO()
            Image.fromarray(pixels).save(file, "JPEG", quality=self.quality)
            pixels[...] = np.asarray(Image.open(file, formats=["JPEG"]))
        decoded = torch.empty_like(x).copy_(torch.from_numpy(images).permute(0, 3, 1, 2))
        return _from_levels(decoded, value_range, 255)
