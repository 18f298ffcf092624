"""Whether a stored answer may be built on."""

from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from robaudit.audit.auditor import REPLAYED
from robaudit.errors import InputError
from robaudit.results import store
from robaudit.results.plan import Examination, Plan
from robaudit.results.records import Answer, Record
from robaudit.runner.audit_folder import AuditFolder
from robaudit.runner.subject import Subject
from robaudit.threat.predicates.base import Case

_RULED_AGAIN = 1000
TOLERANCE = 1e-3  # of the largest output: other hardware and batch sizes round differently


class Replay:
    """Digests miss what a model reads for itself, such as a library's code or a config file."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.examination: Examination | None = None  # of the first folder that was trusted
        self._answers: list[Answer] = []

    def first_trusted(self, candidates: list[Path]) -> AuditFolder | None:
        for path in candidates:
            with suppress(InputError):  # a damaged folder is set aside like any earlier answer
                folder = AuditFolder(path, self.subject.samples)
                examination = store.read_json(path / store.EXAMINATION, Examination)
                if folder.done and self._agrees(path, examination):
                    self.examination = self.examination or examination
                    return folder
        return None

    @cached_property
    def _traces(self) -> dict[str, str]:
        return self.subject.auditor.traces()

    def _agrees(self, path: Path, examination: Examination) -> bool:
        if any(examination.traces.get(kind, now) != now for kind, now in self._traces.items()):
            return False
        if examination.plan.draws > 1:
            return all(
                map(_alike, examination.seeded, self.subject.auditor.seeded_outputs(), strict=False)
            )
        stored = [r.clean.outputs for r in islice(store.read_records(path, Record), REPLAYED)]
        if len(self._answers) < len(stored):
            self._answers = self.subject.auditor.answers(range(len(stored)), examination.plan)
        alike = all(map(_alike, stored, (answer.outputs for answer in self._answers), strict=False))
        return alike and self._same_verdicts(path, examination.plan)

    def _same_verdicts(self, path: Path, plan: Plan) -> bool:
        """Whether a predicate in the user's code rules on the stored outputs as it did."""
        threat, names = self.subject.auditor.threat, self.subject.samples.class_names
        if not threat.code_digest():
            return True
        records = islice(store.read_records(path, Record), _RULED_AGAIN)
        ruled = [r for r in records if r.outcome in ("clean_failure", "broken", "unbroken")]
        if not ruled:
            return True
        labels = torch.tensor([r.label for r in ruled])
        outputs = torch.tensor([r.final.outputs for r in ruled])
        targets = torch.tensor([r.target for r in ruled]) if threat.targeted else None
        holds = threat.predicate.holds(outputs, Case(labels, targets, names, plan.kind))
        return holds.tolist() == [r.final.success for r in ruled]


def _alike(old: list[float | None], new: list[float | None]) -> bool:
    was, now = (np.array(outputs, dtype=float) for outputs in (old, new))
    now[~np.isfinite(now)] = np.nan  # as it would be stored
    slack = TOLERANCE * np.nanmax(np.abs(was), initial=0)
    return was.shape == now.shape and np.allclose(was, now, rtol=0, atol=slack, equal_nan=True)
