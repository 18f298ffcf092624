"""A maximum shows only its leader, though another member may be easier to raise.

Such a maximum makes a class's score where classes are merged, or where each has several prototypes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robaudit.gradients.soften import MAXIMA, MINIMA, forms, with_values

_SIDES = dict.fromkeys(MAXIMA | forms("logsumexp"), 1) | dict.fromkeys(MINIMA, -1)


class RunnersUp(TorchFunctionMode):
    """Where a higher maximum would gain, its slope goes to the member `rank` places behind."""

    def __init__(self, rank: int, scores: int) -> None:
        """A maximum with more results than there are `scores` is some inner layer's."""
        super().__init__()
        self.rank, self.scores = rank, scores
        self.members = 1  # the most that any maximum had

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        dim = args[1] if len(args) > 1 else (kwargs or {}).get("dim")
        if not (func in _SIDES and args and isinstance(dim, int | list | tuple)):
            return result
        x, top = args[0], result[0] if isinstance(result, tuple) else result
        if not top.requires_grad or not 0 < top.numel() <= self.scores:
            return result
        dims = [dim] if isinstance(dim, int) else list(dim)
        members = x.movedim(dims, list(range(-len(dims), 0))).reshape(*top.shape, -1)
        self.members = max(self.members, members.shape[-1])
        if members.shape[-1] > self.rank:
            ranked = members.topk(self.rank + 1, largest=_SIDES[func] > 0).values
            top = _Behind.apply(top, ranked[..., -1], _SIDES[func])
        return with_values(result, lambda _: top)


class _Behind(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, top: Tensor, member: Tensor, side: int) -> Tensor:
        ctx.side = side
        return top.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        outward = gradients[0] * (gradients[0] * ctx.side > 0)
        return gradients[0] - outward, outward, None
