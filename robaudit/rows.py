"""Dataclasses whose tensors hold one row for each sample or job."""

from dataclasses import dataclass, fields, replace
from typing import Self

from torch import Tensor


@dataclass
class Rows:
    def __getitem__(self, index: Tensor | slice) -> Self:
        """Those rows of every tensor, and of every `Rows`, that this holds."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: take(value, index) for name, value in values.items()})


def take(value: object, index: Tensor | slice) -> object:
    if isinstance(value, Tensor):
        return value[index] if isinstance(index, slice) else value.index_select(0, index)
    if isinstance(value, dict):
        return {key: take(item, index) for key, item in value.items()}
    return value[index] if isinstance(value, Rows) else value
