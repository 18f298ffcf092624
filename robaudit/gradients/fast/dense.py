"""Wide linear layers on oneDNN, for CPUs on which it is twice as quick as torch's default."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from robaudit.gradients.fast.kernels import has_kernels, has_slow_products

_LEAST_WEIGHTS = 1e5


def reroute(layer: nn.Module) -> None:
    if type(layer) is not nn.Linear or "forward" in vars(layer):
        return
    weight = layer.weight
    fit = weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _LEAST_WEIGHTS
    if fit and has_kernels(weight.dtype) and has_slow_products():
        layer.forward = partial(_Product.apply, weight, layer.bias)  # type: ignore[method-assign]


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # Detached from what it is a view of, so that a ReLU may work on it in place.
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "").detach()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
        ctx.weight = weight
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, Tensor]:
        return None, None, _product(gradients[0], ctx.weight.T)
