"""Checks each survivor's own gradient, since a fault may spare the samples first examined."""

import torch
from torch import Tensor

from robaudit.chance import Chance
from robaudit.diagnose import differences
from robaudit.diagnose.differences import SOUND, STRIDES, Agreement
from robaudit.gradients.oracle import Oracle
from robaudit.ledger import Ledger
from robaudit.predicates import LOG_FLOOR
from robaudit.rig import Rig


def needing_repair(ledger: Ledger, rig: Rig, oracle: Oracle, seed: int) -> dict[int, str]:
    """The survivors whose native gradient is at fault, each with its finding."""
    rows = _suspects(ledger, rig, oracle, seed)
    if not len(rows):
        return {}
    found = _agreement(ledger, rows, rig, rig.native(oracle.space), seed)
    faults = {
        "gradient_wrong": found.wrong(SOUND),
        "gradient_zero": ledger.most_gradient[rows] == 0,
        "gradient_not_finite": ledger.least_gradient[rows].isnan(),
        "outputs_saturated": _saturated(ledger)[rows],
    }
    if found.dead.any():  # honest where the model is flat there, and then a trace is dead too
        traced = _agreement(ledger, rows, rig, rig.traced(oracle.space), seed)
        faults["gradient_zero"] |= found.dead & ~traced.dead
    return {row: code for code, hit in faults.items() for row in rows[hit].tolist()}


def beyond_repair(ledger: Ledger, rig: Rig, oracle: Oracle, seed: int) -> Tensor:
    """The survivors whose gradient cannot be believed although it is the best to be had."""
    lost = (ledger.most_gradient == 0) | ledger.least_gradient.isnan()
    if not rig.plan.tap:
        lost |= _saturated(ledger) & (ledger.reach == 0)
    rows = _suspects(ledger, rig, oracle, seed)
    if len(rows) and not rig.plan.jitter:
        lost[rows] |= _agreement(ledger, rows, rig, oracle, seed).wrong(rig.plan.error_limit)
    return lost & ledger.open


def _suspects(ledger: Ledger, rig: Rig, oracle: Oracle, seed: int) -> Tensor:
    rows, plan = ledger.open.nonzero()[:, 0], rig.plan
    subjects = ledger.subjects
    probed = subjects.goal.unit.new_tensor([result.margin for result in ledger.results])
    stuck = ~(ledger.least_gradient > 0) | (ledger.reach == 0) | _saturated(ledger)
    if not plan.tap:  # then both margins are on one scale
        stuck |= ledger.margin - probed > ledger.reach / 2  # the probe beat the longer attacks
    for part in rig.batches.slices(len(rows) if plan.stride else 0):
        some = rows[part]
        chance = Chance(seed, [ledger.names[row] for row in some.tolist()], "spot")
        checked = ledger.region[some], plan.stride, subjects.goal[some], subjects.clean[some]
        error = differences.spot_error(oracle, *checked, chance)
        stuck[some] |= error > max(differences.CLOSE, 5 * plan.usual_error)
    return rows[stuck[rows]]


def _saturated(ledger: Ledger) -> Tensor:
    clean = ledger.subjects.clean
    if ledger.subjects.goal.case.kind != "probabilities":
        return torch.zeros_like(ledger.open)
    return (clean.scores == LOG_FLOOR).any(dim=1)


def _agreement(ledger: Ledger, rows: Tensor, rig: Rig, oracle: Oracle, seed: int) -> Agreement:
    region, names = ledger.region[rows], [ledger.names[row] for row in rows.tolist()]
    points = differences.inside(region, Chance(seed, names, "point"))
    first = [rig.plan.stride] if rig.plan.stride else []
    steps = [stride * differences.scale(region) for stride in dict.fromkeys([*first, *STRIDES])]
    with differences.without_rounding(rig.classifier):
        goal, chance = ledger.subjects.goal[rows], Chance(seed, names, "direction")
        return differences.agreement(oracle, points, steps, goal, chance)
