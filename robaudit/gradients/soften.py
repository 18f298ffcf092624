"""Finds the layers that hide slopes as a model runs, and puts softened ones in their place."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robaudit.gradients import ranks
from robaudit.gradients.slopes import Chord, Kinks, LongTail, SoftSlope, damped, warmed

aten = torch.ops.aten

_SHORTEST_CHORD = 0.05  # the curves bend over about 1, so a shorter one is their tangent


def forms(names: str) -> set[Callable]:
    """Every way in which a model or a trace may call those functions."""
    return {
        getattr(form, "default", form)
        for name in names.split()
        for home in (F, torch, Tensor, aten)
        for suffix in ("", "_")
        if (form := getattr(home, name + suffix, None))
    }


def _relu(inplace: bool = False) -> Kinks:
    return Kinks()


def _relu6(inplace: bool = False) -> Kinks:
    return Kinks(high=6.0)


def _leaky_relu(negative_slope: float = 0.01, inplace: bool = False) -> Kinks:
    return Kinks(leak=negative_slope)


def _hardtanh(min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Kinks:
    return Kinks(min_val, max_val)


def _clamp(min: Any = None, max: Any = None) -> Kinks | None:
    plain = isinstance(min, int | float) and isinstance(max, int | float | None)
    return Kinks(min, max) if plain else None


_KINKS: dict[Callable, Callable[..., Kinks | None]] = {
    **dict.fromkeys([F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_], _relu),
    **dict.fromkeys([aten.relu.default, aten.relu_.default], _relu),
    **dict.fromkeys([torch.clamp, torch.clip, Tensor.clamp, Tensor.clip], _clamp),
    **dict.fromkeys([torch.clamp_min, Tensor.clamp_min, aten.clamp.default], _clamp),
    **dict.fromkeys([F.relu6, aten.relu6.default], _relu6),
    **dict.fromkeys([F.leaky_relu, aten.leaky_relu.default], _leaky_relu),
    **dict.fromkeys([F.hardtanh, aten.hardtanh.default, aten.hardtanh_.default], _hardtanh),
}
_CURVES = forms(
    "sigmoid tanh hardsigmoid softsign erf atan abs gelu silu elu selu celu softplus mish "
    "hardswish prelu"
)
_WAVES = forms("sin cos")
_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax, aten.softmax.int, aten._softmax.default)
_LOG_SUMS, _LOG_PAIRS = forms("logsumexp"), forms("logaddexp")
_EXPS = (torch.exp, Tensor.exp, aten.exp.default)
_SMOOTH = {*_CURVES, *_SOFTMAXES, *_LOG_SUMS, *_EXPS}
MAXIMA: set[Callable] = {*forms("max amax maximum"), aten.max.dim, aten.max.other}
MINIMA: set[Callable] = {*forms("min amin minimum"), aten.min.dim, aten.min.other}
_RANKS: dict[Callable, Callable[..., ranks.Softener | None]] = {
    **dict.fromkeys(MAXIMA, partial(ranks.along_axes, 1)),
    **dict.fromkeys(MINIMA, partial(ranks.along_axes, -1)),
    **dict.fromkeys([*forms("median"), aten.median.dim], partial(ranks.along_axes, 0)),
    **{
        form: partial(reader, axes)
        for name, reader in (("max", ranks.in_windows), ("adaptive_max", ranks.in_even_windows))
        for axes in (1, 2, 3)
        for form in forms(f"{name}_pool{axes}d {name}_pool{axes}d_with_indices")
    },
}


def _called(func: Callable, args: tuple, kwargs: dict, x: Tensor) -> Tensor:
    return func(x, *(a.to(x.dtype) if isinstance(a, Tensor) else a for a in args), **kwargs)


def _smoothed(func: Callable, args: tuple, kwargs: dict, span: float) -> Tensor:
    x, curve = args[0], partial(_called, func, args[1:], kwargs)
    if func in _CURVES:
        return Chord.apply(x, curve, span)
    return LongTail.apply(x, span) if func in _EXPS else warmed(x, curve, span, func in _LOG_SUMS)


def with_values(result: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Changes the values of a `result` that may come with their indices."""
    if isinstance(result, tuple):
        return type(result)((change(result[0]), result[1]))
    return change(result)


class SoftensItself:
    """An operation with kinks inside. It is passed `width`, to call on the input of each."""


class Softened(TorchFunctionMode):
    """Softens the layers that run under it, in order, by `widths`."""

    def __init__(self, widths: Sequence[float], in_full: int = 1) -> None:
        super().__init__()
        self.in_full = in_full
        self.widths = cycle(widths)  # a model of fixed batch size runs its layers many times

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _LOG_PAIRS and len(args) == 2 and not kwargs:
            func, args = torch.logsumexp, (torch.stack(torch.broadcast_tensors(*args)), 0)
        x = args[0] if args and "out" not in kwargs else None
        if isinstance(x, Tensor) and x.requires_grad and not x.is_complex():
            if isinstance(func, SoftensItself):
                return func(*args, width=self.width)
            if func in _KINKS and (kinks := _KINKS[func](*args[1:], **kwargs)):
                return SoftSlope.apply(x, kinks, self.width(x))
            if func in _RANKS and (soften := _RANKS[func](*args, **kwargs)):
                with torch.no_grad():
                    result = func(*args, **kwargs)
                manner = ranks.Manner(self.width(x), self.in_full)
                return with_values(result, lambda values: soften(values, manner))
            if func in _SMOOTH and (span := 2 * self.width(x)) > _SHORTEST_CHORD:
                return _smoothed(func, args, kwargs, span)
            if func in _WAVES and (span := 2 * self.width(x)) > _SHORTEST_CHORD:
                return damped(x, func, span)
        return func(*args, **kwargs)

    def width(self, x: Tensor) -> float:
        return max(next(self.widths), 1e-20)


class Recorded(Softened):
    """Keeps the input of each layer that would be softened."""

    def __init__(self) -> None:
        super().__init__([1.0])
        self.inputs: list[Tensor] = []
        self.curves: list[int] = []  # the places of those that are not of ReLU's kind
        self.waves: list[int] = []  # of sines and cosines

    def __torch_function__(self, func: Callable, *rest: Any, **named: Any) -> Any:
        before = len(self.inputs)
        result = super().__torch_function__(func, *rest, **named)
        if func in _WAVES:
            self.waves += range(before, len(self.inputs))
        if func in _SMOOTH or func in _LOG_PAIRS:
            self.curves += range(before, len(self.inputs))
        return result

    def width(self, x: Tensor) -> float:
        self.inputs.append(x.detach().float())
        return super().width(x)


def widths_between(before: Recorded, after: Recorded) -> list[float]:
    """How far each layer moved. A unit counts by its own move, since most may hardly stir."""
    if [x.shape for x in before.inputs] != [x.shape for x in after.inputs]:
        return []  # the model's path depends on its input
    moves = ((a - b).square_() for a, b in zip(after.inputs, before.inputs, strict=True))
    return [float((m.square().sum() / m.sum()).sqrt().nan_to_num(0, 0, 0)) for m in moves]
