"""Runs rounds of attack, each on the samples that the ones before it left in reach."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, repeat
from math import inf

import torch
from torch import Tensor

from robaudit.attacks.base import Round
from robaudit.attacks.extensions import EXACT
from robaudit.chance import Chance
from robaudit.search.ledger import Ledger
from robaudit.search.loop import Oracles, search
from robaudit.search.meter import Meter
from robaudit.search.triage import Triage
from robaudit.threat.predicates.prediction import usual

_FULL_ENOUGH = 32  # samples in a batch, where all the jobs of each share one row of it


@dataclass
class Cascade:
    rounds: Sequence[Round]
    oracles: Oracles
    seed: int
    wave: int = 1  # batches of jobs in one search
    weights: Tensor | None = None  # [classes, elements] of an affine model, if ways are classes

    def run(
        self, ledger: Ledger, meter: Meter, advance: Callable[[float], None] = lambda _: None
    ) -> None:
        """`advance` gets shares of the work, which add up to one."""
        effort = sum(round.effort for round in self.rounds)
        for number, round in enumerate(self.rounds):
            with meter.stage(round.stage):
                samples, ways = self._jobs(round, ledger)
                waves = list(_waves(samples, self._wave_size(round)))
                for wave in waves:
                    aims = None if ways is None else ways[wave]
                    self._search(number, samples[wave], aims, ledger)
                    advance(round.effort / effort / len(waves))
                if not waves:
                    advance(round.effort / effort)
                ledger.triage.close_round(samples, None if round.guided else ways)

    def _wave_size(self, round: Round) -> int:
        batch = self.oracles.fast.batches.size
        sharing = round.ways * min(batch, _FULL_ENOUGH) if round.forecast < inf else 0
        return max(self.wave * batch, sharing)

    def _search(self, number: int, samples: Tensor, ways: Tensor | None, ledger: Ledger) -> None:
        round = self.rounds[number]
        aims = repeat(None) if ways is None else ways.tolist()
        jobs = zip(samples.tolist(), aims, cycle(range(round.restarts)))
        names = [f"{ledger.names[sample]}/{way}/{restart}" for sample, way, restart in jobs]
        chance = Chance(self.seed, names, f"{round.stage}/{number}")
        oracles = self.oracles
        if round.uneven:  # the same for every sample, since one batch has one set of widths
            draws = Chance(self.seed, ["layers"], str(number))
            shares = draws.uniform(len(oracles.exact.widths), like=Tensor())[0].clamp(0.01, 0.99)
            oracles = oracles.softened_by((round.uneven * torch.special.ndtri(shares)).exp())
        search(round, samples, ways, ledger, oracles, chance)

    def _jobs(self, round: Round, ledger: Ledger) -> tuple[Tensor, Tensor | None]:
        if round.guided:
            case, scores = ledger.subjects.goal.case, ledger.subjects.clean.scores
            return Triage(usual(case).gaps(scores, case)).jobs(round, ledger.open)
        if round is not EXACT or self.weights is None:
            return ledger.triage.jobs(round, ledger.open)
        # Every class that the closed form cannot rule out, however low it ranks.
        region, labels = ledger.subjects.region, ledger.subjects.goal.case.labels
        known, place = labels.unique(return_inverse=True)
        dual = torch.cdist(self.weights[known], self.weights, p=region.norm.dual_order)[place]
        gaps = ledger.triage.clean_gaps.masked_fill(~ledger.open[:, None], inf)
        samples, ways = (gaps <= 1.001 * region.radius * dual).nonzero(as_tuple=True)
        return samples, ways


def _waves(samples: Tensor, size: int) -> Iterator[slice]:
    """Slices of about `size` jobs that never part one sample's, so `size` changes no result."""
    if not len(samples):
        return
    even = -(-len(samples) // -(-len(samples) // size))
    start = 0
    for end in torch.unique_consecutive(samples, return_counts=True)[1].cumsum(0).tolist():
        if end - start >= even or end == len(samples):
            yield slice(start, end)
            start = end
