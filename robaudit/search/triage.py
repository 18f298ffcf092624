"""Decides, from each sample's own history, which of its ways to succeed are worth more work."""

from math import inf

import torch
from torch import Tensor

from robaudit.attacks.base import Round
from robaudit.threat.predicates.base import CLOSED

# A sample's reach is judged by this many of its nearest ways; far ones may swing wildly.
_NEAREST = 10
# Two rounds agree on a way if their gaps differ by less than this share of what is left.
_ALIKE = 0.25
# The opening rounds take all that a linear model would give. What later ones add, with this share
# of the reach, shows how much more a long search could find.
_OPENING, _LEAST_LATE = 2, 0.02
# A head start has taken some of that already: this share of its lead over the probe.
_LEAD = 0.1
# A gradient that promised well over what the search has found marks ground that steps overshoot.
# The shortfall counts this many times, as reach and as late gain.
_USUAL, _UNMET = 1.1, 4
_HOPE = 2.0  # a step is given the benefit of this many times its predicted gain


class Triage:
    """Tensors are [samples, ways] or [samples]. Only ratios of gaps matter, never their scale."""

    def __init__(self, clean_gaps: Tensor, probed: Tensor | None = None) -> None:
        """`probed` is the probe's margin, for a search that has a head start."""
        self.clean_gaps, self.probed = clean_gaps, probed
        self.lowest = clean_gaps  # over all the rounds so far
        self.found = torch.full_like(clean_gaps, inf)  # in the round under way
        self.agreed = torch.zeros_like(clean_gaps)  # rounds in a row that ended much alike
        self.promise = torch.zeros_like(self.margin)  # how much more the last round suggests
        self.opening = self.margin  # after the opening rounds
        self.predicted = torch.zeros_like(self.margin)  # by the clean gradient, for its best step
        self.rounds = 0
        self._nearest = clean_gaps.topk(min(_NEAREST, clean_gaps.shape[1]), dim=1, largest=False)

    @property
    def margin(self) -> Tensor:
        return self.lowest.amin(dim=1)

    @property
    def reach(self) -> Tensor:
        """The most that the gap of any near way has been lowered."""
        gaps, nearest = self._nearest
        return (gaps - self.lowest.gather(1, nearest)).amax(dim=1)

    def jobs(self, round: Round, among: Tensor) -> tuple[Tensor, Tensor | None]:
        """Each job's sample, in order, and its way if the round aims at one."""
        reach = self.reach
        # Where nothing has moved there is no evidence of distance, so nothing is pruned.
        late = self.opening - self.margin + _LEAST_LATE * reach
        unmet = _UNMET * (self.predicted - _USUAL * reach).clamp(min=0)
        bar = torch.minimum(round.within * (reach + unmet), round.late * (late + unmet))
        bar += self.promise
        bar = torch.where(reach > 0, bar, inf)
        count = min(max(round.ways, 1), self.lowest.shape[1])
        gaps, nearest = self.lowest.topk(count, dim=1, largest=False)
        near = (gaps[:, :1] if round.survey else gaps) <= bar[:, None]
        chosen = near & (gaps < CLOSED / 2) & among[:, None]
        chosen &= self.agreed.gather(1, nearest) < round.enough
        samples, places = chosen.nonzero().repeat_interleave(round.restarts, dim=0).unbind(1)
        return samples, nearest[samples, places] if round.ways else None

    def promising(self, samples: Tensor, ways: Tensor, gains: Tensor, within: float) -> Tensor:
        """Marks the jobs that could come near, if they make the `gains` that gradients predict.

        Where a sample has already beaten one such prediction, its others are raised to match.
        """
        clean = self.clean_gaps[samples, ways]
        beaten = ((clean - self.lowest[samples, ways]) / gains).nan_to_num(inf, inf)
        beaten = beaten.masked_fill(gains <= 0, inf)
        factor = torch.ones_like(self.promise).scatter_reduce_(0, samples, beaten, "amax")
        left = clean - _HOPE * factor[samples] * gains
        return ~(left > (within * self.reach + self.promise)[samples])

    def observe(self, samples: Tensor, gaps: Tensor) -> None:
        self.found.scatter_reduce_(0, samples[:, None].expand_as(gaps), gaps, "amin")

    def close_round(self, samples: Tensor, ways: Tensor | None) -> None:
        """Weighs what a round found against what was known before it."""
        known, margin, reach = self.lowest, self.margin, self.reach
        found, self.found = self.found, torch.full_like(self.found, inf)
        self.lowest = known.minimum(found)
        self.rounds += 1
        if self.rounds <= _OPENING:
            lead = 0 if self.probed is None else (self.probed - self.margin).clamp(min=0)
            self.opening = self.margin + _LEAD * lead
        if self.rounds == 1:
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
