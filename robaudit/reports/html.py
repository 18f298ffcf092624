"""report.html: one file that needs no network, within a fixed budget of bytes."""

from dataclasses import dataclass
from typing import Any

import jinja2
import msgspec
import yaml

from robaudit.reports import charts, gallery, phrases
from robaudit.reports.spreadsheet import Row
from robaudit.results.binomial import percent
from robaudit.results.store import GALLERY, StoredAudit, StoredRun
from robaudit.results.summary import AuditSummary, Summary

DETAILED = 10  # audits that get a section of their own
TABLE_BYTES = 2_900_000  # these three are shared among those sections
GALLERY_BYTES = 800_000
DOTS = 1500
_URGENCY = ("inconclusive", "newly broken", "broken", "unbroken", "clean_failure", "not_applicable")


@dataclass
class Detail:
    """What an audit's section shows beyond its summary."""

    audit: AuditSummary
    table: str  # JSON, for report.js
    listed: int
    every: int  # the probe's charts show one sample in so many
    gain: charts.Figure | None
    loss: charts.Figure | None
    cards: list[gallery.Card]
    class_names: list[str]


def render(summary: Summary, run: StoredRun) -> str:
    places = {id(audit): place for place, audit in enumerate(summary.audits)}
    ranked = phrases.ranked(summary)
    shown = _most_telling(ranked)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("robaudit.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"count": "{:,}".format, "radius": phrases.radius, "yaml": _yaml}
    return environment.get_template("report.html").render(
        summary=summary,
        ranked=ranked,
        details={id(a): _detail(a, run.audits[places[id(a)]], len(shown)) for a in shown},
        over_epsilon=charts.over_epsilon(summary) if shown else None,
        over_checkpoints=charts.over_checkpoints(summary) if shown else None,
        places=places,
        id=id,
        say=phrases,
        percent=percent,
    )


def _yaml(value: Any) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True, default_flow_style=None)


def _most_telling(ranked: list[tuple[str, AuditSummary]]) -> list[AuditSummary]:
    """The best checkpoint and the first with each verdict, then on down the ranks."""
    audits = [audit for _, audit in ranked if audit.clean.total]
    firsts = {audit.verdict: id(audit) for audit in reversed(audits)}.values()
    ranks = {id(audit): int(rank) if rank.isdigit() else len(ranked) for rank, audit in ranked}
    chosen = sorted(map(id, audits), key=lambda key: (key not in firsts, ranks[key]))[:DETAILED]
    return [audit for audit in audits if id(audit) in chosen]


def _detail(audit: AuditSummary, stored: StoredAudit, sections: int) -> Detail:
    assert stored.info
    clean = gallery.clean_inputs(stored.path / GALLERY)
    table = _Table(audit, TABLE_BYTES // sections)
    every = -(-audit.clean.total // min(DOTS // sections, 500))
    pictured, gains, losses = [], [], []
    for index, row in enumerate(stored.records(Row)):
        table.add(index, row)
        if row.id in clean:
            pictured.append(row)
        if row.probe and index % every == 0:
            realized = row.probe.realized.linear_gain
            gains.append((row.outcome, row.probe.proposed.linear_gain, realized))
            losses.append((row.outcome, realized, row.probe.loss_change))
    return Detail(
        audit,
        table.json(stored.info.class_names),
        table.listed,
        every,
        charts.scatter("proposed gain", "realized gain", gains),
        charts.scatter("predicted loss change", "real loss change", losses),
        list(gallery.cards(stored.path, stored.info, clean, pictured, GALLERY_BYTES // sections)),
        stored.info.class_names,
    )


def _encode(value: Any) -> bytes:
    """JSON that cannot end the script element that holds it."""
    return msgspec.json.encode(value).replace(b"<", b"\\u003c")


class _Table:
    """Rows of the table of samples. Past its budget, it sheds the least urgent."""

    def __init__(self, audit: AuditSummary, budget: int) -> None:
        self.room, self.norm = budget, audit.norm
        self.newly_broken = set(audit.baseline.newly_broken if audit.baseline else ())
        self.rows: dict[str, list[bytes]] = {kind: [] for kind in _URGENCY}
        self.words: dict[str, int] = {}  # outcomes and stages, which rows give by number
        self.classes: set[int | None] = set()

    def add(self, index: int, row: Row) -> None:
        final, words = row.final, self.words
        kind = "newly broken" if row.id in self.newly_broken else row.outcome
        distance = getattr(final.realized, self.norm, None)
        line = _encode(
            (
                *(index, row.id, row.label, words.setdefault(kind, len(words))),
                *(row.clean.prediction, _permille(row.clean.confidence)),
                *(final.prediction, _permille(final.confidence)),
                words.setdefault(final.attack, len(words)),
                *(_short(distance), _short(final.loss_change), row.target),
                *row.findings,
            )
        )
        self.classes.update((row.label, row.clean.prediction, final.prediction, row.target))
        self.rows[kind].append(line)
        self.room -= len(line) + 1
        while self.room < 0:
            self.room += len(next(filter(None, reversed(self.rows.values()))).pop()) + 1

    @property
    def listed(self) -> int:
        return sum(map(len, self.rows.values()))

    def json(self, class_names: list[str]) -> str:
        names = {label: class_names[label] for label in self.classes if label is not None}
        rows = b",".join(line for lines in self.rows.values() for line in lines)
        return (b"[%b,%b,[%b]]" % (_encode(names), _encode(list(self.words)), rows)).decode()


def _permille(confidence: float | None) -> int | None:
    return None if confidence is None else round(confidence * 1000)


def _short(value: float | None) -> float | None:
    return value and float(f"{value:.3g}")
