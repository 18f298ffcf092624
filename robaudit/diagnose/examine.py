"""Examines a model on a few witnesses, and makes the plan that all its samples then follow."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from robaudit import accelerate
from robaudit.attacks.base import Attack, Round
from robaudit.attacks.descent import Descent, Vertex
from robaudit.attacks.square import RandomWindows
from robaudit.cascade import Cascade
from robaudit.chance import Chance, seeded_model
from robaudit.diagnose import differences, outputs
from robaudit.diagnose.differences import CLOSE, SOUND, STRIDES, Agreement
from robaudit.goal import Goal
from robaudit.gradients.oracle import Oracle
from robaudit.gradients.soften import Recorded, widths_between
from robaudit.gradients.tape import Tape
from robaudit.ledger import Ledger, Result, Subjects
from robaudit.meter import Meter
from robaudit.norms import Linf
from robaudit.predicates import Case, Misclassified
from robaudit.region import Region
from robaudit.rig import Rig
from robaudit.search import Oracles
from robaudit.user_code import is_out_of_memory

GRADIENT_DRAWS = 8
_SENTINEL_QUERIES = 10
# Every operation is known, so only rounding stands between such a trace's gradient and the truth.
_LIMIT_FOR_A_WHOLE_TRACE = 0.7


class Examiner:
    """Each step reads the witnesses and amends `rig.plan`. Findings are collected in `codes`."""

    def __init__(self, rig: Rig, region: Region, class_names: list[str], seed: int) -> None:
        self.rig, self.plan, self.region, self.seed = rig, rig.plan, region, seed
        self.space, self.codes = region.space, list[str]()
        self.names = [str(row) for row in range(len(region.origin))]
        self.points = differences.inside(region, self._chance("point"))
        self.clean = self._outputs(region.origin)
        if self.plan.kind == "logits" and outputs.are_probabilities(self.clean):
            self.plan.kind = "probabilities"
            self.codes.append("outputs_are_probabilities")
        # Its own predictions as labels make every witness fit to attack, whatever the threat.
        case = Case(self.clean.argmax(dim=1), None, class_names, self.plan.kind)
        self.clean_scores = case.scores(self.clean)
        self.goal = Goal(Misclassified(), case, case.labels).measured_in(self.clean_scores)

    def check_calls(self) -> None:
        origin = self.region.origin
        if outputs.differ(self.clean, self._outputs(origin), 1e-4):
            self.plan.draws = GRADIENT_DRAWS
            self.codes.append("randomized")
            return
        alone = torch.cat([self._outputs(origin[:1]), self._outputs(origin[-1:])])
        if outputs.differ(self.clean[[0, -1]], alone, outputs.noise_share(self.rig.classifier)):
            self.rig.batches.size = 1
            self._distrust("batch_dependent")

    def choose_gradient(self, ordinal: bool) -> None:
        plan, rig = self.plan, self.rig
        with differences.without_rounding(rig.classifier):
            with seeded_model(self.points.device):
                tape = Tape(rig.classifier, self.space.unflatten(self.points))
            tap, distorted = outputs.find_tap(tape, self.goal.case.scores(tape.output))
            # A predicate on values can go by the logits only where a softmax made the outputs.
            softmax = outputs.are_probabilities(tape.output)
            plan.tap = tap if softmax or (distorted and ordinal) else 0
            plan.error_limit = SOUND
            if distorted and plan.tap:
                plan.gradient = "traced"
                self.codes.append("outputs_saturated")
                self.clean_scores = (
                    rig.traced(self.space).look(self.region.origin, self.goal).scores
                )
                self.goal = self.goal.measured_in(self.clean_scores)
                found = self._agreement(rig.traced(self.space))
            else:
                plan.wary |= distorted
                found = self._repaired(self._agreement(rig.native(self.space)))
            if self._is_whole(tape):
                plan.error_limit = _LIMIT_FOR_A_WHOLE_TRACE
        self._weigh(found)

    def _repaired(self, native: Agreement) -> Agreement:
        """Takes the traced gradient where it mends any witness."""
        if (native.error <= CLOSE / 2).all():
            return native
        traced = self._agreement(self.rig.traced(self.space))
        mended = (traced.error < native.error / 2) & (native.error > CLOSE / 2)
        mended |= (native.dead | ~native.size.isfinite()) & (traced.size > 0)
        if not mended.any():
            return native
        self.plan.gradient, self.plan.wary = "traced", True
        self.codes.append(native.fault(mended))
        return traced

    def _is_whole(self, tape: Tape) -> bool:
        """Whether the trace also explains another input, so that nothing happens outside it."""
        other = self.space.unflatten(self.region.origin)
        self.rig.classifier.passes.forward += len(other)
        try:
            with seeded_model(other.device):
                replayed = tape.replay(other)
            with seeded_model(other.device):
                return not outputs.differ(self.rig.classifier(other), replayed, 1e-4)
        except RuntimeError:
            return False

    def _weigh(self, found: Agreement) -> None:
        plan, witnesses = self.plan, len(self.points)
        limit = plan.error_limit if plan.gradient == "traced" else SOUND
        sound = found.error <= limit
        if found.flat.all():
            plan.wary = True
            self._distrust("flat_outputs")
        elif found.wrong(limit).sum() > witnesses / 4 or sound.sum() < witnesses / 4:
            self._estimate()
        elif plan.draws == 1 and not self.rig.classifier.rounds:
            plan.stride = STRIDES[int(found.stride[sound].mode().values)]
            plan.usual_error = float(found.error[sound].median())

    def calibrate(self, epsilons: Sequence[float]) -> None:
        if self.plan.gradient == "estimated":
            return
        oracle = self.rig.oracles(self.region).exact
        self.reading = oracle.read(self.points, self.goal)
        clean, scores = self._recorded(oracle, self.region.origin)
        # Softening is out of place, which changes a model that counts on editing in place.
        centred = (s - s.mean(dim=1, keepdim=True) for s in (self.clean_scores, scores))
        harmless = self.plan.draws > 1 or not outputs.differ(*centred, 0.05)
        for epsilon in epsilons:
            region = replace(self.region, radius=epsilon)
            moved, _ = self._recorded(oracle, region.seen(region.best_step(self.reading.gradient)))
            self.plan.widths.append(widths_between(clean, moved) if harmless else [])

    def _recorded(self, oracle: Oracle, points: Tensor) -> tuple[Recorded, Tensor]:
        layers = Recorded()
        with torch.enable_grad(), seeded_model(points.device):
            batch = self.space.unflatten(points).detach().requires_grad_()
            return layers, oracle.forward(batch, self.goal, layers)[1].detach()

    def choose_copy(self, precision: str, products: float) -> None:
        if precision == "original" or self.plan.gradient != "native" or self.plan.draws > 1:
            return
        if self.plan.distrust or not self._agrees("float32", 1e-3, 0.99):
            return
        self.plan.copy = "float32"
        worth = precision == "auto" and accelerate.prefers_bfloat16(self.points.device, products)
        if (worth or precision == "bfloat16") and self._agrees("bfloat16", 0.05, 0.8):
            self.plan.copy = "bfloat16"

    def _agrees(self, precision: str, share: float, cosine: float) -> bool:
        try:
            copy = self.rig.native(self.space, precision).read(self.points, self.goal)
        except Exception as failure:  # any model may fail to copy, or to run in another format
            if is_out_of_memory(failure):
                raise
            return False
        original = self.reading
        alike = torch.cosine_similarity(copy.gradient, original.gradient) >= cosine
        finite = bool(copy.scores.isfinite().all())
        close = finite and not outputs.differ(original.scores, copy.scores, share)
        return close and bool((alike | (original.size == 0)).all())

    def check_scale(self) -> None:
        """A gradient can be exact, and still say nothing about a step as long as an attack's."""
        if self.plan.gradient == "estimated" or self.plan.draws > 1 or self.rig.classifier.rounds:
            return
        oracles = self._oracles()
        spread = (
            torch.full_like(self.points, self.region.spread) * differences.scale(self.region).sign()
        )
        if self._agreement(oracles.exact, [spread / 4]).error.median() <= 0.5:
            return
        plain = self._removed(Descent(1, "random", soft=(1, 1)), oracles)
        self.plan.jitter = 0.5
        averaged = self._removed(Descent(1, "random", soft=(1, 1)), self._oracles())
        if (averaged > 1.3 * plain).sum() <= len(plain) / 2:
            self.plan.jitter = 0.0
            return
        self.plan.wary, self.plan.stride = True, 0.0
        self.codes.append("gradient_noisy")
        if self._agreement(self._oracles().exact, [spread]).error.median() > 0.5:
            self._estimate()

    def post_sentinel(self) -> None:
        """Sets a few random queries against a few steps of descent."""
        witnesses = len(self.points)
        noisy = self._outputs(self.points).argmax(dim=1) != self.goal.case.labels
        if noisy.sum() >= 0.75 * witnesses:
            self.codes.append("broken_by_noise")
        if self.plan.gradient == "estimated" or not self.region.radius:
            return
        oracles = self._oracles()
        descent = self._removed(Descent(4, soft=(0.6, 0.15)), oracles)
        growth = descent / self._removed(Descent(1, soft=(0.5, 0.5)), oracles)
        self.plan.rugged = bool((growth > 2).sum() >= witnesses / 2)
        queries = self._removed(RandomWindows(_SENTINEL_QUERIES), oracles)
        if (queries > 1.2 * descent + 0.01).sum() >= max(2, witnesses / 4):
            self.plan.wary = True
            self.codes.append("gradient_free_stronger")
            if (queries > 2 * descent + 0.01).sum() >= 0.75 * witnesses:
                self._estimate()
        elif descent.max() < 1:
            everywhere = Region(
                self.space, Linf(), float(differences.scale(self.region).max()), self.region.origin
            )
            if self._removed(Descent(10, size=0.5, soft=(1, 1)), oracles, everywhere).max() < 1:
                self.plan.wary = True
                self.codes.append("unbounded_attack_fails")

    def check_affine(self) -> None:
        if self.plan.gradient != "native" or self.plan.draws > 1 or self.clean.shape[1] == 2:
            return
        scores = self.goal.case.scores
        ends = self.clean_scores + self.reading.scores.roll(1, 0)
        middle = scores(self._outputs((self.region.origin + self.points.roll(1, 0)) / 2))
        centred = (values - values.mean(dim=1, keepdim=True) for values in (ends / 2, middle))
        self.plan.affine = not outputs.differ(*centred, 1e-4)

    def _removed(self, attack: Attack, oracles: Oracles, region: Region | None = None) -> Tensor:
        """The share of each witness's margin that an attack removes, up to all of it."""
        rows = torch.arange(len(self.points), device=self.points.device)
        # The sentinel's records are dropped, so any gradient will do for their linear gains.
        clean = replace(self.reading, scores=self.clean_scores)
        subjects = Subjects(rows, self.region.origin, self.goal, self.goal.unit, clean)
        results = [Result() for _ in self.names]
        ledger = Ledger(subjects, region or self.region, self.rig.judge, self.names, results)
        before = ledger.margin
        Cascade([Round("checks", attack)], oracles, self.seed).run(
            ledger, Meter(self.rig.classifier.passes)
        )
        return (1 - ledger.margin / before).nan_to_num(1).clamp(max=1).masked_fill(~ledger.open, 1)

    def _oracles(self) -> Oracles:
        return self.rig.oracles(self.region, self.plan.widths[-1])

    def _agreement(self, oracle: Oracle, steps: Sequence[Tensor] = ()) -> Agreement:
        steps = steps or [stride * differences.scale(self.region) for stride in STRIDES]
        return differences.agreement(
            oracle, self.points, steps, self.goal, self._chance("direction")
        )

    def _estimate(self) -> None:
        self.plan.gradient, self.plan.jitter, self.plan.stride = "estimated", 0.0, 0.0
        self._distrust("gradient_unusable")

    def _distrust(self, code: str) -> None:
        self.plan.distrust.append(code)
        self.codes.append(code)

    def _outputs(self, points: Tensor) -> Tensor:
        return self.rig.judge.outputs(self.space.unflatten(points))

    def _chance(self, purpose: str) -> Chance:
        return Chance(self.seed, self.names, purpose)
