import re

import pytest
from pydantic import ValidationError
from scipy.stats import binom
from synthetic_runs import audit, make_run, record, spec

from robaudit.errors import InputError
from robaudit.results.binomial import Rate, lower_bound, sign_test
from robaudit.results.gate import Gate, preflight
from robaudit.results.summary import summarize


def judged(folder, *audits, **gate):
    return summarize(make_run(folder / "new", *audits), Gate(**gate) if gate else None)


def test_bounds_are_exact():
    assert lower_bound(0, 10, 0.95) == 0
    assert lower_bound(10, 10, 0.95) == pytest.approx(0.05**0.1)
    assert binom.sf(489, 1000, lower_bound(490, 1000, 0.95)) == pytest.approx(0.05)
    assert Rate.of(5, 10).interval == pytest.approx((0.187086, 0.812914), abs=1e-6)
    assert Rate.of(0, 0).interval == (0, 1)
    assert sign_test(5, 0) == pytest.approx(2 / 32)
    assert sign_test(0, 0) == sign_test(3, 3) == 1


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        ({}, "has no rule"),
        ({"min_robust_accuracy": None}, "is empty"),
        ({"min_robust_accuracy": 0.4, "baseline": ""}, "is empty"),
        ({"min_robust_accuracy": 45}, "for 45%, write 0.45"),
        ({"min_robust_accuracy": "45%"}, "for 45%, write 0.45"),
        ({"min_robust_accuracy": -0.1}, "a share from 0 to 1"),
        ({"min_robust_accuracy": True}, "write a number"),
        ({"min_robust_accuracy": float("nan")}, "finite"),
        ({"min_robust_acuracy": 0.4}, "Extra inputs"),
        ({"max_drop": 0.01}, "needs a baseline"),
        ({"confidence": 0.95}, "add one of them"),
        ({"confidence": 0.95, "baseline": "old"}, "add one of them"),
        ({"confidence": 95, "min_robust_accuracy": 0.4}, "write 0.95"),
        ({"confidence": 0.05, "min_robust_accuracy": 0.4}, "at least 0.5"),
        ({"confidence": 1, "min_robust_accuracy": 0.4}, "under 1"),
    ],
)
def test_a_mistake_never_turns_the_gate_off(gate, message):
    with pytest.raises(ValidationError, match=message):
        Gate.model_validate(gate)


def test_a_stored_gate_reads_back(tmp_path):
    gate = Gate.model_validate(
        {"min_clean_accuracy": 0, "baseline": "old"}, context={"folder": tmp_path}
    )
    stored = gate.model_dump(mode="json")
    assert stored == {"min_clean_accuracy": 0, "baseline": str(tmp_path / "old")}
    assert Gate.model_validate(stored) == gate


@pytest.mark.parametrize(
    ("letters", "gate", "verdict", "code"),
    [
        ("uuubc", {}, "ungated", 0),
        ("uuubi", {}, "inconclusive", 3),
        ("uuubc", {"min_robust_accuracy": 0.6}, "pass", 0),
        ("uuubc", {"min_robust_accuracy": 0.61}, "fail", 1),
        ("uuubi", {"min_robust_accuracy": 0.6}, "pass", 0),
        ("uuubi", {"min_robust_accuracy": 0.8}, "inconclusive", 3),
        ("uuubi", {"min_robust_accuracy": 0.81}, "fail", 1),
        ("uuubI", {"min_robust_accuracy": 0.8}, "fail", 1),
        ("?????", {"min_robust_accuracy": 0.2}, "inconclusive", 3),
        ("uuuUU", {"min_robust_accuracy": 0.61}, "fail", 1),
        ("uuunn", {"min_robust_accuracy": 1}, "pass", 0),
        ("uuubc", {"min_clean_accuracy": 0.8}, "pass", 0),
        ("uuubC", {"min_clean_accuracy": 1}, "pass", 0),
        ("uuubc", {"min_clean_accuracy": 0.81}, "fail", 1),
        ("uuubi", {"min_clean_accuracy": 0.8}, "inconclusive", 3),
        ("uuuci", {"min_clean_accuracy": 0.9}, "fail", 1),
        ("uuuci", {"min_clean_accuracy": 0.9, "min_robust_accuracy": 0.8}, "fail", 1),
        ("u" * 10 + "i", {"min_class_robust_accuracy": 0.5}, "pass", 0),
        ("u" * 10 + "i", {"min_class_robust_accuracy": 0.6}, "inconclusive", 3),
        ("u" * 10 + "b", {"min_class_robust_accuracy": 0.6}, "fail", 1),
        ("nuu", {"min_class_robust_accuracy": 1}, "pass", 0),
        ("u" * 10, {"min_robust_accuracy": 0.741, "confidence": 0.95}, "pass", 0),
        ("u" * 10, {"min_robust_accuracy": 0.742, "confidence": 0.95}, "fail", 1),
        ("u" * 10, {"min_clean_accuracy": 0.742, "confidence": 0.95}, "fail", 1),
        ("u" * 9 + "i", {"min_robust_accuracy": 0.741, "confidence": 0.95}, "inconclusive", 3),
        ("u" * 20, {"min_class_robust_accuracy": 0.23, "confidence": 0.95}, "fail", 1),
        ("nnn", {}, "inconclusive", 3),
        ("nnn", {"min_robust_accuracy": 0}, "inconclusive", 3),
        ("", {"min_robust_accuracy": 0}, "inconclusive", 3),
    ],
)
def test_verdicts(tmp_path, letters, gate, verdict, code):
    summary = judged(tmp_path, audit(letters), **gate)
    assert (summary.verdict, summary.exit_code) == (verdict, code)


