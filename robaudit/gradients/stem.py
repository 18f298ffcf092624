"""A quicker input gradient for a strided first convolution.

CPU kernels work on many channels at once, and an image has few. Taking each position within the
stride as a channel of its own turns that gradient into an ordinary, well-filled convolution.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEW_CHANNELS = 4


def is_strided_stem(layer: nn.Module) -> bool:
    if not isinstance(layer, nn.Conv2d) or isinstance(layer.padding, str):
        return False
    plain = layer.groups == 1 and layer.dilation == (1, 1) and layer.padding_mode == "zeros"
    square = len(set(layer.kernel_size)) == len(set(layer.padding)) == 1
    return plain and square and layer.stride == (2, 2) and layer.in_channels <= _FEW_CHANNELS


def quick_forward(layer: Any) -> Callable[[Tensor], Tensor]:
    """Stands in for the forward method of a layer that `is_strided_stem`."""
    outputs, inputs, side, _ = layer.weight.shape
    half = -(-side // 2)
    even = F.pad(layer.weight, (0, 2 * half - side) * 2).reshape(outputs, inputs, half, 2, half, 2)
    phases = even.flip(2, 4).permute(1, 3, 5, 0, 2, 4).reshape(4 * inputs, outputs, half, half)
    phases = phases.contiguous(memory_format=torch.channels_last)
    return lambda x: _Stem.apply(x, layer, phases)


class _Stem(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Any, phases: Tensor) -> Tensor:
        ctx.size, ctx.padding, ctx.phases = x.shape[2:], layer.padding[0], phases
        return F.conv2d(x, layer.weight, layer.bias, layer.stride, layer.padding)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        phases, edge = ctx.phases, ctx.padding
        padded = F.pixel_shuffle(F.conv2d(gradients[0], phases, padding=phases.shape[2] - 1), 2)
        below, right = (
            edge + side - has for side, has in zip(ctx.size, padded.shape[2:], strict=True)
        )
        return F.pad(padded, (-edge, right, -edge, below)), None, None
