"""samples.csv: an audit's records, one flat row each, without the raw outputs."""

import csv
import io
from collections.abc import Iterator
from itertools import batched

from msgspec import Struct
from msgspec.structs import astuple

from robaudit.results.records import Displacement, Outcome
from robaudit.results.store import RECORDS, StoredAudit, write_atomically


class _Answer(Struct, gc=False):
    prediction: int | None
    confidence: float | None


class _Probe(Struct, gc=False):
    proposed: Displacement
    realized: Displacement
    loss_change: float | None
    success: bool


class _Final(_Answer, gc=False):
    attack: str
    realized: Displacement
    loss_change: float | None


class Row(Struct, gc=False):
    """The part of a record that tables and charts show. The rest is not even decoded."""

    id: str
    label: int
    target: int | None
    outcome: Outcome
    clean: _Answer
    probe: _Probe | None
    final: _Final
    counterexample: str | None = None
    smallest_epsilon: float | None = None
    survives_rounding: bool | None = None
    findings: list[str] = []


COLUMNS = (
    *("id", "label", "label_name", "target", "outcome", "clean_prediction", "clean_confidence"),
    *("attack", "prediction", "prediction_name", "confidence"),
    *Displacement.__struct_fields__,
    "loss_change",
    *("probe_proposed_gain", "probe_realized_gain", "probe_loss_change", "probe_success"),
    *("smallest_epsilon", "survives_rounding", "counterexample", "findings"),
)


def write(audit: StoredAudit) -> None:
    """Only for a finished audit, and only if its records are newer than the file."""
    path, records = audit.path / "samples.csv", audit.path / RECORDS
    if not audit.info or not records.exists():
        return
    written = path.exists() and path.stat().st_size and path.stat().st_mtime_ns
    if written <= records.stat().st_mtime_ns:
        write_atomically(path, _chunks(_rows(audit, audit.info.class_names)))


def _inert(text: str) -> str:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _rows(audit: StoredAudit, class_names: list[str]) -> Iterator[tuple[object, ...]]:
    names: dict[int | None, str] = dict(enumerate(map(_inert, class_names)))
    yield COLUMNS
    for row in audit.records(Row):
        probe, final = row.probe, row.final
        first_step = (
            (
                probe.proposed.linear_gain,
                probe.realized.linear_gain,
                probe.loss_change,
                probe.success,
            )
            if probe
            else (None,) * 4
        )
        yield (
            *(_inert(row.id), row.label, names[row.label], row.target, row.outcome),
            *astuple(row.clean),
            *(final.attack, final.prediction, names.get(final.prediction), final.confidence),
            *astuple(final.realized),
            final.loss_change,
            *first_step,
            *(row.smallest_epsilon, row.survives_rounding, row.counterexample),
            " ".join(row.findings),
        )


def _chunks(rows: Iterator[tuple[object, ...]]) -> Iterator[bytes]:
    for chunk in batched(rows, 1000, strict=False):
        text = io.StringIO()
        csv.writer(text).writerows(chunk)
        yield text.getvalue().encode()
