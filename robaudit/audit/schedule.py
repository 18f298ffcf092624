"""The rounds that a plan makes of those that the spec asks for."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from robaudit.attacks import cascade, extensions
from robaudit.attacks.apgd import Apgd
from robaudit.attacks.base import Round
from robaudit.results.plan import Plan

_WARY, _CURVED = 3, 1.5


def schedule(
    asked: Sequence[Round], plan: Plan, wary: bool, warm: bool = False
) -> tuple[Round, ...]:
    """`warm` is whether samples start from their counterexamples at a larger epsilon."""
    if plan.gradient == "estimated":  # then the probe was the first estimate
        return extensions.FROM_OUTPUTS
    rounds = cascade.with_head_start(tuple(asked)) if warm else tuple(asked)
    # Only attacks that go class by class are extended: a plain PGD stays what it was asked to be.
    aimed = next((at for at, round in enumerate(rounds) if round.ways), None)
    if aimed is not None:
        early = extensions.GUIDED * plan.guided + extensions.LONG_WALKS * plan.rugged
        rounds = rounds[:aimed] + early + rounds[aimed:]
    if (patience := max(plan.patience, _WARY if wary else 1)) > 1:
        rounds = cascade.patient(rounds, patience)
    elif plan.curved:  # then a few steps say less of what more would find
        rounds = tuple(replace(round, within=round.within * _CURVED) for round in rounds)
    if aimed is not None:
        rounds += tuple(_added(plan))
    if "gradient_unusable" in plan.distrust:
        return (*rounds, extensions.FIRST_ESTIMATE, *extensions.FROM_OUTPUTS)
    if not wary:
        return rounds
    return rounds + extensions.WITHOUT_GRADIENTS + (() if aimed is None else extensions.FAR_CLASSES)


def _added(plan: Plan) -> Iterator[Round]:
    if plan.sparse:
        yield from extensions.SCATTERED
    if plan.members > 1:
        yield from extensions.behind_leaders(plan.members)
    if plan.votes:
        yield from extensions.AMONG_VOTERS
    if plan.ranks:
        yield extensions.PAST_EXTREMES
    if plan.narrow:
        yield from extensions.DOWN_RAVINES
    if plan.whole:
        yield extensions.between_whole_numbers(plan.blocks)
    if plan.affine:
        yield extensions.EXACT
    if (plan.periodic or plan.narrow) and not plan.jitter:  # a ripple is averaged out instead
        yield from Apgd().rounds()
    if plan.periodic or plan.jitter:
        yield from extensions.ONTO_CRESTS
    if plan.jumps:
        yield from extensions.along_branches(len(plan.branches))
        yield from extensions.over_jumps(plan.blocks)
