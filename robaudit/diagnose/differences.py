"""Holds a gradient against finite differences in random directions.

A random direction sees every element alike, so the difference's error, over its usual size,
estimates how much of the gradient is wrong or missing, wherever that part lies.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from robaudit.chance import Chance, seeded_model
from robaudit.classifier import Classifier
from robaudit.errors import InputError
from robaudit.gradients.oracle import Oracle, Reading
from robaudit.search.trials import Subjects
from robaudit.threat.goal import Goal
from robaudit.threat.region import Region
from robaudit.user_code import is_out_of_memory

# Shares of the inputs' scale, in the order tried. Short ones pass between the kinks of a deep
# network; long ones rise above rounding and low precision. The last is for a feature that varies
# little beside its size, such as a year.
STRIDES = (3e-5, 3e-4, 3e-3, 2e-2, 1e-1, 3e-6)
CLOSE, SOUND = 0.1, 0.3  # errors that need no other stride, and that need no repair
_DIRECTIONS = 3
_BLUR = 0.3
_RESOLUTION = 1e-5  # changes under this share of the scores are lost in float32


@dataclass
class Agreement:
    """For each row."""

    error: Tensor  # at its best stride; infinite where there was nothing to compare
    stride: Tensor
    gradient: Tensor
    size: Tensor  # of the gradient
    connected: bool = True

    @property
    def dead(self) -> Tensor:
        return self.size == 0

    @property
    def flat(self) -> Tensor:
        """Neither the gradient nor any difference shows a slope."""
        return self.error.isinf() & self.size.isfinite() & self.connected

    def wrong(self, limit: float) -> Tensor:
        return (self.error > limit) & ~self.flat & (~self.dead | (not self.connected))

    def departs_from(self, other: Agreement) -> Tensor:
        mine, theirs = self.gradient * self.size[:, None], other.gradient * other.size[:, None]
        return ~((mine - theirs).abs().mean(dim=1) <= CLOSE / 4 * self.size)

    def mended_by(self, check: Callable[[int], Agreement]) -> tuple[Agreement, Tensor]:
        """How another gradient agrees, and the rows it mends. `check` tries so many strides."""
        if (self.error <= CLOSE / 2).all():
            return self, self.error < 0
        other = check(0)
        # The same gradient may yet agree once the outputs are no longer rounded.
        differs = other.departs_from(self) | self.wrong(SOUND)
        if not differs.any():
            return other, differs
        other = check(len(STRIDES))
        better = (self.error > CLOSE / 2) & (other.error < self.error / 2)
        return other, better & differs | ~(self.size > 0) & (other.size > 0)

    def fault(self, rows: Tensor) -> str:
        """The finding that describes those rows."""
        if not self.connected:
            return "gradient_missing"
        if not self.size[rows].isfinite().all():
            return "gradient_not_finite"
        return "gradient_zero" if self.dead[rows].all() else "gradient_wrong"


@contextmanager
def without_rounding(classifier: Classifier) -> Iterator[None]:
    """Rounding that the spec declares has a known surrogate; the rest is what needs checking."""
    classifier.smooth = True
    try:
        yield
    finally:
        classifier.smooth = False


def inside(region: Region, chance: Chance) -> Tensor:
    """Points off the clean inputs and the domain's edges, where elements tie and sit on kinks."""
    below, above = region.room
    delta = below.lerp(above, chance.uniform(region.origin.shape[1], like=region.origin))
    share = (region.radius / region.norm.measure(delta)).nan_to_num(0).clamp(max=1)
    return region.origin + delta * share / 2


def scale(region: Region) -> Tensor:
    """How far each element ranges in practice; zero if it is frozen."""
    space = region.space
    size = region.origin.abs()
    # An image's elements are of one kind. A table's or a signal's may each have their own unit.
    is_image = len(space.shape) > 2
    size = size.mean(dim=1, keepdim=True) if is_image else size + region.radius
    span = (space.high - space.low).minimum(8 * size + region.radius)
    return span if space.frozen is None else span * ~space.frozen


