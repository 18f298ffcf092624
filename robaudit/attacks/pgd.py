"""Projected gradient descent, as in Madry et al. (2018)."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from torch import Tensor

from robaudit.attacks.base import Attack, Round, Stage, State, random_start
from robaudit.chance import Chance
from robaudit.fields import Number
from robaudit.gradients.oracle import Reading
from robaudit.threat.region import Region

Steps = Annotated[int, Field(ge=1, le=100_000)]
Restarts = Annotated[int, Field(ge=1, le=1000)]


@dataclass(frozen=True)
class FixedSteps(Attack):
    size: float

    def start(self, region: Region, closest: Tensor, chance: Chance) -> tuple[Tensor, State]:
        return random_start(region, chance), {}

    def step(
        self, index: int, delta: Tensor, reading: Reading, state: State, region: Region
    ) -> tuple[Tensor, State]:
        return delta.add(region.heading(reading.gradient, delta), alpha=self.size), state


class Pgd(Stage):
    name = "pgd"

    steps: Steps = 40
    step_size: Annotated[Number, Field(gt=0, le=4)] = 0.25
    restarts: Restarts = 1

    def rounds(self) -> list[Round]:
        return [Round(self.name, FixedSteps(self.steps, self.step_size))] * self.restarts
