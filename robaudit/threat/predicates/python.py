"""A predicate in the user's own code."""

from pathlib import Path
from typing import Self

import torch
from pydantic import model_validator
from torch import Tensor

from robaudit.errors import InputError
from robaudit.reference import Reference
from robaudit.rows import finite_rows
from robaudit.threat.predicates.base import Case, Predicate
from robaudit.threat.predicates.prediction import usual
from robaudit.user_code import blame


class Python(Predicate):
    """The user's `function(outputs, labels)`, with `targets` too where the goal is targeted.

    For each row it returns either a bool, or a margin that is negative for a success.
    """

    name = "python"
    ordinal = False

    function: Reference

    @model_validator(mode="after")
    def _exists(self) -> Self:
        source = self.function.source
        if isinstance(source, Path) and not source.is_file():
            raise ValueError(f"{source} does not exist; paths are relative to the spec")
        return self

    def objective(self, targeted: bool) -> str:
        return f"maximize progress toward the predicate {self.function.name}"

    def holds(self, outputs: Tensor, case: Case) -> Tensor:
        said = self._ask(outputs, case)
        return said if said.dtype == torch.bool else said < 0

    def gaps(self, scores: Tensor, case: Case, blur: Tensor | None = None) -> Tensor:
        said = self._ask((scores.exp() if case.kind == "probabilities" else scores).float(), case)
        if said.dtype != torch.bool:
            return said[:, None].double()
        # A bool shows no way, so go on past the usual boundary, toward each class in turn.
        return usual(case).gaps(scores, case, blur)

    def hides_classes(self, outputs: Tensor, case: Case) -> bool:
        return self._ask(outputs, case).dtype != torch.bool

    def patience(self, outputs: Tensor, case: Case) -> float:
        blind = self._ask(outputs, case).dtype == torch.bool  # then no sample is known to be far
        return 1e9 if blind else super().patience(outputs, case)

    def _ask(self, outputs: Tensor, case: Case) -> Tensor:
        function = self.function.load()
        # On the CPU, so that a function written on one machine works on any.
        given = (x.cpu() for x in (outputs, case.labels, case.targets) if x is not None)
        remedy = "it must take (outputs, labels), and targets too where the goal is targeted"
        with blame(f"threat.success: calling {self.function}", remedy):
            said = torch.as_tensor(function(*given), device=outputs.device)
        if said.shape != (len(outputs),) or not (
            said.dtype == torch.bool or (said.is_floating_point() and _passes_on(said, outputs))
        ):
            raise InputError(
                f"threat.success: {self.function} returned {said.dtype} of shape "
                f"{list(said.shape)} for {len(outputs)} rows; return one bool for each row, or one "
                "margin made from the outputs by torch operations, negative for a success"
            )
        if (said.isnan() & finite_rows(outputs)).any():
            raise InputError(f"threat.success: {self.function} returned NaN; return a number")
        return said


def _passes_on(result: Tensor, outputs: Tensor) -> bool:
    return result.requires_grad or not outputs.requires_grad
