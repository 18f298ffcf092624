"""A run, from taking its folder to writing its reports. The command and the API both call this."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import to_builtins

from robaudit import reports
from robaudit.errors import InputError
from robaudit.results import store
from robaudit.results.gate import Gate
from robaudit.results.store import Entry, Manifest, StoredRun
from robaudit.results.summary import Summary, summarize
from robaudit.runner.run_folder import RunFolder, locked, refuse_foreign

if TYPE_CHECKING:
    from robaudit.spec import Spec


@dataclass(frozen=True)
class Result:
    """`summary` is what summary.json holds. `run` gives the records."""

    summary: Summary
    run: StoredRun


class Watcher:
    """Hears how the work is going. This one says nothing."""

    def note(self, text: str) -> None: ...
    def prepare(self, title: str) -> None: ...
    def begin(self, title: str, done: int, total: int) -> None: ...
    def advance(self, samples: float) -> None: ...


def execute(
    read_spec: Callable[[], Spec],
    out: Path,
    *,
    command: str,
    spec_path: Path | None,
    watcher: Watcher,
) -> Result:
    """The spec is read, and torch imported, only once no stale report can outlive a crash."""
    manifest = Manifest(store.FORMAT, command, [], str(spec_path.absolute()) if spec_path else None)
    if spec_path and not spec_path.is_file() and not out.exists():
        raise InputError(f"{spec_path} is no file; name a spec, or write one with `robaudit init`")
    with _held(out):
        return _fill(RunFolder(out, manifest), read_spec, watcher)


@contextmanager
def _held(out: Path) -> Iterator[None]:
    try:
        refuse_foreign(out)
        out.mkdir(parents=True, exist_ok=True)
        with locked(out):
            yield
    except OSError as error:
        raise _explained(error, out) from None


def _fill(folder: RunFolder, read_spec: Callable[[], Spec], watcher: Watcher) -> Result:
    gate = None
    try:
        spec = read_spec()
        gate = spec.gate
        from robaudit.runner.batch import Batch

        Batch(spec, folder, watcher).audit_all()
        run = store.open_run(folder.path)
        summary = reports.write(run, gate)
        if gate and gate.baseline:
            for entry, audit in zip(folder.manifest.audits, summary.audits, strict=True):
                entry.baseline = to_builtins(audit.baseline)
            folder.save()
        return Result(summary, run)
    except BaseException as error:
        with suppress(Exception):  # the first failure is the one to tell
            _record_failure(folder, error)
            reports.write(store.open_listed(folder.path, folder.manifest), gate)
        raise


def _record_failure(folder: RunFolder, error: BaseException) -> None:
    """A command that started no audit leaves the previous manifest, and so that run, readable."""
    entries = folder.manifest.audits
    if isinstance(error, KeyboardInterrupt):
        return
    error = _explained(error, folder.path) if isinstance(error, OSError) else error
    message = str(error) if isinstance(error, InputError) else f"robaudit failed: {error!r}"
    if not entries:
        entries.append(Entry(Path(folder.manifest.spec_path or "spec").stem, "", "", 0.0))
    unfinished = [
        entry
        for entry in entries
        if not (entry.question and (folder.path / entry.folder / store.RECORDS).exists())
    ]
    for entry in unfinished or entries:
        entry.error = entry.error or message
    if any(entry.question for entry in entries):
        folder.save()


def _explained(error: OSError, folder: Path) -> InputError:
    return InputError(
        f"{error.filename or folder}: {error.strerror or error}. Make room or mend that, "
        "and the same command will carry on from where it stopped"
    )


def read_run(path: str | Path) -> Result:
    """A stored run, under the gate that it was run with. It needs no torch and writes nothing."""
    run = store.open_run(path)
    return Result(summarize(run, _stored_gate(run)), run)


def rebuild_reports(path: Path, spec_path: Path | None) -> Result:
    from robaudit.yaml_file import read_section

    store.read_manifest(path)  # no lock file is left in a folder that holds no run
    with _held(path):
        run = store.open_run(path)
        if not spec_path:
            return Result(reports.write(run, _stored_gate(run)), run)
        run = replace(run, audits=[replace(audit, baseline=None) for audit in run.audits])
        return Result(reports.write(run, read_section(spec_path, "gate", Gate)), run)


def _stored_gate(run: StoredRun) -> Gate | None:
    return Gate.model_validate(run.gate) if run.gate else None
