"""The format of a run folder, and how to read one."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import msgspec
from msgspec import Struct

from robaudit.errors import InputError
from robaudit.results.records import AuditInfo, Record

FORMAT = 1
MANIFEST = "run.json"
EARLIER = "earlier"
INFO = "audit.json"
EXAMINATION = "examination.json"
RECORDS = "samples.jsonl"  # appears only when the audit is finished
SHARDS = "shards"  # until then: files of one line of AuditInfo so far, followed by records
COUNTEREXAMPLES = "counterexamples"
GALLERY = "gallery.npz"
PARTIAL = ".robaudit-partial"


class Entry(Struct):
    """An audit, as the manifest lists it."""

    name: str
    folder: str
    norm: str
    epsilon: float
    question: str | None = None  # its digest, once the audit has started
    error: str | None = None
    same_as: str | None = None
    baseline: dict[str, Any] | None = None  # the change from it, which outlasts that folder


class Manifest(Struct):
    """What the latest command asked for."""

    format: int
    command: str
    audits: list[Entry]
    spec_path: str | None = None
    gate: dict[str, Any] | None = None


class _Versioned(Struct):
    format: int


class _Identity(Struct):
    digests: dict[str, str]
    epsilon: float


@dataclass(frozen=True)
class StoredAudit:
    """One checkpoint under one threat."""

    name: str
    folder: str
    run: Path
    norm: str
    epsilon: float
    info: AuditInfo | None  # None if it never started
    error: str | None = None
    same_as: str | None = None  # the identical checkpoint whose folder it shares
    baseline: dict[str, Any] | None = None

    @property
    def path(self) -> Path:
        """Its folder, which a later command in the same run folder may have moved."""
        path = self.run / self.folder
        if not self.info or answered(path) == (
            key := (self.info.digests["question"], self.epsilon)
        ):
            return path
        if moved := [folder for folder, answer in answers(self.run).items() if answer == key]:
            return moved[0]
        raise InputError(f"{path} no longer holds this audit; run the audit again")

    @overload
    def records(self) -> Iterator[Record]: ...
    @overload
    def records[T](self, type: type[T]) -> Iterator[T]: ...
    def records(self, type: Any = Record) -> Iterator[Any]:
        """In sample order. An unfinished audit has fewer than `info.samples`."""
        return read_records(self.path, type) if self.info else iter(())


@dataclass(frozen=True)
class StoredRun:
    """The audits of the latest command in a folder."""

    path: Path
    spec_path: str | None
    command: str
    gate: dict[str, Any] | None
    audits: list[StoredAudit]


def open_run(path: str | Path) -> StoredRun:
    """Read the run in the folder `path`."""
    return open_listed(Path(path), read_manifest(Path(path)))


def open_listed(path: Path, manifest: Manifest) -> StoredRun:
    audits = [_open_audit(path, entry) for entry in manifest.audits]
    return StoredRun(path, manifest.spec_path, manifest.command, manifest.gate, audits)


def _open_audit(run: Path, entry: Entry) -> StoredAudit:
    path = run / entry.folder
    if Path(entry.folder).is_absolute() or ".." in Path(entry.folder).parts:
        raise InputError(f"{run / MANIFEST} names {entry.folder}, which is not in that folder")
    info = read_info(path) if entry.question else None
    if info and info.digests["question"] != entry.question:
        raise InputError(f"{path} answers another question than {MANIFEST}; run the audit again")
    stated = entry.norm, entry.epsilon, info, entry.error, entry.same_as, entry.baseline
    return StoredAudit(entry.name, entry.folder, run.absolute(), *stated)


def answered(folder: Path) -> tuple[str, float] | None:
    """The question's digest and the epsilon, if `folder` is an audit's."""
    with suppress(InputError, KeyError):
        stored = read_json(folder / INFO, _Identity)
        return stored.digests["question"], stored.epsilon
    return None


def answers(run: Path) -> dict[Path, tuple[str, float]]:
    folders = (folder for pattern in (f"{EARLIER}/*", "*") for folder in run.glob(pattern))
    return {f: answer for f in folders if f.name != PARTIAL and (answer := answered(f))}


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"{folder} has no {MANIFEST}; name a folder that `robaudit run` wrote")
    version = read_json(path, _Versioned).format
    if version > FORMAT:
        raise InputError(
            f"{folder} has format {version}, and this robaudit reads up to {FORMAT}; upgrade it"
        )
    return read_json(path, Manifest)


def shard_files(folder: Path) -> list[Path]:
    return sorted((folder / SHARDS).glob("*.jsonl"))


def read_info(folder: Path) -> AuditInfo:
    shards = [] if (folder / RECORDS).exists() else shard_files(folder)
    return read_json(shards[-1] if shards else folder / INFO, AuditInfo, first_line=bool(shards))


def read_records[T](folder: Path, type: type[T]) -> Iterator[T]:
    decode = msgspec.json.Decoder(type).decode
    try:
        yield from map(decode, record_lines(folder))
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"{folder} has damaged records ({error}); run the audit again") from None


def record_lines(folder: Path) -> Iterator[bytes]:
    finished = (folder / RECORDS).exists()
    for path in [folder / RECORDS] if finished else shard_files(folder):
        with path.open("rb") as lines:
            if not finished:
                lines.readline()
            yield from lines


def read_json[T](path: Path, type: type[T], first_line: bool = False) -> T:
    try:
        with path.open("rb") as file:
            return msgspec.json.decode(file.readline() if first_line else file.read(), type=type)
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(
            f"{path} is missing, damaged or not robaudit's ({error}); "
            "run the audit again, into another folder if need be"
        ) from None


def write_json(path: Path, value: Struct) -> None:
    write_atomically(path, [msgspec.json.format(msgspec.json.encode(value)), b"\n"])


def write_atomically(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Whenever the process dies, `path` holds its old content or all of the new."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
