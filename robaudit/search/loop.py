"""The one loop that every attack runs in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf

import torch
from torch import Tensor

from robaudit.attacks.base import Round, State
from robaudit.chance import Chance
from robaudit.gradients.branches import BranchOracle
from robaudit.gradients.oracle import Oracle, Reading
from robaudit.rows import Rows
from robaudit.search.ledger import Ledger, best_rows
from robaudit.threat.goal import Goal
from robaudit.threat.predicates.prediction import usual
from robaudit.threat.region import Region

# Jobs this near take the last fifth of a long attack at full precision, and rounds all of it.
_EXACT_WITHIN, _LONG = 0.1, 10
_GPU_STEPS_BETWEEN_SYNCS = 4
_LEAST = 1e-300


@dataclass
class Jobs(Rows):
    samples: Tensor
    region: Region
    goal: Goal
    proposed: Tensor
    state: State
    best: Tensor  # the proposal of lowest rank so far
    rank: Tensor  # its margin, which is negative only where the predicate seemed to hold
    fresh: Tensor  # whether the judge has yet to see it


@dataclass
class Oracles:
    exact: Oracle
    fast: Oracle
    estimated: Oracle
    branches: Sequence[BranchOracle] = ()

    def first_for(self, round: Round) -> Oracle:
        if round.branch is not None and self.branches:
            return replace(self.branches[round.branch], steered=round.steered)
        if round.estimated:
            return self.estimated
        if round.sharp:
            return replace(self.exact, jitter=0.0)
        return self.exact if round.within <= _EXACT_WITHIN else self.fast

    def softened_by(self, factors: Tensor) -> Oracles:
        """With each layer's width multiplied by its own factor."""
        widths = (factors * torch.tensor(self.exact.widths)).tolist()
        exact, fast = (replace(oracle, widths=widths) for oracle in (self.exact, self.fast))
        return replace(self, exact=exact, fast=fast)


def search(
    round: Round,
    samples: Tensor,
    ways: Tensor | None,
    ledger: Ledger,
    oracles: Oracles,
    chance: Chance,
) -> None:
    """Runs a job for each of `samples`. A sample's jobs end when the judge accepts one of them."""
    attack, region = round.attack, ledger.subjects.region[samples]
    goal = ledger.subjects.goal[samples]
    goal = replace(goal, way=ways, guide=usual(goal.case) if round.guided else None)
    proposed, state = attack.start(region, ledger.closest.index_select(0, samples), chance)
    if round.lead_in:
        proposed = _led_in(round, proposed, region, goal, oracles.fast)
    rank = torch.full_like(goal.unit, inf)
    jobs = Jobs(samples, region, goal, proposed, state, proposed, rank, rank < 0)
    oracle, steps = oracles.first_for(round), range(attack.steps + 1)
    if oracle.noise and attack.steps >= _LONG:
        handover = attack.steps * 4 // 5
        jobs, steps = _advance(jobs, round, steps[:handover], oracle, ledger), steps[handover:]
        removed = ledger.triage.clean_gaps.amin(dim=1)[jobs.samples] - jobs.rank
        near = jobs.rank <= _EXACT_WITHIN * removed + 2 * oracle.noise * jobs.goal.unit
        _advance(jobs[near.nonzero()[:, 0]], round, steps, oracles.exact, ledger)
        jobs = jobs[(~near & ledger.open[jobs.samples]).nonzero()[:, 0]]
    _advance(jobs, round, steps, oracle, ledger)


def _led_in(round: Round, proposed: Tensor, region: Region, goal: Goal, oracle: Oracle) -> Tensor:
    """Its points are not feasible, so nothing that is seen at them goes on record."""
    attack = round.lead_in
    assert attack
    state: State = {}
    for index in range(attack.steps):
        ball = replace(region, radius=region.radius * round.wider ** (1 - index / attack.steps))
        delta = ball.project(proposed)
        reading = oracle.read(ball.seen(delta), goal, attack.blur(index), attack.softness(index))
        proposed, state = attack.step(index, delta, reading, state, ball)
    return proposed


