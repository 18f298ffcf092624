import json
import subprocess
import sys

import pytest
from synthetic_runs import audit, make_run, record

from robaudit import reports
from robaudit.errors import InputError
from robaudit.results.compare import compare
from robaudit.results.records import Answer
from robaudit.results.summary import summarize


def only(folder, *args, **changes):
    return summarize(make_run(folder, audit(*args, **changes)), None).audits[0]


def test_summary_json(tmp_path):
    reports.write(make_run(tmp_path, audit("uuuubbpcUBn")), None)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["schema"], summary["verdict"], summary["gate"]) == (1, "ungated", None)
    assert "only the feasible candidates that were tested" in summary["scope"]
    (found,) = summary["audits"]
    expected = {
        "name": "net",
        "folder": "audit0",
        "verdict": "ungated",
        "norm": "linf",
        "epsilon": 0.25,
        "input_shape": [1, 4, 4],
        "samples": 11,
        "outcomes": {
            "clean_failure": 1,
            "broken": 4,
            "unbroken": 5,
            "inconclusive": 0,
            "not_applicable": 1,
        },
        "clean_accuracy": 8 / 11,
        "robust_accuracy": 4 / 10,
        "objective": "maximize the loss of the true label",
        "findings": [],
        "passes": {"forward": 331, "backward": 210},
        "seconds": 2.0,
        "digests": {"weights": "w", "data": "d", "question": "q"},
        "device": "cpu",
        "attacked": 7,
    }
    assert {key: found[key] for key in expected} == expected
    stages = [(s["name"], s["broke"], s["left"], s["seconds"]) for s in found["stages"]]
    assert stages == [("probe", 1, 6, 0.2), ("pgd", 3, 4, 1.2)]
    assert found["robust"]["interval"] == pytest.approx([0.121552, 0.737622], abs=1e-6)
    assert list(found["classes"][0].values()) == [0, "class0", 2, 2, 1, 1]


def test_later_epsilons_keep_the_order_of_stages(tmp_path):
    run = make_run(tmp_path, audit("uuu"), audit("ubp", epsilon=0.5, costs={}))
    stages = summarize(run, None).audits[1].stages
    assert [(stage.name, stage.broke) for stage in stages] == [("probe", 1), ("pgd", 1)]


def test_rounding_is_counted_only_where_it_was_tried(tmp_path):
    assert only(tmp_path, "ub").survive_rounding is None
    records = [record(id, "b", survives_rounding=id > 0) for id in range(3)]
    rate = only(tmp_path, [*records, record(3, "u")]).survive_rounding
    assert (rate.count, rate.total) == (2, 3)


@pytest.mark.parametrize(
    ("letters", "found"),
    [("u" * 12 + "c" * 88, True), ("u" * 35 + "c" * 65, False), ("u", False), ("???", False)],
)
def test_near_chance(tmp_path, letters, found):
    findings = only(tmp_path, letters).findings
    assert [finding.code for finding in findings] == ["near_chance"] * found
    for cause in ("normalization", "class order", "channel order", "weights") * found:
        assert cause in findings[0].message


def test_always_naming_the_commonest_class_is_chance(tmp_path):
    said = Answer(0, 0.5, [])
    records = [record(id, "u" if id else "c", int(id == 0), clean=said) for id in range(10)]
    (finding,) = only(tmp_path, records).findings
    assert finding.message.startswith(
        "Clean accuracy is 90.0% (9 of 10), where guessing gives 90.0%"
    )


def test_compare(tmp_path):
    old = make_run(tmp_path / "old", audit("uuuuub", "v1"))
    new = make_run(tmp_path / "new", audit("bbbcub", "v2"), audit("", "v3", error="cut off"))
    comparison = compare(old, new)
    (pair,) = comparison.pairs
    assert (pair.old.robust.count, pair.new.robust.count) == (5, 1)
    assert (pair.change.newly_broken, pair.p_value) == (list("0123"), pytest.approx(1 / 8))
    assert (pair.differences, comparison.unpaired) == ([], ["v3 at 0.25"])


def test_compare_says_how_the_questions_differ(tmp_path):
    old, new = (
        make_run(tmp_path / "a", audit("u")),
        make_run(tmp_path / "b", audit("b", "net", 0.5)),
    )
    assert compare(old, new).pairs[0].differences == ["threat.epsilon was 0.25 and is now 0.5"]


@pytest.mark.parametrize(
    ("audits", "message"),
    [
        ([audit("uu", data="other")], "different data"),
        ([audit("u", samples=2)], "incomplete"),
        ([audit("uu", epsilon=1), audit("uu", epsilon=2)], "same threat.epsilon"),
    ],
)
def test_compare_refuses_what_it_cannot_pair(tmp_path, audits, message):
    with pytest.raises(InputError, match=message):
        compare(make_run(tmp_path / "old", audit("uu")), make_run(tmp_path / "new", *audits))


def test_reports_need_no_torch(tmp_path):
    make_run(tmp_path, audit("ub"))
    script = (
        "import sys; from robaudit import reports; import robaudit.reports.terminal;"
        "from robaudit.results import store;"
        "reports.write(store.open_run(sys.argv[1]), None); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path]).strip() == b"False"
