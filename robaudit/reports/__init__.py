"""Every report, from the stored records and one verdict."""

from robaudit.results.gate import Gate
from robaudit.results.store import StoredRun, write_atomically, write_json
from robaudit.results.summary import Summary, summarize

# Each with what shows, near its start, that robaudit wrote it.
FILES = {
    "summary.json": b'"verdict": "',
    "summary.md": b"## robaudit: ",
    "junit.xml": b'<testsuites name="robaudit"',
    "report.html": b"<title>robaudit: ",
}


def write(run: StoredRun, gate: Gate | None) -> Summary:
    from robaudit.reports import html, junit, markdown, spreadsheet

    for name in FILES:  # whatever goes wrong below, no earlier verdict is left standing
        (run.path / name).unlink(missing_ok=True)
    summary = summarize(run, gate)
    for audit in run.audits:
        spreadsheet.write(audit)
    text = markdown.render(summary)
    write_atomically(run.path / "report.html", html.render(summary, run).encode())
    write_atomically(run.path / "junit.xml", junit.render(summary))
    write_atomically(run.path / "summary.md", text.encode())
    write_json(run.path / "summary.json", summary)
    markdown.add_to_step_summary(text)
    return summary
