"""Arrays in an .npz or .safetensors file, read a block at a time."""

import math
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import ZIP_STORED, BadZipFile, ZipFile

import numpy as np
import torch
from numpy.lib import format as npy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from robaudit.data.source import PathSource, as_numpy
from robaudit.data.stored import Names, Rows, Stored, flat_labels, in_blocks, pick
from robaudit.errors import InputError
from robaudit.fields import listing


class Arrays(PathSource):
    """An .npz or .safetensors file with arrays x, y and, optionally, target."""

    suffixes = (".npz", ".safetensors")

    arrays: Names = Names()

    def stored(self) -> Stored:
        path = self.existing()
        with _reading(path):
            file = _Npz(path) if path.suffix.lower() == ".npz" else _Safetensors(path)
            usual = {"input": ["x"], "label": ["y"], "target": ["target"]}
            names = self.arrays.resolve(file.names, str(path), "arrays", **usual)
            if "input" not in names:
                raise InputError(
                    f"{path} has no 'x', only {listing(file.names)}; name the right one in "
                    "data.arrays.input"
                )
            inputs = names.pop("input")
            shape = file.shape(inputs)
            columns = {
                role: flat_labels(file.whole(name), str(path)) for role, name in names.items()
            }
        for role, values in columns.items():
            if (len(values),) != shape[:1]:
                raise InputError(
                    f"{path}: {inputs} has shape {list(shape)} and {names[role]} has "
                    f"{len(values):,} rows; give one class for each row of {inputs}"
                )

        def blocks(rows: Rows) -> Iterator[NDArray[Any]]:
            with _reading(path):
                yield from file.blocks(inputs, in_blocks(rows, math.prod(shape[1:])))

        return Stored(
            name=str(path),
            count=shape[0],
            blocks=blocks,
            labels=pick(columns["label"]),
            targets=pick(columns["target"]) if "target" in columns else None,
            classes=columns["label"],
            forward_only=file.is_compressed(inputs),
        )


def _runs(rows: Rows) -> Iterator[slice]:
    for run in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1):
        yield slice(int(run[0]), int(run[-1]) + 1)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, BadZipFile, zlib.error, SafetensorError) as error:
        raise InputError(
            f"{path} cannot be read as {path.suffix} ({error}); if it is cut off or a Git LFS "
            "pointer, fetch it again, and otherwise save it with plain numeric arrays"
        ) from None


class _Npz:
    """Files are mapped afresh for each block, because mapped pages count as memory in use."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with ZipFile(path) as archive:
            self.members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        self.names = list(self.members)

    @contextmanager
    def _open(self, name: str) -> Iterator[tuple[Any, tuple[int, ...], bool, np.dtype[Any]]]:
        with ZipFile(self.path) as archive, archive.open(self.members[name]) as stream:
            is_old = npy.read_magic(stream) == (1, 0)
            header = (npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0)(stream)
            if header[2].hasobject:
                raise ValueError(f"{name} holds Python objects, which are never unpickled")
            yield stream, *header

    def is_compressed(self, name: str) -> bool:
        return self.members[name].compress_type != ZIP_STORED

    def shape(self, name: str) -> tuple[int, ...]:
        with self._open(name) as (_, shape, _, _):
            return shape

    def whole(self, name: str) -> NDArray[Any]:
        with self._open(name) as (stream, shape, fortran, dtype):
            return np.frombuffer(stream.read(), dtype).reshape(shape, order="F" if fortran else "C")

    def blocks(self, name: str, chunks: list[Rows]) -> Iterator[NDArray[Any]]:
        with self._open(name) as (stream, shape, fortran, dtype):
            start, size = stream.tell(), dtype.itemsize * math.prod(shape[1:])
            if not self.is_compressed(name):
                start += self._offset(name)
                for rows in chunks:
                    mapped = np.memmap(self.path, dtype, "r", start, shape, "F" if fortran else "C")
                    yield np.asarray(mapped[rows])
            elif fortran:  # no row is complete until the last column is unpacked
                array = self.whole(name)
                yield from (array[rows] for rows in chunks)
            else:
                for rows in chunks:
                    content = bytearray()
                    for run in _runs(rows):
                        stream.seek(start + run.start * size)
                        content += stream.read((run.stop - run.start) * size)
                    yield np.frombuffer(content, dtype).reshape(len(rows), *shape[1:])

    def _offset(self, name: str) -> int:
        """A member's local header is 30 bytes, the last four of which size what follows it."""
        with self.path.open("rb") as file:
            file.seek(self.members[name].header_offset + 26)
            return sum(struct.unpack("<HH", file.read(4))) + file.tell()


class _Safetensors:
    def __init__(self, path: Path) -> None:
        self.path = path
        with safe_open(path, "pt") as file:
            self.names = list(file.keys())

    def is_compressed(self, name: str) -> bool:
        return False

    def shape(self, name: str) -> tuple[int, ...]:
        with safe_open(self.path, "pt") as file:
            return tuple(file.get_slice(name).get_shape())

    def whole(self, name: str) -> NDArray[Any]:
        with safe_open(self.path, "pt") as file:
            return as_numpy(file.get_tensor(name))

    def blocks(self, name: str, chunks: list[Rows]) -> Iterator[NDArray[Any]]:
        for rows in chunks:
            with safe_open(self.path, "pt") as file:
                yield as_numpy(torch.cat([file.get_slice(name)[run] for run in _runs(rows)]))
