"""All that is known about some samples under one epsilon. Only the judge's rulings settle them."""

from collections.abc import Sequence
from functools import cached_property
from math import inf

import torch
from torch import Tensor

from robaudit.gradients.oracle import Reading
from robaudit.rows import finite_rows
from robaudit.search.result import Result
from robaudit.search.triage import Triage
from robaudit.search.trials import Ruled, Subjects, trials
from robaudit.verify import Judge

# A success by less than this share of the unit might not replay on other hardware.
_THIN = 1e-4


class Ledger:
    def __init__(
        self,
        subjects: Subjects,
        judge: Judge,
        names: Sequence[str],
        results: Sequence[Result],
        closest: Tensor | None = None,
    ) -> None:
        """`names` and `results` are the shard's, and `subjects.index` points into them."""
        self.subjects, self.judge = subjects, judge
        self.names = [names[row] for row in subjects.index.tolist()]
        self.results = [results[row] for row in subjects.index.tolist()]
        self.open = torch.ones_like(subjects.index, dtype=torch.bool)
        probed = None if closest is None else self.judged_margins()
        self.triage = Triage(subjects.goal.gaps(subjects.clean.scores), probed)

        self._head_start = closest
        self.rank = torch.full_like(subjects.loss, inf)
        self.unjudged: dict[int, str] = {}  # the stage behind each one that is not yet on record

        self.saw_non_finite = ~self.open
        self.least_gradient = subjects.clean.size.clone()  # NaN once any was not finite
        self.most_gradient = subjects.clean.size.nan_to_num(0)

    @cached_property
    def closest(self) -> Tensor:
        """Each sample's best proposal, as the search ranks them."""
        given = self._head_start
        return torch.zeros_like(self.subjects.region.origin) if given is None else given

    def judged_margins(self) -> Tensor:
        return self.subjects.loss.new_tensor([result.margin for result in self.results])

    def observe(self, samples: Tensor, reading: Reading, gaps: Tensor) -> None:
        spoiled = ~finite_rows(reading.outputs)
        self.saw_non_finite.index_put_((samples,), spoiled, accumulate=True)
        self.triage.observe(samples, gaps.masked_fill(spoiled[:, None], inf))
        if reading.has_gradient:
            self.least_gradient.scatter_reduce_(0, samples, reading.size, "amin")
            self.most_gradient.scatter_reduce_(0, samples, reading.size.nan_to_num(0), "amax")

    def doubt(self, marked: Tensor, code: str) -> None:
        for sample in marked.nonzero()[:, 0].tolist():
            self.results[sample].doubt(code)

    def keep_closest(self, samples: Tensor, proposed: Tensor, rank: Tensor, stage: str) -> None:
        rows = best_rows(samples, rank, rank < self.rank[samples])
        self.closest.index_copy_(0, samples[rows], proposed.index_select(0, rows))
        self.rank[samples[rows]] = rank[rows]
        self.unjudged.update(dict.fromkeys(samples[rows].tolist(), stage))

    def judge_closest(self) -> None:
        """Puts each open sample's closest point on record. One may yet turn out a success."""
        still_open = self.open.tolist()
        if waiting := {row: stage for row, stage in self.unjudged.items() if still_open[row]}:
            samples = torch.tensor(list(waiting), device=self.open.device)
            self.submit(samples, list(waiting.values()), self.closest.index_select(0, samples))

    def submit(
        self, samples: Tensor, stages: Sequence[str], proposed: Tensor, delta: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Whether the judge accepts each candidate, and whether with margin to spare.

        The candidate is the projection of `proposed`, unless `delta` gives another.
        """
        ruled: list[Ruled] = []
        for part in self.judge.batches.slices(len(samples)):
            subjects = self.subjects[samples[part]]
            feasible = subjects.region.project(proposed[part]) if delta is None else delta[part]
            ruled += trials(self.judge, subjects, stages[part], proposed[part], feasible)
        for sample, ruling in zip(samples.tolist(), ruled, strict=True):
            self.results[sample].offer(*ruling)
        success = self.open.new_tensor([trial.success for trial, _, _ in ruled])
        margin = self.rank.new_tensor([margin for _, margin, _ in ruled])
        self.open[samples] &= ~success
        return success, success & (margin.abs() > _THIN * self.subjects.goal.unit[samples])


def best_rows(samples: Tensor, rank: Tensor, among: Tensor) -> Tensor:
    """For each sample that has rows `among`, the one of lowest rank."""
    rows = among.nonzero()[:, 0]
    rows = rows[rank[rows].argsort(descending=True, stable=True)]
    best = dict(zip(samples[rows].tolist(), rows.tolist(), strict=True))
    return rows.new_tensor(sorted(best.values()))
