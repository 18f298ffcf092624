"""What a predicate gives the judge and the search, and the pieces that they share."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from robaudit.errors import InputError
from robaudit.fields import Choice, suggest
from robaudit.rows import Rows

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

    def check_kind(self, kind: str) -> None:
        """Raises InputError where outputs of this kind could never satisfy it."""

    def hides_classes(self, outputs: Tensor, case: Case) -> bool:
        """Whether its one way may stand for several classes, of which it follows the leader."""
        return False

    def patience(self, outputs: Tensor, case: Case) -> float:
        """How many times later than usual to prune. Meeting several conditions converges slowly."""
        return 3.0


def class_index(given: int | str, class_names: list[str], key: str) -> int:
    """A number is an index; anything else is a name, in any letter case."""
    names = [name.casefold() for name in class_names]
    text = str(given).casefold()
    if text.isdecimal() and int(text) < len(names):
        return int(text)
    if names.count(text) == 1:
        return names.index(text)
    remedy = f"give an index from 0 to {len(names) - 1}"
    if text not in names and not text.isdecimal() and not names[0].isdecimal() and len(names) <= 20:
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


def picked(values: Tensor, classes: Tensor) -> Tensor:
    return values.gather(1, classes[:, None])


def without(values: Tensor, classes: Tensor, filler: float) -> Tensor:
    return values.scatter(1, classes[:, None], filler)
