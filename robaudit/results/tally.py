"""One pass over an audit's records, counting all that the gate and the summary need."""

from collections import Counter, defaultdict
from typing import Literal, get_args

from msgspec import Struct

from robaudit.results.binomial import Rate
from robaudit.results.records import Outcome
from robaudit.results.store import StoredAudit

# What a sample adds to robust accuracy. A doubtful one would add to it if it were unbroken.
Standing = Literal["robust", "doubtful", "lost", "apart"]


class _Clean(Struct, gc=False):
    prediction: int | None


class _Final(Struct, gc=False):
    attack: str


class _Line(Struct, gc=False):
    id: str
    label: int
    outcome: Outcome
    clean: _Clean
    final: _Final
    survives_rounding: bool | None = None


class Counts(Struct):
    """Of applicable samples."""

    robust: int
    doubtful: int
    total: int

    @classmethod
    def of(cls, standings: Counter[Standing]) -> Counts:
        return cls(
            standings["robust"], standings["doubtful"], standings.total() - standings["apart"]
        )

    @property
    def at_best(self) -> int:
        return self.robust + self.doubtful


def _standing(line: _Line) -> Standing:
    if line.outcome == "not_applicable":
        return "apart"
    if line.outcome == "unbroken" and line.clean.prediction == line.label:
        return "robust"
    # Outputs that are not finite leave open whether the clean answer is right.
    if line.outcome == "inconclusive" and line.clean.prediction in (line.label, None):
        return "doubtful"
    return "lost"


class Tally:
    def __init__(self, audit: StoredAudit) -> None:
        self.standings: dict[str, Standing] = {}  # by sample id
        self.outcomes: dict[Outcome, int] = dict.fromkeys(get_args(Outcome), 0)
        self.predictions: Counter[int | None] = Counter()  # when clean
        self.correct: Counter[int] = Counter()  # when clean, by label
        self.broke: Counter[str] = Counter()  # by stage
        self.broke_correct: Counter[str] = Counter()  # those that were correct when clean
        self.rounding: Counter[bool | None] = Counter()  # counterexamples, by whether they survive
        by_label: dict[int, Counter[Standing]] = defaultdict(Counter)
        for line in audit.records(_Line) if audit.info else ():
            correct = line.clean.prediction == line.label
            standing = self.standings[line.id] = _standing(line)
            by_label[line.label][standing] += 1
            self.outcomes[line.outcome] += 1
            self.predictions[line.clean.prediction] += 1
            self.correct[line.label] += correct
            if line.outcome == "broken":
                self.broke[line.final.attack] += 1
                self.broke_correct[line.final.attack] += correct
                self.rounding[line.survives_rounding] += 1
        self.labels = {label: by_label[label].total() for label in sorted(by_label)}
        self.classes = {label: Counts.of(by_label[label]) for label in self.labels}
        self.counts = Counts.of(sum(by_label.values(), Counter()))
        self.recorded = self.predictions.total()
        self.expected = audit.info.samples if audit.info else 0

    @property
    def clean(self) -> Rate:
        return Rate.of(self.correct.total(), self.recorded)

    @property
    def robust(self) -> Rate:
        return Rate.of(self.counts.robust, self.counts.total)

    @property
    def gap(self) -> str | None:
        """Why these records cannot support a verdict, whatever they say."""
        if not len(self.standings) == self.recorded == self.expected:
            return (
                f"{self.recorded:,} records cover {len(self.standings):,} of {self.expected:,} "
                "samples; run the same command again to finish the audit"
            )
        if not self.expected:
            return "no sample was audited; run the same command again"
        if not self.counts.total:
            return "no sample was attacked, as each one's target is its own label"
        return None
