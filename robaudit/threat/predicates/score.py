"""A threshold on one output."""

from math import inf
from typing import Annotated, Self

from pydantic import Field, model_validator
from torch import Tensor

from robaudit.errors import InputError
from robaudit.fields import Number
from robaudit.threat.predicates.base import Case, Predicate, class_index, picked

_RANGES = {"logits": (-inf, inf), "probabilities": (0, 1), "log_probabilities": (-inf, 0)}


class Score(Predicate):
    """One of the model's outputs, as the model gives it, passes a threshold."""

    model_config = {"serialize_by_alias": True}  # noqa: RUF012
    name = "score"
    ordinal = False

    of: Annotated[int | str, Field(alias="class")]
    above: Number | None = None
    below: Number | None = None

    @model_validator(mode="after")
    def _one_threshold(self) -> Self:
        if (self.above is None) == (self.below is None):
            raise ValueError("give either above or below")
        return self

    @property
    def _bar(self) -> tuple[int, float]:
        """The side of the threshold that is a success, and the threshold."""
        return (1, self.above) if self.above is not None else (-1, self.below or 0.0)

    def objective(self, targeted: bool) -> str:
        side, threshold = self._bar
        where = "above" if side > 0 else "below"
        return f"maximize how far the score of {self.of} is {where} {threshold:g}"

    def holds(self, outputs: Tensor, case: Case) -> Tensor:
        side, threshold = self._bar
        return side * (self._pick(outputs, case)[:, 0].double() - threshold) > 0

    def gaps(self, scores: Tensor, case: Case, blur: Tensor | None = None) -> Tensor:
        side, threshold = self._bar
        return side * (case.scores(scores.new_tensor(threshold)) - self._pick(scores, case))

    def hides_classes(self, outputs: Tensor, case: Case) -> bool:
        """A probability falls as any other class rises."""
        return case.kind != "logits" and self.below is not None and outputs.shape[1] > 2

    def check(self, class_names: list[str]) -> None:
        if self.of not in ("label", "target"):
            class_index(self.of, class_names, "threat.success.score.class")

    def check_kind(self, kind: str) -> None:
        (side, threshold), (low, high) = self._bar, _RANGES[kind]
        if threshold >= high if side > 0 else threshold <= low:
            raise InputError(
                f"threat.success.score: the model's outputs are {kind}, so none can pass "
                f"{threshold:g}; give a threshold between {low:g} and {high:g}"
            )

    def _pick(self, values: Tensor, case: Case) -> Tensor:
        own = {"label": case.labels, "target": case.targets}.get(str(self.of))
        if own is not None:
            return picked(values, own)
        return values[:, class_index(self.of, case.class_names, "threat.success"), None]
