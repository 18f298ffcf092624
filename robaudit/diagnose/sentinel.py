"""Small attacks on the witnesses, which show whether descent behaves as on an honest model."""

from dataclasses import replace

from robaudit.attacks.descent import Descent
from robaudit.attacks.square import RandomWindows
from robaudit.diagnose import differences
from robaudit.diagnose.repair import try_jitter
from robaudit.diagnose.witnesses import Witnesses
from robaudit.errors import InputError
from robaudit.steps.outputs import is_single_logit
from robaudit.threat.norms import Linf

_DESCENTS = Descent(1, soft=(0.5, 0.5)), Descent(3, "closest", soft=(0.6, 0.15))
_UNBOUNDED = Descent(10, size=0.5, soft=(1, 1))
_QUERIES = 8
_TRIFLE = 0.01  # of a margin


def post_sentinel(witnesses: Witnesses) -> None:
    count = len(witnesses)
    if (
        witnesses.reading.outputs.argmax(dim=1) != witnesses.goal.case.labels
    ).sum() >= 0.75 * count:
        witnesses.report("broken_by_noise")

    first, descent = witnesses.removed(*_DESCENTS)
    witnesses.plan.rugged = bool((descent > 2 * first).sum() >= count / 2)

    (queries,) = witnesses.removed(RandomWindows(_QUERIES))
    if (queries > 1.2 * descent + _TRIFLE).sum() >= max(2, count / 4):
        witnesses.report("gradient_free_stronger", wary=True)
        if not witnesses.plan.jitter and try_jitter(witnesses):
            _, descent = witnesses.removed(*_DESCENTS)
        if (queries > 1.5 * descent + _TRIFLE).sum() > count / 2:
            witnesses.report("gradient_unusable", distrust=True)
    elif descent.max() < 1 and not _overturned_anywhere(witnesses, by_a_tie=True):
        witnesses.report("unbounded_attack_fails", wary=True)

    if _may_be_no_logit(witnesses) and not _overturned_anywhere(witnesses, by_a_tie=False):
        witnesses.report("output_keeps_its_sign", distrust=True)


def _may_be_no_logit(witnesses: Witnesses) -> bool:
    """A single output that has one sign so far might be a probability, or its logarithm."""
    clean = witnesses.clean
    return is_single_logit(clean, witnesses.plan.kind) and not clean.min() < 0 < clean.max()


def _overturned_anywhere(witnesses: Witnesses, by_a_tie: bool) -> bool:
    radius = float(differences.scale(witnesses.region).max())
    everywhere = replace(witnesses.region, norm=Linf(), radius=radius)
    try:
        if by_a_tie:
            return bool(witnesses.removed(_UNBOUNDED, region=everywhere)[0].max() >= 1)
        return witnesses.any_overturned(_UNBOUNDED, everywhere)
    except InputError:  # a model may refuse inputs that lie far outside every ball
        return False
