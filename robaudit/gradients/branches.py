"""Gradients along one branch of a model that picks among several, as an early exit does."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor

from robaudit.gradients.oracle import Oracle
from robaudit.gradients.replay import replay
from robaudit.gradients.tape import Tape
from robaudit.threat.goal import Goal
from robaudit.threat.predicates.prediction import Misclassified, TargetReached


@dataclass
class BranchOracle(Oracle):
    """Sends every point the way that `example` goes. Its outputs are not the model's."""

    example: Tensor = field(default_factory=Tensor)

    def _differentiate(
        self, batch: Tensor, goal: Goal, blur: float | None, widths: Sequence[float]
    ) -> list[Tensor]:
        if goal.way is not None and isinstance(goal.predicate, Misclassified):
            # A branch tends to be taken where it is sure, so the way must beat every class.
            case = replace(goal.case, targets=goal.way)
            goal = replace(goal, case=case, way=None, guide=TargetReached())
        tape = Tape(self.model, self.example.expand_as(batch).contiguous())
        self.passes.forward += len(batch)
        branch = replace(self, model=partial(replay, tape, held=True))
        return Oracle._differentiate(branch, batch, goal, blur, widths)
