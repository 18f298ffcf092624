"""junit.xml: a suite for each audit, and in it a case for each rule."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from robaudit.reports import phrases
from robaudit.reports.phrases import Line, printable
from robaudit.results.summary import AuditSummary, Summary

# A missed rule is a failure. Not being able to tell is an error: CI must not show it green.
_ELEMENTS = {"fail": "failure", "inconclusive": "error", "error": "error"}


def render(summary: Summary) -> bytes:
    root = Element("testsuites", name="robaudit")
    for audit in summary.audits:
        name = printable(phrases.title(audit))
        seconds = audit.seconds / len(phrases.searched_with(summary, audit))  # CI adds them up
        suite = SubElement(root, "testsuite", name=name, time=f"{seconds:.3f}")
        for verdict, subject, text in _cases(audit):
            case = SubElement(suite, "testcase", classname="robaudit", name=f"{name}: {subject}")
            text = printable(text)
            if verdict in _ELEMENTS:
                SubElement(case, _ELEMENTS[verdict], type=verdict, message=text).text = text
            said = [text, *(f"{f.code}: {f.message}" for f in audit.findings), summary.scope]
            SubElement(case, "system-out").text = "\n".join(map(printable, said))
    for element in [root, *root]:
        for total, tag in {"tests": "testcase", "failures": "failure", "errors": "error"}.items():
            element.set(total, str(len(list(element.iter(tag)))))
    indent(root)
    return tostring(root, encoding="utf-8", xml_declaration=True)


def _cases(audit: AuditSummary) -> list[Line]:
    """The audit has a case of its own where its rules do not tell the whole story."""
    cases = [Line(ruling.verdict, ruling.rule, ruling.message) for ruling in audit.rules]
    if audit.message:
        return [*cases, Line(phrases.trouble(audit), "audit", audit.message)]
    return cases or [Line("ungated", "audit", f"robust accuracy {phrases.counted(audit.robust)}")]
