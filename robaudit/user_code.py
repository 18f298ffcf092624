"""Imports the user's code, and turns its failures into messages."""

import ast
import hashlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from robaudit.errors import InputError

_NOT_THE_USERS = tuple(f"{Path(file).parent}{os.sep}" for file in (os.__file__, __file__))
_NO_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "_alloc_failed")


class Imported(NamedTuple):
    module: ModuleType
    texts: dict[Path, bytes]  # of its source file, and of the user's files which that imports


_texts_when_run: dict[Path, bytes] = {}


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an exception class for it in torch."""
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or (isinstance(error, RuntimeError) and any(s in str(error).lower() for s in _NO_MEMORY))
    )


@contextmanager
def blame(doing: str, remedy: str) -> Iterator[None]:
    """For the user's code, or a library that acts for them: its errors are theirs to fix."""
    try:
        yield
    except (Exception, SystemExit) as error:  # a training script may parse arguments on import
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        frames = [f for f in traceback.extract_tb(error.__traceback__) if _is_users(f.filename)]
        where = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        cause = f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"
        if len(cause) > 500:  # TorchScript puts a whole traceback before the cause
            cause = f"{cause[:250]} ... {cause[-250:]}"
        raise InputError(f"{doing} failed{where} ({cause}); {remedy}") from error


def import_source(source: Path | str, folder: Path) -> Imported:
    """Imports a file or a dotted name as it is on disk now, with its neighbours in reach."""
    if isinstance(source, str):
        _look_first_in([folder])
        module = _import(source, None)
    else:
        source = source.resolve()
        root = next(parent for parent in source.parents if not (parent / "__init__.py").exists())
        _look_first_in([root, source.parent, folder])
        if root == source.parent:  # under a name of its own: it may be called code.py or test.py
            module = _import(f"_spec_{hashlib.sha256(bytes(source)).hexdigest()[:16]}", source)
        else:
            module = _import(".".join(source.relative_to(root).with_suffix("").parts), None)

    texts: dict[Path, bytes] = {}
    waiting = [Path(file) for file in [module.__file__] if file and file.endswith(".py")]
    while waiting:
        if (file := waiting.pop()) not in texts:
            texts[file] = file.read_bytes()
            waiting += _imported_by(file, texts[file]) if _is_users(str(file)) else []
    _texts_when_run.update(texts)
    return Imported(module, texts)


@contextmanager
def without_bytecode() -> Iterator[None]:
    """Cached bytecode would litter the user's folder, and outlive an edit in the same second."""
    setting, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = setting


@without_bytecode()
def _import(name: str, file: Path | None) -> ModuleType:
    try:
        if file is None or name in sys.modules:
            return importlib.import_module(name)
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    except BaseException:
        sys.modules.pop(name, None)
        raise


def _look_first_in(folders: list[Path]) -> None:
    """Puts the folders on the path, and forgets modules that they hide or that were edited."""
    first = list(dict.fromkeys(map(str, folders)))
    sys.path[:] = [*first, *(entry for entry in sys.path if entry not in first)]
    importlib.invalidate_caches()

    loaded = {
        name: Path(file)
        for name, module in list(sys.modules.items())
        if _is_users(file := getattr(module, "__dict__", {}).get("__file__") or "")
    }
    stale = set()
    for name, file in loaded.items():
        found = next((f for folder in folders for f in _files_of(folder, name.split("."))), None)
        if name != "__main__" and found and found.resolve() != file.resolve():
            stale.add(name.partition(".")[0])
    edited = any(not f.exists() or f.read_bytes() != text for f, text in _texts_when_run.items())
    if stale or edited:  # whatever imported a stale module holds on to it, so all of them go
        stale |= {name.partition(".")[0] for name, f in loaded.items() if f in _texts_when_run}
        _texts_when_run.clear()
        for name in [name for name in sys.modules if name.partition(".")[0] in stale]:
            del sys.modules[name]


def _imported_by(file: Path, text: bytes) -> Iterator[Path]:
    """Read from the source, so that imports inside functions count before they have run."""
    for node in ast.walk(ast.parse(text)):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        package = getattr(node, "module", None)
        for alias in node.names:
            parts = (f"{package}.{alias.name}" if package else alias.name).split(".")
            level = getattr(node, "level", 0)
            for root in file.parents[level - 1 : level] if level else _roots_of(parts[0]):
                for depth in range(0 if level else 1, len(parts) + 1):
                    yield from _files_of(root, parts[:depth])


def _roots_of(name: str) -> list[Path]:
    """The user's folders that hold this top-level module or package."""
    loaded = sys.modules.get(name)
    spec = getattr(loaded, "__spec__", None) if loaded else importlib.util.find_spec(name)
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return [Path(place).parent for place in places if _is_users(f"{place}{os.sep}")]


def _files_of(root: Path, parts: list[str]) -> list[Path]:
    place = root.joinpath(*parts)
    return [file for file in (place / "__init__.py", Path(f"{place}.py")) if file.is_file()]


def _is_users(file: str) -> bool:
    installed = "site-packages" in file or "dist-packages" in file
    return not installed and not file.startswith(_NOT_THE_USERS) and Path(file).is_absolute()
