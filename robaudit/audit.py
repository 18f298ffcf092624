"""One classifier, its samples and a threat: all that the commands ask of the search."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from robaudit.attacks import Stage, rounds_of
from robaudit.chance import seeded_model
from robaudit.classifier import Classifier
from robaudit.data.samples import Samples
from robaudit.diagnose.examine import Examiner
from robaudit.diagnose.findings import finding
from robaudit.encodings import Float
from robaudit.goal import Goal
from robaudit.gradients.tape import Tape
from robaudit.meter import Meter
from robaudit.plan import Examination, Plan
from robaudit.predicates import Case, Python
from robaudit.records import Answer, Finding, Shard
from robaudit.region import Region, Space
from robaudit.rig import Rig
from robaudit.schedule import schedule
from robaudit.shard import ShardAudit
from robaudit.sizing import Sizes
from robaudit.threat import Threat

_WITNESS_POOL = 32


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
        self.classifier, self.samples, self.threat = classifier.to(device), samples, threat
        self.rounds, self.seed = rounds_of(attacks), seed
        self.device, self.batch_size, self.precision = device, batch_size, precision
        self._rig: Rig | None = None

    def examine(self) -> Examination:
        """Checks the model as a whole, on the first few samples."""
        meter = Meter(self.classifier.passes)
        with meter.stage("checks"), self._steady("examine"):
            _, inputs = next(self._groups(range(min(_WITNESS_POOL, len(self.samples)))))
            sizes = Sizes(*Tape(self.classifier, inputs[:1]).size(), inputs[0].numel(), self.device)
            plan = Plan(
                kind=self.classifier.output,
                batch_size=self.batch_size or sizes.batch,
                shard_size=1,
                blocks=sizes.blocks,
            )
            codes = self._examine(self._rig_for(plan), inputs, sizes)
            steps = 3 + sum(round.effort for round in schedule(self.rounds, plan))
            plan.shard_size = sizes.shard(plan, steps * min(3, len(self.threat.epsilons)))
        return Examination(
            plan, [finding(code) for code in dict.fromkeys(codes)], meter.costs["checks"]
        )

    def _examine(self, rig: Rig, inputs: Tensor, sizes: Sizes) -> list[str]:
        plan, threat = rig.plan, self.threat
        for pool in (inputs[: sizes.witnesses], inputs):
            if len(usable := pool[rig.judge.outputs(pool).isfinite().all(dim=1)]):
                break
        else:
            plan.gradient, plan.distrust = "estimated", ["non_finite_outputs"]
            return plan.distrust
        witnesses = usable[torch.arange(sizes.witnesses) % len(usable)].flatten(1)
        # Off any grid, and with the whole of its noise: these checks are about the model itself.
        space = Space(
            inputs.shape[1:], replace(self.samples.domain, whole=None), Float(), self.device
        )
        rig.batches.size = max(rig.batches.size, sizes.witnesses)
        examiner = Examiner(
            rig,
            Region(space, threat.norm, threat.epsilons[-1], witnesses),
            self.samples.class_names,
            self.seed,
        )
        examiner.check_calls()
        examiner.choose_gradient(threat.predicate.ordinal)
        examiner.calibrate(threat.epsilons)
        examiner.choose_copy(self.precision, sizes.products)
        examiner.check_scale()
        examiner.post_sentinel()
        examiner.check_affine()
        rig.batches.size = plan.batch_size = min(plan.batch_size, rig.batches.size)
        if isinstance(threat.predicate, Python):
            case = replace(
                examiner.goal.case, targets=examiner.goal.case.labels if threat.targeted else None
            )
            plan.blind = threat.predicate.ask(examiner.clean, case).dtype == torch.bool
        return examiner.codes

    def audit(
        self, rows: range, plan: Plan, progress: Callable[[float], None] | None = None
    ) -> list[Shard]:
        """One shard for each epsilon, rising. Shared costs go to the first."""
        rig, meter = self._rig_for(plan), Meter(self.classifier.passes)
        found: list[dict] = [{} for _ in self.threat.epsilons]
        with self._steady(rows.start):
            for group, inputs in self._groups(rows):
                with meter.stage("clean"):
                    goal = self._goal(group, inputs, rig)
                names = [self.samples.ids[row] for row in group]
                work = ShardAudit(
                    rig,
                    self.threat,
                    self.rounds,
                    self.seed,
                    meter,
                    self._space(inputs),
                    names,
                    inputs.flatten(1),
                    goal,
                )
                work.attack(lambda share, size=len(group): progress and progress(share * size))
                for answers, records in zip(
                    found, work.records(self.samples.eight_bit), strict=True
                ):
                    answers.update(zip(group, records, strict=True))
        shards = []
        for answers in found:
            pairs = [answers[row] for row in rows]
            codes = dict.fromkeys(code for record, _ in pairs for code in record.findings)
            files = {record.id: file for record, file in pairs if file}
            costs = {} if shards else meter.costs
            shards.append(
                Shard([record for record, _ in pairs], files, costs, [*map(finding, codes)])
            )
        return shards

    def answers(self, rows: Sequence[int], plan: Plan) -> list[Answer]:
        """What the model says of these samples when clean."""
        rig, found = self._rig_for(plan), {}
        with self._steady("answers"):
            for group, inputs in self._groups(rows):
                hearing = rig.judge.hear(inputs, self._goal(group, inputs, rig))
                found.update(zip(group, hearing.answers(), strict=True))
        return [found[row] for row in rows]

    def survey(self, plan: Plan) -> tuple[int, int, list[Finding]]:
        """How many are correct of a few clean samples, how many those are, and what they show."""
        count = min(len(self.samples), max(16, min(500, 10 * plan.shard_size)))
        rows = [row * len(self.samples) // count for row in range(count)]
        predictions = [answer.prediction for answer in self.answers(rows, plan)]
        correct = int((self.samples.labels[rows] == predictions).sum())
        return correct, count, [finding("non_finite_outputs")] * (None in predictions)

    def replay(
        self, rows: Sequence[int], contents: Sequence[bytes], epsilon: float, plan: Plan
    ) -> list[bool]:
        """Whether the judge accepts each stored file as its sample's counterexample."""
        rig, files, verdicts = self._rig_for(plan), dict(zip(rows, contents, strict=True)), {}
        with self._steady("replay"):
            for group, inputs in self._groups(rows):
                region = Region(self._space(inputs), self.threat.norm, epsilon, inputs.flatten(1))
                ruling = rig.judge.rule_on_files(
                    [files[row] for row in group], region, self._goal(group, inputs, rig)
                )
                holds = ruling.feasible & ruling.hearing.likely
                verdicts.update(zip(group, holds.tolist(), strict=True))
        return [verdicts[row] for row in rows]

    def _groups(self, rows: Sequence[int]) -> Iterator[tuple[list[int], Tensor]]:
        """The rows of each shape, with their clean inputs."""
        groups: dict[torch.Size, dict[int, Tensor]] = {}
        for row, clean in zip(rows, self.samples.read(rows), strict=True):
            groups.setdefault(clean.shape, {})[row] = clean
        for group in groups.values():
            yield list(group), torch.stack(list(group.values())).to(self.device)

    def _goal(self, rows: list[int], inputs: Tensor, rig: Rig) -> Goal:
        labels = torch.from_numpy(self.samples.labels[rows]).to(self.device)
        targets = self.threat.targets(
            self.samples, rows, lambda: rig.judge.outputs(inputs), self.seed
        )
        case = Case(
            labels,
            None if targets is None else targets.to(self.device),
            self.samples.class_names,
            rig.plan.kind,
        )
        return Goal(self.threat.predicate, case, torch.ones_like(labels, dtype=torch.float64))

    def _space(self, inputs: Tensor) -> Space:
        return Space(inputs.shape[1:], self.samples.domain, self.threat.encoding, self.device)

    def _rig_for(self, plan: Plan) -> Rig:
        if self._rig is None or self._rig.plan != plan:
            self._rig = Rig(self.classifier, plan, self.samples.read([0])[0][None].to(self.device))
            if self.batch_size and "batch_dependent" not in plan.distrust:
                self._rig.batches.size = self.batch_size
        return self._rig

    @contextmanager
    def _steady(self, purpose: object) -> Iterator[None]:
        """The same draws and the same arithmetic every time. TF32 would not be full precision."""
        with (
            seeded_model(self.device, self.seed, purpose),
            torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
            torch.no_grad(),
        ):
            yield
