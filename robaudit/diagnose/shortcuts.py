"""What the search may do to be quicker or stronger, each only once it is shown to be faithful."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from robaudit.chance import seeded_model
from robaudit.diagnose.outputs import centred, differ
from robaudit.diagnose.witnesses import Witnesses
from robaudit.gradients.accelerate import prefers_bfloat16
from robaudit.gradients.soften import Recorded, widths_between
from robaudit.user_code import is_out_of_memory


def calibrate_softening(witnesses: Witnesses, epsilons: Sequence[float]) -> None:
    oracle, region = witnesses.oracles().exact, witnesses.region

    def recorded(points: Tensor) -> tuple[Recorded, Tensor]:
        layers = Recorded()
        with torch.enable_grad(), seeded_model(points.device):
            batch = region.space.unflatten(points).detach().requires_grad_()
            return layers, oracle.forward(batch, witnesses.goal.case, layers)[1].detach()

    gradient = witnesses.reading.gradient
    clean, scores = recorded(region.origin)
    # Softening is out of place, which changes a model that counts on editing in place.
    if witnesses.plan.draws == 1 and differ(centred(witnesses.clean_scores), centred(scores), 0.05):
        return
    for epsilon in epsilons:
        ball = replace(region, radius=epsilon)
        moved, _ = recorded(ball.seen(ball.best_step(gradient)))
        witnesses.plan.widths.append(widths_between(clean, moved))


def choose_copy(witnesses: Witnesses, precision: str, products: float) -> None:
    plan = witnesses.plan
    if precision == "original" or plan.gradient != "native" or plan.draws > 1:
        return
    if not _agrees(witnesses, "float32", share=1e-3, cosine=0.99):
        return
    plan.copy = "float32"
    worth = precision == "auto" and prefers_bfloat16(witnesses.points.device, products)
    if (worth or precision == "bfloat16") and _agrees(
        witnesses, "bfloat16", share=0.05, cosine=0.8
    ):
        plan.copy = "bfloat16"


def check_affine(witnesses: Witnesses) -> None:
    """Whether the scores halfway between two samples are halfway between theirs."""
    plan = witnesses.plan
    if plan.gradient != "native" or plan.draws > 1 or witnesses.clean.shape[1] == 2:
        return
    ends = witnesses.clean_scores + witnesses.reading.scores.roll(1, 0)
    halfway = witnesses.outputs((witnesses.region.origin + witnesses.points.roll(1, 0)) / 2)
    plan.affine = not differ(centred(ends / 2), centred(witnesses.goal.case.scores(halfway)), 1e-4)


def _agrees(witnesses: Witnesses, precision: str, share: float, cosine: float) -> bool:
    original = witnesses.reading
    try:
        oracle = witnesses.rig.native(witnesses.region.space, precision)
        copy = oracle.read(witnesses.points, witnesses.goal)
    except Exception as failure:  # any model may fail to copy, or to run in another format
        if is_out_of_memory(failure):
            raise
        return False
    alike = (torch.cosine_similarity(copy.gradient, original.gradient) >= cosine) | (
        original.size == 0
    )
    return bool(alike.all()) and not differ(original.scores, copy.scores, share)
