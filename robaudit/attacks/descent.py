"""The cascade's attacks: short descents from a smoothed problem to the true one."""

from dataclasses import dataclass
from math import cos, pi
from typing import Literal

import torch
from torch import Tensor

from robaudit.attacks.base import Attack, State, random_start
from robaudit.chance import Chance
from robaudit.gradients.oracle import Reading
from robaudit.threat.region import Region

_LAST_SIZE = 0.01
_MEMORY = 0.8
_PATCHES = 64
_CELLS, _OPEN_SHARE = 200, 0.15


@dataclass(frozen=True)
class Descent(Attack):
    """Step size, softness and blur all shrink from the first step to the last."""

    origin: Literal["clean", "random", "patches", "closest"] = "clean"
    size: float = 2.0
    soft: tuple[float, float] = (0.0, 0.0)
    blurs: tuple[float, float] = (0.1, 0.01)
    # Under L∞, scale each element by its recent gradients instead of taking signs. Signs cross
    # flat ground sooner; scaled steps settle better on a ridge.
    scaled: bool = False
    momentum: float = 0.0
    inset: float = 0.0  # it starts this share of the way from the closest point to the clean one

    def blur(self, index: int) -> float:
        return self._between(self.blurs, index)

    def softness(self, index: int) -> float:
        return self.soft[0] and self._between(self.soft, index)

    def _between(self, ends: tuple[float, float], index: int) -> float:
        return ends[0] * (ends[1] / ends[0]) ** (index / max(1, self.steps - 1))

    def start(self, region: Region, closest: Tensor, chance: Chance) -> tuple[Tensor, State]:
        if self.origin == "clean":
            return torch.zeros_like(closest), {}
        if self.origin == "closest":
            return region.project(closest) * (1 - self.inset) if self.inset else closest, {}
        if not region.norm.is_sparse:
            return random_start(region, chance, _PATCHES * (self.origin == "patches")), {}
        # The first sparse step would wipe out a random point, so chance picks where it may go.
        open_cells = chance.uniform(_CELLS, like=closest) < _OPEN_SHARE
        return torch.zeros_like(closest), {"allowed": open_cells[:, region.space.blocks(_CELLS)]}

    def step(
        self, index: int, delta: Tensor, reading: Reading, state: State, region: Region
    ) -> tuple[Tensor, State]:
        size = _LAST_SIZE + self.size * (1 + cos(pi * index / self.steps)) / 2
        trend = _average(state, "trend", reading.gradient, self.momentum, index)
        if "allowed" in state and index < self.steps / 4:
            trend = trend * state["allowed"]
        if not (self.scaled and region.norm.is_box):
            return delta.add(region.heading(trend, delta), alpha=size * region.norm.stride), state
        power = _average(state, "power", reading.gradient.square(), _MEMORY, index)
        return delta.addcdiv(trend, power.add(1e-24).sqrt_(), value=size * region.radius), state


@dataclass(frozen=True)
class Vertex(Attack):
    """Goes to the best point for the gradient at hand, which is exact for a linear model."""

    def start(self, region: Region, closest: Tensor, chance: Chance) -> tuple[Tensor, State]:
        return torch.zeros_like(closest), {}

    def step(
        self, index: int, delta: Tensor, reading: Reading, state: State, region: Region
    ) -> tuple[Tensor, State]:
        return region.best_step(reading.gradient), state

    def blur(self, index: int) -> float:
        return 0.1


def _average(state: State, key: str, value: Tensor, memory: float, index: int) -> Tensor:
    """A moving average with no pull toward zero at the start."""
    if memory:
        weight = (1 - memory) / (1 - memory ** (index + 1))
        value = state[key] = state[key].lerp(value, weight) if index else value
    return value
