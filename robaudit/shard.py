"""Audits samples of one shape: the clean pass, the probe, the cascade, and then the records."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from robaudit.attacks.base import Round
from robaudit.cascade import Cascade
from robaudit.diagnose import survivors
from robaudit.encodings import Uint8
from robaudit.goal import Goal
from robaudit.gradients.oracle import Oracle
from robaudit.ledger import Ledger, Result, Subjects
from robaudit.meter import Meter
from robaudit.records import Answer, Checks, Counterexample, Displacement, Outcome, Record, Trial
from robaudit.region import Region, Space
from robaudit.rig import Rig
from robaudit.schedule import schedule
from robaudit.threat import Threat


class ShardAudit:
    def __init__(
        self,
        rig: Rig,
        threat: Threat,
        rounds: Sequence[Round],
        seed: int,
        meter: Meter,
        space: Space,
        names: Sequence[str],
        origin: Tensor,
        goal: Goal,
    ) -> None:
        self.rig, self.threat, self.rounds, self.seed, self.meter = rig, threat, rounds, seed, meter
        self.space, self.names, self.origin, self.goal = space, names, origin, goal
        self.results = [[Result() for _ in names] for _ in threat.epsilons]  # by epsilon, then row
        with meter.stage("clean"):
            self.clean = rig.judge.hear(space.unflatten(origin), goal)
        labels, targets = goal.case.labels, goal.case.targets
        self.applicable = (
            torch.ones_like(self.clean.finite) if targets is None else labels != targets
        )

    def attack(self, advance: Callable[[float], None]) -> None:
        """Probes every epsilon, then searches from the largest down.

        A sample leaves at the first epsilon that it survives: that ball holds the smaller ones.
        """
        rows = (self.applicable & self.clean.finite & ~self.clean.likely).nonzero()[:, 0]
        levels = range(len(self.results))
        if not len(rows):
            return advance(1)
        with self.meter.stage("probe"):
            subjects = self._subjects(rows, self.rig.oracles(self._region(rows, -1)).exact)
            for level in levels:
                self._probe(self._ledger(subjects, level))
        closest = None
        for level in reversed(levels):
            ledger = self._ledger(subjects, level, closest)
            ledger.open &= ~self._marked(
                subjects, lambda row: self._first_broken(row, level) is not None
            )
            if self.threat.epsilons[level]:
                self._search(ledger, level, partial(_share, advance, len(levels)))
            else:
                advance(1 / len(levels))
            for row in subjects.index[ledger.open].tolist():
                for lower in levels[:level]:
                    self.results[lower][row].doubts += self.results[level][row].doubts
            broken = (~ledger.open).nonzero()[:, 0]
            if not level or not len(broken):
                return advance(level / len(levels))
            subjects, closest = subjects[broken], ledger.closest[broken]

    def _subjects(self, rows: Tensor, oracle: Oracle) -> Subjects:
        origin, goal, outputs = self.origin[rows], self.goal[rows], self.clean.outputs[rows]
        scores = (
            oracle.look(origin, goal).scores
            if getattr(oracle, "tap", 0)
            else goal.case.scores(outputs)
        )
        goal = goal.measured_in(scores)
        return Subjects(rows, origin, goal, goal.loss(outputs), oracle.read(origin, goal))

    def _region(self, rows: Tensor, level: int) -> Region:
        return Region(self.space, self.threat.norm, self.threat.epsilons[level], self.origin[rows])

    def _ledger(self, subjects: Subjects, level: int, closest: Tensor | None = None) -> Ledger:
        region = Region(self.space, self.threat.norm, self.threat.epsilons[level], subjects.origin)
        if closest is None and self.rig.plan.gradient == "estimated":  # too dear to take twice
            closest = region.best_step(subjects.clean.gradient)
        return Ledger(subjects, region, self.rig.judge, self.names, self.results[level], closest)

    def _probe(self, ledger: Ledger) -> None:
        """Proposes the textbook step, and tests the best one that the domain allows."""
        everyone = torch.arange(len(ledger.open), device=ledger.open.device)
        for part in self.rig.batches.slices(len(everyone)):
            region, gradient = ledger.region[part], ledger.subjects.clean.gradient[part]
            proposed = region.norm.steepest(gradient).mul_(region.radius)
            ledger.submit(
                everyone[part], proposed, ["probe"] * len(gradient), region.best_step(gradient)
            )

    def _search(
        self, ledger: Ledger, level: int, advance: Callable[[float], None], repairing: bool = False
    ) -> None:
        rig, plan = self.rig, self.rig.plan
        oracles = rig.oracles(ledger.region, plan.widths[level] if plan.widths else (), repairing)
        rounds = schedule(self.rounds, replace_plan(plan, repairing))
        weights = rig.weights if plan.affine else None
        Cascade(rounds, oracles, self.seed, weights).run(ledger, self.meter, advance)
        with self.meter.stage("closest"):
            ledger.judge_closest()
        if self.space.encoding.lossy:
            moved = self.space.received(ledger.region.origin) - ledger.region.origin
            _doubt(
                ledger,
                ledger.region.norm.measure(moved)[:, 0] > ledger.region.radius,
                "codec_out_of_ball",
            )
        _doubt(ledger, ledger.saw_non_finite, "non_finite_outputs")
        below, above = ledger.region.room
        movable = (above - below).amax(dim=1) > 0
        if plan.distrust or not (ledger.open & movable).any():
            return
        with self.meter.stage("checks"):
            if repairing or plan.gradient != "native":
                lost = survivors.beyond_repair(ledger, rig, oracles.exact, self.seed)
                return _doubt(ledger, lost & movable, "gradient_unusable")
            faults = survivors.needing_repair(ledger, rig, oracles.exact, self.seed)
            if not faults:
                return
            for row, code in faults.items():
                ledger.results[row].notes.append(code)
            rows = torch.tensor(sorted(faults), device=ledger.open.device)
            traced = rig.oracles(ledger.region, traced=True).exact
            again = self._ledger(self._subjects(ledger.subjects.index[rows], traced), level)
        self._search(again, level, lambda _: None, repairing=True)
        ledger.open[rows] = again.open

    def _marked(self, subjects: Subjects, test: Callable[[int], bool]) -> Tensor:
        return torch.tensor(
            [test(row) for row in subjects.index.tolist()], device=subjects.index.device
        )

    def _first_broken(self, row: int, level: int) -> int | None:
        """The lowest level, up to `level`, that has a counterexample for this sample."""
        return next((at for at in range(level + 1) if self.results[at][row].counterexample), None)

    def survivals_of_rounding(self, level: int) -> dict[int, bool]:
        """Whether each float counterexample still is one at the nearest 8-bit levels."""
        found = {
            row: r.counterexample for row, r in enumerate(self.results[level]) if r.counterexample
        }
        space = self.space.under(Uint8())
        survived: dict[int, bool] = {}
        for part in self.rig.batches.slices(len(found)):
            rows = list(found)[part]
            points = torch.stack(
                [self.space.encoding.decode(found[row].content, space.bounds) for row in rows]
            )
            index = torch.tensor(rows, device=self.origin.device)
            region = replace(self._region(index, level), space=space)
            survived |= zip(
                rows,
                self.rig.judge.rule(points, region, self.goal[index]).success.tolist(),
                strict=True,
            )
        return survived

    def records(self, eight_bit: bool) -> list[list[tuple[Record, Counterexample | None]]]:
        """By epsilon, then row."""
        levels = range(len(self.results))
        rounded: list[dict[int, bool]] = [{} for _ in levels]
        if eight_bit and not self.space.encoding.eight_bit:
            with self.meter.stage("rounding"):
                rounded = [self.survivals_of_rounding(level) for level in levels]
        case = self.goal.case
        targets = [None] * len(self.names) if case.targets is None else case.targets.tolist()
        columns = zip(
            self.names,
            case.labels.tolist(),
            targets,
            self.clean.answers(),
            self.applicable.tolist(),
            self.clean.likely.tolist(),
            strict=True,
        )
        records: list[list[tuple[Record, Counterexample | None]]] = [[] for _ in levels]
        for row, (name, label, target, clean, applicable, failed) in enumerate(columns):
            first = self._first_broken(row, levels[-1])
            smallest = None if first is None else self.threat.epsilons[first]
            for level in levels:
                own = self.results[level][row]
                at = (
                    first
                    if first is not None and first < level and not own.counterexample
                    else level
                )
                best = self.results[at][row]
                doubts = (
                    [*own.doubts, *self.rig.plan.distrust] if own.probe else ["non_finite_outputs"]
                )
                outcome = _outcome(applicable, failed, best.counterexample, doubts)
                findings = [*own.notes, *doubts] if outcome == "inconclusive" else own.notes
                final = best.final or _untouched(clean, self.goal.objective, failed)
                record = Record(
                    name,
                    label,
                    target,
                    outcome,
                    clean,
                    own.probe,
                    final,
                    smallest_epsilon=0.0 if outcome == "clean_failure" else smallest,
                    survives_rounding=rounded[at].get(row),
                    findings=list(dict.fromkeys(findings)),
                )
                records[level].append((record, best.counterexample))
        return records


def replace_plan(plan, repairing):
    import msgspec

    return msgspec.structs.replace(plan, wary=True) if repairing else plan


def _outcome(
    applicable: bool, failed: bool, counterexample: Counterexample | None, doubts: list[str]
) -> Outcome:
    if not applicable:
        return "not_applicable"
    if failed:
        return "clean_failure"
    if counterexample:
        return "broken"
    return "inconclusive" if doubts else "unbroken"


def _untouched(clean: Answer, objective: str, success: bool) -> Trial:
    nothing, checks = Displacement(0.0, 0.0, 0.0, 0, 0.0), Checks(True, True, True)
    heard = clean.prediction, clean.confidence, clean.outputs
    return Trial(*heard, "clean", objective, nothing, nothing, 0.0, checks, success)


def _doubt(ledger: Ledger, rows: Tensor, code: str) -> None:
    for row in rows.nonzero()[:, 0].tolist():
        ledger.results[row].doubt(code)


def _share(advance: Callable[[float], None], parts: int, done: float) -> None:
    advance(done / parts)
