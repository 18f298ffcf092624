"""What a command ends with. Everything is `Text`, so that no name is read as Rich markup."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from robaudit.reports import FILES, phrases
from robaudit.results.binomial import Rate
from robaudit.results.compare import Comparison, Pair
from robaudit.results.store import StoredRun
from robaudit.results.summary import SCOPE, AuditSummary, Summary

_COLOURS = {
    "pass": "green",
    "fail": "red",
    "error": "red",
    "inconclusive": "yellow",
    "ungated": "cyan",
}


def _text(text: str, style: str = "") -> Text:
    return Text("\n".join(map(phrases.printable, text.split("\n"))), style)


def _verdict(verdict: str) -> Text:
    return Text(verdict, _COLOURS[verdict])


def _table(header: Sequence[str], align: str, rows: Iterable[Sequence[RenderableType]]) -> Table:
    """`align` has a letter a column: l or r for one that keeps its width, w for one that wraps."""
    columns = [
        Column(name, justify="right" if how == "r" else "left", no_wrap=how != "w", overflow="fold")
        for name, how in zip(header or [""] * len(align), align, strict=True)
    ]
    table = Table(*columns, box=None, pad_edge=False, show_header=bool(header), header_style="dim")
    for row in rows:
        table.add_row(*(_text(cell) if isinstance(cell, str) else cell for cell in row))
    return table


def _facts(facts: Iterable[tuple[str, str]]) -> Table:
    return _table((), "lw", [(_text(name, "dim"), text) for name, text in facts])


def _spaced(blocks: Iterable[RenderableType]) -> Group:
    return Group(*(part for block in blocks for part in ("", block)))


def closing(summary: Summary, run: StoredRun) -> RenderableType:
    return _spaced(_closing(summary, run))


def _closing(summary: Summary, run: StoredRun) -> Iterator[RenderableType]:
    audits = summary.audits
    if len(audits) == 1:
        yield from _one(audits[0])
    elif audits:
        yield from _many(summary)
    for line in phrases.findings(summary):
        yield Group(_text(f"Finding: {line.subject}", "yellow"), _text(line.text))
    if rules := phrases.rules(summary):
        rows = [(_verdict(str(line.verdict)), line.subject, line.text) for line in rules]
        yield _table(("Gate", "Rule", "Evidence"), "llw", rows)
    for line in phrases.problems(summary):
        yield Text.assemble(_verdict(str(line.verdict)), ": ", _text(line.text))
    files = [("Reports", f"{run.path}\n{'  '.join(FILES)}")]
    if any(audit.clean.total for audit in audits):
        folder = run.path / (audits[0].folder if len(audits) == 1 else "*")
        files.append(("Samples", f"{folder}\nsamples.csv  samples.jsonl  counterexamples/"))
    yield _facts(files)
    badge = (summary.verdict.upper(), f"bold {_COLOURS[summary.verdict]}")
    yield Group(
        Text.assemble(badge, "  ", phrases.MEANINGS[summary.verdict]),
        _text(SCOPE.replace(": ", ":\n"), "dim"),
    )


def _one(audit: AuditSummary) -> Iterator[RenderableType]:
    yield _text(phrases.title(audit), "bold")
    if not audit.clean.total:
        return
    yield _table(
        ("", "", "Samples", "95% interval"),
        "lrrl",
        (
            (
                name,
                _text(phrases.share(rate), "bold"),
                f"{rate.count:,} of {rate.total:,}",
                phrases.interval(rate),
            )
            for name, rate in (("Clean accuracy", audit.clean), ("Robust accuracy", audit.robust))
        ),
    )
    if audit.stages:
        yield _table(
            ("Stage", "Broke", "Left", "Passes", "Seconds"),
            "lrrrr",
            (
                (
                    *(stage.name, f"{stage.broke:,}", f"{stage.left:,}"),
                    *(f"{stage.passes.forward + stage.passes.backward:,}", f"{stage.seconds:.1f}"),
                )
                for stage in audit.stages
            ),
        )
    notes = [(note.subject, note.text) for note in phrases.notes(audit)]
    yield _facts([*notes, ("Cost", phrases.cost([audit]))])


def _many(summary: Summary) -> Iterator[RenderableType]:
    def robust(audit: AuditSummary) -> tuple[RenderableType, ...]:
        rate = audit.robust  # written tightly, to leave room for long names
        return (
            _text(phrases.share(rate), "bold"),
            f"{rate.count:,}/{rate.total:,}",
            phrases.interval(rate).replace("% to ", "-"),
            _verdict(audit.verdict),
        )

    header = ("Robust", "Samples", "95% interval", "Verdict")
    first, ranked = summary.audits[0], phrases.ranked(summary)
    if phrases.is_curve(summary):
        yield _text(f"{first.name}, clean accuracy {phrases.counted(first.clean)}", "bold")
        rows = [(phrases.radius(a.epsilon), _bar(a.robust), *robust(a)) for _, a in ranked]
        yield _table((f"{first.norm.title()} epsilon", "", *header), "rwrrrl", rows)
    else:
        for threat in dict.fromkeys(phrases.threat(audit) for _, audit in ranked):
            here = [(rank, audit) for rank, audit in ranked if phrases.threat(audit) == threat]
            samples = max(audit.samples for _, audit in here)
            yield _text(f"{len(here)} checkpoints, {threat}, {samples:,} samples", "bold")
            rows = [(rank, a.name, phrases.share(a.clean), *robust(a)) for rank, a in here]
            yield _table(("#", "Checkpoint", "Clean", *header), "rwrrrrl", rows)
    broke: Counter[str] = Counter()
    widest = max(summary.audits, key=lambda audit: audit.epsilon)
    for audit in summary.audits:
        if audit.epsilon == widest.epsilon:  # it counts the breaks at smaller ones too
            broke.update({stage.name: stage.broke for stage in audit.stages})
    if broke:
        stages = ", ".join(f"{name} {count:,}" for name, count in broke.items())
        facts = [(f"Broken at {phrases.radius(widest.epsilon)}", stages)]
        if phrases.is_curve(summary):
            facts.append(("Cost", phrases.cost(summary.audits)))
        yield _facts(facts)


def _bar(rate: Rate) -> ProgressBar:
    return ProgressBar(1, rate.share or 0, 16, complete_style="cyan", finished_style="cyan")


def comparison(runs: Comparison) -> RenderableType:
    blocks: list[RenderableType] = [_table((), "lw", [("Old", runs.old), ("New", runs.new)])]
    for pair in runs.pairs:
        blocks += _pair(pair)
    if runs.unpaired:
        blocks.append(_text(f"Nothing to compare with: {', '.join(runs.unpaired)}", "yellow"))
    return _spaced([*blocks, _text(SCOPE.replace(": ", ":\n"), "dim")])


def _pair(pair: Pair) -> Iterator[RenderableType]:
    old, new, change = pair.old, pair.new, pair.change
    names = new.name if old.name == new.name else f"{old.name} -> {new.name}"
    yield _text(f"{names}, {new.norm.title()} {phrases.radius(new.epsilon)}", "bold")
    if pair.differences:
        yield _text(f"Not the same question: {'; '.join(pair.differences)}.", "yellow")
    rows: list[tuple[RenderableType, ...]] = []
    for name, was, now in ("Clean", old.clean, new.clean), ("Robust", old.robust, new.robust):
        points = 100 * ((now.share or 0) - (was.share or 0))
        moved = _text(f"{points:+.2f} points", "red" if points < 0 else "green" if points else "")
        rows.append((f"{name} accuracy", phrases.counted(was), phrases.counted(now), moved))
    for outcome, count in new.outcomes.items():
        if (before := old.outcomes[outcome]) or count:
            name = outcome.replace("_", " ").capitalize()
            rows.append((name, f"{before:,}", f"{count:,}", f"{count - before:+,}"))
    yield _table(("", "Old", "New", "Change"), "wrrr", rows)
    lists = {"Newly broken": change.newly_broken, "Newly robust": change.newly_robust}
    if change.newly_inconclusive:
        lists["Newly inconclusive"] = change.newly_inconclusive
    yield _table(
        ("", "Count", "Sample ids"),
        "lrw",
        [(name, f"{len(ids):,}", phrases.some(ids, 20)) for name, ids in lists.items()],
    )
    if change.newly_broken or change.newly_robust:
        yield _text(f"Chance of so uneven a split between equal models: p = {pair.p_value:.2g}")
