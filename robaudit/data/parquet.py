"""Parquet files, as Hugging Face datasets are stored, or as a table of features."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from glob import glob
from pathlib import Path
from typing import Any

import numpy as np

from robaudit.data.columns import ColumnSource
from robaudit.data.pictures import Picture
from robaudit.data.stored import Block, Rows, Stored, pick
from robaudit.errors import InputError

_INPUTS = ("image", "img", "input", "pixel_values")
_NUMBERS = ("bool", "int", "uint", "halffloat", "float", "double")


class Parquet(ColumnSource):
    """A Parquet file, or a glob of them, with columns image and label, or with features."""

    suffixes = (".parquet",)

    def stored(self) -> Stored:
        with self._open(self._files()[0]) as file:
            schema = file.schema_arrow
        roles = self.roles(schema.names, _INPUTS)
        features = None if "input" in roles else self.feature_columns(schema.names, roles)
        cells: dict[str, list[Any]] = {role: [] for role in roles if role != "input"}
        if nested := [roles[role] for role in cells if schema.field(roles[role]).type.num_fields]:
            raise InputError(f"{self.path}: {nested[0]} holds lists; give one class for each row")
        for _, batch in self._batches([roles[role] for role in cells], 2**16):
            for role, values in cells.items():
                values += batch[roles[role]].to_pylist()

        for name in features or ():
            if not str(kind := schema.field(name).type).startswith(_NUMBERS):
                remedy = "list the numeric columns in data.features, or name data.columns.input"
                raise InputError(f"{self.path}: the column {name} holds {kind}; {remedy}")
        info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})

        def blocks(rows: Rows) -> Iterator[Block]:
            start = 0
            for path, batch in self._batches(
                features or [roles["input"]], 1024 if features else 32
            ):
                first, last = np.searchsorted(rows, [start, start + len(batch)])
                wanted = rows[first:last] - start
                if features and last > first:
                    taken = batch.take(wanted)
                    yield np.stack([column.to_numpy(zero_copy_only=False) for column in taken], 1)
                elif not features:  # `take` refuses Arrow's view types
                    for at in wanted.tolist():
                        cell = batch[0][at].as_py()
                        yield _input(cell, path, f"{self.path}, sample {start + at}")
                start += len(batch)
                if last == len(rows):
                    return

        return Stored(
            name=str(self.path),
            count=len(cells["label"]),
            blocks=blocks,
            labels=pick(cells["label"]),
            targets=pick(cells["target"]) if "target" in cells else None,
            classes=cells["label"],
            label_names=info.get("features", {}).get(roles["label"], {}).get("names", ()),
            feature_names=features,
            forward_only=True,
        )

    def _files(self) -> list[Path]:
        matches = [] if self.path.exists() else sorted(glob(str(self.path)))  # noqa: PTH207
        return [Path(match) for match in matches] or [self.existing()]

    def _batches(self, columns: list[str], size: int) -> Iterator[tuple[Path, Any]]:
        for path in self._files():
            with self._open(path) as file:
                for batch in file.iter_batches(size, columns=columns, use_threads=False):
                    yield path, batch.select(columns)

    @contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        try:
            from pyarrow import ArrowException, parquet
        except ImportError:
            raise InputError(f"{path} needs pyarrow: pip install pyarrow") from None
        try:
            # With a buffer, a row group is streamed instead of being read whole.
            with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
                yield file
        except (ArrowException, OSError, KeyError) as error:
            remedy = "if it is cut off or a Git LFS pointer, fetch it again"
            raise InputError(f"{path} cannot be read as Parquet ({error}); {remedy}") from None


def _input(cell: Any, file: Path, name: str) -> Block:
    """An image is its bytes, its path, or a struct of both. Any other input is a list."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return Picture(name, cell)
    if isinstance(cell, str):
        return Picture.from_file(file.parent / cell)
    try:
        return np.array([cell])
    except ValueError:
        raise InputError(f"{name} is a ragged list; give its rows one length") from None
