import csv
import os
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from rich.console import Console
from synthetic_runs import audit, make_run, record

from robaudit import reports
from robaudit.errors import InputError
from robaudit.reports import markdown, phrases, terminal
from robaudit.results.compare import compare
from robaudit.results.gate import Gate
from robaudit.results.records import Finding

ODD = "<b>[red]é|*a* _b_ `c` &amp; \x1b[2J[x](y)"
SPELT = ODD.replace("\x1b", "\\x1b")


@pytest.fixture(autouse=True)
def no_step_summary(monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


def printed(renderable):
    console = Console(width=80, force_terminal=False)
    with console.capture() as capture:
        console.print(renderable)
    return [" ".join(line.split()) for line in capture.get().splitlines()]


def closing(folder, *audits, gate=None):
    run = make_run(folder, *audits)
    return printed(terminal.closing(reports.write(run, gate), run))


@pytest.mark.parametrize(
    ("epsilon", "text"),
    [(8 / 255, "8/255"), (0.5 / 255, "0.5/255"), (0.2, "0.2"), (0.031, "0.031"), (1e-14, "1e-14")],
)
def test_epsilon_reads_as_it_was_written(epsilon, text):
    assert phrases.radius(epsilon) == text


def test_closing_table(tmp_path):
    lines = closing(tmp_path, audit("uuuuubbpcc"), gate=Gate(min_robust_accuracy=0.6))
    assert {
        "net, Linf 0.25",
        "Clean accuracy 80.0% 8 of 10 44.4% to 97.5%",
        "Robust accuracy 50.0% 5 of 10 18.7% to 81.3%",
        "probe 1 7 30 0.2",
        "pgd 2 5 500 1.2",
        "Outcomes 2 clean failure, 3 broken, 5 unbroken, 0 inconclusive",
        "fail min_robust_accuracy 50.0% (5 of 10); needs 60%",
        "FAIL A gate rule is missed.",
    } <= set(lines)


def test_unbroken_samples_that_are_not_robust_are_explained(tmp_path):
    lines = closing(tmp_path, audit("uuuUn"))
    assert "Robust accuracy 75.0% 3 of 4 19.4% to 99.4%" in lines
    assert "Not robust 1 of the unbroken, being wrong when clean" in lines


def test_checkpoints_are_ranked(tmp_path):
    audits = [audit("ubbc", "a"), audit("", "b", error="cut off"), audit("uuub", "c")]
    lines = closing(tmp_path, *audits, audit("ubbb", "d"), audit("u", "e", samples=4))
    start = lines.index("# Checkpoint Clean Robust Samples 95% interval Verdict")
    assert lines[start + 1 : start + 6] == [
        "1 c 100.0% 75.0% 3/4 19.4-99.4% ungated",
        "2 d 100.0% 25.0% 1/4 0.6-80.6% ungated",
        "2 a 75.0% 25.0% 1/4 0.6-80.6% ungated",
        "- b n/a n/a 0/0 n/a error",
        "- e 100.0% 100.0% 1/1 2.5-100.0% inconclusive",
    ]
    assert "error: b: cut off" in lines


def test_epsilons_make_a_curve(tmp_path):
    lines = closing(tmp_path, audit("ub", epsilon=2 / 255), audit("bb", epsilon=4 / 255))
    assert "2/255 ━━━━━━━━ 50.0% 1/2 1.3-98.7% ungated" in lines
    assert "4/255 0.0% 0/2 0.0-84.2% ungated" in lines


def test_comparison_table(tmp_path):
    old, new = make_run(tmp_path / "a", audit("uuub")), make_run(tmp_path / "b", audit("bbuu"))
    lines = printed(terminal.comparison(compare(old, new)))
    assert "Robust accuracy 75.0% (3 of 4) 50.0% (2 of 4) -25.00 points" in lines
    assert {"Newly broken 2 0, 1", "Newly robust 1 3"} <= set(lines)


def test_junit_has_a_case_for_each_audit_and_rule(tmp_path):
    audits = [audit("uu"), audit("ub", epsilon=0.5), audit("ui", "b"), audit("", "c", error="gone")]
    reports.write(make_run(tmp_path, *audits), Gate(min_robust_accuracy=1, min_clean_accuracy=1))
    root = ElementTree.parse(tmp_path / "junit.xml").getroot()
    assert [root.get(key) for key in ("tests", "failures", "errors")] == ["7", "1", "2"]
    assert len({case.get("name") for case in root.iter("testcase")}) == 7
    marked = [(c.get("name"), c[0].tag, c[0].get("type")) for c in root.iter("testcase") if c[1:]]
    assert marked == [
        ("net, Linf 0.5: min_robust_accuracy", "failure", "fail"),
        ("b, Linf 0.25: min_robust_accuracy", "error", "inconclusive"),
        ("c, Linf 0.25: audit", "error", "error"),
    ]


@pytest.mark.parametrize("gate", [None, Gate(min_clean_accuracy=0)])
def test_junit_is_not_green_with_unexcused_samples(tmp_path, gate):
    reports.write(make_run(tmp_path, audit("ui")), gate)
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("errors") == "1"


@pytest.mark.parametrize(
    "audits", [[audit("ub")], [audit("nn")], [audit("??")], [audit("", error="cut off")]]
)
def test_every_report_is_written_and_states_its_scope(tmp_path, audits):
    texts = [" ".join(closing(tmp_path, *audits))]
    texts += [(tmp_path / name).read_text() for name in reports.FILES]
    assert all("only the feasible candidates that were tested" in text for text in texts)


def test_no_old_report_outlives_a_failure(tmp_path):
    run = make_run(tmp_path, audit("uu"))
    reports.write(run, None)
    (run.audits[0].path / "samples.jsonl").write_text("{")
    with pytest.raises(InputError, match="damaged"):
        reports.write(run, None)
    assert not any((tmp_path / name).exists() for name in reports.FILES)


def test_names_stay_text(tmp_path):
    lines = closing(tmp_path, audit("ub", ODD, findings=[Finding("odd", ODD)]))
    assert {SPELT, f"{SPELT}, Linf 0.25"} <= set(lines)
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert suite.get("name") == f"{SPELT}, Linf 0.25"
    page = MarkdownIt().enable("table").render((tmp_path / "summary.md").read_text())
    cell = ElementTree.fromstring(f"<p>{page}</p>").find(".//td")
    assert (cell.text, len(cell)) == (SPELT, 0)


def test_step_summary_is_added_to_within_its_limit(tmp_path, monkeypatch):
    step = tmp_path / "step.md"
    step.write_text("earlier")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(step))
    reports.write(make_run(tmp_path / "run", audit("ub")), None)
    assert step.read_text() == "earlier\n" + (tmp_path / "run/summary.md").read_text()
    for _ in range(2):
        markdown.add_to_step_summary("ééé\n" * 200_000)
        assert 2**20 - 100 < step.stat().st_size <= 2**20
        assert step.read_text().endswith("summary.md has the rest.\n")


