"""The one loop that every attack runs in."""

from dataclasses import dataclass, replace
from math import inf

import torch
from torch import Tensor

from robaudit.attacks.base import Round, State
from robaudit.chance import Chance
from robaudit.gradients.oracle import Oracle, Reading
from robaudit.rows import Rows
from robaudit.search.ledger import Ledger, best_rows
from robaudit.threat.goal import Goal
from robaudit.threat.region import Region

_EXACT_WITHIN = 0.1  # rounds for samples this near never run at reduced precision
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

    def at(self, round: Round, index: int) -> Oracle:
        """Near misses, and the last fifth of any long attack, need full precision."""
        if round.estimated:
            return self.estimated
        finishing = round.attack.steps >= 10 and index >= 0.8 * round.attack.steps
        return self.exact if round.within <= _EXACT_WITHIN or finishing else self.fast

    def softened_by(self, factors: Tensor) -> "Oracles":
        """With each layer's width multiplied by its own factor."""
        widths = (factors * torch.tensor(self.exact.widths)).tolist()
        exact, fast = (replace(oracle, widths=widths) for oracle in (self.exact, self.fast))
        return Oracles(exact, fast, self.estimated)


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
    goal = replace(ledger.subjects.goal[samples], way=ways)
    proposed, state = attack.start(region, ledger.closest[samples], chance)
    rank = torch.full_like(goal.unit, inf)
    jobs = Jobs(samples, region, goal, proposed, state, proposed, rank, rank < 0)
    between_syncs = 1 if proposed.is_cpu else _GPU_STEPS_BETWEEN_SYNCS

    for index in range(attack.steps + 1):
        last, oracle = index == attack.steps, oracles.at(round, index)
        forecasting = not index and round.forecast < inf
        delta = jobs.region.project(jobs.proposed)
        points = jobs.region.seen(delta)
        if attack.needs_gradient and not last:
            manner = attack.blur(index), attack.softness(index)
            reading = oracle.read(
                points, jobs.goal, *manner, _copies(samples) if forecasting else 1
            )
        else:
            reading = oracle.look(points, jobs.goal, attack.blur(index))
        gaps = jobs.goal.gaps(reading.scores)
        ledger.observe(jobs.samples, reading, gaps)
        _keep_best(jobs, gaps.amin(dim=1), jobs.goal.holds(reading.outputs))
        if not last:
            jobs.proposed, jobs.state = attack.step(index, delta, reading, jobs.state, jobs.region)
        if forecasting:
            jobs = _promising(jobs, reading, ledger, round.forecast)
        if last or index % between_syncs == 0:
            jobs = _without_broken(jobs, ledger, round.stage)
            if not len(jobs.samples):
                return
    ledger.keep_closest(jobs.samples, jobs.best, jobs.rank, round.stage)


def _copies(samples: Tensor) -> int:
    """How many jobs each sample has, if that is the same for all."""
    counts = samples.unique_consecutive(return_counts=True)[1].unique()
    return int(counts[0]) if len(counts) == 1 else 1


def _promising(jobs: Jobs, reading: Reading, ledger: Ledger, within: float) -> Jobs:
    assert jobs.goal.way is not None
    gains = torch.linalg.vecdot(jobs.region.project(jobs.proposed), reading.gradient) * reading.size
    return jobs[ledger.triage.promising(jobs.samples, jobs.goal.way, gains, within).nonzero()[:, 0]]


def _keep_best(jobs: Jobs, margin: Tensor, holds: Tensor) -> None:
    rank = torch.where(holds, -margin.abs() - _LEAST, margin.clamp(min=0))
    better = rank < jobs.rank
    # A weight of exactly 0 or 1 picks a side, and is far quicker than `where` on a CPU.
    jobs.best = jobs.best.lerp(jobs.proposed, better[:, None].to(jobs.best.dtype))
    jobs.rank = torch.where(better, rank, jobs.rank)
    jobs.fresh = jobs.fresh | (better & holds)


def _without_broken(jobs: Jobs, ledger: Ledger, stage: str) -> Jobs:
    """A rejected job goes on, and so does one whose success has no margin to spare."""
    if not jobs.fresh.any():
        return jobs
    rows = best_rows(jobs.samples, jobs.rank, jobs.fresh)
    samples = jobs.samples[rows]
    success, firm = ledger.submit(samples, [stage] * len(rows), jobs.best[rows])
    ledger.closest[samples[success]] = jobs.best[rows[success]]
    jobs.fresh[rows] = False
    jobs.rank[rows[~success]] = 0
    going = ~torch.isin(jobs.samples, samples[firm])
    return jobs if going.all() else jobs[going.nonzero()[:, 0]]
