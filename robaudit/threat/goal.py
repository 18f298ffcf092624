"""What the search maximizes. Which way it goes is data: a label, a target, a way to succeed."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from robaudit.rows import Rows, finite_rows
from robaudit.threat.predicates.base import Case, Predicate, soft_max

# How many of the highest classes set a sample's unit.
_LEADING = 10


@dataclass
class Goal(Rows):
    predicate: Predicate
    case: Case
    unit: Tensor  # how far apart the clean scores lie, so that nothing depends on their scale
    way: Tensor | None = None  # the column of `gaps` that each row pursues; None: the nearest
    guide: Predicate | None = None  # whose gaps the drive follows, if not the predicate's

    def measured_in(self, clean_scores: Tensor) -> Self:
        leading = clean_scores.topk(min(_LEADING, clean_scores.shape[1]), dim=1).values
        unit = leading[:, 0] - leading.median(dim=1).values
        return replace(self, unit=torch.where(unit > 0, unit, 1))

    @property
    def objective(self) -> str:
        return self.predicate.objective(self.case.targets is not None)

    def holds(self, outputs: Tensor) -> Tensor:
        return self.predicate.holds(outputs, self.case) & finite_rows(outputs)

    def gaps(self, scores: Tensor) -> Tensor:
        return self.predicate.gaps(scores, self.case)

    def margin(self, outputs: Tensor) -> Tensor:
        return self.gaps(self.case.scores(outputs)).amin(dim=1)

    def loss(self, outputs: Tensor) -> Tensor:
        return self.predicate.loss(self.drive(self.case.scores(outputs)))[0]

    def drive(self, scores: Tensor, blur: float | None = None) -> Tensor:
        """The smoothed negative margin, with `blur` in units.

        With no `blur` it is the log-odds against the label, or for the target. That has the
        gradient of the cross-entropy up to a positive factor, and cannot saturate.
        """
        width = torch.ones_like(self.unit) if blur is None else blur * self.unit
        gaps = (self.guide or self.predicate).gaps(scores, self.case, width)
        if self.way is not None:
            return -gaps.gather(1, self.way[:, None])[:, 0]
        return soft_max(-gaps, width)[:, 0]
