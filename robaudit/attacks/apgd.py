"""Auto-PGD, as in Croce and Hein (2020): each row halves its step when it stops gaining."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, inf
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from robaudit.attacks.base import Attack, Round, Stage, State, random_start
from robaudit.attacks.pgd import Restarts, Steps
from robaudit.chance import Chance
from robaudit.gradients.oracle import Reading
from robaudit.threat.region import Region


@dataclass(frozen=True)
class HalvingSteps(Attack):
    @cached_property
    def checkpoints(self) -> dict[int, int]:
        """At which steps to take stock, and how many steps each looks back on."""
        gaps, at, share = {}, 0, 0.22
        while at < self.steps:
            gap = ceil(share * self.steps)
            at, share = at + gap, max(share - 0.03, 0.06)
            gaps[at] = gap
        return gaps

    def start(self, region: Region, closest: Tensor, chance: Chance) -> tuple[Tensor, State]:
        delta = region.project(random_start(region, chance))
        zero = delta.new_zeros(len(delta), 1)
        lowest = zero.double() - inf
        return delta, {
            "size": zero + 2,
            "rises": zero,
            "halved": zero == 0,
            "drive": lowest,
            "best_drive": lowest,
            "best_drive_then": lowest,
            "previous": delta,
            "best": delta,
            "best_gradient": delta,
        }

    def step(
        self, index: int, delta: Tensor, reading: Reading, state: State, region: Region
    ) -> tuple[Tensor, State]:
        drive, gradient = reading.drive[:, None], reading.gradient
        better = drive > state["best_drive"]
        state = state | {
            "rises": state["rises"] + (drive > state["drive"]) * bool(index),
            "drive": drive,
            "best_drive": torch.where(better, drive, state["best_drive"]),
            "best": torch.where(better, delta, state["best"]),
            "best_gradient": torch.where(better, gradient, state["best_gradient"]),
        }
        if gap := self.checkpoints.get(index):
            stalled = ~state["halved"] & (state["best_drive"] <= state["best_drive_then"])
            halve = (state["rises"] <= 0.75 * gap) | stalled
            delta = torch.where(halve, state["best"], delta)
            gradient = torch.where(halve, state["best_gradient"], gradient)
            state |= {
                "size": state["size"] / (1 + halve),
                "rises": state["rises"] * 0,
                "halved": halve,
                "best_drive_then": state["best_drive"],
            }
        proposed = torch.addcmul(delta, state["size"], region.heading(gradient, delta))
        if index:
            move = 0.75 * (region.project(proposed) - delta) + 0.25 * (delta - state["previous"])
            proposed = delta + move
        return proposed, state | {"previous": delta}


class Apgd(Stage):
    """On the cross-entropy, then on the margin to each of the nearest `classes`."""

    name = "apgd"

    steps: Steps = 100
    restarts: Restarts = 1
    classes: Annotated[int, Field(ge=0)] = 9

    def rounds(self) -> list[Round]:
        ways = [0, self.classes] if self.classes else [0]
        return [Round(self.name, HalvingSteps(self.steps), ways=n) for n in ways] * self.restarts
