"""Samples that Python code supplies: a Dataset, or a caller's tensors."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic import field_serializer
from torch.utils.data import IterableDataset

from robaudit.data.pictures import Picture
from robaudit.data.source import Source, as_numpy
from robaudit.data.stored import BLOCK_BYTES, Block, Rows, Stored
from robaudit.errors import InputError
from robaudit.reference import Reference


class Factory(Source):
    """A function or class that returns a torch Dataset of (input, label)."""

    factory: Reference
    args: dict[str, Any] = {}  # noqa: RUF012

    def stored(self) -> Stored:
        name = f"data.factory {self.factory}"
        make = self.factory.load()
        with _user_code(name), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # a random_split is the same in every process
            dataset = make(**self.args)
        return _from_dataset(dataset, name)


class InMemory(Source):
    """A caller's Dataset, or tensors (x, y) or (x, y, target)."""

    source: Any

    @field_serializer("source", when_used="json")
    def _describe(self, source: Any) -> str:
        return type(source).__name__

    def stored(self) -> Stored:
        source = self.source
        if not (isinstance(source, tuple | list) and source and hasattr(source[0], "shape")):
            return _from_dataset(source, "the dataset")
        inputs, *columns = source
        if len(columns) not in (1, 2) or any(len(column) != len(inputs) for column in columns):
            raise InputError("the data must be (inputs, labels), with one label for each input")
        labels, *targets = (as_numpy(column) for column in columns)

        def blocks(rows: Rows) -> Iterator[Block]:
            size = max(1, BLOCK_BYTES // max(1, as_numpy(inputs[0]).nbytes))
            return (as_numpy(inputs[part]) for part in np.split(rows, range(size, len(rows), size)))

        return Stored(
            name="the data",
            count=len(inputs),
            blocks=blocks,
            labels=lambda rows: [_scalar(label) for label in labels[rows]],
            targets=(lambda rows: targets[0][rows].tolist()) if targets else None,
            classes=np.unique(labels).tolist() if labels.dtype.kind == "U" else (),
            channels_first=isinstance(inputs, torch.Tensor),
        )


@contextmanager
def _user_code(name: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise InputError(f"{name} raised {type(error).__name__}: {error}") from error


def _scalar(label: Any) -> Any:
    values = as_numpy(label)
    return values.item() if values.size == 1 else str(values.tolist())


def _from_dataset(dataset: Any, name: str) -> Stored:
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not indexed or isinstance(dataset, IterableDataset):
        raise InputError(
            f"{name} gives a {type(dataset).__name__}; give a Dataset with __len__ and "
            "__getitem__ (of a DataLoader, its .dataset)"
        )
    checksums: dict[int, int] = {}

    def item(row: int) -> Any:
        with _user_code(f"{name}, sample {row},"):
            found = dataset[row]
        if not isinstance(found, tuple | list) or len(found) not in (2, 3):
            kind = f"dict of {', '.join(map(str, found))}" if isinstance(found, Mapping) else None
            kind = kind or type(found).__name__
            raise InputError(f"{name}, sample {row}, is a {kind}; return (input, label)")
        return found

    @cache
    def classes_of(row: int) -> list[Any]:
        return [_scalar(value) for value in item(row)[1:]]

    def blocks(rows: Rows) -> Iterator[Block]:
        for row in rows.tolist():
            value, where = item(row)[0], f"{name}, sample {row},"
            with _user_code(where):
                values = as_numpy(value)
            checksum = zlib.crc32(values.tobytes())
            if checksums.setdefault(row, checksum) != checksum:
                raise InputError(f"{where} changes between reads; remove its random transforms")
            yield Picture(where, value) if isinstance(value, Image.Image) else values[None]

    with _user_code(name):
        count = len(dataset)
    list(blocks(np.arange(min(count, 16)).repeat(2)))  # shows a random transform at once
    first = item(0) if count else ()
    names = getattr(dataset, "classes", None)
    return Stored(
        name=name,
        count=count,
        blocks=blocks,
        labels=lambda rows: [classes_of(row)[0] for row in rows.tolist()],
        targets=(lambda rows: [classes_of(row)[-1] for row in rows.tolist()])
        if len(first) == 3
        else None,
        label_names=[str(name) for name in names] if isinstance(names, list | tuple) else (),
        channels_first=any(isinstance(value, torch.Tensor) for value in first[:1]),
    )
