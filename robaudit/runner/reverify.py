"""Holds a stored run's counterexamples against the model once more."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import batched
from pathlib import Path

from robaudit.errors import InputError
from robaudit.results import store
from robaudit.results.plan import Examination
from robaudit.results.records import AuditInfo, Record
from robaudit.results.store import StoredAudit, StoredRun
from robaudit.runner.subject import Loader, Subject, named_checkpoints
from robaudit.spec import Question, Spec
from robaudit.spec_file import read_spec, spec_from_mapping

_AT_ONCE = 128


@dataclass
class Verification:
    """Of one audit."""

    audit: StoredAudit
    confirmed: int = 0
    not_kept: int = 0  # for runtime.save
    problems: list[str] = field(default_factory=list)


def reverify(run: StoredRun, spec_path: Path | None) -> Iterator[Verification]:
    """`spec_path` says where the model and data are now. Without it, they have not moved."""
    infos = [audit.info for audit in run.audits if audit.info]
    if not infos:
        raise InputError(f"{run.path} holds no results to verify; run the audit first")
    spec = _stored_spec(run, infos[0], spec_path)
    with _unless_moved(spec_path):
        loader, named = Loader(spec), named_checkpoints(spec)
    loaded: dict[Path | None, Subject] = {}
    for audit in run.audits:
        if not audit.info:
            yield Verification(audit, problems=[f"it never ran: {audit.error or 'interrupted'}"])
            continue
        path = named.get(audit.name, Path(audit.info.checkpoint) if audit.info.checkpoint else None)
        if path not in loaded:
            with _unless_moved(spec_path):
                loaded = {path: loader.load(path)}
        yield _verify(audit, audit.info, loaded[path])


@contextmanager
def _unless_moved(spec_path: Path | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        hint = "" if spec_path else ". If the files have moved, name their spec with --spec"
        raise InputError(f"{error}{hint}") from error.__cause__


def _stored_spec(run: StoredRun, info: AuditInfo, spec_path: Path | None) -> Spec:
    if "net" in info.spec["model"] or "source" in info.spec["data"]:
        raise InputError(
            f"{run.path} was audited from Python with the model and data in memory, "
            "so they cannot be loaded here; to verify an audit, run it from a spec"
        )
    question = {key: info.spec[key] for key in Question.model_fields}
    if spec_path:
        given = read_spec(spec_path)
        question |= {"model": given.model, "data": given.data}
    return spec_from_mapping(question, Path(spec_path or run.spec_path or "").parent)


def _verify(audit: StoredAudit, info: AuditInfo, subject: Subject) -> Verification:
    result = Verification(audit)
    for part in ("weights", "data"):
        if subject.digests[part] != info.digests[part]:
            result.problems.append(f"the {part} changed after the audit")
    if result.problems:
        return result
    plan = store.read_json(audit.path / store.EXAMINATION, Examination).plan
    files = _intact(audit, list(subject.samples.ids), result)
    for batch in map(dict, batched(files, _AT_ONCE, strict=False)):
        holds = subject.auditor.replay([*batch], [*batch.values()], audit.epsilon, plan)
        result.confirmed += sum(holds)
        result.problems += [
            f"sample {subject.samples.ids[row]}: its file is no longer a counterexample"
            for row, held in zip(batch, holds, strict=True)
            if not held
        ]
    return result


def _intact(
    audit: StoredAudit, ids: list[str], result: Verification
) -> Iterator[tuple[int, bytes]]:
    """The rows and files that are as they were written. The others go into `result`."""
    recorded, folder = [], audit.path
    for row, record in enumerate(audit.records(Record)):
        recorded.append(record.id)
        if ids[row : row + 1] != [record.id]:
            break
        if not record.counterexample:
            result.not_kept += record.outcome == "broken"
        elif not (path := folder / record.counterexample).is_file():
            result.problems.append(f"sample {record.id}: {path} is missing")
        elif sha256(content := path.read_bytes()).hexdigest() != record.counterexample_sha256:
            result.problems.append(f"sample {record.id}: {path} was altered")
        else:
            yield row, content
    if recorded != ids:
        result.problems.append("it does not have one record for each sample; run the audit again")
