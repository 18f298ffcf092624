"""Checkpoints from before torch 1.6, which torch reads only with leave to run their code.

Such a file is five pickles and then the tensors' bytes. It is repacked as today's archive without
being unpickled, so that torch's restricted loader stays the only reader.
"""

import pickletools
import zipfile
from io import BytesIO
from typing import Any

import torch

MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
# Before the contents: a magic number, a version, and facts about the machine.
_HEADERS = 3
_PUTS, _GETS = ("BINPUT", "LONG_BINPUT"), ("BINGET", "LONG_BINGET")
_COUNT_BYTES = 8


def repacked(content: bytes) -> BytesIO:
    old, new = BytesIO(content), BytesIO()
    for _ in range(_HEADERS):
        list(pickletools.genops(old))
    pickled, sizes = _contents(old, content)
    keys = [value for _, value, _ in pickletools.genops(old) if isinstance(value, str)]
    with zipfile.ZipFile(new, "w") as archive:
        archive.writestr("archive/version", "3")
        archive.writestr("archive/data.pkl", pickled)
        for key in keys:
            old.read(_COUNT_BYTES)
            if len(data := old.read(sizes[key])) != sizes[key]:
                raise ValueError(f"the storage {key} is cut off")
            archive.writestr(f"archive/data/{key}", data)
    new.seek(0)
    return new


def _contents(old: BytesIO, content: bytes) -> tuple[bytes, dict[str, int]]:
    """The next pickle as an archive holds it, and the bytes of each storage that it names.

    An old reference to a storage ends with one more item, a None, than a new one.
    """
    pieces, sizes, start = [], {}, old.tell()
    pushed: list[tuple[Any, Any]] = []  # each operation's value, and its place in the file
    memo: dict[Any, Any] = {}
    for operation, value, place in pickletools.genops(old):
        if operation.name in _PUTS:
            memo[value] = pushed[-1][0]
        elif operation.name == "BINPERSID":
            (kind, _), (key, _), _, (count, _), (_, spare), _ = pushed[-6:]
            sizes[key] = count * torch.serialization.StorageType(kind.split()[1]).dtype.itemsize
            pieces.append(content[start:spare])
            start = spare + 1
        else:
            pushed.append((memo[value] if operation.name in _GETS else value, place))
    return b"".join([*pieces, content[start : old.tell()]]), sizes
