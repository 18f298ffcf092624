"""From whatever a model returns to one score for each class."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, model_validator
from torch import Tensor

from robaudit.errors import InputError
from robaudit.fields import Choice
from robaudit.steps.base import constant

Output = Literal["logits", "probabilities", "log_probabilities"]
_Classes = Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]


def _parts(value: Any) -> dict[str, Any]:
    """The members of a dict, tuple or object, by the key that `select` takes."""
    if isinstance(value, tuple | list):
        members = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif isinstance(value, Mapping):
        members = zip(value.keys(), value.values(), strict=True)
    else:
        names = [name for name in dir(value) if name[0] != "_" and not isinstance(value, Tensor)]
        members = zip(names, [getattr(value, name) for name in names], strict=True)
    return {str(key): part for key, part in members if part is not None and not callable(part)}


def _describe(value: Any) -> str:
    def outline(part: Any) -> str:
        return str(list(part.shape)) if isinstance(part, Tensor) else type(part).__name__

    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {outline(value)}"
    members = ", ".join(f"{key}: {outline(part)}" for key, part in list(_parts(value).items())[:20])
    return f"a {type(value).__name__} of {{{members}}}"


def _as_scores(value: Any, rows: int) -> Tensor | None:
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value)
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return None
    if value.ndim == 0 and rows == 1:  # one output, after the model's own squeeze()
        return value.view(1, 1)
    if value.ndim == 1 and rows == 1:
        return value[None]
    if value.shape[:1] != (rows,) or sum(side != 1 for side in value.shape[1:]) > 1:
        return None
    return value if value.ndim == 2 else value.reshape(rows, -1)


def is_single_logit(found: Tensor, output: str) -> bool:
    """Whether `scores` made these two columns of one."""
    return output == "logits" and found.shape[1] == 2 and not found[:, 0].any()


def scores(value: Any, rows: int, output: Output) -> Tensor:
    """The [rows, classes] tensor that `value` plainly is or holds, in float32 or better."""
    found = _as_scores(value, rows)
    if found is None:
        parts = _parts(value)
        if output in parts:
            parts = {output: parts[output]}
        elif len(parts) > 1:  # a lone number beside the scores is a loss, even in a batch of one
            parts = {key: part for key, part in parts.items() if getattr(part, "ndim", 0)}
        fits = [s for part in parts.values() if (s := _as_scores(part, rows)) is not None]
        if len(fits) != 1:
            raise InputError(
                f"for a batch of {rows}, the model returns {_describe(value)}, where real-valued "
                "scores [batch, classes] are needed; pick them under postprocessing, with "
                "`select: KEY` or `mean`"
            )
        found = fits[0]
    if found.element_size() < 4:
        found = found.float()
    return found if found.shape[1] > 1 else torch.cat([_complement(found, output), found], dim=1)


def _complement(score: Tensor, output: Output) -> Tensor:
    if output == "logits":
        return torch.zeros_like(score)
    if output == "probabilities":
        return 1 - score
    return (-score.expm1()).clamp(min=torch.finfo(score.dtype).tiny).log()


class OutputStep(Choice):
    @abstractmethod
    def apply(self, value: Any, rows: int, output: Output) -> Any: ...

    def names_after(self, names: list[str]) -> list[str]:
        return names

    def misfit(self, value: Any, problem: str) -> InputError:
        return InputError(f"postprocessing: {self.name} got {_describe(value)}; {problem}")


class Select(OutputStep):
    """Takes one member of a dict, tuple or object, or one head of a tensor."""

    name = "select"

    key: Annotated[int | str, Field(union_mode="left_to_right")]
    dim: NonNegativeInt = 1

    def apply(self, value: Any, rows: int, output: Output) -> Any:
        parts = _parts(value)
        if str(self.key) in parts:
            return parts[str(self.key)]
        members = value if isinstance(value, tuple | list) else tuple(parts.values())
        if isinstance(value, Tensor) and value.ndim > max(2, self.dim):
            members = value.unbind(self.dim)
        if not members:
            raise self.misfit(value, "that has no parts to choose from, so remove the step")
        if isinstance(self.key, str) or not -len(members) <= self.key < len(members):
            raise self.misfit(value, f"that has no {self.key}, so choose another")
        return members[self.key]


class Mean(OutputStep):
    """Averages the members of a tuple or dict, or a tensor's crops or heads."""

    name = "mean"

    dim: NonNegativeInt = 1

    def apply(self, value: Any, rows: int, output: Output) -> Tensor:
        if isinstance(value, Tensor) and value.ndim > max(2, self.dim):
            return value.mean(self.dim)
        heads = list(_parts(value).values())
        if heads and all(isinstance(h, Tensor) and h.shape == heads[0].shape for h in heads):
            return torch.stack(heads).mean(0)
        raise self.misfit(value, "it needs [batch, crops, classes], or several equal shapes")


class _Regroup(OutputStep):
    """Makes new classes from groups of old ones. Their probabilities add up to 1 again."""

    @abstractmethod
    def _groups(self) -> tuple[tuple[int, ...], ...]: ...

    @abstractmethod
    def _pool(self, old: Tensor, output: Output) -> Tensor: ...

    @model_validator(mode="after")
    def _check(self) -> Self:
        members = [index for group in self._groups() for index in group]
        if len(self._groups()) < 2 or len(set(members)) < len(members):
            raise ValueError("leave at least two classes, and name each old class at most once")
        return self

    def apply(self, value: Any, rows: int, output: Output) -> Tensor:
        old = scores(value, rows, output)
        self._require_classes(old.shape[1])
        new = self._pool(old, output)
        if output == "probabilities":
            return new / new.sum(1, keepdim=True).clamp(min=torch.finfo(new.dtype).tiny)
        return new if output == "logits" else new.log_softmax(1)

    def names_after(self, names: list[str]) -> list[str]:
        self._require_classes(len(names))
        return [" / ".join(names[index] for index in group) for group in self._groups()]

    def _require_classes(self, count: int) -> None:
        if (last := max(map(max, self._groups()))) >= count:
            raise InputError(
                f"postprocessing: {self.name} names class {last}; the model's are 0 to {count - 1}"
            )


class KeepClasses(_Regroup):
    name = "keep_classes"

    classes: _Classes

    def _groups(self) -> tuple[tuple[int, ...], ...]:
        return tuple(zip(self.classes))

    def _pool(self, old: Tensor, output: Output) -> Tensor:
        return old.index_select(1, constant(self.classes, old.device, torch.int64))


class MergeClasses(_Regroup):
    """A group's probability is the sum of its members'."""

    name = "merge_classes"

    groups: tuple[_Classes, ...]

    def _groups(self) -> tuple[tuple[int, ...], ...]:
        return self.groups

    def _pool(self, old: Tensor, output: Output) -> Tensor:
        add = torch.sum if output == "probabilities" else torch.logsumexp
        indices = (constant(group, old.device, torch.int64) for group in self.groups)
        return torch.stack([add(old.index_select(1, group), 1) for group in indices], dim=1)
