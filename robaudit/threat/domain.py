"""The legal inputs."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Domain:
    """Each tensor broadcasts to one sample. Bounds are float32, and may be infinite."""

    low: Tensor
    high: Tensor
    frozen: Tensor | None = None  # features that may not change
    whole: Tensor | None = None  # features that hold whole numbers