def _advance(jobs: Jobs, round: Round, steps: range, oracle: Oracle, ledger: Ledger) -> Jobs:
    """Takes those of the round's steps, and returns the jobs that are left."""
    attack, between_syncs = round.attack, 1 if jobs.rank.is_cpu else _GPU_STEPS_BETWEEN_SYNCS
    for index in steps:
        if not len(jobs.samples):
            break
        last, forecasting = index == attack.steps, not index and round.forecast < inf
        delta = jobs.region.project(jobs.proposed)
        points = jobs.region.seen(delta)
        if attack.needs_gradient and not last:
            copies = _copies(jobs.samples) if forecasting else 1
            manner = attack.blur(index), attack.softness(index), copies
            reader = oracle if index else replace(oracle, runner_up=round.runner_up)
            reading = reader.read(points, jobs.goal, *manner)
        else:
            reading = oracle.look(points, jobs.goal, attack.blur(index))
        gaps = jobs.goal.gaps(reading.scores)
        ledger.observe(jobs.samples, reading, gaps)
        _keep_best(jobs, gaps.amin(dim=1), jobs.goal.holds(reading.outputs), oracle.noise)
        if not last:
            jobs.proposed, jobs.state = attack.step(index, delta, reading, jobs.state, jobs.region)
        if forecasting:
            jobs = _promising(jobs, reading, ledger, round.forecast)
        if index == steps[-1] or index % between_syncs == 0:
            jobs = _without_broken(jobs, ledger, round.stage, oracle.noise)
        if last:
            ledger.keep_closest(jobs.samples, jobs.best, jobs.rank, round.stage)
    return jobs


def _copies(samples: Tensor) -> int:
    """How many jobs each sample has, if that is the same for all."""
    counts = samples.unique_consecutive(return_counts=True)[1].unique()
    return int(counts[0]) if len(counts) == 1 else 1


def _promising(jobs: Jobs, reading: Reading, ledger: Ledger, within: float) -> Jobs:
    assert jobs.goal.way is not None
    gains = reading.gain(jobs.region.project(jobs.proposed))
    return jobs[ledger.triage.promising(jobs.samples, jobs.goal.way, gains, within).nonzero()[:, 0]]


def _keep_best(jobs: Jobs, margin: Tensor, holds: Tensor, noise: float) -> None:
    """A noisy margin is taken at its worst, so that luck cannot outrank a true gain."""
    missed = margin.clamp(min=0).add_(jobs.goal.unit, alpha=noise)
    rank = torch.where(holds, -margin.abs() - _LEAST, missed)
    better = rank < jobs.rank
    # A weight of exactly 0 or 1 picks a side, and is far quicker than `where` on a CPU.
    jobs.best = jobs.best.lerp(jobs.proposed, better[:, None].to(jobs.best.dtype))
    jobs.rank = torch.where(better, rank, jobs.rank)
    jobs.fresh = jobs.fresh | (better & holds)


def _without_broken(jobs: Jobs, ledger: Ledger, stage: str, noise: float) -> Jobs:
    """A rejected job goes on, and so does one whose success has no margin to spare."""
    if not jobs.fresh.any():
        return jobs
    rows = best_rows(jobs.samples, jobs.rank, jobs.fresh)
    samples = jobs.samples[rows]
    success, firm = ledger.submit(samples, [stage] * len(rows), jobs.best[rows])
    ledger.closest[samples[success]] = jobs.best[rows[success]]
    jobs.fresh[rows] = False
    jobs.rank[rows[~success]] = noise * jobs.goal.unit[rows[~success]]
    going = ~torch.isin(jobs.samples, samples[firm])
    return jobs if going.all() else jobs[going.nonzero()[:, 0]]
