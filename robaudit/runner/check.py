"""All that can be learnt of a spec in seconds, without an attack."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import eq
from pathlib import Path

from robaudit.diagnose.findings import finding
from robaudit.errors import InputError
from robaudit.results.records import Finding
from robaudit.results.summary import near_chance
from robaudit.runner.subject import Loader, RunError, named_checkpoints
from robaudit.spec import Spec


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
    for text in loader.preflight(subject, out=Path(os.devnull)):
        note(text)
    examination = subject.auditor.examine()
    samples, findings = subject.samples, examination.findings
    count = min(len(samples), max(16, min(500, 3 * examination.plan.shard_size)))
    rows = [row * len(samples) // count for row in range(count)]
    labels = samples.labels[rows].tolist()
    predictions = [answer.prediction for answer in subject.auditor.answers(rows, examination.plan)]
    correct = sum(map(eq, labels, predictions, strict=True))
    findings += near_chance(
        Counter(labels), Counter(predictions), correct, len(samples.class_names)
    )
    if None in predictions and (spoiled := finding("non_finite_outputs")) not in findings:
        findings.append(spoiled)
    trusted = examination.trusted and None not in predictions
    return Checkup(name, None, trusted, correct, count, findings)
