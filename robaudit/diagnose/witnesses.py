"""The few samples on which a model is examined, and the small trials that checks put them to."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from robaudit.attacks.base import Attack, Round
from robaudit.chance import Chance
from robaudit.diagnose import differences, outputs
from robaudit.gradients.oracle import Oracle, Reading
from robaudit.search.cascade import Cascade
from robaudit.search.ledger import Ledger
from robaudit.search.loop import Oracles
from robaudit.search.meter import Meter
from robaudit.search.result import Result
from robaudit.search.rig import Rig
from robaudit.search.trials import Subjects
from robaudit.threat.goal import Goal
from robaudit.threat.predicates.base import Case
from robaudit.threat.predicates.prediction import Misclassified
from robaudit.threat.region import Region


class Witnesses:
    """Checks amend `plan`, and `report` what they find."""

    def __init__(self, rig: Rig, region: Region, clean: Tensor, seed: int) -> None:
        self.rig, self.plan, self.region, self.clean, self.seed = rig, rig.plan, region, clean, seed
        self.codes: list[str] = []
        self.waves: list[int] = []  # their places among the softened layers
        self.ends_in_a_curve = False  # whether the search goes by squashed logits, as of a softmax
        self.names = [str(row) for row in range(len(clean))]
        self.points = differences.inside(region, Chance(seed, self.names, "point"))
        if self.plan.kind == "logits" and outputs.are_probabilities(clean):
            self.plan.kind = "probabilities"
            self.report("outputs_are_probabilities")
        # With its own predictions as labels, every witness is fit to attack whatever the threat.
        case = Case(clean.argmax(dim=1), None, [], self.plan.kind)
        self.goal = Goal(Misclassified(), case, case.labels)
        self.measure(case.scores(clean))

    def __len__(self) -> int:
        return len(self.names)

    def measure(self, clean_scores: Tensor) -> None:
        self.clean_scores, self.goal = clean_scores, self.goal.measured_in(clean_scores)

    def report(self, code: str, *, wary: bool = False, distrust: bool = False) -> None:
        self.codes += [code] * (code not in self.codes)
        self.plan.wary |= wary
        self.plan.distrust += [code] * (distrust and code not in self.plan.distrust)

    @cached_property
    def reading(self) -> Reading:
        """At `points`, by the gradient that has been chosen."""
        return self.oracles().exact.read(self.points, self.goal)

    def oracles(self) -> Oracles:
        """No wave is damped, so that the checks see a ripple as it is."""
        widths = enumerate(self.plan.widths[-1] if self.plan.widths else ())
        return self.rig.oracles(self.region, [w * (at not in self.waves) for at, w in widths])

    def outputs(self, points: Tensor) -> Tensor:
        return self.rig.judge.outputs(self.region.space.unflatten(points))

    def agreement(
        self, oracle: Oracle, steps: Sequence[Tensor] | None = None
    ) -> differences.Agreement:
        steps = differences.ladder(self.region) if steps is None else steps
        chance = Chance(self.seed, self.names, "direction")
        return differences.agreement(oracle, self.points, steps, self.goal, chance)

    def removed(self, *attacks: Attack, region: Region | None = None) -> list[Tensor]:
        """The share of each margin that is gone after each of `attacks` in turn, up to all."""
        ledger, shares = self._ledger(region or self.region), []
        whole = ledger.triage.margin
        for attack in attacks:
            self._run(attack, ledger)
            share = (1 - ledger.triage.margin / whole).nan_to_num(1).clamp(max=1)
            shares.append(share.masked_fill(~ledger.open, 1))
        return shares

    def any_overturned(self, attack: Attack, region: Region) -> bool:
        """Whether the judge sees a prediction changed by more than a tie."""
        ledger = self._ledger(region)
        self._run(attack, ledger)
        return any(result.margin < 0 for result in ledger.results)

    def _ledger(self, region: Region) -> Ledger:
        rows = torch.arange(len(self), device=self.points.device)
        # These trials are dropped, so any gradient and loss will do for their records.
        clean = replace(self.reading, scores=self.clean_scores)
        subjects = Subjects(rows, region, self.goal, self.goal.unit, clean)
        return Ledger(subjects, self.rig.judge, self.names, [Result() for _ in self.names])

    def _run(self, attack: Attack, ledger: Ledger) -> None:
        cascade = Cascade([Round("checks", attack)], self.oracles(), self.seed)
        cascade.run(ledger, Meter(self.rig.classifier.passes))
