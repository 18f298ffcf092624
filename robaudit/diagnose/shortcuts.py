"""What the search may do to be quicker or stronger, each only once it is shown to be faithful."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from robaudit.chance import seeded_model
from robaudit.diagnose.outputs import centred, differ
from robaudit.diagnose.witnesses import Witnesses
from robaudit.gradients.fast.twin import prefers_bfloat16
from robaudit.gradients.leaders import RunnersUp
from robaudit.gradients.soften import Recorded, widths_between
from robaudit.search.sizing import Sizes
from robaudit.user_code import is_out_of_memory

_MOST_NOISE = 0.1  # of what one step gains; with more, pruning would go by rounding
_MOST_VOTERS = 32


def calibrate_softening(witnesses: Witnesses, epsilons: Sequence[float]) -> None:
    oracle, region = witnesses.oracles().exact, witnesses.region

    def recorded(points: Tensor) -> tuple[Recorded, Tensor]:
        layers = Recorded()
        with torch.enable_grad(), seeded_model(points.device):
            batch = region.space.unflatten(points).detach().requires_grad_()
            return layers, oracle.forward(batch, witnesses.goal.case, layers)[1].detach()

    clean, scores = recorded(region.origin)
    # A curve that alone makes the scores keeps its true slope, which weighs class against class.
    last = clean.curves[-1:] if witnesses.ends_in_a_curve else []
    final = [at for at in last if clean.inputs[at].numel() <= scores.numel()]
    witnesses.plan.curved = clean.curves != final or not clean.inputs
    witnesses.plan.periodic, witnesses.waves = bool(clean.waves), clean.waves
    # Softening is out of place, which changes a model that counts on editing in place.
    if witnesses.plan.draws == 1 and differ(centred(witnesses.clean_scores), centred(scores), 0.05):
        return
    gradients = [witnesses.reading.gradient]
    # A member that is sure of its vote has no slope, so that gradient would hardly move it.
    if votes := [at for at in clean.curves if at not in final and _votes(clean.inputs[at], scores)]:
        witnesses.plan.votes = True
        sizes = [float(x.nan_to_num(0, 0, 0).square().mean().sqrt()) for x in clean.inputs]
        opened = replace(oracle, widths=[size * (at in votes) for at, size in enumerate(sizes)])
        gradients.append(opened.read(witnesses.points, witnesses.goal, softness=1).gradient)
    for epsilon in epsilons:
        ball = replace(region, radius=epsilon)
        moved = (recorded(ball.seen(ball.best_step(gradient)))[0] for gradient in gradients)
        widths = enumerate(zip(*(widths_between(clean, each) for each in moved), strict=False))
        witnesses.plan.widths.append([max(each) * (at not in final) for at, each in widths])


def _votes(values: Tensor, scores: Tensor) -> bool:
    """Whether they may be some members' logits. With two classes, each may have just one."""
    few = values.dim() <= 3 and values.numel() <= _MOST_VOTERS * scores.numel()
    return few and scores.shape[1] in (2, *values.shape[1:])


def count_members(witnesses: Witnesses) -> None:
    mode = RunnersUp(0, witnesses.clean.numel())
    with torch.enable_grad():
        batch = witnesses.region.space.unflatten(witnesses.points).detach().requires_grad_()
        witnesses.oracles().exact.forward(batch, witnesses.goal.case, mode)
    witnesses.plan.members = mode.members


def choose_copy(witnesses: Witnesses, precision: str, sizes: Sizes, epsilon: float) -> None:
    """`epsilon` is the smallest that is searched."""
    plan, scripted = witnesses.plan, witnesses.rig.classifier.scripted
    if precision == "original" or plan.gradient != "native" or plan.draws > 1 or scripted:
        return
    # A trace can misread a model, and torch's kernels can change; the rest is still worth having.
    for plan.kernels in (True, False):
        if _noise(witnesses, "float32", share=1e-3, cosine=0.99) is not None:
            break
    else:
        return
    plan.copy = "float32"
    worth = precision == "auto" and prefers_bfloat16(sizes.device, sizes.products, sizes.written)
    if not (worth or precision == "bfloat16"):
        return
    noise = _noise(witnesses, "bfloat16", share=0.05, cosine=0.8)
    gain = witnesses.reading.best_gain(replace(witnesses.region, radius=epsilon))
    if noise is not None and (not worth or noise.max() <= _MOST_NOISE * gain.median()):
        plan.copy, plan.noise = "bfloat16", float((noise / witnesses.goal.unit).max())


def check_affine(witnesses: Witnesses) -> None:
    """Whether the scores halfway between two samples are halfway between theirs."""
    plan = witnesses.plan
    if plan.gradient != "native" or plan.draws > 1 or witnesses.clean.shape[1] == 2:
        return
    ends = witnesses.clean_scores + witnesses.reading.scores.roll(1, 0)
    halfway = witnesses.outputs((witnesses.region.origin + witnesses.points.roll(1, 0)) / 2)
    plan.affine = not differ(centred(ends / 2), centred(witnesses.goal.case.scores(halfway)), 1e-4)


def _noise(witnesses: Witnesses, precision: str, share: float, cosine: float) -> Tensor | None:
    """How far that copy moves each witness's margin, if it agrees with the original."""
    original = witnesses.reading
    try:
        oracle = witnesses.rig.native(witnesses.region.space, precision)
        copy = oracle.read(witnesses.points, witnesses.goal)
    except Exception as failure:  # any model may fail to copy, or to run in another format
        if is_out_of_memory(failure):
            raise
        return None
    alike = (torch.cosine_similarity(copy.gradient, original.gradient) >= cosine) | (
        original.size == 0
    )
    agrees = alike.all() and not differ(original.scores, copy.scores, share)
    return (copy.drive - original.drive).abs() if agrees else None
