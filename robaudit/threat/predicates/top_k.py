"""The label is no longer among the highest classes."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from robaudit.errors import InputError
from robaudit.threat.predicates.base import CLOSED, Case, Predicate, picked, soft_max, without


class OutsideTopK(Predicate):
    name = "outside_top_k"
    goals = ("untargeted",)

    k: Annotated[int, Field(ge=1)]

    def objective(self, targeted: bool) -> str:
        return f"maximize the margin by which the true label is outside the top {self.k}"

    def holds(self, outputs: Tensor, case: Case) -> Tensor:
        own = picked(outputs, case.labels)
        earlier = torch.arange(outputs.shape[1], device=outputs.device) < case.labels[:, None]
        return ((outputs > own) | (outputs == own) & earlier).sum(dim=1) >= self.k

    def gaps(self, scores: Tensor, case: Case, blur: Tensor | None = None) -> Tensor:
        # A way is one class that must pass the label, along with the k - 1 others nearest to it.
        behind = without(picked(scores, case.labels) - scores, case.labels, CLOSED)
        nearest, leaders = behind.topk(self.k, dim=1, largest=False)
        if self.k == 1:
            return behind
        others = soft_max(nearest[:, :-1], blur).expand_as(behind)
        each = soft_max(torch.stack([behind, others], dim=1), blur)[:, 0]
        # For each of the leaders, the way is the same: all k of them pass.
        return each.scatter(
            1, leaders[:, :-1], each.gather(1, leaders[:, -1:]).expand(-1, self.k - 1)
        )

    def check(self, class_names: list[str]) -> None:
        if self.k >= len(class_names):
            raise InputError(
                f"threat.success: no label can be outside the top {self.k} of "
                f"{len(class_names)} classes; lower outside_top_k"
            )