def ladder(region: Region, first: float = 0.0) -> list[Tensor]:
    """The steps to try, from the stride that is known to suit the model if there is one."""
    strides = sorted(STRIDES, key=lambda stride: stride != first)
    return [stride * scale(region) for stride in strides]


def agreement(
    oracle: Oracle, points: Tensor, steps: Sequence[Tensor], goal: Goal, chance: Chance
) -> Agreement:
    """Tries each of `steps`, one length for each element, on the rows that have yet to agree."""
    error, stride = torch.full_like(goal.unit, inf), torch.zeros_like(goal.unit, dtype=torch.int64)
    backward = oracle.passes.backward
    try:
        with seeded_model(points.device):
            reading = oracle.read(points, goal, _BLUR)
    except (InputError, RuntimeError) as failure:  # the model ran before, without a gradient
        if is_out_of_memory(failure):
            raise
        return Agreement(
            error, stride, torch.zeros_like(points), torch.zeros_like(error), connected=False
        )

    signs = chance.signs(_DIRECTIONS, points.shape[1], like=points)
    rows = torch.arange(len(points), device=points.device)
    for number, step in enumerate(steps):
        moves = (signs * step.expand_as(points)[:, None])[rows].transpose(0, 1)
        found = _error(oracle, points[rows], moves, goal[rows], reading[rows])
        stride[rows] = torch.where(found < error[rows], number, stride[rows])
        error[rows] = error[rows].fmin(found)
        if not (error > CLOSE).any():
            break
        if oracle.draws == 1:  # a randomized model repeats its noise only for the same batch
            rows = (error > CLOSE).nonzero()[:, 0]
    connected = oracle.passes.backward > backward
    return Agreement(error, stride, reading.gradient, reading.size, connected)


def spot_error(oracle: Oracle, subjects: Subjects, stride: float, chance: Chance) -> Tensor:
    """The error of the clean gradient, by one-sided differences at one stride."""
    region, clean = subjects.region, subjects.clean
    moves = chance.signs(_DIRECTIONS, region.origin.shape[1], like=region.origin).transpose(0, 1)
    step = stride * scale(region)
    # Up to ten times as far for a sample whose gentle slope would be lost in rounding.
    rise = torch.linalg.vector_norm(step * clean.gradient, dim=1) * clean.size
    longer = (20 * _resolution(clean) / rise).nan_to_num(1).clamp(1, 10)
    ends = torch.addcmul(region.origin, moves, step.mul_(longer[:, None].float()))
    ends.clamp_(region.space.low, region.space.high)
    rises = torch.stack([oracle.look(end, subjects.goal).drive for end in ends]) - clean.drive
    return _relative(rises, ends.sub_(region.origin), clean)


def _error(oracle: Oracle, points: Tensor, moves: Tensor, goal: Goal, reading: Reading) -> Tensor:
    """`moves` is [directions, rows, elements]."""
    ends = torch.stack([points + moves, points - moves]).clamp_(oracle.space.low, oracle.space.high)
    if oracle.draws == 1:
        rows = torch.arange(len(points), device=points.device).repeat(2 * len(moves))
        drives = oracle.look(ends.flatten(0, 2), goal[rows], _BLUR).drive
    else:  # one call each, from one seed, so that a randomized model repeats its noise
        same_noise = seeded_model(points.device)(oracle.look)
        drives = torch.cat([same_noise(end, goal, _BLUR).drive for end in ends.flatten(0, 1)])
    up, down = drives.view(2, len(moves), -1)
    return _relative(up - down, ends[0] - ends[1], reading)


def _relative(rises: Tensor, moves: Tensor, reading: Reading) -> Tensor:
    """Root mean square of what the gradient failed to predict, over that of the change."""
    terms = moves * reading.gradient
    missed = rises - terms.sum(dim=2) * reading.size
    expected = torch.linalg.vector_norm(terms[0], dim=1) * reading.size
    signal = rises.square().mean(dim=0).sqrt().maximum(expected)
    error = (missed.square().mean(dim=0).sqrt() / signal).nan_to_num(inf, inf)
    return error.masked_fill(signal <= _resolution(reading), inf)


def _resolution(reading: Reading) -> Tensor:
    return _RESOLUTION * reading.scores.abs().median(dim=1).values
