"""Two runs, paired by sample: for `robaudit compare` and for the gate's baseline."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import Struct

from robaudit.errors import InputError
from robaudit.results.binomial import Rate, sign_test
from robaudit.results.records import AuditInfo, Outcome
from robaudit.results.store import StoredAudit, StoredRun, open_run
from robaudit.results.tally import Counts, Tally

# Beyond the stored data's digest, these keys decide the clean inputs and what is feasible.
_DATA_KEYS = ("mode", "prepare", "normalized", "range", "frozen", "whole")
# Digests of what can change behind the same keys.
_BEHIND = {
    "predicate": "the code of threat.success has changed (its file, or one that it imports)",
    "domain": "data.range, data.frozen or data.whole now falls on other columns",
}


class Change(Struct):
    """From an old audit to a new one of the same samples. The lists hold sample ids."""

    name: str  # of the old audit
    old: Counts
    new: Counts
    newly_broken: list[str]  # robust or doubtful before, and now broken or wrong when clean
    newly_inconclusive: list[str]
    newly_robust: list[str]

    @classmethod
    def between(cls, name: str, old: Tally, new: Tally) -> Change:
        change = cls(name, old.counts, new.counts, [], [], [])
        for sample, now in new.standings.items():
            before = old.standings.get(sample)
            if before == now:
                continue
            if now == "robust":
                change.newly_robust.append(sample)
            elif now == "doubtful":
                change.newly_inconclusive.append(sample)
            elif before in ("robust", "doubtful"):
                change.newly_broken.append(sample)
        return change


def _portable(value: Any) -> Any:
    """Without the folder of a Python predicate, which differs from checkout to checkout."""
    if isinstance(value, dict):
        return {key: _portable(inner) for key, inner in value.items()}
    return Path(value).name if isinstance(value, str) and ".py:" in value else value


def _differences(old: AuditInfo, new: dict[str, Any], digests: dict[str, str]) -> list[str]:
    """What, apart from the model and epsilon, makes a new spec and its digests another question."""

    def asked(spec: dict[str, Any]) -> dict[str, Any]:
        threat = {f"threat.{key}": _portable(value) for key, value in spec["threat"].items()}
        data = {f"data.{key}": spec["data"].get(key) for key in _DATA_KEYS}
        seed = spec["seed"] if str(threat.get("threat.target")).lower() == "random" else None
        attacks = spec["attacks"]
        if isinstance(attacks, list):  # the probe runs whether it is listed or not
            attacks = [stage for stage in attacks if stage != "probe"] or ["probe"]
        attacks = "standard" if attacks == ["cascade"] else attacks
        return threat | data | {"threat.epsilon": None, "attacks": attacks, "seed": seed}

    was, now = asked(old.spec), asked(new)
    differences = [
        f"{key} was {was.get(key)} and is now {now.get(key)}"
        for key in was | now
        if was.get(key) != now.get(key)
    ]
    changed = (key for key in _BEHIND if old.digests.get(key, digests.get(key)) != digests.get(key))
    return differences or [_BEHIND[key] for key in changed]


def _whole(audit: StoredAudit) -> Tally:
    tally = Tally(audit)
    if tally.gap:
        raise InputError(f"{audit.path} is incomplete: {tally.gap}")
    return tally


class Baseline:
    """An earlier run, and which of its audits a newer one is held against."""

    def __init__(self, path: Path, out: Path | None = None) -> None:
        self.path, self.out = path, out
        self._best: dict[float, StoredAudit] = {}
        self._latest: dict[float, tuple[StoredAudit, Tally]] = {}

    @cached_property
    def audits(self) -> list[StoredAudit]:
        if self.out and self.path.resolve() == self.out.resolve():
            raise InputError(
                f"{self.path} is this run's own folder, and a run compared with itself never "
                "drops; name a copy of the earlier run, or choose another --out"
            )
        return open_run(self.path).audits

    def counterpart(self, name: str, epsilon: float) -> StoredAudit | None:
        """At that epsilon: the audit of the same name, or else the most robust one.

        One that failed might have been that, so it is the answer where no name matches.
        """
        audits = [audit for audit in self.audits if math.isclose(audit.epsilon, epsilon)]
        audits = [audit for audit in audits if audit.name == name] or audits
        audits = [audit for audit in audits if audit.error][:1] or audits
        if len(audits) < 2:
            return audits[0] if audits else None
        if epsilon not in self._best:
            self._best[epsilon] = max(audits, key=lambda audit: _whole(audit).counts.at_best)
        return self._best[epsilon]

    def _tally(self, audit: StoredAudit) -> Tally:
        """Many checkpoints share one counterpart, so the latest at each epsilon is kept."""
        if audit.epsilon not in self._latest or self._latest[audit.epsilon][0] is not audit:
            self._latest[audit.epsilon] = audit, _whole(audit)
        return self._latest[audit.epsilon][1]

    def match(
        self, name: str, epsilon: float, digests: dict[str, str], spec: dict[str, Any]
    ) -> tuple[str, Tally]:
        """For the gate, the counterpart must have asked the same of the same samples."""
        try:
            audit = self.counterpart(name, epsilon)
            tally = self._tally(audit) if audit and not audit.error else None
        except InputError as error:
            raise InputError(f"gate.baseline: {error}") from None
        problems = [f"it has no finished audit at threat.epsilon {epsilon:g}"]
        remedy = "Audit the earlier model again with this spec's data, threat and attacks"
        if audit and audit.error:
            problems = [f"it has no finished audit of {audit.name} ({audit.error})"]
            remedy = "Mend or remove that checkpoint, and run the baseline again"
        elif audit and audit.info and tally:
            problems = _differences(audit.info, spec, digests)
            if audit.info.digests["data"] != digests["data"]:
                problems.append("its data is different (other samples, labels or inputs)")
            if not problems:
                return audit.name, tally
        raise InputError(
            f"gate.baseline: {self.path} cannot be compared with this run: {'; '.join(problems)}. "
            f"{remedy}"
        )


class Side(Struct):
    name: str
    norm: str
    epsilon: float
    clean: Rate
    robust: Rate
    outcomes: dict[Outcome, int]

    @classmethod
    def of(cls, audit: StoredAudit, tally: Tally) -> Side:
        return cls(audit.name, audit.norm, audit.epsilon, tally.clean, tally.robust, tally.outcomes)


class Pair(Struct):
    old: Side
    new: Side
    change: Change
    p_value: float  # of so uneven a split into newly broken and newly robust, by luck alone
    differences: list[str]  # in what was asked


class Comparison(Struct):
    old: str
    new: str
    pairs: list[Pair]
    unpaired: list[str]  # the new run's audits that have nothing to compare with


def compare(old: StoredRun, new: StoredRun) -> Comparison:
    """Unlike a baseline, the runs may differ in threat or attacks: the result says how."""
    comparison, earlier = Comparison(str(old.path), str(new.path), [], []), Baseline(old.path)
    epsilons = {audit.epsilon for audit in old.audits}
    one_each = len(epsilons) == len({audit.epsilon for audit in new.audits}) == 1
    for audit in new.audits:
        before = earlier.counterpart(audit.name, min(epsilons) if one_each else audit.epsilon)
        if before is None or before.error or audit.error:
            comparison.unpaired.append(f"{audit.name} at {audit.epsilon:g}")
            continue
        was, now = _whole(before), _whole(audit)
        assert before.info and audit.info
        if before.info.digests["data"] != audit.info.digests["data"]:
            raise InputError(
                f"{old.path} and {new.path} audited different data, so their samples cannot be "
                "paired; audit both with the same `data` section (and seed, for data.draw)"
            )
        differences = _differences(before.info, audit.info.spec, audit.info.digests)
        if not math.isclose(before.epsilon, audit.epsilon):
            differences.append(
                f"threat.epsilon was {before.epsilon:g} and is now {audit.epsilon:g}"
            )
        change = Change.between(before.name, was, now)
        luck = sign_test(len(change.newly_broken), len(change.newly_robust))
        comparison.pairs.append(
            Pair(Side.of(before, was), Side.of(audit, now), change, luck, differences)
        )
    if not comparison.pairs:
        raise InputError(
            f"{old.path} and {new.path} have no finished audits at the same threat.epsilon; "
            "audit both at one epsilon"
        )
    return comparison
