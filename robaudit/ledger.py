"""All that is known about some samples under one epsilon. Only the judge's rulings settle them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf

import torch
from torch import Tensor

from robaudit.attacks.base import Round
from robaudit.goal import Goal
from robaudit.gradients.oracle import Reading
from robaudit.predicates import CLOSED
from robaudit.records import Counterexample, Displacement, Trial
from robaudit.region import Region
from robaudit.rows import Rows
from robaudit.verify import Judge

# A success by less than this share of the unit might not replay on other hardware.
_THIN = 1e-4
# A sample's reach is judged by this many of its nearest ways; far ones may swing wildly.
_NEAREST = 10
# Two rounds agree on a way if their gaps differ by less than this share of what is left.
_ALIKE = 0.25


@dataclass
class Subjects(Rows):
    """The samples under attack."""

    index: Tensor  # into the shard
    origin: Tensor
    goal: Goal
    loss: Tensor  # on the judge's clean outputs
    clean: Reading  # the search's, with the true gradient


@dataclass
class Result:
    """What the judge has said of one sample."""

    probe: Trial | None = None
    final: Trial | None = None
    margin: float = inf
    counterexample: Counterexample | None = None
    doubts: list[str] = field(default_factory=list)  # codes that would make it inconclusive
    notes: list[str] = field(default_factory=list)  # codes that would not

    def offer(self, trial: Trial, margin: float, counterexample: Counterexample | None) -> None:
        if self.final is None or (trial.success, -margin) > (self.final.success, -self.margin):
            self.final, self.margin, self.counterexample = trial, margin, counterexample

    def doubt(self, code: str) -> None:
        if code not in self.doubts:
            self.doubts.append(code)


class Ledger:
    def __init__(
        self,
        subjects: Subjects,
        region: Region,
        judge: Judge,
        names: Sequence[str],
        results: Sequence[Result],
        closest: Tensor | None = None,
    ) -> None:
        """`names` and `results` are the shard's, and `subjects.index` points into them."""
        self.subjects, self.region, self.judge = subjects, region, judge
        self.names = [names[row] for row in subjects.index.tolist()]
        self.results = [results[row] for row in subjects.index.tolist()]
        self.clean_gaps = subjects.goal.gaps(subjects.clean.scores)
        self.lowest = self.clean_gaps.clone()  # each way's, over every point seen
        self.found = torch.full_like(self.lowest, inf)  # the same, for the round under way
        self.agreed = torch.zeros_like(self.lowest)  # rounds in a row that ended much alike
        self.closest = torch.zeros_like(region.origin) if closest is None else closest
        self.rank = torch.full_like(subjects.loss, inf)  # of the closest point, by the search
        self.unjudged: dict[int, str] = {}  # the stage behind each closest point not yet judged
        self.open = torch.ones_like(subjects.index, dtype=torch.bool)
        self.promise = torch.zeros_like(self.rank)  # how much more its last round suggests
        self.saw_non_finite = ~self.open
        self.least_gradient = subjects.clean.size.clone()  # NaN once any was not finite
        self.most_gradient = subjects.clean.size.nan_to_num(0, 0, 0)

    @property
    def margin(self) -> Tensor:
        return self.lowest.amin(dim=1)

    @property
    def reach(self) -> Tensor:
        """The most that any near way's gap has been lowered."""
        ways = min(_NEAREST, self.clean_gaps.shape[1])
        gaps, nearest = self.clean_gaps.topk(ways, dim=1, largest=False)
        return (gaps - self.lowest.gather(1, nearest)).amax(dim=1)

    def jobs(self, round: Round) -> tuple[Tensor, Tensor | None]:
        """The open samples, and their ways, whose gap is at most `within` times their reach."""
        reach, ways = self.reach, round.ways
        # Where nothing has moved there is no evidence of distance, so nothing is pruned.
        bar = torch.where(reach > 0, round.within * reach + self.promise, inf)
        gaps, nearest = self.lowest.topk(min(max(ways, 1), self.lowest.shape[1]), largest=False)
        chosen = (
            ((gaps[:, :1] if round.survey else gaps) <= bar[:, None])
            & (gaps < CLOSED / 2)
            & self.open[:, None]
        )
        if ways:
            chosen &= self.agreed.gather(1, nearest) < round.enough
        samples, places = chosen.nonzero().repeat_interleave(round.restarts, dim=0).unbind(1)
        return samples, nearest[samples, places] if ways else None

    def close_round(self, samples: Tensor, ways: Tensor | None, first: bool) -> None:
        """Weighs what a round found against what was known before it."""
        known, margin, reach = self.lowest, self.margin, self.reach
        self.lowest, found = known.minimum(self.found), self.found
        self.found = torch.full_like(found, inf)
        if first:
            return
        # A search that is still gaining is not yet evidence.
        promise = margin - self.margin
        if ways is None:  # on leaving flat ground, gains grow for a while
            growth = (self.reach / reach).nan_to_num(1, 1)
            promise = promise.maximum(1.5 * growth * (self.reach - reach))
        else:
            alike = ((found - known).abs() < _ALIKE * self.lowest)[samples, ways]
            self.agreed[samples, ways] = (self.agreed[samples, ways] + 1) * alike
        self.promise[samples] = promise[samples]

    def observe(self, samples: Tensor, reading: Reading, gaps: Tensor) -> None:
        finite = reading.outputs.isfinite().all(dim=1)
        self.saw_non_finite.index_put_((samples,), ~finite, accumulate=True)
        gaps = gaps.masked_fill(~finite[:, None], inf)
        self.found.scatter_reduce_(0, samples[:, None].expand_as(gaps), gaps, "amin")
        if reading.size is not None:
            size = reading.size.masked_fill(reading.size == inf, torch.nan)
            self.least_gradient.scatter_reduce_(0, samples, size, "amin")
            self.most_gradient.scatter_reduce_(0, samples, size.nan_to_num(0), "amax")

    def keep_closest(self, samples: Tensor, proposed: Tensor, rank: Tensor, stage: str) -> None:
        rows = best_rows(samples, rank, rank < self.rank[samples])
        self.closest[samples[rows]], self.rank[samples[rows]] = proposed[rows], rank[rows]
        self.unjudged.update(dict.fromkeys(samples[rows].tolist(), stage))

    def judge_closest(self) -> None:
        """Puts each open sample's closest point on record. One may yet turn out a success."""
        waiting = {row: stage for row, stage in self.unjudged.items() if self.open[row]}
        if waiting:
            samples = torch.tensor(list(waiting), device=self.open.device)
            self.submit(samples, self.closest[samples], list(waiting.values()))
        self.unjudged.clear()

    def submit(
        self, samples: Tensor, proposed: Tensor, stages: Sequence[str], delta: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Has the judge rule on one candidate for each of `samples`: (success, with room to spare).

        The candidate is the projection of `proposed`, unless `delta` gives another.
        """
        verdicts = [
            self._submit(
                samples[rows], proposed[rows], stages[rows], None if delta is None else delta[rows]
            )
            for rows in self.judge.batches.slices(len(samples))
        ]
        success, firm = (torch.cat(column) for column in zip(*verdicts, strict=True))
        self.open[samples] &= ~success
        return success, firm

    def _submit(
        self, samples: Tensor, proposed: Tensor, stages: Sequence[str], delta: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        region, goal, clean = (
            part[samples] for part in (self.region, self.subjects.goal, self.subjects.clean)
        )
        candidates = region.candidate(region.project(proposed) if delta is None else delta)
        ruling = self.judge.rule(candidates, region, goal)
        hearing = ruling.hearing
        margins = goal.margin(hearing.outputs).nan_to_num(inf, inf)
        slope = goal.predicate.loss(clean.drive)[1] * clean.size
        columns = zip(
            samples.tolist(),
            stages,
            hearing.answers(),
            displacements(proposed, clean.gradient, slope),
            displacements(ruling.realized, clean.gradient, slope),
            (goal.loss(hearing.outputs) - self.subjects.loss[samples]).tolist(),
            ruling.checks,
            hearing.draws(),
            ruling.counterexamples,
            margins.masked_fill(~ruling.feasible, inf).tolist(),
            ruling.feasible.tolist(),
            strict=True,
        )
        objective = goal.objective
        for row, stage, said, asked, got, change, checks, draws, file, margin, feasible in columns:
            heard = said.prediction, said.confidence, said.outputs
            trial = Trial(*heard, stage, objective, asked, got, change, checks, bool(file), draws)
            result = self.results[row]
            result.offer(trial, margin, file)
            result.probe = result.probe or trial
            if said.prediction is None:
                result.doubt("non_finite_outputs")
            if not feasible:
                result.doubt("codec_out_of_ball")
            elif draws and not file and 2 * draws.successes >= draws.total:
                result.doubt("undecided_draws")
        return ruling.success, ruling.success & (margins.abs() > _THIN * goal.unit)


def displacements(deltas: Tensor, gradient: Tensor, slope: Tensor) -> list[Displacement]:
    size = deltas.abs()
    columns = (
        size.amax(dim=1),
        torch.linalg.vector_norm(size, dim=1),
        size.sum(dim=1),
        size.sign_().sum(dim=1).nan_to_num_(0).long(),
        (deltas * gradient).sum(dim=1) * slope,
    )
    return [Displacement(*row) for row in zip(*(c.tolist() for c in columns), strict=True)]


def best_rows(samples: Tensor, rank: Tensor, among: Tensor) -> Tensor:
    """For each sample that has rows `among`, the one of lowest rank."""
    rows = among.nonzero()[:, 0]
    rows = rows[rank[rows].argsort(descending=True, stable=True)]
    best = dict(zip(samples[rows].tolist(), rows.tolist(), strict=True))
    return torch.tensor(sorted(best.values()), dtype=torch.int64, device=rank.device)