def test_csv(tmp_path):
    records = [record("=1+1", "b", counterexample="counterexamples/a.npy"), record('a,"é"\n', "c")]
    run = make_run(tmp_path, audit(records, class_names=["@x", " -y"]))
    reports.write(run, None)
    with (tmp_path / "audit0/samples.csv").open(newline="", encoding="utf-8") as file:
        first, second = csv.DictReader(file)
    assert ",".join(first.values()) == (
        "'=1+1,0,'@x,,broken,0,0.5,pgd,1,' -y,0.75,0.25,1.0,4.0,16,3.0,2.5,4.0,3.0,2.5,False,,,"
        "counterexamples/a.npy,"
    )
    assert (second["id"], second["probe_success"]) == ('a,"é"\n', "")


def test_csv_is_rewritten_only_when_older_than_the_records(tmp_path):
    run, path = make_run(tmp_path, audit("ub")), tmp_path / "audit0/samples.csv"
    os.utime(path.with_suffix(".jsonl"), (2000, 2000))
    for written, kept in (3000, True), (1000, False):
        path.write_text("old")
        os.utime(path, (written, written))
        reports.write(run, None)
        assert (path.read_text() == "old") == kept


def test_the_whole_cost_is_shown_beside_that_of_the_stages(tmp_path):
    assert "Cost 331 forward and 210 backward passes in 2.0 s" in closing(tmp_path, audit("ub"))


def test_epsilons_show_one_cost_and_count_a_break_once(tmp_path):
    lines = closing(tmp_path, audit("upb"), audit("bpb", epsilon=0.5, costs={}))
    cost = "331 forward and 210 backward passes in 2.0 s, for all 2 epsilons together"
    assert "Broken at 0.5 probe 1, pgd 2" in lines
    assert cost in " ".join(lines)
    page = (tmp_path / "report.html").read_text()
    assert page.count(cost) == 2 and ">Passes" not in page
    assert [suite.get("time") for suite in ElementTree.parse(tmp_path / "junit.xml").getroot()] == [
        "1.000"
    ] * 2
