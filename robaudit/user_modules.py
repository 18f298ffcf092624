"""Imports the user's code as it is on disk, and finds the source files behind it."""

import ast
import hashlib
import importlib.util
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from robaudit.user_code import blame, is_users


class Imported(NamedTuple):
    module: ModuleType
    texts: dict[Path, bytes]  # of its source file, and of the user's files which that imports
    folders: list[Path]  # where its imports were looked for first


_texts_when_run: dict[Path, bytes] = {}
_imported_here: set[str] = set()


def import_source(source: Path | str, folder: Path, afresh: bool = False) -> Imported:
    """Imports a file or a dotted name as it is on disk now, with its neighbours in reach.

    With `afresh`, those of the user's modules that an earlier call imported run again.
    """
    callers = set(_users_modules().values()) - _texts_when_run.keys()
    if isinstance(source, str):
        name, path, folders = source, None, [folder]
    else:
        source = source.resolve()
        root = next(parent for parent in source.parents if not (parent / "__init__.py").exists())
        folders = [root, source.parent, folder]
        if root == source.parent:  # under a name of its own: it may be called code.py or test.py
            name, path = f"_spec_{hashlib.sha256(bytes(source)).hexdigest()[:16]}", source
        else:
            name, path = ".".join(source.relative_to(root).with_suffix("").parts), None
    _look_first_in(folders)
    module = _import_again(name, path) if afresh else _import(name, path)

    texts: dict[Path, bytes] = {}
    waiting = [Path(file) for file in [module.__file__] if file and file.endswith(".py")]
    while waiting:
        if (file := waiting.pop()) not in texts:
            texts[file] = file.read_bytes()
            waiting += _imported_by(file, texts[file]) if is_users(str(file)) else []
    _texts_when_run.update(texts)
    # What the caller imported may be older than its file, if that was saved since Python started.
    if doubtful := [file for file in callers & texts.keys() if file.stat().st_mtime > _started()]:
        _forget({name for name, file in _users_modules().items() if file in doubtful})
        with blame(f"importing {doubtful[0]} again, as it may have been edited,", "restart Python"):
            return import_source(source, folder)
    return Imported(module, texts, folders)


@contextmanager
def callers_modules_kept() -> Iterator[None]:
    """The caller's objects can be pickled only while their classes' modules stay in place."""
    files = {name: file for name, file in _users_modules().items() if name not in _imported_here}
    modules = {name: sys.modules[name] for name in files}
    try:
        yield
    finally:
        for name, module in modules.items():
            if sys.modules.get(name) is not module:
                sys.modules[name] = module
                _imported_here.discard(name)
                _texts_when_run.pop(files[name], None)


def _started() -> float:
    """The standard library's only clock that runs from about the start of the process."""
    now = logging.makeLogRecord({})
    return now.created - now.relativeCreated / 1000


@contextmanager
def without_bytecode() -> Iterator[None]:
    """Cached bytecode would litter the user's folder, and outlive an edit in the same second."""
    setting, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = setting


def _import_again(name: str, file: Path | None) -> ModuleType:
    """Other references keep the modules that they have."""
    earlier = {known: sys.modules.pop(known) for known in _imported_here & _users_modules().keys()}
    try:
        return _import(name, file)
    except Exception:  # one of them may register something, which can be done only once
        if not earlier:
            raise
    finally:
        sys.modules.update(earlier)
    return _import(name, file)


@without_bytecode()
def _import(name: str, file: Path | None) -> ModuleType:
    before = set(sys.modules)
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
    finally:
        _imported_here.update(_users_modules().keys() - before)


def _look_first_in(folders: list[Path]) -> None:
    """Puts the folders on the path, and forgets modules that they hide or that were edited."""
    first = list(dict.fromkeys(map(str, folders)))
    sys.path[:] = [*first, *(entry for entry in sys.path if entry not in first)]
    importlib.invalidate_caches()

    stale = set()
    for name, file in _users_modules().items():
        if first_file(folders, name.split(".")) not in (None, file.resolve()):
            stale.add(name)
    edited = any(not f.exists() or f.read_bytes() != text for f, text in _texts_when_run.items())
    if stale or edited:
        _forget(stale)


def _forget(stale: set[str]) -> None:
    """Whatever imported a stale module holds on to it, so all that were run go too."""
    run = {name for name, file in _users_modules().items() if file in _texts_when_run}
    packages = {name.partition(".")[0] for name in stale | run}
    _texts_when_run.clear()
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]


def _users_modules() -> dict[str, Path]:
    return {
        name: Path(file)
        for name, module in list(sys.modules.items())
        if is_users(file := getattr(module, "__dict__", {}).get("__file__") or "")
        if module is not sys.modules.get("__main__")
    }


def _imported_by(file: Path, text: bytes) -> Iterator[Path]:
    """Read from the source, so that imports inside functions count before they have run."""
    for level, parts in imports_in(parsed(text)):
        for root in file.parents[level - 1 : level] if level else _roots_of(parts[0]):
            yield from _files_of(root, parts)


def parsed(text: bytes) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # importing it has shown them
        return ast.parse(text)


def imports_in(tree: ast.AST) -> Iterator[tuple[int, list[str]]]:
    """Each module that a statement may run: how many dots lead its name, and the name's parts."""
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        package, level = getattr(node, "module", None), getattr(node, "level", 0)
        for alias in node.names:
            parts = (f"{package}.{alias.name}" if package else alias.name).split(".")
            yield from ((level, parts[:depth]) for depth in range(not level, len(parts) + 1))


def _roots_of(name: str) -> list[Path]:
    """The user's folders that hold this top-level module or package."""
    loaded = sys.modules.get(name)
    spec = getattr(loaded, "__spec__", None) if loaded else importlib.util.find_spec(name)
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return [Path(place).parent for place in places if is_users(f"{place}{os.sep}")]


def first_file(folders: list[Path], parts: list[str]) -> Path | None:
    return next((file.resolve() for folder in folders for file in _files_of(folder, parts)), None)


def _files_of(root: Path, parts: list[str]) -> list[Path]:
    place = root.joinpath(*parts)
    return [file for file in (place / "__init__.py", Path(f"{place}.py")) if file.is_file()]
