"""The rounds that a plan makes of those that the spec asks for."""

from collections.abc import Sequence

from robaudit.attacks.base import Round
from robaudit.attacks.cascade import EXACT, FROM_OUTPUTS, LONG_WALKS, WITHOUT_GRADIENTS, patient
from robaudit.results.plan import Plan


def schedule(asked: Sequence[Round], plan: Plan, wary: bool) -> tuple[Round, ...]:
    rounds = tuple(asked)
    aimed = [at for at, round in enumerate(rounds) if round.ways]
    if plan.rugged and aimed:
        rounds = rounds[: aimed[0]] + LONG_WALKS + rounds[aimed[0] :]
    if plan.gradient == "estimated":
        rounds = FROM_OUTPUTS
    elif wary:
        rounds = patient(rounds, 3) + WITHOUT_GRADIENTS
    if plan.affine and aimed:
        rounds += (EXACT,)
    return patient(rounds, 1e9) if plan.blind else rounds
