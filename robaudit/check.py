"""All that can be learnt of a spec in seconds, without an attack."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from robaudit.errors import InputError
from robaudit.records import Finding
from robaudit.spec import Spec
from robaudit.subject import Loader, RunError, named_checkpoints


@dataclass(frozen=True)
class Checkup:
    """Of one checkpoint."""

    name: str
    error: str | None = None
    trusted: bool = False
    correct: int = 0
    looked_at: int = 0
    findings: list[Finding] = field(default_factory=list)


def check(spec: Spec, note: Callable[[str], None]) -> Iterator[Checkup]:
    loader = Loader(spec)
    for name, checkpoint in named_checkpoints(spec).items():
        try:
            yield _checkup(name, checkpoint, loader, note)
        except RunError:
            raise
        except InputError as error:
            yield Checkup(name, str(error))


def _checkup(name: str, path: Path | None, loader: Loader, note: Callable[[str], None]) -> Checkup:
    subject = loader.load(path)
    for text in loader.preflight(subject.samples, out=Path(os.devnull)):
        note(text)
    examination = subject.auditor.examine()
    correct, looked_at, findings = subject.auditor.survey(examination.plan)
    distinct = {finding.code: finding for finding in [*examination.findings, *findings]}
    return Checkup(name, None, examination.trusted, correct, looked_at, [*distinct.values()])
