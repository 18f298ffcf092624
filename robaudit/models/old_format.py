"""Checkpoints from before torch 1.6, which torch reads only with leave to run their code.

Such a file is five pickles and then the tensors' bytes. It is repacked as today's archive without
being unpickled, so that torch's restricted loader stays the only reader.
"""

import pickle
import pickletools
import zipfile
from io import BytesIO
from typing import Any

import torch

MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
# Before the contents: a magic number, a version, and facts about the machine.
_HEADERS = 3
_PUTS, _GETS = ("BINPUT", "LONG_BINPUT"), ("BINGET", "LONG_BINGET")
_PYTHON_2 = ("INT", "BINSTRING", "SHORT_BINSTRING")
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
        for key in keys if sizes else ():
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
    pieces: list[bytes] = []
    pushed: list[tuple[Any, int]] = []  # each operation's value, and its place among the pieces
    memo: dict[Any, Any] = {}
    sizes = {}
    for operation, value, start in pickletools.genops(old):
        if operation.name in _PUTS:
            memo[value] = pushed[-1][0]
        elif operation.name != "BINPERSID":
            pushed.append((memo.get(value) if operation.name in _GETS else value, len(pieces)))
        elif pushed[-7][0] == "storage":  # or else it is a class, which torch will refuse by name
            (kind, _), (key, _), _, (count, _), (_, spare), _ = pushed[-6:]
            sizes[key] = count * torch.serialization.StorageType(kind.split()[1]).dtype.itemsize
            pieces[spare] = b""
        pieces.append(_today(value) if operation.name in _PYTHON_2 else content[start : old.tell()])
    return b"".join(pieces), sizes


def _today(value: Any) -> bytes:
    """The operation by which Python 3 pickles a number or a text."""
    pickled = pickletools.optimize(pickle.dumps(value, protocol=2))
    return pickled[2:-1]  # between the protocol's number and the stop
