"""Writing a run folder: who may, which folder each audit gets, and where old answers go."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path

from filelock import FileLock, Timeout
from msgspec import Struct

from robaudit import reports
from robaudit.errors import InputError
from robaudit.results import store
from robaudit.results.store import Entry, Manifest
from robaudit.runner.names import SAMPLE_STEM

LOCK = ".robaudit-lock"
_RESERVED = {store.MANIFEST, store.EARLIER, *reports.FILES}
_AUDIT_FILES = {
    *(store.INFO, store.EXAMINATION, store.RECORDS, store.GALLERY, "samples.csv"),
    *(store.SHARDS, store.COUNTEREXAMPLES),
}
_FILE_BROWSER_NOTES = {".DS_Store", "Thumbs.db"}


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other commands out. The system lets go of the lock if this one is killed."""
    try:
        held = FileLock(path / LOCK).acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"another robaudit command is using {path}; wait for it, or choose another --out"
        ) from None
    with held:
        yield


def refuse_foreign(path: Path) -> None:
    """A report may be replaced only where a manifest, and its own text, show it is robaudit's."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file; give --out a folder")
    known = (path / store.MANIFEST).exists() and store.read_manifest(path)
    for name, mark in reports.FILES.items():
        with suppress(FileNotFoundError), (path / name).open("rb") as file:
            start = file.read(1024)  # a power cut can leave one of ours empty
            if not known or (start and mark not in start):
                raise InputError(
                    f"robaudit did not write {path / name}; move it, or choose another --out"
                )


def remove_reports(path: Path) -> None:
    for name in reports.FILES:
        (path / name).unlink(missing_ok=True)


class RunFolder:
    """Use it under `locked`. The previous manifest stays on disk until the first `save`."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.manifest = path, manifest
        remove_reports(path)
        if not (path / store.MANIFEST).exists():
            self.save()
        self._previous = [path / e.folder for e in store.read_manifest(path).audits if e.question]
        self._claimed: set[str] = set()
        self._answers = store.answers(path)

    def save(self) -> None:
        store.write_json(self.path / store.MANIFEST, self.manifest)

    def answers(self, entry: Entry, question: str) -> list[Path]:
        """The folders that claim to answer `question`, the likeliest first."""
        found = [path for path, key in self._answers.items() if key == (question, entry.epsilon)]
        return sorted(found, key=lambda path: path != self.path / entry.folder)

    def create(self, entry: Entry, question: str, files: dict[str, Struct]) -> Path:
        """A folder for `claim` to put in place: a start that came to nothing, or a new one."""
        for path in self.answers(entry, question):
            if not (path / store.RECORDS).exists() and not store.shard_files(path):
                break
        else:
            path = self.path / store.PARTIAL
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir()
        for name, content in files.items():
            store.write_json(path / name, content)
        return path

    def claim(self, entry: Entry, question: str, source: Path) -> Path:
        """Make `source` the entry's folder, under its plain name if that can be had."""
        target = self._room(entry.folder, source) if _is_wholly_ours(source) else source
        if target != source:
            source.rename(target)
        self._answers.pop(source, None)
        entry.folder, entry.question = target.relative_to(self.path).as_posix(), question
        self._claimed.add(entry.folder.lower())
        return target

    def _room(self, wanted: str, source: Path) -> Path:
        for name in _variants(wanted):
            path = self.path / name
            if name.lower() in self._claimed or name.lower() in _RESERVED:
                continue
            if path == source or not (path.exists() or path.is_symlink()) or self._retire(path):
                break
        return path

    def retire_previous(self) -> None:
        """Move away what the previous command answered and this one did not ask."""
        for path in self._previous:
            if path.parent == self.path:
                self._retire(path)

    def _retire(self, path: Path) -> bool:
        if path not in self._answers or not _is_wholly_ours(path):
            return False
        earlier = self.path / store.EARLIER
        earlier.mkdir(exist_ok=True)
        names = _variants(f"{path.name}-{self._answers[path][0][:8]}")
        target = next(earlier / name for name in names if not (earlier / name).exists())
        path.rename(target)
        self._answers[target] = self._answers.pop(path)
        return True


def _variants(name: str) -> Iterator[str]:
    return chain([name], (f"{name}-{number}" for number in count(2)))


def _is_wholly_ours(folder: Path) -> bool:
    """A folder into which someone has put files of their own is never moved."""
    names = {path.name.removesuffix(store.PARTIAL) for path in folder.iterdir()}
    saved = (folder / store.COUNTEREXAMPLES).glob("*")
    names.update(path.name for path in saved if not SAMPLE_STEM.fullmatch(path.stem))
    return names <= _AUDIT_FILES | _FILE_BROWSER_NOTES and not folder.is_symlink()
