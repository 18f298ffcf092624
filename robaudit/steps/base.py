"""What every preprocessing step has."""

import math
from abc import abstractmethod
from functools import lru_cache

import torch
from torch import Tensor

from robaudit.errors import InputError
from robaudit.fields import Choice, Range


class Step(Choice):
    @abstractmethod
    def apply(self, x: Tensor, value_range: Range) -> Tensor:
        """Transforms a batch whose values lie in `value_range`, and leaves `x` as it is."""

    def surrogate(self, x: Tensor, value_range: Range) -> Tensor:
        """The smooth function whose gradient `apply` has."""
        return self.apply(x, value_range)

    def range_after(self, value_range: Range) -> Range:
        return value_range

    def require_bounds(self, value_range: Range) -> None:
        if not 0 < value_range[1] - value_range[0] < math.inf:
            raise InputError(
                f"preprocessing: {self.name} needs to know the darkest and brightest value, but "
                f"the range is {list(value_range)}; give data.range two finite bounds"
            )

    def misfit(self, x: Tensor, problem: str) -> InputError:
        return InputError(
            f"the {self.name} step got inputs of shape {list(x.shape[1:])}, {problem}"
        )


@lru_cache(maxsize=256)
def constant(values: tuple, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Made once for each device, since a copy to a GPU at every pass would stall it."""
    with torch.inference_mode(False):  # or no later backward pass could use it
        return torch.tensor(values, device=device, dtype=dtype)
