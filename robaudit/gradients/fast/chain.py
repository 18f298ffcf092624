"""Runs a stretch of convolutions, with their sums and ReLUs, as one step of autograd."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from robaudit.gradients.fast.convolution import Convolution
from robaudit.gradients.fast.kernels import finished
from robaudit.gradients.slopes import Kinks, soft_slope
from robaudit.gradients.soften import SoftensItself

_through_relu = torch.ops.aten.threshold_backward.default
_TAME = 1e20  # far enough from overflow


class Link(NamedTuple):
    """Values are numbered: first the chain's inputs, then the result of each link."""

    layer: Convolution
    x: int = 0
    skip: int | None = None
    relu: bool = False


@dataclass(eq=False)
class Chain(SoftensItself):
    links: Sequence[Link]
    results: Sequence[int]

    def __call__(self, *inputs: Tensor, width: Callable[[Tensor], float] | None = None) -> Any:
        if has_torch_function(inputs):
            return handle_torch_function(self, inputs, *inputs, width=width)
        results = _Pass.apply(self, width, *inputs)
        return results if len(results) > 1 else results[0]


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: Chain, width: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        values, gates = list(inputs), []
        # A kernel's own ReLU turns NaN into zero, which would hide a fault from the search.
        fusing = not width and any(link.relu for link in chain.links)
        fusing = fusing and all(abs(given.sum().item()) < _TAME for given in inputs)
        for layer, x, skip, relu in chain.links:
            added = None if skip is None else values[skip]
            result = layer.forward(values[x], added, relu and fusing)
            if len(values) not in chain.results:
                result = result.to(layer.flow)
            if relu:
                gates.append(soft_slope(result, Kinks(), width(result)) if width else result)
            values.append(result.relu_() if relu and not fusing else result)
        ctx.chain, ctx.soft, ctx.shapes = chain, bool(width), [value.shape for value in values]
        ctx.save_for_backward(*gates)
        return tuple(values[place] for place in chain.results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        chain, shapes, gates = ctx.chain, ctx.shapes, list(ctx.saved_tensors)
        # Arithmetic on two layouts is several times slower than a change of layout.
        flows = {
            place: gradient.contiguous(memory_format=torch.channels_last)
            for place, gradient in zip(chain.results, gradients, strict=True)
        }
        first = len(shapes) - len(chain.links)
        for place, (layer, x, skip, relu) in reversed(list(enumerate(chain.links, first))):
            flow = flows.pop(place)
            if relu:
                flow = flow * gates.pop() if ctx.soft else _through_relu(flow, gates.pop(), 0)
            if skip is not None:
                flows[skip] = finished(flow.sum_to_size(shapes[skip]), flows.get(skip))
                flow = flow.sum_to_size(layer.kernel.result_shape(shapes[x]))
            flows[x] = layer.backward(flow, shapes[x], flows.get(x))
        return None, None, *(flows[place] for place in range(first))
