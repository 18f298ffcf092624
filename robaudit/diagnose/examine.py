"""Examines a model on a few witnesses, and makes the plan that all its samples then follow."""

from dataclasses import replace

import torch

from robaudit.diagnose import outputs, repair, shortcuts
from robaudit.diagnose.jumps import check_for_jumps
from robaudit.diagnose.sentinel import post_sentinel
from robaudit.diagnose.witnesses import Witnesses
from robaudit.rows import finite_rows
from robaudit.search.rig import Rig
from robaudit.search.sizing import Sizes
from robaudit.threat.region import Region
from robaudit.threat.threat import Threat

GRADIENT_DRAWS = 8


def examine(
    rig: Rig, pool: Region, threat: Threat, seed: int, sizes: Sizes, precision: str
) -> list[str]:
    """Fills in `rig.plan`, and returns the codes of its findings."""
    plan = rig.plan
    witnesses = _call_witnesses(rig, pool, sizes.witnesses, seed)
    if witnesses is None:
        plan.gradient, plan.distrust = "estimated", ["non_finite_outputs"]
        return plan.distrust
    threat.predicate.check_kind(plan.kind)
    _check_calls(witnesses)
    repair.choose_gradient(witnesses, threat.predicate.ordinal)
    if plan.gradient != "estimated" and pool.radius:
        shortcuts.calibrate_softening(witnesses, threat.epsilons)
        shortcuts.count_members(witnesses)
    if not plan.distrust and pool.radius:
        shortcuts.choose_copy(witnesses, precision, sizes, min(filter(None, threat.epsilons)))
        shortcuts.check_affine(witnesses)
        repair.check_at_scale(witnesses)
        check_for_jumps(witnesses, sizes.segments)
        post_sentinel(witnesses)
    case = witnesses.goal.case
    case = replace(case, targets=case.labels) if threat.targeted else case
    plan.patience = threat.predicate.patience(witnesses.clean, case)
    plan.guided = threat.predicate.hides_classes(witnesses.clean, case)
    plan.sparse = threat.norm.is_sparse
    return witnesses.codes


def _call_witnesses(rig: Rig, pool: Region, count: int, seed: int) -> Witnesses | None:
    """The first samples whose outputs are finite, repeated if there are too few."""
    for region in (pool[:count], pool):
        clean = rig.judge.outputs(pool.space.unflatten(region.origin))
        usable = finite_rows(clean).nonzero()[:, 0]
        if len(usable):
            rows = usable[torch.arange(min(count, rig.batches.size)) % len(usable)]
            return Witnesses(rig, region[rows], clean[rows], seed)
    return None


def _check_calls(witnesses: Witnesses) -> None:
    """Whether an input's outputs are the same on every call, and in any company."""
    origin, rig = witnesses.region.origin, witnesses.rig
    first = witnesses.outputs(origin)
    if outputs.differ(first, witnesses.outputs(origin), 1e-4):
        witnesses.plan.draws = GRADIENT_DRAWS
        witnesses.report("randomized")
        return
    alone = torch.cat([witnesses.outputs(origin[:1]), witnesses.outputs(origin[-1:])])
    if outputs.differ(first[[0, -1]], alone, outputs.noise_share(rig.classifier)):
        rig.batches.size = 1
        witnesses.report("batch_dependent", distrust=True)
