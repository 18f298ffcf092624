"""The model is not only fooled, but sure of it."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from robaudit.fields import Number
from robaudit.threat.predicates.base import (
    CLOSED,
    Case,
    Predicate,
    confidence,
    picked,
    soft_max,
    without,
)
from robaudit.threat.predicates.prediction import usual


class Confident(Predicate):
    """The prediction is wrong, or is the target, with at least this probability."""

    name = "confident"
    ordinal = False

    probability: Annotated[Number, Field(gt=0, lt=1)]

    def objective(self, targeted: bool) -> str:
        whose = "the target class" if targeted else "a wrong class"
        return f"maximize the log-odds of {whose} over those of {self.probability:g}"

    def holds(self, outputs: Tensor, case: Case) -> Tensor:
        moved = usual(case).holds(outputs, case)
        return moved & (confidence(outputs, case.kind) >= self.probability)

    def gaps(self, scores: Tensor, case: Case, blur: Tensor | None = None) -> Tensor:
        # Each class against all the others; for the leader, subtracting would cancel.
        leader = scores.argmax(dim=1)
        followers = without(scores, leader, -CLOSED)
        shares = (followers - scores.logsumexp(dim=1, keepdim=True)).exp()
        others = scores.logsumexp(dim=1, keepdim=True) + (-shares).log1p()
        others = others.scatter(1, leader[:, None], followers.logsumexp(dim=1, keepdim=True))
        gaps = math.log(self.probability / (1 - self.probability)) + others - scores
        if self.probability < 0.5:  # then being that likely does not yet make it the prediction
            best_other = picked(scores, leader).expand_as(scores)
            best_other = best_other.scatter(1, leader[:, None], followers.amax(1, keepdim=True))
            gaps = soft_max(torch.stack([gaps, best_other - scores], dim=1), blur)[:, 0]
        if case.targets is None:
            return without(gaps, case.labels, CLOSED)
        return picked(gaps, case.targets)
