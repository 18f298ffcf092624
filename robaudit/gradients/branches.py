"""Gradients toward one branch of a model that picks among several, and then along it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from robaudit.gradients.oracle import Oracle
from robaudit.gradients.replay import OFF_TAPE, replay
from robaudit.gradients.tape import Call, Tape, tensors_in
from robaudit.threat.goal import Goal
from robaudit.threat.predicates.prediction import Misclassified, TargetReached
from robaudit.user_code import is_out_of_memory

_COMPARISONS = {"gt", "ge", "lt", "le"}
# With the place of the dimension among their arguments.
_PICKS = {"argmax": 1, "argmin": 1, "max": 1, "min": 1, "topk": 2}


@dataclass
class BranchOracle(Oracle):
    """The branch is the one that `example` takes. The outputs are the model's own."""

    example: Tensor = field(default_factory=Tensor)
    steered: bool = True

    def _differentiate(
        self, batch: Tensor, goal: Goal, blur: float | None, widths: Sequence[float]
    ) -> list[Tensor]:
        try:
            slope = self._branch_slope(batch, goal, blur, widths)
        except OFF_TAPE as failure:
            if is_out_of_memory(failure):
                raise
            return super()._differentiate(batch, goal, blur, widths)
        outputs, scores = self.forward(batch, goal.case)
        return [outputs, scores, goal.drive(scores, blur), slope.flatten(1)]

    def _branch_slope(
        self, batch: Tensor, goal: Goal, blur: float | None, widths: Sequence[float]
    ) -> Tensor:
        tape, strays = Tape(self.model, self.example.expand_as(batch).contiguous()), []
        self.passes.forward += len(batch)

        def note(call: Call, args: tuple, result: Any) -> None:
            stray = _stray(call, args, tensors_in(result)[-1])
            if stray is not None and stray.shape[:1] == batch.shape[:1]:
                strays.append(stray.reshape(len(batch), -1).sum(dim=1).to(batch.device))

        with torch.enable_grad():
            point = batch.detach().requires_grad_()
            with self._mode(widths, goal.case):
                held = replay(tape, point, holding=note)
            drive = _decisive(goal).drive(goal.case.scores(held), blur) / goal.unit
            away = sum(strays * self.steered, torch.zeros_like(drive))
            return self._slope(torch.where(away > 0, -away, drive).sum(), point, keep=False)


def _decisive(goal: Goal) -> Goal:
    """A branch tends to be taken where it is sure, so a wrong class must beat all the others."""
    if goal.way is None or not isinstance(goal.predicate, Misclassified):
        return goal
    case = replace(goal.case, targets=goal.way)
    return replace(goal, case=case, way=None, guide=TargetReached())


def _stray(call: Call, args: tuple, made: Tensor) -> Tensor | None:
    """How far the operands are from giving the recorded choice, where they `made` another."""
    recorded = tensors_in(call.result)[-1]
    if not any(given.requires_grad for given in tensors_in(args)):
        return None
    if call.name in _COMPARISONS:
        return abs(args[0] - args[1]) * (made != recorded)
    if call.name not in _PICKS or not args[0].dim():
        return None
    x, dim = args[0], (*args, None, None)[_PICKS[call.name]]
    dim = -1 if dim is None else dim
    if made.dim() < x.dim() - 1:  # over all of its dimensions
        return None
    now, wanted = (
        x.gather(dim, at if at.dim() == x.dim() else at.unsqueeze(dim)).sort(dim).values
        for at in (made, recorded)
    )
    return (now - wanted).abs()
