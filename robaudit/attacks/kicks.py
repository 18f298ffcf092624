"""Pushes each part of the input in turn, to cross thresholds that no gradient shows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robaudit.attacks.base import Greedy, State
from robaudit.chance import Chance
from robaudit.threat.region import Region

_LEAST, _MOST = 0.2, 30.0  # in radii; once projected, the longest push has the whole budget


@dataclass(frozen=True)
class Kicks(Greedy):
    """Each of `cells` goes up, then down."""

    cells: int = 1
    varied: bool = False  # pushes are of any length, and half of them take a second cell along

    def start(self, region: Region, closest: Tensor, chance: Chance) -> tuple[Tensor, State]:
        return closest, {"dice": chance.uniform(self.steps, 3, like=closest)}

    def vary(self, index: int, best: Tensor, dice: Tensor, region: Region) -> Tensor:
        cell = region.space.blocks(self.cells)
        count, (length, partner, side) = int(cell[-1]) + 1, dice.split(1, dim=1)
        push = (cell == index // 2 % count) * torch.full_like(length, (-1) ** index)
        if self.varied:
            push += (cell == (2 * count * partner).floor()) * (side - 0.5).sign()
        size = _LEAST * (_MOST / _LEAST) ** length.square() if self.varied else _MOST
        return best + push * size * region.radius / region.norm.measure(push).clamp(min=1)
