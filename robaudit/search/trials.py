"""Puts candidates before the judge, and writes its rulings beside what was proposed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from robaudit.gradients.oracle import Reading
from robaudit.results.records import Counterexample, Displacement, Trial
from robaudit.rows import Rows
from robaudit.threat.goal import Goal
from robaudit.threat.region import Region
from robaudit.verify import Judge

Ruled = tuple[Trial, float, Counterexample | None]


@dataclass
class Subjects(Rows):
    """The samples under attack."""

    index: Tensor  # into the shard
    region: Region
    goal: Goal
    loss: Tensor  # on the judge's clean outputs
    clean: Reading  # the search's, with the true gradient


def trials(
    judge: Judge, subjects: Subjects, stages: Sequence[str], proposed: Tensor, delta: Tensor
) -> Iterator[Ruled]:
    """For each feasible `delta`: its trial, its margin, and its file if it is a counterexample."""
    goal, clean = subjects.goal, subjects.clean
    ruling = judge.rule(subjects.region.candidate(delta), subjects.region, goal)
    hearing, objective = ruling.hearing, goal.objective
    margins = goal.margin(hearing.outputs).nan_to_num(inf, inf).masked_fill(~ruling.feasible, inf)
    slope = goal.predicate.loss(clean.drive)[1] * clean.size
    columns = zip(
        hearing.answers(),
        stages,
        _displacements(proposed, clean.gradient, slope),
        _displacements(ruling.realized, clean.gradient, slope),
        (goal.loss(hearing.outputs) - subjects.loss).tolist(),
        ruling.checks,
        ruling.success.tolist(),
        hearing.draws(),
        strict=True,
    )
    made = (
        Trial(said.prediction, said.confidence, said.outputs, stage, objective, *rest)
        for said, stage, *rest in columns
    )
    return zip(made, margins.tolist(), ruling.counterexamples, strict=True)


def _displacements(deltas: Tensor, gradient: Tensor, slope: Tensor) -> list[Displacement]:
    size = deltas.abs()
    columns = (
        size.amax(dim=1),
        torch.linalg.vector_norm(size, dim=1),
        size.sum(dim=1),
        size.sign_().sum(dim=1).nan_to_num_(0).long(),
        torch.linalg.vecdot(deltas.to(gradient.dtype), gradient) * slope,
    )
    return list(map(Displacement, *(column.tolist() for column in columns), strict=True))
