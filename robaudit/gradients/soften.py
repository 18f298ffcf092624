"""A backward pass that sees past the kinks of ReLU and its kin. The forward pass is unchanged.

A unit that is off has no gradient, even where the perturbation could easily turn it on. Here its
slope is a sigmoid, as wide as the distance that a perturbation moves that layer.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

aten = torch.ops.aten

# Slopes further out than this many widths would be denormal, which slows many CPUs severalfold.
_FARTHEST = 30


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


_KINKS: dict[Callable, Callable[..., Kinks]] = {
    **dict.fromkeys([F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_], _relu),
    **dict.fromkeys([aten.relu.default, aten.relu_.default], _relu),
    **dict.fromkeys([F.relu6, aten.relu6.default], _relu6),
    **dict.fromkeys([F.leaky_relu, aten.leaky_relu.default], _leaky_relu),
    **dict.fromkeys([F.hardtanh, aten.hardtanh.default, aten.hardtanh_.default], _hardtanh),
}


class _SoftSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kinks: Kinks, width: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.kinks, ctx.width = kinks, width
        return F.leaky_relu(x, kinks.leak) if kinks.leak else x.clamp(kinks.low, kinks.high)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (gradient,), (x,), (low, high, leak) = gradients, ctx.saved_tensors, ctx.kinks

        def gate(flow: Tensor, past: Tensor) -> Tensor:
            # The slope of softplus is the sigmoid, and its kernel does all in one sweep.
            past = past.clamp(min=-_FARTHEST * ctx.width)
            return aten.softplus_backward(flow, past, 1 / ctx.width, _FARTHEST)

        passed = gate(gradient, x - low if low else x)
        if high is not None:
            passed = gate(passed, high - x)
        return passed.lerp_(gradient, leak) if leak else passed, None, None


class Softened(TorchFunctionMode):
    """Softens the kinked layers that run under it, in order, by `widths`."""

    def __init__(self, widths: Sequence[float]) -> None:
        super().__init__()
        self.widths = iter(widths)

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func in _KINKS and args and args[0].requires_grad:
            return self.activate(args[0], _KINKS[func](*args[1:], **kwargs or {}))
        return func(*args, **kwargs or {})

    def activate(self, x: Tensor, kinks: Kinks) -> Tensor:
        return _SoftSlope.apply(x, kinks, max(next(self.widths, 0.0), 1e-20))


class Calibration(Softened):
    """Measures the widths, on a batch whose second half is its first half perturbed."""

    def __init__(self) -> None:
        super().__init__(())
        self.measured: list[float] = []

    def activate(self, x: Tensor, kinks: Kinks) -> Tensor:
        moved = (x[len(x) - len(x) // 2 :] - x[: len(x) // 2]).detach().float().square_()
        # Each unit counts by how much it moves, since in a robust model most hardly do.
        width = (moved.square().sum() / moved.sum()).sqrt().nan_to_num(0, 0, 0)
        self.measured.append(float(width))
        return super().activate(x, kinks)
