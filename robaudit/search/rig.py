"""Sets up the judge and the search's views of one classifier, as a plan says."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from robaudit.batches import Batches
from robaudit.classifier import Classifier
from robaudit.gradients.branches import BranchOracle
from robaudit.gradients.estimated import EstimatedOracle
from robaudit.gradients.fast.twin import fast_copy
from robaudit.gradients.oracle import Oracle
from robaudit.gradients.traced import ScriptOracle, TracedOracle
from robaudit.results.plan import Plan
from robaudit.search.loop import Oracles
from robaudit.threat.region import Region, Space
from robaudit.verify import Judge

# Where elements compete for the budget, it goes to one rival for a maximum, and a share of the
# slope would undersell that. A flat background ties hundreds, so only this many count in full.
_IN_FULL = 4


class Rig:
    def __init__(self, classifier: Classifier, plan: Plan, firsts: Tensor) -> None:
        """`firsts` are the first few inputs of each class that have the shape of the very first."""
        self.classifier, self.plan = classifier, plan
        self.firsts, self.example = firsts, firsts[:1]
        self.batches = Batches(plan.batch_size)
        self._copies: dict[tuple[bool, bool], Callable[[Tensor], Tensor]] = {}

    @property
    def judge(self) -> Judge:
        return Judge(self.classifier, self.batches, randomized=self.plan.draws > 1)

    def native(self, space: Space, precision: str = "original") -> Oracle:
        model: Callable[[Tensor], Tensor] = self.classifier
        reduced = precision == "bfloat16"
        if precision != "original":
            if (kind := (reduced, self.plan.kernels)) not in self._copies:
                self._copies[kind] = fast_copy(self.classifier, self.example, *kind)
            model = self._copies[kind]
        passes, noise = self.classifier.passes, self.plan.noise if reduced else 0.0
        return Oracle(model, passes, space, self.batches, self.plan.draws, noise=noise)

    def traced(self, space: Space) -> TracedOracle:
        return TracedOracle(**vars(self.native(space)), tap=self.plan.tap)

    def along(self, row: int, space: Space) -> BranchOracle:
        return BranchOracle(**vars(self.native(space)), example=self.firsts[row])

    def oracles(
        self, region: Region, widths: Sequence[float] = (), traced: bool = False
    ) -> Oracles:
        """`traced` asks for that even where the plan does not."""
        plan, space = self.plan, region.space
        # Long enough to cross a step of any 8-bit rounding inside the model.
        stride = max(region.spread, min(region.radius, (space.bounds[1] - space.bounds[0]) / 128))
        estimated = EstimatedOracle(**vars(self.native(space)), blocks=plan.blocks, stride=stride)
        if plan.gradient == "estimated":
            return Oracles(estimated, estimated, estimated)
        if traced or plan.gradient == "traced":
            views: list[Oracle] = [self.traced(space)] * 2
        elif self.classifier.scripted:
            views = [ScriptOracle(**vars(self.native(space)))] * 2
        else:
            full = "float32" if plan.copy == "bfloat16" else plan.copy
            views = [self.native(space, precision) for precision in (full, plan.copy)]
        jitter = plan.jitter * region.spread
        soften = partial(replace, widths=widths, in_full=1 if region.norm.is_box else _IN_FULL)
        exact, fast = (soften(view, jitter=jitter) for view in views)
        takers = plan.branches if space.shape == self.example.shape[1:] else []
        branches = [soften(self.along(row, space)) for row in takers]
        return Oracles(exact, fast, estimated, branches)

    @cached_property
    def weights(self) -> Tensor:
        """Of an affine model: each class's gradient."""
        with torch.enable_grad():
            point = self.example.clone().requires_grad_()
            outputs = self.classifier(point)[0]
            scores = outputs.log() if self.plan.kind == "probabilities" else outputs
            rows = [torch.autograd.grad(score, point, retain_graph=True)[0] for score in scores]
        self.classifier.passes.backward += len(rows)
        return torch.cat(rows).flatten(1).double()