def test_the_class_that_fails_is_named_before_one_in_doubt(tmp_path):
    summary = judged(tmp_path, audit("ib" + "u" * 8 + "iu"), min_class_robust_accuracy=0.6)
    (ruling,) = summary.audits[0].rules
    assert (ruling.verdict, ruling.value) == ("fail", 0.5)
    assert ruling.message == "class class1 has 50.0% (1 of 2); needs 60%"


@pytest.mark.parametrize("gate", [{}, {"min_robust_accuracy": 0}])
@pytest.mark.parametrize("ids", [[0, 1], [0, 1, 1], [0, 1, 2, 2], []])
def test_nothing_passes_with_a_sample_missing_or_doubled(tmp_path, gate, ids):
    summary = judged(tmp_path, audit([record(id, "u") for id in ids], samples=3), **gate)
    assert summary.verdict == "inconclusive"
    assert summary.audits[0].missing == 3 - len(set(ids))


def test_the_run_takes_its_gravest_verdict(tmp_path):
    audits = [audit("uu"), audit("ui"), audit("ub"), audit("", error="cut off")]
    verdicts = [judged(tmp_path, *audits[:n], min_robust_accuracy=1).verdict for n in range(5)]
    assert verdicts == ["inconclusive", "pass", "inconclusive", "fail", "error"]


@pytest.mark.parametrize(
    ("old", "new", "max_drop", "verdict"),
    [
        ("uuuuuuuubb", "uuuuuuubbb", 0.1, "pass"),  # in floats, 0.8 - 0.7 is over 0.1
        ("uuuuuuuubb", "uuuuuuubbb", 0.09, "fail"),
        ("uuuuuuuubb", "bbuuuuuuuu", 0, "pass"),
        ("uuuuuuuubb", "uuuuuuuibb", 0, "inconclusive"),
        ("uuuuuuuubb", "uuuuuuuibb", 0.1, "pass"),
        ("uuuuuuuibb", "uuuuuuubbb", 0, "fail"),
        ("uuuuuuuubb", "uuuuuuubbb", None, "fail"),
    ],
)
def test_max_drop(tmp_path, old, new, max_drop, verdict):
    baseline = make_run(tmp_path / "old", audit(old, name="v1")).path
    gate = {} if max_drop is None else {"max_drop": max_drop}
    assert judged(tmp_path, audit(new), baseline=baseline, **gate).verdict == verdict


def test_samples_are_paired_by_id(tmp_path):
    old = [record(id, letter) for id, letter in zip("abcdef", "uuibuu", strict=True)]
    new = [record(id, letter) for id, letter in zip("fedcba", "uiubcb", strict=True)]
    baseline = make_run(tmp_path / "old", audit(old)).path
    change = judged(tmp_path, audit(new), baseline=baseline).audits[0].baseline
    assert change.newly_broken == ["c", "b", "a"]
    assert (change.newly_inconclusive, change.newly_robust) == (["e"], ["d"])


def test_audits_are_paired_by_epsilon_then_name_or_else_with_the_best(tmp_path):
    old = [audit("ubb", "a"), audit("uuu", "a", 0.5), audit("uub", "b"), audit("bbb", "b", 0.5)]
    baseline = make_run(tmp_path / "old", *old).path
    new = [audit("ubb", "a"), audit("ubb", "c"), audit("ubb", "c", 0.5)]
    audits = judged(tmp_path, *new, baseline=baseline).audits
    paired = [(one.baseline.name, one.baseline.old.robust, one.verdict) for one in audits]
    assert paired == [("a", 1, "pass"), ("b", 2, "fail"), ("a", 3, "fail")]


