"""Maxima, minima and medians whose backward pass reaches those that could take the winner's place.

The forward pass is unchanged. To lower a maximum, all the rivals near it must fall, so they share
its slope. Any one can raise it, so then the whole slope may go to several.
"""

from collections.abc import Callable, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from robaudit.gradients.slopes import FARTHEST

# Rivals move much alike, so their gaps change by about this share of what each moves.
_APART = 0.2
_MOST_OVERLAP = 32  # each window that an element is in costs memory
_MOST_PLACES = 32  # in a window that is worked through one place at a time


class Manner(NamedTuple):
    width: float
    in_full: int  # how many rivals may get the whole slope


# Gives the same result, with a softened slope.
type Softener = Callable[[Tensor, Manner], Tensor]


def _nearness(rivals: Tensor, winner: Tensor, width: float) -> Tensor:
    gaps = (rivals - winner).abs_().nan_to_num_(0)
    return gaps.div_(-_APART * width).clamp_(min=-FARTHEST).exp_()


def _for_each(gradient: Tensor, crowd: Tensor, side: int, in_full: int) -> Tensor:
    """`side` is 1 for a maximum, -1 for a minimum and 0 for a median."""
    shared = gradient / crowd
    if not side or in_full == 1:
        return shared
    whole = shared * crowd.clamp(max=in_full)
    return whole.maximum(shared) if side > 0 else whole.minimum(shared)


class _AlongAxes(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, winner: Tensor, axes: list[int], side: int, manner: Manner
    ) -> Tensor:
        kept = [1 if {at, at - x.dim()} & {*axes} else size for at, size in enumerate(x.shape)]
        near = _nearness(x, winner.reshape(kept), manner.width)
        ctx.save_for_backward(near, near.sum(axes, keepdim=True))
        ctx.side, ctx.in_full = side, manner.in_full
        return winner.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None, None]:
        near, crowd = ctx.saved_tensors
        slope = near * _for_each(gradients[0].reshape(crowd.shape), crowd, ctx.side, ctx.in_full)
        return slope, None, None, None, None


class _InWindows(torch.autograd.Function):
    """Several times quicker than autograd is through small unfolded windows."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        winner: Tensor,
        places: Callable[[Tensor], list[Tensor]],
        manner: Manner,
    ) -> Tensor:
        ctx.save_for_backward(*(_nearness(place, winner, manner.width) for place in places(x)))
        ctx.places, ctx.in_full = places, manner.in_full
        ctx.layout = x.shape, torch.empty_like(x, device="meta").stride()
        return winner.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        first, *rest = ctx.saved_tensors
        each = _for_each(gradients[0], sum(rest, first), 1, ctx.in_full)
        slope = first.new_empty_strided(*ctx.layout).zero_()
        for place, near in zip(ctx.places(slope), (first, *rest), strict=True):
            place.addcmul_(near, each)
        return slope, None, None, None


def along_axes(
    side: int, x: Tensor, dim: Any = None, *_: Any, axis: Any = None, other: Any = None, **__: Any
) -> Softener:
    """For `max` and its kin, whose second argument may be axes or a tensor of rivals."""
    second: Any = next((given for given in (dim, axis, other) if given is not None), [])
    if isinstance(second, Tensor):
        x, second = torch.stack(torch.broadcast_tensors(x, second.to(x.device))), 0
    axes = list(second or range(x.dim())) if isinstance(second, Sequence) else [second]
    return lambda winner, manner: _AlongAxes.apply(x, winner, axes, side, manner)


def in_windows(
    axes: int,
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    *_: Any,
    **__: Any,
) -> Softener | None:
    """For a max-pool over the last `axes`."""
    sides, steps, pads, gaps = (
        _per_axis(given, axes) for given in (kernel_size, stride or kernel_size, padding, dilation)
    )
    if prod(sides) > _MOST_OVERLAP * prod(steps):
        return None
    spans = [gap * (side - 1) + 1 for side, gap in zip(sides, gaps, strict=True)]

    def windows(padded: Tensor) -> Tensor:
        for span, step, gap in zip(spans, steps, gaps, strict=True):
            padded = padded.unfold(-axes, span, step)[..., ::gap]
        return padded

    def places(padded: Tensor) -> list[Tensor]:
        unfolded: Any = windows(padded)
        return [unfolded[..., *place] for place in product(*map(range, sides))]

    def softened(winner: Tensor, manner: Manner) -> Tensor:
        # The result's size says how far the last window reaches, under either way of rounding.
        margins: list[int] = []
        for at in range(-1, -axes - 1, -1):
            reach = (winner.shape[at] - 1) * steps[at] + spans[at]
            margins += pads[at], max(0, reach - pads[at] - x.shape[at])
        padded = F.pad(x, margins, value=-torch.inf) if any(margins) else x
        if prod(sides) <= _MOST_PLACES:
            return _InWindows.apply(padded, winner, places, manner)
        return _AlongAxes.apply(windows(padded), winner, list(range(-axes, 0)), 1, manner)

    return softened


def in_even_windows(axes: int, x: Tensor, output_size: Any, *_: Any, **__: Any) -> Softener | None:
    """For an adaptive max-pool, where its windows are all of one size."""
    sizes = list(zip(x.shape[-axes:], _per_axis(output_size, axes), strict=True))
    if any(not count or length % count for length, count in sizes):
        return None
    return in_windows(axes, x, [length // count for length, count in sizes])


def _per_axis(value: Any, axes: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * (axes // len(values))
