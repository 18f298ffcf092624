"""One classifier, its samples and a threat: all that the commands ask of the search."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from robaudit.arithmetic import strict_arithmetic
from robaudit.attacks import Stage, rounds_of
from robaudit.audit.outcomes import Sample
from robaudit.audit.schedule import schedule
from robaudit.audit.shard import ShardAudit
from robaudit.chance import seeded_model
from robaudit.classifier import Classifier
from robaudit.data.samples import Samples
from robaudit.diagnose.examine import examine
from robaudit.diagnose.findings import finding
from robaudit.gradients.tape import Tape
from robaudit.results.plan import Examination, Plan
from robaudit.results.records import Answer, Cost, Shard
from robaudit.search.meter import Meter
from robaudit.search.rig import Rig
from robaudit.search.sizing import Sizes
from robaudit.threat.encodings import Float
from robaudit.threat.goal import Goal
from robaudit.threat.predicates.base import Case
from robaudit.threat.region import Region, Space
from robaudit.threat.threat import Threat

_WITNESS_POOL = 32
REPLAYED = 8  # samples whose outputs must be as they were, for a stored answer to be reused


class Auditor:
    def __init__(
        self,
        classifier: Classifier,
        samples: Samples,
        threat: Threat,
        attacks: str | Sequence[Stage],
        seed: int,
        *,
        device: torch.device,
        batch_size: int | None = None,
        precision: str = "auto",
    ) -> None:
        self.classifier, self.samples, self.threat = classifier, samples, threat
        self.rounds, self.seed = rounds_of(attacks), seed
        self.device, self.batch_size, self.precision = device, batch_size, precision
        self._rig: Rig | None = None

    def examine(self) -> Examination:
        """Checks the model as a whole, on a few samples, and plans the search."""
        meter = Meter(self.classifier.passes)
        with meter.stage("checks"), self._steady("examine"):
            traces = self.traces()
            traces = traces if traces == self.traces() else {}
            inputs = self._firsts(_WITNESS_POOL)
            products, written, largest = Tape(self.classifier, inputs[:1]).size()
            sizes = Sizes(products, written, largest, inputs[0].numel(), self.device)
            # The witnesses go in one batch, so that no finding depends on the spec's batch size.
            batch = max(self.batch_size or sizes.batch, sizes.witnesses)
            kind = self.classifier.output
            plan = Plan(kind=kind, batch_size=batch, wave=sizes.wave, blocks=sizes.blocks)
            self._rig = rig = Rig(self.classifier, plan, inputs)
            # Off any grid: these checks are about the model itself.
            domain = replace(self.samples.domain, whole=None)
            pool = self._region(inputs, Space(inputs.shape[1:], domain, Float(), self.device))
            codes = examine(rig, pool, self.threat, self.seed, sizes, self.precision)
            plan.batch_size, plan.whole = rig.batches.size, self.samples.domain.whole is not None
            steps = 3 + sum(round.effort for round in schedule(self.rounds, plan, plan.wary))
            plan.shard_size = sizes.shard(plan, steps * min(3, len(self.threat.epsilons)))
            self._size_batches(rig)
            seeded = self.seeded_outputs() if plan.draws > 1 else []
            if seeded and seeded != self.seeded_outputs():
                seeded = []
        findings = [finding(code) for code in codes]
        return Examination(plan, findings, meter.costs["checks"], seeded, traces)

    def traces(self) -> dict[str, str]:
        """Shows a changed constant even where the first samples' outputs do not."""
        with self._steady("traced"):
            tape = Tape(self.classifier, self._firsts(1))
        return {f"{self.device.type}, torch {torch.__version__}": tape.digest()}

    def seeded_outputs(self) -> list[list[float | None]]:
        """One draw for each of the first samples, whatever the batch size."""
        with self._steady("seeded"):
            inputs = self.samples.read(range(min(REPLAYED, len(self.samples))))
            return [self.classifier(x[None].to(self.device))[0].tolist() for x in inputs]

    def audit(
        self, rows: range, plan: Plan, progress: Callable[[float], None] = lambda _: None
    ) -> list[Shard]:
        """One shard for each epsilon, rising. The costs are shared, and go to the first."""
        rig, meter = self._rig_for(plan), Meter(self.classifier.passes)
        work = partial(self._audit, rig=rig, meter=meter, progress=progress)
        audited = self._by_shape(rows, work, purpose=rows.start)
        asked = self.threat.epsilons, self.threat.objective, plan.distrust
        shards: list[Shard] = []
        for pairs in zip(*(sample.records(*asked) for sample in audited), strict=True):
            records = [record for record, _ in pairs]
            files = {record.id: file for record, file in pairs if file}
            codes = dict.fromkeys(code for record in records for code in record.findings)
            costs: dict[str, Cost] = {} if shards else meter.costs
            shards.append(Shard(records, files, costs, [finding(code) for code in codes]))
        return shards

    def answers(self, rows: Sequence[int], plan: Plan) -> list[Answer]:
        """What the model says of these samples when clean."""
        rig = self._rig_for(plan)

        def work(group: list[int], inputs: Tensor) -> list[Answer]:
            return rig.judge.hear(inputs, self._goal(group, inputs, rig)).answers()

        return self._by_shape(rows, work, purpose="answers")

    def replay(
        self, rows: Sequence[int], contents: Sequence[bytes], epsilon: float, plan: Plan
    ) -> list[bool]:
        """Whether each stored file is feasible, and satisfies the predicate on most draws."""
        rig, files = self._rig_for(plan), dict(zip(rows, contents, strict=True))

        def work(group: list[int], inputs: Tensor) -> list[bool]:
            region, goal = self._region(inputs), self._goal(group, inputs, rig)
            ruling = rig.judge.rule_on_files(
                [files[row] for row in group], replace(region, radius=epsilon), goal
            )
            return (ruling.feasible & ruling.hearing.likely).tolist()

        return self._by_shape(rows, work, purpose="replay")

    def _by_shape[T](
        self, rows: Sequence[int], work: Callable[[list[int], Tensor], Iterable[T]], purpose: object
    ) -> list[T]:
        """Does `work` on the rows of each shape, and puts its results back in order."""
        found: dict[int, T] = {}
        with self._steady(purpose):
            for group, inputs in self._groups(rows):
                found.update(zip(group, work(group, inputs), strict=True))
        return [found[row] for row in rows]

    def _audit(
        self,
        rows: list[int],
        inputs: Tensor,
        rig: Rig,
        meter: Meter,
        progress: Callable[[float], None],
    ) -> Iterator[Sample]:
        with meter.stage("clean"):
            goal = self._goal(rows, inputs, rig)
        names, region = [self.samples.ids[row] for row in rows], self._region(inputs)
        how = rig, self.rounds, self.threat.epsilons, self.seed, meter
        shard = ShardAudit(*how, names, region, goal)
        shard.attack(lambda share: progress(share * len(rows)))
        if self.samples.eight_bit and not self.threat.encoding.eight_bit:
            with meter.stage("rounding"):
                shard.test_rounding()
        return shard.samples()

    def _groups(self, rows: Sequence[int]) -> Iterator[tuple[list[int], Tensor]]:
        """The rows of each shape, with their clean inputs."""
        groups: dict[torch.Size, dict[int, Tensor]] = {}
        for row, clean in zip(rows, self.samples.read(rows), strict=True):
            groups.setdefault(clean.shape, {})[row] = clean
        for group in groups.values():
            yield list(group), torch.stack(list(group.values())).to(self.device)

    def _firsts(self, count: int) -> Tensor:
        """From each class in turn, since data is often sorted by class."""
        met: defaultdict[int, Iterator[int]] = defaultdict(itertools.count)
        turns = [next(met[label]) for label in self.samples.labels.tolist()]
        return next(self._groups(np.argsort(turns, kind="stable")[:count].tolist()))[1]

    def _goal(self, rows: list[int], inputs: Tensor, rig: Rig) -> Goal:
        labels = torch.from_numpy(self.samples.labels[rows]).to(self.device)
        aims = self.threat.targets(self.samples, rows, lambda: rig.judge.outputs(inputs), self.seed)
        targets = None if aims is None else aims.to(self.device)
        case = Case(labels, targets, self.samples.class_names, rig.plan.kind)
        return Goal(self.threat.predicate, case, torch.ones_like(labels, dtype=torch.float64))

    def _region(self, inputs: Tensor, space: Space | None = None) -> Region:
        threat = self.threat
        space = space or Space(inputs.shape[1:], self.samples.domain, threat.encoding, self.device)
        return Region(space, threat.norm, threat.epsilons[-1], inputs.flatten(1))

    def _rig_for(self, plan: Plan) -> Rig:
        if self._rig is None or self._rig.plan != plan:
            firsts = self._firsts(_WITNESS_POOL if plan.branches else 1)
            self._rig = Rig(self.classifier, plan, firsts)
            self._size_batches(self._rig)
        return self._rig

    def _size_batches(self, rig: Rig) -> None:
        if self.batch_size and "batch_dependent" not in rig.plan.distrust:
            rig.batches.size = self.batch_size

    @contextmanager
    def _steady(self, purpose: object) -> Iterator[None]:
        """The same draws and the same arithmetic every time."""
        with (
            seeded_model(self.device, self.seed, purpose),
            strict_arithmetic(self.classifier, self.device),
            torch.no_grad(),
        ):
            yield
