"""The judge: the only place where a counterexample is made.

It takes nothing from the search but the candidate, never repairs one, and runs the user's own
model at full precision.
"""

from dataclasses import dataclass
from itertools import repeat

import torch
from torch import Tensor

from robaudit.batches import Batches
from robaudit.classifier import Classifier
from robaudit.results.records import Answer, Checks, Counterexample, Draws
from robaudit.rows import finite_rows
from robaudit.threat.goal import Goal
from robaudit.threat.predicates.base import confidence
from robaudit.threat.region import Region, Space

# A randomized model is heard this often. Were the predicate to hold only half the time, it would
# hold on CONVINCING draws or more with a probability under 0.001.
HEARINGS, CONVINCING = 100, 66


@dataclass
class Hearing:
    """What the model said, over `total` draws: mean outputs, and how often the goal held."""

    outputs: Tensor
    successes: Tensor
    total: int
    kind: str

    @property
    def convincing(self) -> Tensor:
        return self.successes >= (CONVINCING if self.total > 1 else 1)

    @property
    def likely(self) -> Tensor:
        return 2 * self.successes >= self.total

    @property
    def finite(self) -> Tensor:
        return finite_rows(self.outputs)

    def answers(self) -> list[Answer]:
        columns = self.finite, self.outputs.argmax(1), confidence(self.outputs, self.kind)
        return [
            Answer(prediction if finite else None, share if finite else None, outputs)
            for finite, prediction, share, outputs in zip(
                *(column.tolist() for column in (*columns, self.outputs)), strict=True
            )
        ]

    def draws(self) -> list[Draws | None]:
        return [Draws(n, self.total) if self.total > 1 else None for n in self.successes.tolist()]


@dataclass
class Ruling:
    hearing: Hearing
    realized: Tensor  # from the clean input to the one that was judged, in float64
    checks: list[Checks]
    feasible: Tensor
    success: Tensor
    counterexamples: list[Counterexample | None]


@dataclass
class Judge:
    classifier: Classifier
    batches: Batches
    randomized: bool

    def outputs(self, inputs: Tensor) -> Tensor:
        with torch.no_grad():
            return self.batches.map(lambda rows: [self.classifier(inputs[rows])], len(inputs))[0]

    def hear(self, inputs: Tensor, goal: Goal) -> Hearing:
        draws = [self.outputs(inputs) for _ in range(HEARINGS if self.randomized else 1)]
        successes = torch.stack([goal.holds(outputs) for outputs in draws]).sum(dim=0)
        hearing = Hearing(torch.stack(draws).mean(dim=0), successes, len(draws), goal.case.kind)
        hearing.successes *= hearing.finite
        return hearing

    def rule(self, candidates: Tensor, region: Region, goal: Goal) -> Ruling:
        space = region.space
        if (
            not space.encoding.eight_bit
        ):  # float32 is stored as it is, so only successes need a file
            return self._rule(candidates.float(), None, region, goal)
        files = [space.encoding.encode(c, space.bounds) for c in space.unflatten(candidates.cpu())]
        return self.rule_on_files(files, region, goal)

    def rule_on_files(self, files: list[bytes], region: Region, goal: Goal) -> Ruling:
        return self._rule(region.space.decode(files), files, region, goal)

    def _rule(
        self, points: Tensor, files: list[bytes] | None, region: Region, goal: Goal
    ) -> Ruling:
        space = region.space
        realized = points.double().sub_(region.origin)
        distance = region.norm.measure(realized)[:, 0]
        tests = {
            "finite": distance.isfinite(),
            "in_domain": (points - points.clamp(space.low, space.high)).abs_().sum(dim=1) == 0,
            "within_epsilon": distance <= tolerated(region.radius, space),
        }
        if space.frozen is not None:
            tests["frozen_kept"] = ~((realized != 0) & space.frozen).any(dim=1)
        if space.whole is not None:
            tests["whole_numbers"] = ~((points != points.round()) & space.whole).any(dim=1)
        feasible = torch.stack(list(tests.values())).all(dim=0)
        if space.encoding.eight_bit:
            tests["round_trip"] = feasible

        inputs = space.unflatten(points)
        hearing = self.hear(inputs, goal)
        success = feasible & hearing.convincing
        counterexamples: list[Counterexample | None] = [None] * len(points)
        for row in success.nonzero()[:, 0].tolist():
            file = files[row] if files else space.encoding.encode(inputs[row], space.bounds)
            counterexamples[row] = Counterexample(space.encoding.suffix, file)
        columns = (
            tests[k].tolist() if k in tests else repeat(None) for k in Checks.__struct_fields__
        )
        checks = list(map(Checks, *columns, strict=False))
        return Ruling(hearing, realized, checks, feasible, success, counterexamples)


def tolerated(epsilon: float, space: Space) -> float:
    """The greatest distance that is within epsilon."""
    return epsilon * (1 + 1e-6) + space.level_error
