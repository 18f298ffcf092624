"""summary.json: a run's figures and its one verdict, from the stored records and the gate."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, get_args

from msgspec import Struct, convert, field

from robaudit.errors import InputError
from robaudit.results.binomial import Rate, fraction
from robaudit.results.compare import Baseline, Change
from robaudit.results.gate import Gate, Ruling, Verdict, rulings
from robaudit.results.records import AuditInfo, Cost, Finding, Outcome, Passes
from robaudit.results.store import StoredAudit, StoredRun
from robaudit.results.tally import Tally

SCOPE = (
    '"Unbroken" covers only the feasible candidates that were tested: it is evidence, not proof.'
)
EXIT_CODES: dict[Verdict, int] = {"pass": 0, "ungated": 0, "fail": 1, "error": 2, "inconclusive": 3}
_NOT_ATTACKS = ("setup", "checks", "clean", "closest", "rounding")  # costs, but no stages
_NEAR_CHANCE = 0.2  # of the way from guessing to a perfect score


class Stage(Struct):
    name: str
    broke: int
    left: int  # samples that are correct when clean, and not broken so far
    passes: Passes
    seconds: float


class ClassSummary(Struct):
    label: int
    name: str
    samples: int
    correct: int
    applicable: int
    robust: int


class AuditSummary(Struct, kw_only=True):
    """The fields that have defaults keep them where the audit never started."""

    name: str
    folder: str
    verdict: Verdict
    message: str | None = None  # what, other than a rule, keeps it from passing
    norm: str
    epsilon: float
    input_shape: list[int] | None = None
    samples: int
    missing: int
    outcomes: dict[Outcome, int]
    clean_accuracy: float | None
    robust_accuracy: float | None
    clean: Rate
    robust: Rate
    objective: str | None = None
    rules: list[Ruling] = []
    baseline: Change | None = None
    findings: list[Finding] = []
    attacked: int = 0  # the samples that `Stage.left` starts from
    stages: list[Stage] = []
    classes: list[ClassSummary] = []
    survive_rounding: Rate | None = None
    passes: Passes = field(default_factory=Passes)
    seconds: float = 0.0
    costs: dict[str, Cost] = {}
    same_as: str | None
    checkpoint: str | None = None
    digests: dict[str, str] = {}
    device: str | None = None
    versions: dict[str, str] = {}
    plan: dict[str, Any] = {}
    spec: dict[str, Any] = {}

    @property
    def whole(self) -> bool:
        return bool(self.robust.total) and not self.missing


class Summary(Struct, kw_only=True):
    schema: int = 1
    verdict: Verdict
    exit_code: int
    scope: str = SCOPE
    command: str
    gate: dict[str, Any] | None
    audits: list[AuditSummary]


def summarize(run: StoredRun, gate: Gate | None) -> Summary:
    baseline = Baseline(gate.baseline, run.path) if gate and gate.baseline else None
    # A checkpoint's epsilons share their stages, though only one of them may bear the cost.
    stages: dict[str, list[str]] = defaultdict(list)
    for audit in run.audits:
        stages[audit.name] += audit.info.costs if audit.info else ()
    audits = [_audit(audit, stages[audit.name], gate, baseline) for audit in run.audits]
    verdict = _gravest(audit.verdict for audit in audits)
    return Summary(
        verdict=verdict,
        exit_code=EXIT_CODES[verdict],
        command=run.command,
        gate=gate.model_dump(mode="json") if gate else None,
        audits=audits,
    )


def _gravest(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=get_args(Verdict).index, default="inconclusive")


def _audit(
    stored: StoredAudit, stages: list[str], gate: Gate | None, baseline: Baseline | None
) -> AuditSummary:
    tally, info = Tally(stored), stored.info
    audit = AuditSummary(
        name=stored.name,
        folder=str(stored.folder),
        verdict="error" if stored.error else "inconclusive",
        message=stored.error or tally.gap,
        norm=stored.norm,
        epsilon=stored.epsilon,
        samples=tally.expected,
        missing=max(tally.expected - len(tally.standings), 0),
        outcomes=tally.outcomes,
        clean_accuracy=tally.clean.share,
        robust_accuracy=tally.robust.share,
        clean=tally.clean,
        robust=tally.robust,
        same_as=stored.same_as,
    )
    if info is None:
        return audit
    _describe(audit, info, tally, stages)
    if audit.message:
        return audit
    try:
        if stored.baseline:
            audit.baseline = convert(stored.baseline, Change)
        elif baseline:
            name, old = baseline.match(stored.name, stored.epsilon, info.digests, info.spec)
            audit.baseline = Change.between(name, old, tally)
    except InputError as error:
        audit.verdict, audit.message = "error", str(error)
        return audit
    audit.rules = list(rulings(gate, tally, info.class_names, audit.baseline)) if gate else []
    verdicts: list[Verdict] = ["ungated", *(ruling.verdict for ruling in audit.rules)]
    excused = any(ruling.rule != "min_clean_accuracy" for ruling in audit.rules)
    if (unsure := tally.outcomes["inconclusive"]) and not excused:
        verdicts.append("inconclusive")
        audit.message = (
            f"the search cannot be trusted for {unsure:,} of {tally.counts.total:,} samples, and "
            "no gate rule on robust accuracy allows for them; see the findings"
        )
    audit.verdict = _gravest(verdicts)
    return audit


def _describe(audit: AuditSummary, info: AuditInfo, tally: Tally, stages: list[str]) -> None:
    recorded = ("input_shape", "objective", "seconds", "costs", "checkpoint", "digests")
    for key in (*recorded, "device", "versions", "plan", "spec"):
        setattr(audit, key, getattr(info, key))
    audit.passes = sum(info.costs.values(), Cost()).passes
    guesses = Counter(tally.labels), tally.predictions, tally.correct.total(), len(info.class_names)
    audit.findings = info.findings + near_chance(*guesses)
    audit.classes = [
        ClassSummary(
            label,
            info.class_names[label],
            tally.labels[label],
            tally.correct[label],
            counts.total,
            counts.robust,
        )
        for label, counts in tally.classes.items()
    ]
    if rounded := tally.rounding[True] + tally.rounding[False]:
        audit.survive_rounding = Rate.of(tally.rounding[True], rounded)
    left = audit.attacked = tally.counts.at_best + tally.broke_correct.total()
    for name in dict.fromkeys([*stages, *tally.broke]):
        if name not in _NOT_ATTACKS or tally.broke[name]:
            left -= tally.broke_correct[name]
            cost = info.costs.get(name, Cost())
            audit.stages.append(Stage(name, tally.broke[name], left, cost.passes, cost.seconds))


def near_chance(labels: Counter, predictions: Counter, correct: int, classes: int) -> list[Finding]:
    """A finding if so few are `correct` that the model is probably wired up wrongly."""
    total, chance = labels.total(), 1 / classes
    if predictions[None] == total:
        return []
    if len(labels) > 1:  # on lopsided data, always naming the commonest class scores well
        agreement = sum(size * predictions[label] for label, size in labels.items())
        chance = max(chance, agreement / total**2)
    if correct / total > chance + _NEAR_CHANCE * (1 - chance):
        return []
    message = (
        f"Clean accuracy is {fraction(correct, total)}, where guessing gives "
        f"{chance:.1%}. Likely causes: normalization missing or applied twice (preprocessing, "
        "data.normalized), the class order (data.classes), the channel order (RGB or BGR), or "
        "the wrong weights (model.weights)."
    )
    return [Finding("near_chance", message)]
