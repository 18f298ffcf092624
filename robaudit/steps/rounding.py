"""Steps whose true gradient is zero: the real thing forward, a surrogate backward."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from robaudit.fields import Range
from robaudit.steps.base import Step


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


def to_levels(x: Tensor, value_range: Range, top: int) -> Tensor:
    low, high = value_range
    return ((x - low) * (top / (high - low))).round().clamp(0, top)


def from_levels(levels: Tensor, value_range: Range, top: int) -> Tensor:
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
        return from_levels(to_levels(x, value_range, top), value_range, top)
