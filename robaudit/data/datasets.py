"""Samples that Python code supplies: a Dataset, or a caller's tensors."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic import field_serializer
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from robaudit.data.pictures import Picture
from robaudit.data.source import Source, as_numpy
from robaudit.data.stored import Block, Rows, Stored, flat_labels, in_blocks, pick
from robaudit.errors import InputError
from robaudit.fields import Arguments
from robaudit.reference import Reference
from robaudit.user_code import blame


class Factory(Source):
    """A function or class that returns a torch Dataset of (input, label)."""

    factory: Reference
    args: Arguments

    def stored(self) -> Stored:
        name = f"data.factory {self.factory}"
        with blame(f"calling {name}", "check it and data.args"):
            # The file may seed the generator for a random split, or read data, as it is imported.
            dataset = replace(self.factory, afresh=True).call(self.args)
        return _from_dataset(dataset, name)


class InMemory(Source):
    """A caller's Dataset, or tensors (x, y) or (x, y, target)."""

    source: Any

    @field_serializer("source", when_used="json")
    def _describe(self, source: Any) -> str:
        return type(source).__name__

    def stored(self) -> Stored:
        source = self.source
        first = source[0] if isinstance(source, tuple | list) and source else None
        listed = (
            isinstance(source, tuple) and isinstance(first, list) and all(map(np.ndim, first[:2]))
        )
        if not (listed or hasattr(first, "shape")):
            return _from_dataset(source, "the dataset")
        inputs, *columns = source
        paired = len(columns) in (1, 2) and all(map(np.iterable, source))
        if not paired or any(len(column) != len(inputs) for column in columns):
            raise InputError("the data must be (inputs, labels), with one label for each input")
        if listed:  # as inputs of mixed sizes must be
            return _from_dataset(list(zip(*source, strict=True)), "the data")
        labels, *targets = (pick(flat_labels(as_numpy(column), "the data")) for column in columns)

        def blocks(rows: Rows) -> Iterator[Block]:
            return (as_numpy(inputs[part]) for part in in_blocks(rows, as_numpy(inputs[0]).nbytes))

        return Stored(
            name="the data",
            count=len(inputs),
            blocks=blocks,
            labels=labels,
            targets=targets[0] if targets else None,
            channels_first=isinstance(inputs, torch.Tensor),
        )


def _from_dataset(dataset: Any, name: str) -> Stored:
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not indexed or isinstance(dataset, IterableDataset):
        raise InputError(
            f"{name} gives a {type(dataset).__name__}; give a Dataset with __len__ and "
            "__getitem__ (of a DataLoader, its .dataset)"
        )
    checksums: dict[int, int] = {}

    def item(row: int) -> Any:
        with blame(f"{name}: reading sample {row}", "mend the Dataset"):
            found = dataset[row]
        if not isinstance(found, tuple | list) or len(found) not in (2, 3):
            kind = type(found).__name__
            raise InputError(f"{name}, sample {row}, is a {kind}; return (input, label)")
        return found

    @cache
    def classes_of(row: int) -> list[Any]:
        return [flat_labels(as_numpy(value)[None], name)[0] for value in item(row)[1:]]

    def column(place: int, rows: Rows) -> list[Any]:
        return [classes_of(row)[place] for row in rows.tolist()]

    def blocks(rows: Rows) -> Iterator[Block]:
        for row in rows.tolist():
            value, where = item(row)[0], f"{name}, sample {row},"
            with blame(f"{name}: reading sample {row}", "give a tensor, array or PIL image"):
                values = as_numpy(value)
            checksum = zlib.crc32(values.tobytes())
            if checksums.setdefault(row, checksum) != checksum:
                raise InputError(f"{where} changes between reads; remove its random transforms")
            yield Picture(where, value) if isinstance(value, Image.Image) else values[None]

    with blame(f"{name}: len()", "mend the Dataset"):
        count = len(dataset)
    list(blocks(np.arange(min(count, 16)).repeat(2)))  # shows a random transform at once
    first = item(0) if count else ()
    return Stored(
        name=name,
        count=count,
        blocks=blocks,
        labels=partial(column, 0),
        targets=partial(column, -1) if len(first) == 3 else None,
        label_names=_label_names(dataset),
        channels_first=any(isinstance(value, torch.Tensor) for value in first[:1]),
    )


def _label_names(dataset: Any) -> list[str]:
    """By torchvision's convention. After a target_transform, they no longer go with the labels."""
    names = getattr(dataset, "classes", None)
    if isinstance(names, list | tuple):
        return [] if getattr(dataset, "target_transform", None) else list(map(str, names))
    if type(dataset) is Subset:
        return _label_names(dataset.dataset)
    parts = list(map(_label_names, dataset.datasets)) if type(dataset) is ConcatDataset else [[]]
    return parts[0] if all(part == parts[0] for part in parts) else []
