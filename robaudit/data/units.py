"""Turns stored values into raw units, and checks that they lie in the domain."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robaudit.errors import InputError
from robaudit.steps.values import Moments
from robaudit.threat.domain import Domain


class Normalized(Moments):
    """The stored values are (raw - mean) / std. Give one number, or one for each channel."""

    def undo(self, block: NDArray[Any]) -> NDArray[Any]:
        counts = {len(self.mean), len(self.std), 1}
        is_sequence = block.ndim == 3 and counts <= {1, block.shape[2]}  # as [time, features]
        if counts <= {1, block.shape[1]}:
            shape = (-1,) + (1,) * (block.ndim - 2)
        elif is_sequence:
            shape = (-1,)
        else:
            raise InputError(
                f"data.normalized: a sample has shape {list(block.shape[1:])}; give mean and std "
                f"one number each, or {block.shape[1]}"
            )
        return block * np.reshape(self.std, shape) + np.reshape(self.mean, shape)


def is_image(block: NDArray[Any]) -> bool:
    return block.ndim >= 4


def is_eight_bit(block: NDArray[Any]) -> bool:
    return is_image(block) and block.dtype == np.uint8


class Units:
    def __init__(
        self, domain: Domain, normalized: Normalized | None, names: list[str] | None
    ) -> None:
        self._domain, self._normalized, self._names = domain, normalized, names
        self._low, self._high = domain.low.numpy(), domain.high.numpy()
        self._span = self._high - self._low
        self._bounded = bool(np.isfinite(self._span).all())

    def check(self, block: NDArray[Any], where: Callable[[int], str]) -> None:
        """`where` names a row of the block."""
        if is_eight_bit(block):
            if self._normalized or not self._bounded:
                remedy = (
                    "remove data.normalized" if self._normalized else "give a finite data.range"
                )
                raise InputError(f"{where(0)} is an 8-bit image; {remedy}")
            return
        values, slack = self._raw(block), self._slack(block)
        legal = np.isfinite(values) & (values >= self._low - slack) & (values <= self._high + slack)
        if self._domain.whole is not None and legal.all():
            near = np.abs(values - values.round()) <= np.minimum(slack, 0.01)
            legal = near | ~self._domain.whole.numpy()
        if not legal.all():
            at = np.unravel_index(legal.argmin(), legal.shape)
            raise InputError(f"{where(int(at[0]))}: {self._explain(block, values, at)}")

    def on_levels(self, block: NDArray[Any]) -> bool:
        """Whether these are 8-bit images, or floats that plainly were."""
        if is_eight_bit(block) or not (is_image(block) and self._bounded):
            return is_eight_bit(block)
        levels = self._levels(block)
        return bool((np.abs(levels - levels.round()) <= 255 * _rounding(block)).all())

    def seems_raw(self, block: NDArray[Any]) -> bool:
        """Normalized images have pixels below the mean, and so below zero."""
        if not (self._normalized and is_image(block) and min(self._normalized.mean) > self._low):
            return False
        return bool(block.min() >= 0 and block.max() <= self._high)

    def as_eight_bit(self, block: NDArray[Any]) -> NDArray[np.uint8]:
        return self._levels(block).round().astype(np.uint8)

    def tensor(self, block: NDArray[Any]) -> Tensor:
        if is_eight_bit(block):
            low, high = float(self._low), float(self._high)
            x = torch.from_numpy(block.astype(np.float32, order="C"))
            return x.div_(255 / (high - low)).add_(low).clamp_(low, high)
        values = np.array(self._raw(block), order="C")
        if self._domain.whole is not None:
            values = np.where(self._domain.whole.numpy(), values.round(), values)
        return torch.from_numpy(values.clip(self._low, self._high, out=values))

    def _raw(self, block: NDArray[Any]) -> NDArray[np.float32]:
        with np.errstate(over="ignore"):  # what overflows is refused as infinite
            values = self._normalized.undo(block) if self._normalized else block
            return values.astype(np.float32, copy=False)

    def _levels(self, block: NDArray[Any]) -> NDArray[np.float32]:
        return (self._raw(block) - self._low) * (255 / self._span)

    def _slack(self, block: NDArray[Any]) -> NDArray[Any]:
        """How far rounding alone may have moved a value."""
        scale = self._normalized.std if self._normalized else 0
        return _rounding(block) * np.where(np.isfinite(self._span), self._span, np.max(scale))

    def _explain(self, block: NDArray[Any], values: NDArray[Any], at: tuple[Any, ...]) -> str:
        value = values[at]
        low, high = (np.broadcast_to(bound, values.shape)[at] for bound in (self._low, self._high))
        what = "a value" if block.ndim > 2 else self._names[at[1]] if self._names else None
        what = f"{what or f'feature {at[1]}'} is {value:g}"
        if not np.isfinite(value):
            return f"{what}; replace it with a finite number, or remove the sample"
        if low <= value <= high:
            return f"{what}, but data.whole lists it; round it, or take it off that list"
        seen = values[:, at[1]] if self._low.ndim else values
        if self._normalized:
            remedy = "check data.normalized and data.range"
        elif self._names or self._low.ndim:
            remedy = "give each feature its bounds in data.range"
        else:
            remedy = (
                "if the inputs are already normalized, give their mean and std in "
                "data.normalized and in preprocessing; otherwise set data.range, such as [0, 255]"
            )
        return (
            f"{what}, outside data.range [{low:g}, {high:g}] (values here run from "
            f"{np.nanmin(seen):.4g} to {np.nanmax(seen):.4g}); {remedy}"
        )


def _rounding(block: NDArray[Any]) -> float:
    """The error that storing may have left, as a share of the range."""
    return max(1e-5, float(np.finfo(block.dtype).eps)) if block.dtype.kind == "f" else 0.0
