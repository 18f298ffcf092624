"""Checks each survivor's own gradient, since a fault may spare the witnesses."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from robaudit.chance import Chance
from robaudit.diagnose import differences
from robaudit.diagnose.differences import CLOSE, SOUND, Agreement
from robaudit.gradients.oracle import Oracle
from robaudit.search.ledger import Ledger
from robaudit.search.rig import Rig
from robaudit.threat.predicates.base import LOG_FLOOR


@dataclass
class Checks:
    ledger: Ledger
    rig: Rig
    oracle: Oracle  # the one that was searched with
    seed: int

    def needing_repair(self) -> dict[int, str]:
        """The survivors whose native gradient is at fault, each with its finding."""
        ledger, rows = self.ledger, self._suspects()
        if not len(rows):
            return {}
        found = self._agreement(rows, self.rig.native(self.oracle.space))
        # A flat spot is honest where a trace finds no slope either.
        traced = self.rig.traced(self.oracle.space)
        _, mended = found.mended_by(partial(self._agreement, rows, traced))
        faults = {
            "gradient_wrong": mended | found.wrong(SOUND),
            "gradient_zero": mended & found.dead | (ledger.most_gradient[rows] == 0),
            "gradient_not_finite": ledger.least_gradient[rows].isnan(),
            "outputs_saturated": self._saturated()[rows],
        }
        return {row: code for code, hit in faults.items() for row in rows[hit].tolist()}

    def beyond_repair(self) -> Tensor:
        """Marks the survivors for which even the best gradient cannot be believed."""
        ledger, plan = self.ledger, self.rig.plan
        lost = (ledger.most_gradient == 0) | ledger.least_gradient.isnan()
        if plan.tap:  # the logits were broken, so they were not what decides
            lost |= ledger.triage.margin < -0.01 * ledger.subjects.goal.unit
        else:
            lost |= self._saturated() & (ledger.triage.reach == 0)
        rows = self._suspects()
        if len(rows):
            lost[rows] |= self._agreement(rows, self._unadorned()).wrong(plan.error_limit)
        return lost & self._survivors()

    def _survivors(self) -> Tensor:
        """Without those that have no room to move at all, for which any gradient will do."""
        region = self.ledger.subjects.region
        if not region.space.gridded and region.space.frozen is None:
            return self.ledger.open
        below, above = region.room
        return self.ledger.open & ((above - below).amax(dim=1) > 0)

    def _suspects(self) -> Tensor:
        ledger, plan, triage = self.ledger, self.rig.plan, self.ledger.triage
        suspect = ~(ledger.least_gradient > 0) | self._saturated()
        if triage.rounds:
            suspect |= triage.reach == 0
        if triage.rounds and not plan.tap:  # the probe must not beat the longer attacks by far
            suspect |= triage.margin - ledger.judged_margins() > triage.reach / 2
        rows = self._survivors().nonzero()[:, 0]
        for part in self.rig.batches.slices(len(rows)):
            suspect[rows[part]] |= self._spot_error(rows[part]) > max(CLOSE, 4 * plan.usual_error)
        return rows[suspect[rows]]

    def _spot_error(self, rows: Tensor) -> Tensor:
        """The probe's gradient will do, unless it is an average or passes through rounding."""
        plan = self.rig.plan
        if plan.draws > 1 or plan.jitter or self.rig.classifier.rounds:
            return self._agreement(rows, self._unadorned(), steps=1).error
        subjects, chance = self.ledger.subjects[rows], self._chance(rows, "spot")
        return differences.spot_error(self.oracle, subjects, plan.stride, chance)

    def _unadorned(self) -> Oracle:
        """The gradient that was searched with, on the user's own model and with no input noise."""
        return replace(self.oracle, model=self.rig.classifier, jitter=0.0)

    def _saturated(self) -> Tensor:
        subjects = self.ledger.subjects
        if subjects.goal.case.kind != "probabilities":
            return torch.zeros_like(self.ledger.open)
        return (subjects.clean.scores == LOG_FLOOR).any(dim=1)

    def _agreement(self, rows: Tensor, oracle: Oracle, steps: int | None = None) -> Agreement:
        region, goal = self.ledger.subjects.region[rows], self.ledger.subjects.goal[rows]
        points = differences.inside(region, self._chance(rows, "point"))
        ladder = differences.ladder(region, first=self.rig.plan.stride)[:steps]
        with differences.without_rounding(self.rig.classifier):
            return differences.agreement(
                oracle, points, ladder, goal, self._chance(rows, "direction")
            )

    def _chance(self, rows: Tensor, purpose: str) -> Chance:
        return Chance(self.seed, [self.ledger.names[row] for row in rows.tolist()], purpose)
