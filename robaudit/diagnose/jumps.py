"""Finds steps in a model's outputs, such as bins and hard gates make. No gradient shows them."""

import torch
from torch import Tensor

from robaudit.chance import Chance
from robaudit.diagnose.differences import without_rounding
from robaudit.diagnose.witnesses import Witnesses

_SEGMENTS, _ZOOMS = 12, 4
# A jump matters above both: a share of what one step gains, and of the scores' spread.
_OF_A_STEP, _OF_THE_UNIT = 0.1, 1e-3


def check_for_jumps(witnesses: Witnesses) -> None:
    """Walks a line through each ball, zooming in on its oddest stretch. Only a jump stays odd."""
    if witnesses.plan.draws > 1:
        return
    region, reading, goal = witnesses.region, witnesses.reading, witnesses.goal
    chance = Chance(witnesses.seed, witnesses.names, "line")
    corner = chance.signs(region.origin.shape[1], like=region.origin) * region.spread
    least = torch.maximum(_OF_A_STEP * reading.best_gain(region), _OF_THE_UNIT * goal.unit)
    rows = torch.arange(len(witnesses), device=corner.device).repeat_interleave(_SEGMENTS + 1)
    marks = torch.arange(_SEGMENTS + 1, device=corner.device)
    start, length = -torch.ones_like(corner[:, :1]), 2 / _SEGMENTS
    for _ in range(_ZOOMS):
        delta = region[rows].project(corner[rows] * (start + length * marks).view(-1, 1))
        with without_rounding(witnesses.rig.classifier):
            heard = witnesses.oracles().exact.look(region.origin[rows] + delta, goal[rows])
        size, place = _spikes(heard.drive.view(len(witnesses), -1).diff()).max(dim=1)
        if not (size > least).any():
            return
        # With the stretch on either side, so that the jump cannot lie at an end of the next line.
        start, length = start + length * place[:, None], 3 * length / _SEGMENTS
    witnesses.plan.jumps = True
    witnesses.report("outputs_jump", wary=True)


def _spikes(rises: Tensor) -> Tensor:
    """How far each inner rise lies beyond both of its neighbours. A kink leaves it between them."""
    return (rises[:, 1:-1] - rises.unfold(1, 3, 1).median(dim=2).values).abs().nan_to_num(0, 0)
