"""A backward pass that sees past kinks and saturation. The forward pass is unchanged.

A unit that is off has no gradient, even where the perturbation could easily turn it on. Here its
slope is a sigmoid, as wide as the distance that a perturbation moves that layer. A curved
unit, such as a tanh, gets the slope of a chord.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from math import hypot
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

aten = torch.ops.aten

# Slopes further out than this many widths would be denormal, which slows many CPUs severalfold.
_FARTHEST = 30
_SHORTEST_CHORD = 0.05  # the curves bend over about 1, so a shorter one is their tangent


class Kinks(NamedTuple):
    """A slope of one from `low` to `high`, and of `leak` below."""

    low: float = 0.0
    high: float | None = None
    leak: float = 0.0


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
# Other functions of one element, in every form that a model or a trace may call them.
_CURVE_NAMES = (
    "sigmoid tanh hardsigmoid softsign erf atan abs gelu silu elu selu celu softplus mish "
    "hardswish prelu"
)
_CURVES = {
    getattr(form, "default", form)
    for name in _CURVE_NAMES.split()
    for home in (F, torch, Tensor, aten)
    for suffix in ("", "_")
    if (form := getattr(home, name + suffix, None))
}
_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax, aten.softmax.int, aten._softmax.default)
_POOLS = (F.max_pool2d, torch.max_pool2d, aten.max_pool2d.default)


def _curve(func: Callable, args: tuple, kwargs: dict, x: Tensor) -> Tensor:
    return func(x, *(a.to(x.dtype) if isinstance(a, Tensor) else a for a in args), **kwargs)


class SoftensItself:
    """An operation with kinks inside. It is passed `width`, to call on the input of each."""


def soft_slope(x: Tensor, kinks: Kinks, width: float) -> Tensor:
    def gate(past: Tensor) -> Tensor:
        return past.mul(1 / width).clamp_(min=-_FARTHEST).sigmoid_()

    low, high, leak = kinks
    slope = gate(x - low if low else x)
    if high is not None:
        slope *= gate(high - x)
    return slope.mul_(1 - leak).add_(leak) if leak else slope


class _SoftSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kinks: Kinks, width: float) -> Tensor:
        # Here rather than in the backward pass, because `x` is still in cache.
        ctx.save_for_backward(soft_slope(x, kinks, width))
        return F.leaky_relu(x, kinks.leak) if kinks.leak else x.clamp(kinks.low, kinks.high)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0] * ctx.saved_tensors[0], None, None


class _Chord(torch.autograd.Function):
    """Takes the slope of the chord that reaches `span` to either side."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, curve: Callable[[Tensor], Tensor], span: float) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            rise = curve(x.float() + span).sub_(curve(x.float() - span))
        ctx.save_for_backward(rise.div_(2 * span).to(x.dtype))
        return curve(x.clone())

    backward = _SoftSlope.backward


class _SoftPool(torch.autograd.Function):
    """Shares each window's gradient among the elements that are nearly its maximum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, side: int, width: float) -> Tensor:
        top = F.max_pool2d(x, side)
        ctx.save_for_backward(x, top)
        ctx.side, ctx.width = side, width
        return top

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (gradient,), (x, top) = gradients, ctx.saved_tensors

        def spread(values: Tensor) -> Tensor:
            return F.interpolate(values, scale_factor=ctx.side)

        near = (x - spread(top)).div_(ctx.width).clamp_(min=-_FARTHEST).exp_()
        total = F.avg_pool2d(near, ctx.side, divisor_override=1)
        return near.mul_(spread(gradient / total)), None, None


def _tile_side(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    *_: Any,
    **__: Any,
) -> int:
    """The side of a max-pool's windows if they tile its input, or else 0."""
    side = kernel_size if isinstance(kernel_size, int) else kernel_size[0]

    def all_are(value: Any, wanted: int) -> bool:
        return set(value if isinstance(value, Sequence) else [value]) == {wanted}

    plain = all_are(padding, 0) and all_are(dilation, 1) and all_are(stride or side, side)
    fits = x.dim() == 4 and x.shape[2] % side == x.shape[3] % side == 0
    return side if plain and fits and all_are(kernel_size, side) else 0


class Softened(TorchFunctionMode):
    """Softens the layers that run under it, in order, by `widths`."""

    def __init__(self, widths: Sequence[float]) -> None:
        super().__init__()
        self.widths = cycle(widths)  # a model of fixed batch size runs its layers many times

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(x := args[0], Tensor) and x.requires_grad and "out" not in kwargs:
            if isinstance(func, SoftensItself):
                return func(*args, width=self.width)
            if func in _KINKS and (kinks := _KINKS[func](*args[1:], **kwargs)):
                return _SoftSlope.apply(x, kinks, self.width(x))
            if func in _POOLS and (side := _tile_side(*args, **kwargs)):
                return _SoftPool.apply(x, side, self.width(x))
            if func in _SOFTMAXES and (span := 2 * self.width(x)) > _SHORTEST_CHORD:
                # A sharp gate has no slope toward the choices that it rejects; a warmer one has.
                warm = func(x / hypot(1, span), *args[1:], **kwargs)
                return func(x.detach(), *args[1:], **kwargs) + (warm - warm.detach())
            if func in _CURVES and (span := 2 * self.width(x)) > _SHORTEST_CHORD:
                return _Chord.apply(x, partial(_curve, func, args[1:], kwargs), span)
        return func(*args, **kwargs)

    def width(self, x: Tensor) -> float:
        return max(next(self.widths), 1e-20)


class Recorded(Softened):
    """Keeps the input of each layer that would be softened."""

    def __init__(self) -> None:
        super().__init__([1.0])
        self.inputs: list[Tensor] = []
        self.curved = False

    def __torch_function__(self, func: Callable, *rest: Any, **named: Any) -> Any:
        self.curved |= func in _CURVES or func in _SOFTMAXES
        return super().__torch_function__(func, *rest, **named)

    def width(self, x: Tensor) -> float:
        self.inputs.append(x.detach().float())
        return super().width(x)


def widths_between(before: Recorded, after: Recorded, scores: Tensor) -> list[float]:
    """How far each layer moved. A unit counts by its own move, since most may hardly stir.

    A layer of the scores' size keeps its true slope, which weighs one class against another.
    """
    if [x.shape for x in before.inputs] != [x.shape for x in after.inputs]:
        return []  # the model's path depends on its input
    moves = ((a - b).square_() for a, b in zip(after.inputs, before.inputs, strict=True))
    return [
        0.0
        if m.numel() == scores.numel()
        else float((m.square().sum() / m.sum()).sqrt().nan_to_num(0, 0, 0))
        for m in moves
    ]
