"""summary.md, which is also GitHub's step summary."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from robaudit.reports import phrases
from robaudit.results.summary import Summary

STEP_SUMMARY_BYTES = 2**20  # GitHub drops a larger one altogether
_CUT = b"\n\nCut short here; summary.md has the rest.\n"
# An underscore inside a word is no markup. `@`, `://` and `www.` would become links.
_MARKUP = re.compile(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", phrases.printable(text)).translate(_ENTITIES)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _list(lines: Iterable[phrases.Line]) -> str:
    return "\n".join(
        f"- **{_text(line.subject or str(line.verdict))}**: {_text(line.text)}" for line in lines
    )


def render(summary: Summary) -> str:
    return "\n\n".join(filter(None, _blocks(summary))) + "\n"


def _blocks(summary: Summary) -> Iterator[str]:
    yield f"## robaudit: {summary.verdict}"
    yield f"{phrases.MEANINGS[summary.verdict]} {summary.scope}"
    yield _list(phrases.problems(summary))
    if rules := phrases.rules(summary):
        yield _table(
            ("Gate rule", "Verdict", "Evidence"),
            ((line.subject, str(line.verdict), line.text) for line in rules),
        )
    if findings := phrases.findings(summary):
        yield "### Findings"
        yield _list(findings)
    yield "### Results"
    yield _table(
        ("Audit", "Threat", "Clean accuracy", "Robust accuracy", "95% interval", "Verdict"),
        (
            (
                *(audit.name, phrases.threat(audit)),
                *(phrases.counted(audit.clean), phrases.counted(audit.robust)),
                *(phrases.interval(audit.robust), audit.verdict),
            )
            for _, audit in phrases.ranked(summary)
        ),
    )
    for audit in summary.audits:
        if not audit.clean.total:
            continue
        if len(summary.audits) > 1:
            yield f"#### {_text(phrases.title(audit))}"
        broke = ", ".join(f"{stage.name} {stage.broke:,}" for stage in audit.stages) or "none"
        yield _list([*phrases.notes(audit), phrases.Line(None, "Broken by", broke)])


def add_to_step_summary(text: str) -> None:
    """Other commands of the same step may have written there, and share its limit."""
    if not (path := os.environ.get("GITHUB_STEP_SUMMARY")):
        return
    with Path(path).open("ab") as file:
        content, room = b"\n" + text.encode(), STEP_SUMMARY_BYTES - file.tell()
        if len(content) <= room:
            file.write(content)
        elif room > len(_CUT):
            file.write(content[: room - len(_CUT)].rpartition(b"\n")[0] + _CUT)
