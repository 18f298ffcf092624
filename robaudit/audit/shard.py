"""Audits samples of one shape: the clean pass, the probe, the cascade and its checks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robaudit.attacks.base import Round
from robaudit.audit.outcomes import Sample
from robaudit.audit.schedule import schedule
from robaudit.diagnose import survivors
from robaudit.search.cascade import Cascade
from robaudit.search.ledger import Ledger
from robaudit.search.meter import Meter
from robaudit.search.result import Result
from robaudit.search.rig import Rig
from robaudit.search.trials import Subjects
from robaudit.threat.encodings import Uint8
from robaudit.threat.goal import Goal
from robaudit.threat.region import Region


@dataclass
class ShardAudit:
    rig: Rig
    rounds: Sequence[Round]
    epsilons: Sequence[float]  # rising; a level is an index into them
    seed: int
    meter: Meter
    names: Sequence[str]
    region: Region  # at the largest epsilon
    goal: Goal

    def __post_init__(self) -> None:
        self.results = [[Result() for _ in self.names] for _ in self.epsilons]
        with self.meter.stage("clean"):
            inputs = self.region.space.unflatten(self.region.origin)
            self.clean = self.rig.judge.hear(inputs, self.goal)

    def attack(self, advance: Callable[[float], None]) -> None:
        """Probes every epsilon, then searches from the largest down.

        A sample leaves at the first epsilon that it survives: that ball holds the smaller ones.
        """
        case, levels = self.goal.case, range(len(self.epsilons))
        wanted = self.clean.finite & ~self.clean.likely
        if case.targets is not None:
            wanted &= case.labels != case.targets
        if not wanted.any():
            return advance(1)
        with self.meter.stage("probe"):
            subjects = self._subjects(wanted.nonzero()[:, 0])
            for level in levels:
                self._probe(self._ledger(subjects, level))
        closest = None
        for level in reversed(levels):
            ledger = self._ledger(subjects, level, closest)
            self._search(ledger, level, lambda share: advance(share / len(levels)))
            for row in subjects.index[ledger.open].tolist():
                for lower in self.results[:level]:
                    lower[row].doubts |= self.results[level][row].doubts
            broken = (~ledger.open).nonzero()[:, 0]
            if not level or not len(broken):
                return advance(level / len(levels))
            subjects, closest = subjects[broken], ledger.closest[broken]
        return None

    def test_rounding(self) -> None:
        """Whether each counterexample is still one on the 8-bit levels within its ball."""
        space = self.region.space
        for epsilon, results in zip(self.epsilons, self.results, strict=True):
            files = {row: r.counterexample for row, r in enumerate(results) if r.counterexample}
            for part in self.rig.batches.slices(len(files)):
                rows = list(files)[part]
                index = self.goal.case.labels.new_tensor(rows)
                region = replace(self.region[index], space=space.under(Uint8()), radius=epsilon)
                points = space.decode([files[row].content for row in rows])
                rounded = region.candidate((points - region.origin).clamp_(*region.room))
                ruling = self.rig.judge.rule(rounded, region, self.goal[index])
                for row, survives in zip(rows, ruling.success.tolist(), strict=True):
                    results[row].survives_rounding = survives

    def samples(self) -> Iterator[Sample]:
        case = self.goal.case
        targets = [None] * len(self.names) if case.targets is None else case.targets.tolist()
        clean = self.clean.answers(), self.clean.likely.tolist()
        results = zip(*self.results, strict=True)
        return map(Sample, self.names, case.labels.tolist(), targets, *clean, results, strict=True)

    def _subjects(self, rows: Tensor, traced: bool = False) -> Subjects:
        region, goal, outputs = self.region[rows], self.goal[rows], self.clean.outputs[rows]
        oracle = self.rig.oracles(region, traced=traced).exact
        goal = goal.measured_in(oracle.scores(region.origin, goal, outputs))
        return Subjects(rows, region, goal, goal.loss(outputs), oracle.read(region.origin, goal))

    def _ledger(self, subjects: Subjects, level: int, closest: Tensor | None = None) -> Ledger:
        subjects = replace(subjects, region=replace(subjects.region, radius=self.epsilons[level]))
        if closest is None and self.rig.plan.gradient == "estimated":  # too dear to take twice
            closest = subjects.region.best_step(subjects.clean.gradient)
        ledger = Ledger(subjects, self.rig.judge, self.names, self.results[level], closest)
        for results in self.results[: level + 1]:
            broken = [bool(results[row].counterexample) for row in subjects.index.tolist()]
            ledger.open &= ~ledger.open.new_tensor(broken)
        return ledger

    def _probe(self, ledger: Ledger) -> None:
        """Proposes the textbook step, and tests the best one that the domain allows."""
        samples = torch.arange(len(ledger.open), device=ledger.open.device)
        for part in self.rig.batches.slices(len(samples)):
            region, gradient = ledger.subjects.region[part], ledger.subjects.clean.gradient[part]
            proposed = region.norm.steepest(gradient).mul_(region.radius)
            stages = ["probe"] * len(gradient)
            ledger.submit(samples[part], stages, proposed, region.best_step(gradient))

    def _search(
        self, ledger: Ledger, level: int, advance: Callable[[float], None], repairing: bool = False
    ) -> None:
        rig, plan, region = self.rig, self.rig.plan, ledger.subjects.region
        if region.space.gridded:
            ledger.doubt(region.starts_outside(), "codec_out_of_ball")
        if not region.radius:
            return advance(1)
        oracles = rig.oracles(region, plan.widths[level] if plan.widths else (), traced=repairing)
        clean = ledger.subjects.clean
        (gains,) = rig.batches.map(lambda at: [clean[at].best_gain(region[at])], len(ledger.open))
        ledger.triage.predicted = gains.nan_to_num(0)
        warm = ledger.triage.probed is not None
        rounds = schedule(self.rounds, plan, plan.wary or repairing, warm)
        by_class = ledger.triage.lowest.shape[1] > 1
        weights = rig.weights if plan.affine and by_class else None
        Cascade(rounds, oracles, self.seed, plan.wave, weights).run(ledger, self.meter, advance)
        with self.meter.stage("closest"):
            ledger.judge_closest()
        ledger.doubt(ledger.saw_non_finite, "non_finite_outputs")
        if plan.distrust:
            return None
        with self.meter.stage("checks"):
            checks = survivors.Checks(ledger, rig, oracles.exact, self.seed)
            if repairing or plan.gradient != "native":
                return ledger.doubt(checks.beyond_repair(), "gradient_unusable")
            faults = checks.needing_repair()
        if faults:
            self._repair(ledger, level, faults)
        return None

    def _repair(self, ledger: Ledger, level: int, faults: dict[int, str]) -> None:
        """Searches again, with a traced gradient, the samples whose own was at fault."""
        for sample, code in faults.items():
            ledger.results[sample].notes[code] = None
        samples = ledger.subjects.index.new_tensor(sorted(faults))
        with self.meter.stage("checks"):
            subjects = self._subjects(ledger.subjects.index[samples], traced=True)
        again = self._ledger(subjects, level)
        self._search(again, level, lambda _: None, repairing=True)
        ledger.open[samples], ledger.closest[samples] = again.open, again.closest
