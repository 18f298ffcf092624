"""An attack is a start and a step over per-row state. It never sees the model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import ClassVar

from torch import Tensor

from robaudit.chance import Chance
from robaudit.fields import Choice
from robaudit.gradients.oracle import Reading
from robaudit.threat.region import Region

State = dict[str, Tensor]


@dataclass(frozen=True)
class Attack(ABC):
    """`start` and `step` return the displacement that they ask for, and the loop projects it."""

    steps: int
    needs_gradient: ClassVar[bool] = True

    @abstractmethod
    def start(self, region: Region, closest: Tensor, chance: Chance) -> tuple[Tensor, State]:
        """`closest` is each row's best displacement from earlier rounds."""

    @abstractmethod
    def step(
        self, index: int, delta: Tensor, reading: Reading, state: State, region: Region
    ) -> tuple[Tensor, State]: ...

    def blur(self, index: int) -> float | None:
        """Of the goal's drive. None is the cross-entropy."""
        return None

    def softness(self, index: int) -> float:
        """Of the backward pass. Zero is the true gradient."""
        return 0.0


@dataclass(frozen=True)
class Greedy(Attack):
    """Varies each row's best point, by outputs alone. `start` rolls its `dice` for every step."""

    needs_gradient = False

    @abstractmethod
    def vary(self, index: int, best: Tensor, dice: Tensor, region: Region) -> Tensor: ...

    def step(
        self, index: int, delta: Tensor, reading: Reading, state: State, region: Region
    ) -> tuple[Tensor, State]:
        drive = reading.drive[:, None].nan_to_num(-inf)
        if index:
            delta = delta.where(drive >= state["drive"], state["best"])
            drive = drive.maximum(state["drive"])
        proposed = self.vary(index, delta, state["dice"][:, index], region)
        return proposed, state | {"best": delta, "drive": drive}

    def blur(self, index: int) -> float:
        return 0.01


@dataclass(frozen=True)
class Round:
    """One attack, on the samples that are still in reach."""

    stage: str
    attack: Attack
    within: float = inf  # the greatest margin left, over the margin removed, that is worth a job
    ways: int = 0  # up to this many jobs a sample, each with its own way; 0: one, for the nearest
    restarts: int = 1  # jobs for each way, side by side
    estimated: bool = False  # whether its gradients come from outputs alone
    sharp: bool = False  # they are never averaged over input noise
    guided: bool = False  # its ways are those of the default predicate, whatever the threat's is
    runner_up: int = 0  # its first step raises that member of a class, rather than the leader
    lead_in: Attack | None = None  # finds each job's start, off the record
    wider: float = 1.0  # the lead-in begins in a ball this many times as large, which shrinks
    branch: int | None = None  # its gradients follow that one of the plan's branches
    steered: bool = False  # they lead to that branch first, wherever the model takes another
    survey: bool = False  # a sample with one way in reach gets jobs for the far ones too
    enough: float = inf  # skip a way on which this many rounds in a row have ended alike
    late: float = inf  # as `within`, but over the margin removed since the first two rounds
    forecast: float = inf  # as `within`, for the margin that the first step is predicted to leave
    uneven: float = 0.0  # the spread, in logarithms, of a random factor on each layer's softness

    @property
    def effort(self) -> float:
        """A guess at the steps that it spends on the average sample."""
        share = min(1, self.within)
        steps = self.attack.steps + 1 + (self.lead_in.steps if self.lead_in else 0)
        return steps * self.restarts * share * max(1, self.ways) ** share


class Stage(Choice):
    """An entry in the spec's list of attacks."""

    @abstractmethod
    def rounds(self) -> Sequence[Round]: ...


def random_start(region: Region, chance: Chance, patches: int = 0) -> Tensor:
    """Uniform in an L∞ ball, and in a random direction on the surface of any other.

    With `patches`, the input is cut into up to that many, and each goes up or down as a whole.
    """
    if patches:
        noise = chance.signs(patches, like=region.origin)[:, region.space.blocks(patches)]
    else:
        noise = chance.uniform(region.origin.shape[1], like=region.origin).mul_(2).sub_(1)
    return noise.mul_(region.radius / region.norm.measure(noise))
