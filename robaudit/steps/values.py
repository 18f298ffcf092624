"""Steps that rescale or reorder values."""

from typing import Annotated, Any, Self

import torch
from pydantic import BeforeValidator, Field, NonNegativeInt, model_validator
from torch import Tensor

from robaudit.fields import Number, Numbers, Range, Section
from robaudit.steps.base import Step, constant


class Moments(Section):
    mean: Numbers
    std: Numbers

    @model_validator(mode="after")
    def _check(self) -> Self:
        if min(self.std) <= 0:
            raise ValueError("every std must be above 0")
        if len({len(self.mean), len(self.std)} - {1}) > 1:
            raise ValueError(f"{len(self.mean)} means, but {len(self.std)} stds; give as many")
        return self


class Normalize(Step, Moments):
    """One mean and std for all values, or one for each channel or feature."""

    name = "normalize"
    aliases = ("normalise",)

    def apply(self, x: Tensor, value_range: Range) -> Tensor:
        return (x - self._along(self.mean, x)) / self._along(self.std, x)

    def _along(self, values: tuple[float, ...], x: Tensor) -> Tensor | float:
        if len(values) == 1:
            return values[0]
        tensor = constant(values, x.device, x.dtype)
        if x.shape[1] == len(values):
            return tensor.view(-1, *[1] * (x.ndim - 2))
        if x.ndim == 3 and x.shape[2] == len(values):  # a sequence, as [time, features]
            return tensor
        remedy = "give one for each channel or feature"
        if x.ndim == 4 and x.shape[1] == 1:
            remedy += ", or repeat the grey channel first with `channels: [0, 0, 0]`"
        raise self.misfit(x, f"but has {len(values)} values; {remedy}")


class Scale(Step):
    """Multiplies by `factor` and adds `offset`, or maps the range onto `to`."""

    name = "scale"

    factor: Number = 1.0
    offset: Number = 0.0
    to: tuple[Number, Number] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.model_fields_set or (self.to and (self.factor, self.offset) != (1, 0)):
            raise ValueError("give either a factor (and an offset), or a range such as to: [-1, 1]")
        if self.factor == 0 or (self.to and self.to[0] == self.to[1]):
            raise ValueError(
                "this would make every input the same; scale by something other than 0"
            )
        return self

    def apply(self, x: Tensor, value_range: Range) -> Tensor:
        factor, offset = self._line(value_range)
        x = x if factor == 1 else x * factor
        return x + offset if offset else x

    def range_after(self, value_range: Range) -> Range:
        factor, offset = self._line(value_range)
        low, high = sorted(bound * factor + offset for bound in value_range)
        return low, high

    def _line(self, value_range: Range) -> tuple[float, float]:
        if self.to is None:
            return self.factor, self.offset
        self.require_bounds(value_range)
        factor = (self.to[1] - self.to[0]) / (value_range[1] - value_range[0])
        return factor, self.to[0] - value_range[0] * factor


def _read_order(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if sorted(value.lower()) != sorted("rgb"):
        raise ValueError("give the new order as bgr, or as indices such as [2, 1, 0]")
    return ["rgb".index(letter) for letter in value.lower()]


class Channels(Step):
    """Reorders, drops or repeats channels."""

    name = "channels"

    order: Annotated[
        tuple[NonNegativeInt, ...],
        Field(min_length=1),
        BeforeValidator(_read_order, json_schema_input_type=str | list[NonNegativeInt]),
    ]

    def apply(self, x: Tensor, value_range: Range) -> Tensor:
        if max(self.order) >= x.shape[1]:
            raise self.misfit(x, f"with no channel {max(self.order)}; indices start at 0")
        return x.index_select(1, constant(self.order, x.device, torch.int64))
