"""Finds steps in a model's outputs, such as bins and hard gates make. No gradient shows them."""

from collections import defaultdict
from math import ceil, log

import torch
from torch import Tensor

from robaudit.chance import Chance
from robaudit.diagnose import differences
from robaudit.diagnose.witnesses import Witnesses
from robaudit.errors import InputError
from robaudit.gradients.tape import Tape
from robaudit.search.rig import Rig

_SEGMENTS, _ZOOMS = 12, 4
_NARROWING = _SEGMENTS / 3  # a zoom takes the stretch on either side too, lest a jump lie at an end
# A jump matters above both: a share of what one step gains, and of the scores' spread.
_OF_A_STEP, _OF_THE_UNIT = 0.1, 1e-3
_MOST_BRANCHES = 4


def check_for_jumps(witnesses: Witnesses, segments: int) -> None:
    """A model that decides may have thresholds that no witness is near.

    So its lines also run across the whole domain, in that many `segments`.
    """
    plan, region = witnesses.plan, witnesses.region
    if plan.draws > 1:
        return
    scale = differences.scale(region)
    with differences.without_rounding(witnesses.rig.classifier):
        plan.jumps = _crosses_a_jump(witnesses, scale.sign() * region.spread, _SEGMENTS)
        try:
            plan.jumps = plan.jumps or (
                plan.decides and _crosses_a_jump(witnesses, scale, segments)
            )
        except InputError:  # it fails far from the samples, as a lookup past its table's end does
            plan.jumps = True
    if plan.jumps:
        witnesses.report("outputs_jump", wary=True)
        plan.branches = _branches(witnesses.rig)


def _branches(rig: Rig) -> list[int]:
    """For the commonest sets of choices that the model makes, a sample on which it makes them."""
    takers = defaultdict(list)
    for row, clean in enumerate(rig.firsts):
        tape = Tape(rig.classifier, clean[None])
        choices = [choice.tolist() for choice in tape.choices.values()]
        if not (choices or tape.exits):
            return []
        takers[len(tape.calls), str(choices)].append(row)
    return [rows[0] for rows in sorted(takers.values(), key=len, reverse=True)[:_MOST_BRANCHES]]


def _crosses_a_jump(witnesses: Witnesses, reach: Tensor, segments: int) -> bool:
    """Walks a line through each witness, and zooms in on its oddest stretch. A jump stays odd."""
    region, goal, oracle = witnesses.region, witnesses.goal, witnesses.oracles().exact
    chance = Chance(witnesses.seed, witnesses.names, "line")
    corner = chance.signs(region.origin.shape[1], like=region.origin) * reach
    gain = witnesses.reading.best_gain(region)
    least = torch.maximum(_OF_A_STEP * gain, _OF_THE_UNIT * goal.unit)
    coarser = float(reach.max()) / segments / (region.spread / _SEGMENTS)
    start, length = -torch.ones_like(corner[:, :1]), 2 / segments
    for _ in range(_ZOOMS + ceil(log(max(coarser, 1), _NARROWING))):
        rows = torch.arange(len(witnesses), device=corner.device).repeat_interleave(segments + 1)
        along = start + length * torch.arange(segments + 1, device=corner.device)
        points = torch.addcmul(region.origin[rows], corner[rows], along.view(-1, 1))
        heard = oracle.look(points.clamp_(region.space.low, region.space.high), goal[rows])
        size, place = _spikes(heard.drive.view(len(witnesses), -1).diff()).max(dim=1)
        if not (size > least).any():
            return False
        start, length, segments = start + length * place[:, None], length / _NARROWING, _SEGMENTS
    return True


def _spikes(rises: Tensor) -> Tensor:
    """How far each inner rise lies beyond both of its neighbours. A kink leaves it between them."""
    return (rises[:, 1:-1] - rises.unfold(1, 3, 1).median(dim=2).values).abs().nan_to_num(0, 0)
