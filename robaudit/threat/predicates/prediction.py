"""The default predicates, on the predicted class alone."""

import torch.nn.functional as F
from torch import Tensor

from robaudit.threat.predicates.base import CLOSED, Case, Predicate, picked, soft_max, without


class Misclassified(Predicate):
    name = "misclassified"
    goals = ("untargeted",)

    def objective(self, targeted: bool) -> str:
        return "maximize the loss of the true label"

    def holds(self, outputs: Tensor, case: Case) -> Tensor:
        return outputs.argmax(dim=1) != case.labels

    def gaps(self, scores: Tensor, case: Case, blur: Tensor | None = None) -> Tensor:
        return without(picked(scores, case.labels) - scores, case.labels, CLOSED)

    def loss(self, drive: Tensor) -> tuple[Tensor, Tensor]:
        return F.softplus(drive), drive.sigmoid()

    def patience(self, outputs: Tensor, case: Case) -> float:
        return 1.0


class TargetReached(Predicate):
    name = "target_reached"
    goals = ("targeted",)

    def objective(self, targeted: bool) -> str:
        return "minimize the loss of the target class"

    def holds(self, outputs: Tensor, case: Case) -> Tensor:
        assert case.targets is not None
        return outputs.argmax(dim=1) == case.targets

    def gaps(self, scores: Tensor, case: Case, blur: Tensor | None = None) -> Tensor:
        assert case.targets is not None
        rivals = without(scores, case.targets, -CLOSED)
        return soft_max(rivals, blur) - picked(scores, case.targets)

    def loss(self, drive: Tensor) -> tuple[Tensor, Tensor]:
        return F.softplus(-drive), -(-drive).sigmoid()


def usual(case: Case) -> Predicate:
    return Misclassified() if case.targets is None else TargetReached()
