"""What counts as a success, and how far a model's outputs are from one."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, ClassVar, Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor

from robaudit.errors import InputError
from robaudit.fields import Choice, Number, OneOf, suggest
from robaudit.reference import Reference
from robaudit.rows import Rows
from robaudit.user_code import blame

# The score of a probability of zero, and the gap of a way that is not open.
LOG_FLOOR = math.log(1e-30)
CLOSED = 1e30


@dataclass
class Case(Rows):
    """What a predicate is told besides the outputs."""

    labels: Tensor
    targets: Tensor | None
    class_names: list[str]
    kind: str  # of the outputs: logits, probabilities or log_probabilities

    def scores(self, outputs: Tensor) -> Tensor:
        """The outputs in float64 and in log space, where differences are log-odds."""
        outputs = outputs.double()
        return outputs.clamp(min=1e-30).log() if self.kind == "probabilities" else outputs


class Predicate(Choice):
    goals: ClassVar[tuple[str, ...]] = ("untargeted", "targeted")
    ordinal: ClassVar[bool] = True  # whether only the order of the outputs matters

    @abstractmethod
    def objective(self, targeted: bool) -> str:
        """What the attacks do, in words. It names the loss that records report."""

    @abstractmethod
    def holds(self, outputs: Tensor, case: Case) -> Tensor:
        """The verdict on the model's actual outputs. Ties follow argmax."""

    @abstractmethod
    def gaps(self, scores: Tensor, case: Case, blur: Tensor | None = None) -> Tensor:
        """[rows, ways]: how far each way to succeed is. One below zero is a success.

        A way that needs several things at once is as far as the worst of them. `blur` smooths
        that maximum, in units of the scores, so that a step serves all that are nearly worst.
        """

    def loss(self, drive: Tensor) -> tuple[Tensor, Tensor]:
        """The reported loss and its slope, as functions of what the search maximizes."""
        return drive, torch.ones_like(drive)

    def check(self, class_names: list[str]) -> None:
        """Raises InputError where this cannot apply to a model with these classes."""

    def patience(self, outputs: Tensor, case: Case) -> float:
        """How many times later than usual to prune. Meeting several conditions converges slowly."""
        return 3.0


class Misclassified(Predicate):
    name = "misclassified"
    goals = ("untargeted",)

    def objective(self, targeted: bool) -> str:
        return "maximize the loss of the true label"

    def holds(self, outputs: Tensor, case: Case) -> Tensor:
        return outputs.argmax(dim=1) != case.labels

    def gaps(self, scores: Tensor, case: Case, blur: Tensor | None = None) -> Tensor:
        return _without(_of(scores, case.labels) - scores, case.labels, CLOSED)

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
        return outputs.argmax(dim=1) == case.targets

    def gaps(self, scores: Tensor, case: Case, blur: Tensor | None = None) -> Tensor:
        assert case.targets is not None
        rivals = _without(scores, case.targets, -CLOSED)
        return soft_max(rivals, blur) - _of(scores, case.targets)

    def loss(self, drive: Tensor) -> tuple[Tensor, Tensor]:
        return F.softplus(-drive), -(-drive).sigmoid()


class OutsideTopK(Predicate):
    name = "outside_top_k"
    goals = ("untargeted",)

    k: Annotated[int, Field(ge=1)]

    def objective(self, targeted: bool) -> str:
        return f"maximize the margin by which the true label is outside the top {self.k}"

    def holds(self, outputs: Tensor, case: Case) -> Tensor:
        own = _of(outputs, case.labels)
        earlier = torch.arange(outputs.shape[1], device=outputs.device) < case.labels[:, None]
        return ((outputs > own) | (outputs == own) & earlier).sum(dim=1) >= self.k

    def gaps(self, scores: Tensor, case: Case, blur: Tensor | None = None) -> Tensor:
        # A way is one class that must pass the label, along with the k - 1 others nearest to it.
        behind = _without(_of(scores, case.labels) - scores, case.labels, CLOSED)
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


