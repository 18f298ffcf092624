"""Outputs and gradients for the search, by autograd."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from math import nan
from typing import Self

import torch
from torch import Tensor

from robaudit.batches import Batches
from robaudit.gradients.leaders import RunnersUp
from robaudit.gradients.soften import Softened
from robaudit.results.records import Passes
from robaudit.rows import Rows
from robaudit.threat.goal import Goal
from robaudit.threat.predicates.base import Case
from robaudit.threat.region import Region, Space

_JITTER_DRAWS = 16
PLAIN = nullcontext()


@dataclass
class Reading(Rows):
    outputs: Tensor
    scores: Tensor
    drive: Tensor
    # Scaled to a mean magnitude of one, so that no attack meets underflow. Zero where it is not
    # finite; `size` is the true mean magnitude, and is NaN there.
    gradient: Tensor = field(default_factory=Tensor)
    size: Tensor = field(default_factory=Tensor)

    @property
    def has_gradient(self) -> bool:
        return len(self.size) > 0

    def gain(self, step: Tensor) -> Tensor:
        """What the gradient predicts that `step` adds to the drive."""
        return torch.linalg.vecdot(step, self.gradient) * self.size

    def best_gain(self, region: Region) -> Tensor:
        """The same, for the best step that `region` allows."""
        return self.gain(region.best_step(self.gradient))

    def with_gradient(self, gradient: Tensor, unit: Tensor) -> Self:
        """`gradient` is that of the drive over `unit`."""
        scratch = gradient.abs()
        size = scratch.mean(dim=1, keepdim=True)
        self.gradient = torch.div(gradient, size, out=scratch).nan_to_num_(0, 0, 0)
        self.size = (size[:, 0] * unit).nan_to_num(nan, nan)
        return self


@dataclass
class Oracle:
    model: Callable[[Tensor], Tensor]
    passes: Passes
    space: Space
    batches: Batches
    draws: int = 1
    jitter: float = 0.0  # gradients are averaged over uniform noise this far each way
    widths: Sequence[float] = ()
    in_full: int = 1  # rivals for a softened maximum that each get its whole slope
    noise: float = 0.0  # in its margins, in the goal's units
    runner_up: int = 0  # of those that make up a score, the member to raise in the leader's place

    def look(self, points: Tensor, goal: Goal, blur: float | None = None) -> Reading:
        outputs, scores = self._heard(points, goal)
        return Reading(outputs, scores, goal.drive(scores, blur))

    def read(
        self,
        points: Tensor,
        goal: Goal,
        blur: float | None = None,
        softness: float = 0.0,
        copies: int = 1,
    ) -> Reading:
        """As `look`, with the gradient of the goal's drive.

        Rows may come in runs of `copies` that differ only in their way, and share a forward pass.
        """
        widths = [softness * width for width in self.widths] if softness else ()

        def work(rows: slice) -> list[Tensor]:
            rows = slice(rows.start * copies, rows.stop * copies)
            batch = self._around(self.space.unflatten(points[rows][::copies]))
            return _mean(self._differentiate(each, goal[rows], blur, widths) for each in batch)

        outputs, scores, drive, gradient = self.batches.map(work, len(points) // copies)
        reading = self.look(points, goal, blur) if self.jitter else Reading(outputs, scores, drive)
        return reading.with_gradient(gradient, goal.unit)

    def forward(
        self, batch: Tensor, case: Case, mode: AbstractContextManager = PLAIN
    ) -> tuple[Tensor, Tensor]:
        """The model's outputs, and the scores that the search goes by."""
        with mode:
            outputs = self.model(batch)
        return outputs, case.scores(outputs)

    def scores(self, points: Tensor, goal: Goal, outputs: Tensor) -> Tensor:
        """Given the model's `outputs` for `points`."""
        return goal.case.scores(outputs)

    @torch.no_grad()
    def _heard(self, points: Tensor, goal: Goal) -> list[Tensor]:
        def work(rows: slice) -> list[Tensor]:
            batch = self.space.unflatten(points[rows])
            return _mean(list(self.forward(batch, goal.case)) for _ in range(self.draws))

        return self.batches.map(work, len(points))

    def _around(self, batch: Tensor) -> Iterator[Tensor]:
        if not self.jitter:
            yield from [batch] * self.draws
            return
        # The same noise for every row, so that no result depends on the batch.
        generator = torch.Generator().manual_seed(0)
        for _ in range(_JITTER_DRAWS):
            noise = torch.rand(batch.shape[1:], generator=generator).to(batch.device) * 2 - 1
            yield (batch + self.jitter * noise).clamp_(*self.space.bounds)

    def _differentiate(
        self, batch: Tensor, goal: Goal, blur: float | None, widths: Sequence[float]
    ) -> list[Tensor]:
        copies = len(goal.unit) // len(batch)
        with torch.enable_grad():
            batch = batch.detach().requires_grad_()
            outputs, scores = self.forward(batch, goal.case, self._mode(widths, goal.case))
            if copies > 1:
                outputs, scores = (x.repeat_interleave(copies, 0) for x in (outputs, scores))
            drive = goal.drive(scores, blur)
            # In units, so that a model's scale can neither overflow nor underflow it.
            totals = (drive / goal.unit).view(-1, copies).sum(dim=0)
            slopes = [self._slope(total, batch, keep=copies > 1) for total in totals]
        gradient = torch.stack(slopes, dim=1).flatten(0, 1) if copies > 1 else slopes[0]
        return [outputs.detach(), scores.detach(), drive.detach(), gradient.flatten(1)]

    def _mode(self, widths: Sequence[float], case: Case) -> AbstractContextManager:
        if self.runner_up:
            return RunnersUp(self.runner_up, len(case.labels) * len(case.class_names))
        return Softened(widths, self.in_full) if widths else PLAIN

    def _slope(self, total: Tensor, batch: Tensor, keep: bool) -> Tensor:
        if not total.requires_grad:
            return torch.zeros_like(batch)
        (slope,) = torch.autograd.grad(total, batch, retain_graph=keep, materialize_grads=True)
        self.passes.backward += len(batch)
        return slope


def _mean(draws: Iterator[list[Tensor]]) -> list[Tensor]:
    total, count = next(draws), 1
    for draw in draws:
        total, count = [a + b for a, b in zip(total, draw, strict=True)], count + 1
    return total if count == 1 else [part / count for part in total]
