"""What a source hands over: its rows as they are stored, before any choice or conversion."""

import pickle
import unicodedata
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robaudit.data.pictures import Picture
from robaudit.errors import InputError
from robaudit.fields import Section, listing

BLOCK_BYTES = 2**19
Rows = NDArray[np.int64]
Block = NDArray[Any] | Picture  # several inputs of one shape, or one image file


@dataclass(frozen=True, kw_only=True)
class Stored:
    name: str
    count: int
    blocks: Callable[[Rows], Iterable[Block]]
    labels: Callable[[Rows], Sequence[Any]]  # indices or names
    targets: Callable[[Rows], Sequence[Any]] | None = None
    classes: Sequence[Any] = ()  # every label that occurs, where that is cheap to know
    label_names: Sequence[str] = ()  # what the source itself calls labels 0, 1, 2...
    ids: Sequence[str] | None = None  # default: the row numbers
    lines: Sequence[int] | None = None  # of each row, in a text file
    feature_names: list[str] | None = None
    forward_only: bool = False  # `blocks` is cheap only once, and with rising rows
    channels_first: bool = False  # by convention, where the shape leaves a doubt
    notes: Sequence[str] = ()

    def where(self, row: int) -> str:
        if self.lines:
            return f"{self.name}, line {self.lines[row]}"
        return f"{self.name}, sample {self.ids[row] if self.ids else row}"


def pick(values: Sequence[Any]) -> Callable[[Rows], list[Any]]:
    return lambda rows: [values[row] for row in rows.tolist()]


def in_blocks(rows: Rows, row_bytes: int) -> list[Rows]:
    size = max(1, BLOCK_BYTES // max(1, row_bytes))
    return np.split(rows, range(size, len(rows), size))


def flat_labels(values: NDArray[Any], name: str) -> list[Any]:
    """One class for each row, also from a column or from one-hot rows."""
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
        values = values.argmax(1)
    if values.ndim != 1:
        raise InputError(
            f"{name} has labels of shape {list(values.shape[1:])}; give one class each"
        )
    return values.tolist()


def fold(name: str) -> str:
    """Names that differ only in how they were typed fold to the same text."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


class Names(Section):
    """What the arrays or columns are called, where that is not the usual name."""

    input: str | None = None
    label: str | None = None
    target: str | None = None

    def find(self, role: str, usual: Sequence[str], among: Iterable[str]) -> str | None:
        folded = {fold(name): name for name in among}
        wanted = [given] if (given := getattr(self, role)) else usual
        return next((folded[fold(name)] for name in wanted if fold(name) in folded), None)

    def resolve(
        self, among: Sequence[str], where: str, key: str, **usual: Sequence[str]
    ) -> dict[str, str]:
        """The name found for each role. Only the label, and what the spec names, must be there."""
        found = {role: self.find(role, names, among) for role, names in usual.items()}
        for role, name in found.items():
            if name is None and (role == "label" or getattr(self, role)):
                raise InputError(
                    f"{where} has no {getattr(self, role) or usual[role][0]!r}, only "
                    f"{listing(among)}; name the right one in data.{key}.{role}"
                )
        roles = {role: name for role, name in found.items() if name is not None}
        if roles.get("target") == roles["label"]:
            del roles["target"]
        return roles


class Spool:
    """Keeps a stream of blocks for reading in any order: in memory while small, then on disk."""

    def __init__(self, blocks: Iterable[Block]) -> None:
        self._file = SpooledTemporaryFile(max_size=2**24)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts, self._offsets = [0], [0]
        for block in blocks:
            try:
                pickle.dump(block, self._file, pickle.HIGHEST_PROTOCOL)
            except OSError as error:
                raise InputError(
                    f"the data cannot be unpacked to a temporary file ({error.strerror}); "
                    "set TMPDIR to a folder with more room, or audit fewer with data.draw"
                ) from None
            self._starts.append(
                self._starts[-1] + (1 if isinstance(block, Picture) else len(block))
            )
            self._offsets.append(self._file.tell())

    def blocks(self, positions: Rows) -> Iterator[Block]:
        for index, group in groupby(
            positions.tolist(), lambda at: bisect_right(self._starts, at) - 1
        ):
            self._file.seek(self._offsets[index])
            block = pickle.load(self._file)
            wanted = [at - self._starts[index] for at in group]
            yield from [block] * len(wanted) if isinstance(block, Picture) else [block[wanted]]
