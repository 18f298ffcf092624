"""What the terminal, Markdown, JUnit and HTML reports all say, worded once."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

from robaudit.results.binomial import Rate, fraction, percent
from robaudit.results.gate import Verdict
from robaudit.results.records import Cost
from robaudit.results.summary import AuditSummary, ClassSummary, Summary

MEANINGS: dict[Verdict, str] = {
    "pass": "Every gate rule holds.",
    "fail": "A gate rule is missed.",
    "inconclusive": "The evidence is incomplete or cannot be trusted.",
    "error": "An audit could not be run or judged.",
    "ungated": "The spec has no gate, so this is a measurement only.",
}


class Line(NamedTuple):
    verdict: Verdict | None
    subject: str
    text: str


def printable(text: str) -> str:
    """Control characters, which steer terminals and are illegal in XML, are spelt out."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() else char.encode("unicode_escape").decode() for char in text
    )


def radius(epsilon: float) -> str:
    """In 8-bit levels, where that is how it must have been written."""
    levels = epsilon * 255
    if epsilon < 1 and round(epsilon, 4) != epsilon and abs(levels - round(levels, 2)) < 1e-9:
        return f"{levels:g}/255" if round(levels, 2) else f"{epsilon:g}"
    return f"{epsilon:g}"


def threat(audit: AuditSummary) -> str:
    """Empty where the spec itself could not be read."""
    return audit.norm and f"{audit.norm.title()} {radius(audit.epsilon)}"


def title(audit: AuditSummary) -> str:
    return f"{audit.name}, {threat(audit)}" if audit.norm else audit.name


def counted(rate: Rate) -> str:
    return fraction(rate.count, rate.total)


def share(rate: Rate) -> str:
    return percent(rate.count, rate.total)


def interval(rate: Rate) -> str:
    return "{:.1%} to {:.1%}".format(*rate.interval) if rate.total else "n/a"


def some(names: Sequence[str], limit: int) -> str:
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def setting(value: Any) -> str:
    """A piece of the spec or the plan, on one line."""
    if isinstance(value, dict):
        return ", ".join(f"{key}: {setting(inner)}" for key, inner in value.items())
    if isinstance(value, list):
        return f"[{', '.join(map(setting, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def weakest_first(audit: AuditSummary) -> list[ClassSummary]:
    classes = [one for one in audit.classes if one.applicable]
    return sorted(classes, key=lambda one: one.robust / one.applicable)


def outcomes(audit: AuditSummary) -> str:
    counts = [*audit.outcomes.items(), ("missing", audit.missing)]
    return ", ".join(
        f"{count:,} {name.replace('_', ' ')}"
        for name, count in counts
        if count or name not in ("not_applicable", "missing")
    )


def is_curve(summary: Summary) -> bool:
    return 1 < len(summary.audits) == len({audit.epsilon for audit in summary.audits})


def searched_with(summary: Summary, audit: AuditSummary) -> list[AuditSummary]:
    """The audits of its checkpoint. They are one search, and each records the whole time."""
    return [other for other in summary.audits if other.name == audit.name]


def cost(audits: Sequence[AuditSummary]) -> str:
    """Of one search."""
    passes = sum((Cost(audit.passes) for audit in audits), Cost()).passes
    seconds = max(audit.seconds for audit in audits)
    text = f"{passes.forward:,} forward and {passes.backward:,} backward passes in {seconds:.1f} s"
    return text + (f", for all {len(audits)} epsilons together" if audits[1:] else "")


def subject(summary: Summary) -> str:
    audits = summary.audits
    if len(audits) == 1:
        return title(audits[0])
    if is_curve(summary):
        return f"{audits[0].name} at {len(audits)} epsilons"
    return f"{len({audit.name for audit in audits})} checkpoints"


def ranked(summary: Summary) -> list[tuple[str, AuditSummary]]:
    """By epsilon, and at each the most robust first. Equals share a rank; a partial has none."""
    rows = []
    for epsilon in sorted({audit.epsilon for audit in summary.audits}):
        audits = [audit for audit in summary.audits if audit.epsilon == epsilon]
        whole = [audit for audit in audits if audit.whole]
        whole.sort(key=lambda audit: (audit.robust_accuracy, audit.clean_accuracy), reverse=True)
        ranks: dict[float | None, int] = {}
        for place, audit in enumerate(whole, 1):
            rows.append((str(ranks.setdefault(audit.robust_accuracy, place)), audit))
        rows += [("-", audit) for audit in audits if not audit.whole]
    return rows


def _about(summary: Summary, audits: Sequence[AuditSummary], text: str) -> str:
    """`text` is the first audit's. In a run of many, say whose, and who else it concerns."""
    if len(summary.audits) == 1:
        return text
    several = len({audit.epsilon for audit in summary.audits}) > 1
    names = [(threat if is_curve(summary) else title)(a) if several else a.name for a in audits]
    others = "all the others" if len(audits) == len(summary.audits) else some(names[1:], 3)
    return f"{names[0]}: {text}" + (f" (likewise {others})" if names[1:] else "")


def rules(summary: Summary) -> list[Line]:
    """A line for each rule and each verdict that it gave, the gravest first."""
    groups = defaultdict(list)
    for audit in summary.audits:
        for ruling in audit.rules:
            groups[ruling.verdict, ruling.rule].append((audit, ruling.message))
    lines = [
        Line(verdict, rule, _about(summary, [audit for audit, _ in group], group[0][1]))
        for (verdict, rule), group in groups.items()
    ]
    return sorted(lines, key=lambda line: get_args(Verdict).index(line.verdict))


def trouble(audit: AuditSummary) -> Verdict:
    """The verdict that the audit's message stands for; a missed rule may outweigh it."""
    return "error" if audit.verdict == "error" else "inconclusive"


def problems(summary: Summary) -> list[Line]:
    """Each error, and one line for all audits that are inconclusive for the same reason."""
    groups = defaultdict(list)
    for audit in summary.audits:
        if audit.message:
            kind = audit.message if audit.verdict == "error" else audit.whole
            groups[trouble(audit), kind].append(audit)
    return [
        Line(verdict, "", _about(summary, audits, str(audits[0].message)))
        for (verdict, _), audits in groups.items()
    ]


def findings(summary: Summary) -> list[Line]:
    groups = defaultdict(list)
    for audit in summary.audits:
        for finding in audit.findings:
            groups[finding.code].append((audit, finding.message))
    return [
        Line(None, code, _about(summary, [audit for audit, _ in group], group[0][1]))
        for code, group in groups.items()
    ]


def notes(audit: AuditSummary) -> list[Line]:
    """Further facts about one audit."""
    facts = {"Outcomes": outcomes(audit)}
    if wrong := audit.outcomes["unbroken"] - audit.robust.count:
        facts["Not robust"] = f"{wrong:,} of the unbroken, being wrong when clean"
    if audit.survive_rounding:
        facts["Rounding"] = (
            f"{counted(audit.survive_rounding)} of the counterexamples, rounded to 8 bits, "
            "still succeed within epsilon"
        )
    if change := audit.baseline:
        ids = f": {some(change.newly_broken, 10)}" if change.newly_broken else ""
        facts["Baseline"] = (
            f"against {change.name}, {len(change.newly_robust):,} newly robust and "
            f"{len(change.newly_broken):,} newly broken{ids}"
        )
    return [Line(None, subject, text) for subject, text in facts.items()]