def test_a_failed_audit_in_the_baseline_is_not_replaced_by_a_weaker_one(tmp_path):
    old = audit("bb", "early"), audit("", "release", error="cut off")
    baseline = make_run(tmp_path / "old", *old).path
    new = [audit("ub", name) for name in ("early", "release", "other")]
    audits = judged(tmp_path, *new, baseline=baseline).audits
    assert [one.verdict for one in audits] == ["pass", "error", "error"]
    assert "release (cut off)" in audits[2].message


def before_attacks(gate, out, labels=(0, 1), asked=None, target=None):
    known = {"digests": {"data": "d"}, "spec_json": asked or spec()}
    return preflight(gate, names=["net"], labels=labels, target=target, out=out, **known)


@pytest.mark.parametrize(
    ("old", "message"),
    [
        (audit("uu", data="other"), "its data is different"),
        (audit("uu", epsilon=0.5), "no finished audit at threat.epsilon 0.25"),
        (audit("uu", error="cut off"), "no finished audit"),
        (audit("u", samples=2), "cover 1 of 2 samples"),
        (audit("uu", spec=spec(norm="l2")), "threat.norm was l2 and is now linf"),
        (audit("uu", spec=spec(encoding="png")), "threat.encoding was png"),
        (audit("uu", spec=spec(attacks="quick")), "attacks was quick and is now standard"),
        (audit("uu", spec=spec(data={"range": [0, 255]})), "data.range was [0, 255]"),
        (None, "has no run.json"),
    ],
)
def test_an_unusable_baseline_is_refused_before_and_after_attacks(tmp_path, old, message):
    baseline = make_run(tmp_path / "old", old).path if old else tmp_path / "old"
    with pytest.raises(InputError, match=f"gate.baseline: .*{re.escape(message)}"):
        before_attacks(Gate(baseline=baseline), tmp_path / "new")
    summary = judged(tmp_path, audit("uu"), baseline=baseline)
    assert (summary.verdict, summary.exit_code) == ("error", 2)
    assert message in summary.audits[0].message


def test_the_seed_matters_only_where_it_draws_the_targets(tmp_path):
    gate = Gate(baseline=tmp_path / "old")
    make_run(gate.baseline, audit("uu"))
    assert before_attacks(gate, tmp_path, asked=spec([0.25], seed=1))
    make_run(gate.baseline, audit("uu", spec=spec(target="random")))
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        before_attacks(gate, tmp_path, asked=spec(target="random", seed=1))


def test_a_python_predicate_may_lie_in_another_checkout(tmp_path):
    gate = Gate(baseline=tmp_path / "old")
    make_run(gate.baseline, audit("uu", spec=spec(success={"python": "/a/rules.py:wrong"})))
    assert before_attacks(gate, tmp_path, asked=spec(success={"python": "/b/rules.py:wrong"}))
    with pytest.raises(InputError, match="success was"):
        before_attacks(gate, tmp_path, asked=spec(success={"python": "/a/rules.py:unsure"}))


def test_a_run_is_not_its_own_baseline(tmp_path):
    make_run(tmp_path / "new", audit("uu"))
    (tmp_path / "link").symlink_to(tmp_path / "new")
    with pytest.raises(InputError, match="own folder"):
        before_attacks(Gate(baseline=tmp_path / "link"), tmp_path / "new")
    assert judged(tmp_path, audit("uu"), baseline=tmp_path / "link").verdict == "error"


def test_a_sample_too_small_ever_to_pass(tmp_path):
    gate = Gate(min_robust_accuracy=0.95, confidence=0.95)
    assert before_attacks(gate, tmp_path, [0] * 59) == []
    with pytest.raises(InputError, match=r"With 58 samples.*94\.97%.*at least 59 samples"):
        before_attacks(gate, tmp_path, [0] * 58)
    with pytest.raises(InputError, match="With 58 samples"):
        before_attacks(gate, tmp_path, [0] * 58 + [1] * 9, target=1)
    with pytest.raises(InputError, match="With 3 samples in the smallest class"):
        gate = Gate(min_class_robust_accuracy=0.5, confidence=0.95)
        before_attacks(gate, tmp_path, [0] * 99 + [1] * 3)
    with pytest.raises(InputError, match="lower the limit"):
        before_attacks(Gate(min_clean_accuracy=1, confidence=0.9), tmp_path)


def test_no_change_is_not_called_a_rise(tmp_path):
    baseline = make_run(tmp_path / "old", audit("ub")).path
    (ruling,) = judged(tmp_path, audit("bu"), baseline=baseline, max_drop=0.02).audits[0].rules
    assert ruling.message == "unchanged from 50.0% (1 of 2); may drop 2 points"
