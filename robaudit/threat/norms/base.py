"""What a norm gives the search. Tensors hold one flat displacement or gradient in each row."""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from robaudit.fields import Choice

TINY = 1e-30


class Norm(Choice):
    """`below <= 0 <= above` is the room that each element has, and is never more than `radius`."""

    order: ClassVar[float]
    dual_order: ClassVar[float]
    # Whether the ball is itself a box, so that no element competes with another for the budget.
    is_box: ClassVar[bool] = False
    is_sparse: ClassVar[bool] = False  # whether its best perturbations change few elements
    stride: ClassVar[float] = 1.0  # scales the cascade's steps to the shape of the ball

    def measure(self, rows: Tensor) -> Tensor:
        return torch.linalg.vector_norm(rows, self.order, dim=1, keepdim=True)

    def spread(self, radius: float, elements: int) -> float:
        """How far each element moves when all share the budget evenly."""
        return radius / elements ** (1 / self.order)

    @abstractmethod
    def steepest(self, gradient: Tensor) -> Tensor:
        """The unit step that gains most, with no domain in the way. Zeros stay put."""

    @abstractmethod
    def best_step(self, gradient: Tensor, radius: float, below: Tensor, above: Tensor) -> Tensor:
        """The feasible displacement with the greatest inner product with `gradient`."""

    @abstractmethod
    def project(self, delta: Tensor, radius: float, below: Tensor, above: Tensor) -> Tensor:
        """The nearest feasible displacement."""

    @abstractmethod
    def heading(
        self, gradient: Tensor, delta: Tensor, radius: float, below: Tensor, above: Tensor
    ) -> Tensor:
        """Where an iterative attack goes from `delta`, for a step size of one."""


def room_along(direction: Tensor, below: Tensor, above: Tensor) -> Tensor:
    # Arithmetic, because `torch.where` is several times slower on a CPU.
    sign = direction.sign()
    return torch.maximum(sign * below, sign * above)


def unblocked(gradient: Tensor, delta: Tensor, below: Tensor, above: Tensor) -> Tensor:
    """The gradient without the elements that push against the domain's edge."""
    return gradient * room_along(gradient, below - delta, above - delta).sign_()


def bisect(fits: Callable[[Tensor], Tensor], good: Tensor, bad: Tensor, halvings: int) -> Tensor:
    """For each row, the value closest to `bad` that still fits."""
    for _ in range(halvings):
        middle = (good + bad) / 2
        fit = fits(middle)
        good, bad = torch.where(fit, middle, good), torch.where(fit, bad, middle)
    return good
