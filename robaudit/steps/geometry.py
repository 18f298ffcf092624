"""Resizing and cropping, of PIL images and of tensors."""

from abc import abstractmethod
from typing import Annotated, Any, Literal

import torch.nn.functional as F
from PIL.Image import Image, Resampling
from pydantic import BeforeValidator, Field, ValidatorFunctionWrapHandler, WrapValidator
from torch import Tensor

from robaudit.errors import InputError
from robaudit.fields import Range, any_case
from robaudit.steps.base import Step

LARGEST_SIDE = 16384


def _read_size(value: Any, read: ValidatorFunctionWrapHandler) -> Any:
    try:
        return read(value)
    except ValueError:
        raise ValueError(f"give a side or [height, width], from 1 to {LARGEST_SIDE}") from None


_Side = Annotated[int, Field(ge=1, le=LARGEST_SIDE)]
Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos"]


class Geometry(Step):
    size: Annotated[_Side | tuple[_Side, _Side], WrapValidator(_read_size)]

    @abstractmethod
    def prepare_image(self, image: Image) -> Image: ...

    def prepare_tensor(self, item: Tensor) -> Tensor:
        low, high = item.aminmax()
        # Bicubic weights overshoot, and a clean input has to stay in the domain.
        return self.apply(item[None], (float(low), float(high)))[0].clamp(low, high)

    def _sides(self, x: Tensor) -> tuple[int, int]:
        if x.ndim != 4:
            raise self.misfit(x, "which are not images [channels, height, width]; remove the step")
        return x.shape[2], x.shape[3]


class Resize(Geometry):
    """One number is the new length of the shorter side."""

    name = "resize"

    interpolation: Annotated[Interpolation, BeforeValidator(any_case)] = "bilinear"
    antialias: bool = True  # of tensors; PIL always does

    def apply(self, x: Tensor, value_range: Range) -> Tensor:
        size = self._new_size(*self._sides(x))
        if size == x.shape[2:]:
            return x
        if self.interpolation == "nearest":
            return F.interpolate(x, size, mode="nearest-exact")  # the pixels that PIL picks
        if self.interpolation == "lanczos":
            raise InputError("resize: lanczos is for image files under data.prepare; use bicubic")
        if x.is_floating_point() and x.element_size() == 2:  # no antialiasing kernel on the CPU
            return self.apply(x.float(), value_range).to(x.dtype)
        return F.interpolate(x, size, mode=self.interpolation, antialias=self.antialias)

    def prepare_image(self, image: Image) -> Image:
        height, width = self._new_size(image.height, image.width)
        return image.resize((width, height), Resampling[self.interpolation.upper()])

    def _new_size(self, height: int, width: int) -> tuple[int, int]:
        if isinstance(self.size, tuple):
            return self.size
        shorter = min(height, width)
        return self.size * height // shorter, self.size * width // shorter


class CenterCrop(Geometry):
    name = "center_crop"

    round_down: bool = False  # an odd margin: transformers floors its half, torchvision rounds it

    def apply(self, x: Tensor, value_range: Range) -> Tensor:
        left, top, right, bottom = self._box(*self._sides(x))
        return x[:, :, top:bottom, left:right]

    def prepare_image(self, image: Image) -> Image:
        return image.crop(self._box(image.height, image.width))

    def _box(self, height: int, width: int) -> tuple[int, int, int, int]:
        rows, columns = self.size if isinstance(self.size, tuple) else (self.size, self.size)
        if rows > height or columns > width:
            raise InputError(
                f"center_crop cannot take {rows} x {columns} from an image of {height} x {width}; "
                "put a resize before it"
            )
        whole = int if self.round_down else round
        top, left = whole((height - rows) / 2), whole((width - columns) / 2)
        return left, top, left + columns, top + rows
