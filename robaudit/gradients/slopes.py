"""Layers whose backward pass sees past kinks and saturation. The forward pass is unchanged.

A unit that is off has no gradient, even where the perturbation could easily turn it on. Here its
slope is spread over a width: the distance that a perturbation moves that layer.
"""

from collections.abc import Callable
from math import exp, hypot
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Slopes further out than this many widths would be denormal, which slows many CPUs severalfold.
FARTHEST = 30


class Kinks(NamedTuple):
    """A slope of one from `low` to `high`, and of `leak` below."""

    low: float = 0.0
    high: float | None = None
    leak: float = 0.0


def soft_slope(x: Tensor, kinks: Kinks, width: float) -> Tensor:
    def gate(past: Tensor) -> Tensor:
        return past.mul(1 / width).clamp_(min=-FARTHEST).sigmoid_()

    low, high, leak = kinks
    slope = gate(x - low if low else x)
    if high is not None:
        slope *= gate(high - x)
    return slope.mul_(1 - leak).add_(leak) if leak else slope


class SoftSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kinks: Kinks, width: float) -> Tensor:
        # Here rather than in the backward pass, because `x` is still in cache.
        ctx.save_for_backward(soft_slope(x, kinks, width))
        return F.leaky_relu(x, kinks.leak) if kinks.leak else x.clamp(kinks.low, kinks.high)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0] * ctx.saved_tensors[0], None, None


class Chord(torch.autograd.Function):
    """Takes the slope of the chord that reaches `span` to either side."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, curve: Callable[[Tensor], Tensor], span: float) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            rise = curve(x.float() + span).sub_(curve(x.float() - span))
        ctx.save_for_backward(rise.div_(2 * span).to(x.dtype))
        return curve(x.clone())

    backward = SoftSlope.backward


class LongTail(torch.autograd.Function):
    """An exponential, which takes the slope of a warmer one where that is steeper."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, span: float) -> Tensor:
        value, temperature = x.exp(), hypot(1, span)
        ctx.save_for_backward(value.maximum((x / temperature).exp_().div_(temperature)))
        return value

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] * ctx.saved_tensors[0], None


def damped(x: Tensor, wave: Callable[[Tensor], Tensor], span: float) -> Tensor:
    """A wave much shorter than `span` is a ripple, whose slope says nothing of a step."""
    slope = exp(-(span**2) / 8)
    return wave(x.detach() + slope * (x - x.detach()))


def warmed(x: Tensor, gate: Callable[[Tensor], Tensor], span: float, in_logs: bool) -> Tensor:
    """A sharp gate has no slope toward the choices that it rejects; a warmer one has."""
    temperature = hypot(1, span)
    warm = gate(x / temperature) * (temperature if in_logs else 1)
    return gate(x.detach()) + (warm - warm.detach()).nan_to_num(0)  # a masked sum is infinite
