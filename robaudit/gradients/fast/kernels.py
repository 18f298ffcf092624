"""oneDNN's convolution, which can add a skip connection and rectify as it writes its result."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

_ONEDNN = torch.ops.mkldnn


def has_kernels(dtype: torch.dtype) -> bool:
    """Whether this CPU is an x86 on which oneDNN takes that type."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and _ONEDNN._is_mkldnn_bf16_supported()
    )


def has_slow_products() -> bool:
    """Whether float32 matrix products run at half the speed of convolutions.

    That is so on AMD's chips with AVX-512, which differ from Intel's in having bfloat16 but no AMX.
    """
    return torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()


def finished(result: Tensor, skip: Tensor | None, relu: bool = False) -> Tensor:
    result = result if skip is None else result + skip
    return result.relu_() if relu else result


def _worth_fusing(x: Tensor) -> bool:
    """While it fits the cache, a separate pass is as quick, and spares compiling another kernel."""
    return x.numel() >= 2**17


@dataclass
class Kernel:
    weight: Tensor
    bias: Tensor | None = None
    padding: tuple[int, ...] = (0, 0)
    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1
    _by_shape: dict[torch.Size, Tensor] = field(default_factory=dict, init=False)
    _by_layout: dict[bytes, Tensor] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, layer: Any) -> Self:
        kernel = cls(layer.weight, layer.bias, (0, 0), layer.stride, layer.dilation, layer.groups)
        if layer.padding == "same":
            return replace(kernel, padding=tuple(span // 2 for span in kernel.spans))
        return kernel if layer.padding == "valid" else replace(kernel, padding=layer.padding)

    @cached_property
    def spans(self) -> list[int]:
        """From the first tap to the last."""
        sides = zip(self.weight.shape[2:], self.dilation, strict=True)
        return [(taps - 1) * gap for taps, gap in sides]

    def result_shape(self, shape: torch.Size) -> tuple[int, ...]:
        sides = zip(shape[2:], self.padding, self.spans, self.stride, strict=True)
        made = ((side + 2 * edge - span - 1) // step + 1 for side, edge, span, step in sides)
        return shape[0], len(self.weight), *made

    def transposed(self) -> Self | None:
        """The convolution that gives this one's input gradient, if there is one."""
        padding = tuple(span - edge for span, edge in zip(self.spans, self.padding, strict=True))
        if self.stride != (1, 1) or min(padding) < 0:
            return None
        weight = self.weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)
        return replace(self, weight=weight.flip(2, 3), bias=None, padding=padding)

    def __call__(self, x: Tensor, skip: Tensor | None = None, relu: bool = False) -> Tensor:
        x, given = self.laid_out(x), (self._packed(x.shape), self.bias, *self._geometry)
        convolve, last = _ONEDNN._convolution_pointwise, "relu" if relu else None
        if _worth_fusing(x):
            if skip is None:
                return convolve.default(x, *given, last or "none", [], "")
            if skip.shape == self.result_shape(x.shape):
                return convolve.binary(x, self.laid_out(skip), *given, "add", None, last, [], "")
        return finished(convolve.default(x, *given, "none", [], ""), skip, relu)

    @property
    def _geometry(self) -> tuple:
        return self.padding, self.stride, self.dilation, self.groups

    def _packed(self, shape: torch.Size) -> Tensor:
        """The weight as oneDNN wants it for that shape. Another layout can be ten times slower."""
        if shape not in self._by_shape:
            weight = _ONEDNN._reorder_convolution_weight(self.weight, *self._geometry, shape)
            layout = _ONEDNN._get_mkldnn_serialized_md(weight).numpy().tobytes()
            self._by_shape[shape] = self._by_layout.setdefault(layout, weight)
        return self._by_shape[shape]

    def laid_out(self, x: Tensor) -> Tensor:
        return x.to(self.weight.dtype).contiguous(memory_format=torch.channels_last)
