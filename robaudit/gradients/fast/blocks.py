"""A quicker input gradient for a convolution that is strided, or has few input channels.

CPU kernels work on many channels at once, and an image has few. Taking each position within a
small block of pixels as a channel of its own turns that gradient into a well-filled convolution.
"""

from math import isqrt

import torch
import torch.nn.functional as F
from torch import Tensor

from robaudit.gradients.fast.kernels import Kernel

_LANES = 16


def block_side(kernel: Kernel) -> int:
    """A whole number of strides, or 0 where blocks would not help."""
    (_, inputs, *sides), stride = kernel.weight.shape, kernel.stride[0]
    square = all(len(set(pair)) == 1 for pair in (sides, kernel.padding, kernel.stride))
    wasteful = sides[0] % stride and 2 * inputs > _LANES  # taps are padded to whole strides
    if not square or wasteful or kernel.groups > 1 or kernel.dilation != (1, 1):
        return 0
    block = max(1, isqrt(_LANES // inputs) // stride) * stride
    return block if block > 1 else 0


class BlockGradient:
    def __init__(self, kernel: Kernel, dtype: torch.dtype) -> None:
        self.block, stride, taps = block_side(kernel), kernel.stride[0], kernel.weight.shape[2]
        strides, before = self.block // stride, -(-taps // stride) - 1
        # Along one side: which tap joins each pixel of a block to each output that sees the block.
        tap = torch.arange(self.block)[:, None] - stride * torch.arange(-before, strides)
        joins = (tap[..., None] == torch.arange(taps)).to(kernel.weight.dtype)
        weight = torch.einsum("ocyx,iuy,jvx->ijcouv", kernel.weight, joins, joins).flatten(0, 2)
        # An extra block on each side covers the pixels that a last, partial one would leave out.
        extra = int(strides > 1)
        padding = before + extra * strides
        self.kernel = Kernel(weight.to(dtype), None, (padding, padding), (strides, strides))
        self.edge = kernel.padding[0] + extra * self.block

    def __call__(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        (images, channels, height, width), edge = shape, self.edge
        blocks = self.kernel(gradient).permute(0, 2, 3, 1).unflatten(3, (self.block, -1))
        pixels = blocks.transpose(2, 3).reshape(images, -1, blocks.shape[2] * self.block, channels)
        unseen = edge + width - pixels.shape[2], edge + height - pixels.shape[1]
        if max(unseen) > 0:
            pixels = F.pad(pixels, (0, 0, 0, unseen[0], 0, unseen[1]))
        return pixels[:, edge : edge + height, edge : edge + width].permute(0, 3, 1, 2)
