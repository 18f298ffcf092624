"""Finds and reads checkpoint files, without running anything in them."""

import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import load_file

from robaudit.errors import InputError
from robaudit.models.old_format import MAGIC, repacked
from robaudit.paths import is_utf8
from robaudit.user_code import is_out_of_memory

SUFFIXES = (".safetensors", ".pt", ".pth", ".th", ".ckpt", ".bin", ".tar")
# What trainers save beside the weights, under the same suffixes.
_TRAINER_STATE = re.compile(r"(optimizer|scheduler|scaler|training_args|rng_state)(_\d+)?")
_SHARD = re.compile(r"(.+)-\d{5}-of-(00(?!000)\d{3})")
_INDEX = ".index.json"
_RESAVE = "save just the weights, with torch.save(model.state_dict(), path)"


class _Ignored:
    """Stands in for a harmless object in a checkpoint, so that not even its class is run."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


class _Mapping:
    """Stands in for a kind of dict, which may hold weights."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


_IGNORED = {
    "_operator": "getitem",  # as a type such as Tuple[int, ...] is pickled
    "argparse": "Namespace",
    "builtins": "Ellipsis bool bytes dict float frozenset int list range slice str tuple",
    "datetime": "date datetime time timedelta timezone",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "_reconstruct scalar",
    "numpy._core.multiarray": "_reconstruct scalar",
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.nodes": "AnyNode BooleanNode BytesNode FloatNode IntegerNode PathNode StringNode",
    "omegaconf.tupleconfig": "TupleConfig",
    "pathlib": "Path PosixPath PurePosixPath PureWindowsPath WindowsPath",
    "pathlib._local": "Path PosixPath PurePosixPath PureWindowsPath WindowsPath",
    "torch.torch_version": "TorchVersion",
    "types": "GenericAlias SimpleNamespace",
    "typing": "Any Dict List Tuple",
}
_MAPPINGS = (
    "collections.defaultdict",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
)
_STAND_INS: list[Any] = [
    *((_Ignored, f"{home}.{name}") for home, names in _IGNORED.items() for name in names.split()),
    *((_Mapping, name) for name in _MAPPINGS),
]


def list_checkpoints(weights: Path) -> list[Path]:
    """A file, a folder's checkpoints or a glob's matches, in natural order."""
    if weights.is_file():
        if not weights.name.endswith(_INDEX):
            return [weights]
        whole = weights.with_name(weights.name.removesuffix(_INDEX))
        weights = whole.with_stem(f"{whole.stem}-*-of-*")
    pattern = weights / "*" if weights.is_dir() else weights
    root = next(parent for parent in pattern.parents if parent.is_dir())
    relative = str(pattern.relative_to(root))
    if not re.search(r"[*?[]", relative):
        raise InputError(f"model.weights: {weights} does not exist; paths are relative to the spec")
    try:
        matches = list(root.glob(relative))
    except ValueError as error:
        raise InputError(f"model.weights: {weights}: {error}") from None
    if not (found := _checkpoints(matches, pattern.suffix) or _inside(matches)):
        raise InputError(
            f"model.weights: no checkpoint ({', '.join(SUFFIXES)}) in {weights}; "
            'name a file, or reach into subfolders with a glob such as "runs/*/best.pt"'
        )
    if odd := [file for file in found if not is_utf8(file)]:
        raise InputError(f"model.weights: {str(odd[0])!a} is not UTF-8; rename it")
    return sorted(found, key=_natural)


def passed_over(weights: Path) -> list[Path]:
    """The checkpoints one level down, in a folder that has its own."""
    entries = list(weights.glob("*"))
    return sorted(_inside(entries), key=_natural) if _checkpoints(entries) else []


def _checkpoints(paths: Iterable[Path], suffix: str = "") -> list[Path]:
    files = {
        shards(file)[0]
        for file in paths
        if (file.suffix.lower() in SUFFIXES or file.suffix == suffix != "")
        and not (file.is_dir() or file.name.startswith(".") or _TRAINER_STATE.fullmatch(file.stem))
    }
    return list(files)


def _inside(folders: Iterable[Path]) -> list[Path]:
    shown = (folder for folder in folders if not folder.name.startswith("."))
    return _checkpoints(file for folder in shown for file in folder.glob("*"))


def shards(path: Path) -> list[Path]:
    """All the files of a checkpoint that was saved in parts."""
    named = _SHARD.fullmatch(path.stem)
    if not (named and path.with_name(f"{named[1]}{path.suffix}{_INDEX}").exists()):
        return [path]
    numbers = range(1, int(named[2]) + 1)
    return [path.with_stem(f"{named[1]}-{number:05}-of-{named[2]}") for number in numbers]


def _natural(path: Path) -> tuple[list[str | int], Path]:
    pieces = re.split(r"(\d+)", str(path.with_suffix("")).casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path


def members(path: Path) -> set[str]:
    with zipfile.ZipFile(path) as archive:
        return {name.rpartition("/")[2] for name in archive.namelist()}


def file_kind(path: Path) -> Literal["safetensors", "pickle", "old pickle", "torchscript", "pt2"]:
    """By content, since suffixes are used loosely."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
        if start.startswith(b"PK\x03\x04"):
            names = members(path)
            if names & {"archive_format", "serialized_exported_program.json"}:
                return "pt2"
            return "torchscript" if "constants.pkl" in names else "pickle"
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); check the path") from None
    except zipfile.BadZipFile:
        raise _no_checkpoint(path, "it is cut off or damaged") from None
    if start[7:9] == b"\0{":
        return "safetensors"
    if MAGIC in start:
        return "old pickle"
    if start.startswith(b"\x80"):
        raise _no_checkpoint(path, "it is a plain pickle, and loading it could run code", _RESAVE)
    if start.startswith(b"version https://git-lfs"):
        raise _no_checkpoint(path, "it is a Git LFS pointer", "fetch the file with: git lfs pull")
    if re.search(rb"<(!doctype|html|head|\?xml)", start.lower()):
        raise _no_checkpoint(path, "it is an HTML page", "download the file, not the page about it")
    raise _no_checkpoint(
        path, "torch and safetensors write no such file" if start else "it is empty"
    )


def read_checkpoint(path: Path) -> Any:
    if len(files := shards(path)) == 1:
        return _read_file(path)
    return {name: value for file in files for name, value in _read_file(file).items()}


def _read_file(path: Path) -> Any:
    kind = file_kind(path)
    if kind in ("pt2", "torchscript"):
        raise InputError(
            f"{path} is an exported model, which can run code, and not a checkpoint; "
            "if you trust it, name it as model.exported"
        )
    try:
        if kind == "safetensors":
            return load_file(path)
        with (
            repacked(path.read_bytes()) if kind == "old pickle" else path.open("rb") as file,
            torch.serialization.safe_globals(_STAND_INS),
            warnings.catch_warnings(action="ignore"),
        ):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(
                f"{path} holds a pickled {named[1]}, and loading that could run code; {_RESAVE}"
            ) from None
        if "Unsupported operand" in str(error):
            cause = "it is damaged, or pickled with another protocol than torch.save's default"
            raise _no_checkpoint(path, cause, _RESAVE) from None
        raise _no_checkpoint(path, "it is cut off or damaged") from error


def _no_checkpoint(path: Path, cause: str, remedy: str = "save or copy it again") -> InputError:
    return InputError(f"{path} is no checkpoint: {cause}; {remedy}")