class Confident(Predicate):
    """The prediction is wrong, or is the target, with at least this probability."""

    name = "confident"
    ordinal = False

    probability: Annotated[Number, Field(gt=0, lt=1)]

    def objective(self, targeted: bool) -> str:
        whose = "the target class" if targeted else "a wrong class"
        return f"maximize the log-odds of {whose} over those of {self.probability:g}"

    def holds(self, outputs: Tensor, case: Case) -> Tensor:
        moved = (Misclassified() if case.targets is None else TargetReached()).holds(outputs, case)
        return moved & (confidence(outputs, case.kind) >= self.probability)

    def gaps(self, scores: Tensor, case: Case, blur: Tensor | None = None) -> Tensor:
        # Each class against all the others; for the leader, subtracting would cancel.
        leader = scores.argmax(dim=1)
        followers = _without(scores, leader, -CLOSED)
        shares = (followers - scores.logsumexp(dim=1, keepdim=True)).exp()
        others = scores.logsumexp(dim=1, keepdim=True) + (-shares).log1p()
        others = others.scatter(1, leader[:, None], followers.logsumexp(dim=1, keepdim=True))
        gaps = math.log(self.probability / (1 - self.probability)) + others - scores
        if self.probability < 0.5:  # then being that likely does not yet make it the prediction
            best_other = _of(scores, leader).expand_as(scores)
            best_other = best_other.scatter(1, leader[:, None], followers.amax(1, keepdim=True))
            gaps = soft_max(torch.stack([gaps, best_other - scores], dim=1), blur)[:, 0]
        if case.targets is None:
            return _without(gaps, case.labels, CLOSED)
        return _of(gaps, case.targets)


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

    def check(self, class_names: list[str]) -> None:
        if self.of not in ("label", "target"):
            class_index(self.of, class_names, "threat.success.score.class")

    def _pick(self, values: Tensor, case: Case) -> Tensor:
        own = {"label": case.labels, "target": case.targets}.get(str(self.of))
        if own is not None:
            return _of(values, own)
        return values[:, class_index(self.of, case.class_names, "threat.success"), None]


class Python(Predicate):
    """The user's `function(outputs, labels)`, with `targets` too where the goal is targeted.

    For each row it returns either a bool, or a margin that is negative for a success.
    """

    name = "python"
    ordinal = False

    function: Reference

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
        usual = Misclassified() if case.targets is None else TargetReached()
        return usual.gaps(scores, case, blur)

    def patience(self, outputs: Tensor, case: Case) -> float:
        blind = self._ask(outputs, case).dtype == torch.bool  # then no sample is known to be far
        return 1e9 if blind else super().patience(outputs, case)

    def _ask(self, outputs: Tensor, case: Case) -> Tensor:
        function = self.function.load()
        targets = () if case.targets is None else (case.targets,)
        remedy = "it must take (outputs, labels), and targets too where the goal is targeted"
        with blame(f"threat.success: calling {self.function}", remedy):
            said = torch.as_tensor(function(outputs, case.labels, *targets), device=outputs.device)
        if said.shape != (len(outputs),) or not (
            said.dtype == torch.bool or (said.is_floating_point() and _passes_on(said, outputs))
        ):
            raise InputError(
                f"threat.success: {self.function} returned {said.dtype} of shape "
                f"{list(said.shape)} for {len(outputs)} rows; return one bool for each row, or one "
                "margin made from the outputs by torch operations, negative for a success"
            )
        if (said.isnan() & outputs.isfinite().all(dim=1)).any():
            raise InputError(f"threat.success: {self.function} returned NaN; return a number")
        return said


AnyPredicate = Annotated[
    Predicate, OneOf(Misclassified, TargetReached, OutsideTopK, Confident, Score, Python)
]


def class_index(given: int | str, class_names: list[str], key: str) -> int:
    """A number is an index; anything else is a name, in any letter case."""
    names = [name.casefold() for name in class_names]
    text = str(given).casefold()
    if text.isdecimal() and int(text) < len(names):
        return int(text)
    if names.count(text) == 1:
        return names.index(text)
    remedy = f"give an index from 0 to {len(names) - 1}"
    if text not in names and not text.isdecimal() and len(names) <= 20:
        remedy += f", or a name: {suggest(text, class_names)}"
    raise InputError(f"{key}: {given!r} is not one class of this model; {remedy}")


def confidence(outputs: Tensor, kind: str) -> Tensor:
    """The probability of the prediction."""
    outputs = outputs.double()
    return (outputs if kind == "probabilities" else outputs.softmax(dim=1)).amax(dim=1)


def soft_max(values: Tensor, blur: Tensor | None) -> Tensor:
    """The maximum over dimension 1, which is kept; smoothed where there is a `blur`."""
    if blur is None or values.shape[1] == 1:
        return values.amax(dim=1, keepdim=True)
    blur = blur.reshape(-1, *[1] * (values.dim() - 1))
    return (values / blur).logsumexp(dim=1, keepdim=True) * blur


def _of(values: Tensor, classes: Tensor) -> Tensor:
    return values.gather(1, classes[:, None])


def _without(values: Tensor, classes: Tensor, filler: float) -> Tensor:
    return values.scatter(1, classes[:, None], filler)


def _passes_on(result: Tensor, outputs: Tensor) -> bool:
    return result.requires_grad or not outputs.requires_grad
