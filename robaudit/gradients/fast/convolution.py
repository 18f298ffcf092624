"""Picks the quickest kernels that an x86 CPU has for a frozen convolution, in both directions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from robaudit.gradients.fast.blocks import BlockGradient, block_side
from robaudit.gradients.fast.kernels import Kernel, finished, has_kernels
from robaudit.gradients.fast.winograd import Tiled


def is_plain(layer: Any) -> bool:
    """Whether a `Convolution` can stand in for this layer."""
    if type(layer) is not nn.Conv2d or layer.padding_mode != "zeros" or "forward" in vars(layer):
        return False
    lopsided = layer.padding == "same" and any(span % 2 for span in Kernel.of(layer).spans)
    return layer.weight.is_cpu and has_kernels(layer.weight.dtype) and not lopsided


class Convolution:
    def __init__(self, layer: nn.Module, flow: torch.dtype, tiled: bool = False) -> None:
        """`flow` is the type of the layers after it."""
        self.kernel = kernel = Kernel.of(layer)
        self.flow = flow
        # In bfloat16, tiles would blur the outputs. A gradient can bear that.
        self.forward: Callable[..., Tensor] = (
            Tiled(kernel) if tiled and flow == torch.float32 else kernel
        )
        self._blocks = BlockGradient(kernel, flow) if block_side(kernel) else None
        transposed = None if self._blocks else kernel.transposed()
        self._transposed = Tiled(transposed) if tiled and transposed else transposed

    def backward(self, gradient: Tensor, shape: torch.Size, known: Tensor | None) -> Tensor:
        """The gradient of an input of that shape, added to what is `known` of it."""
        if self._transposed:
            return self._transposed(gradient, known)
        return finished((self._blocks or self._general)(gradient, shape), known)

    def _general(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        k, gradient = self.kernel, self.kernel.laid_out(gradient)
        x = torch.empty(shape, dtype=gradient.dtype, memory_format=torch.channels_last)
        how = k.stride, k.padding, k.dilation, False, (0, 0), k.groups, (True, False, False)
        return torch.ops.aten.convolution_backward(gradient, x, k.weight, None, *how)[0]
