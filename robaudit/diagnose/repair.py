"""Chooses the gradient that agrees with a model's outputs: its own, a traced one, or none."""

import torch

from robaudit.attacks.descent import Descent
from robaudit.chance import seeded_model
from robaudit.diagnose import differences, outputs
from robaudit.diagnose.differences import SOUND, STRIDES, Agreement
from robaudit.diagnose.witnesses import Witnesses
from robaudit.gradients.replay import OFF_TAPE, replay
from robaudit.gradients.tape import Tape

# Every operation is known, so only rounding stands between such a trace's gradient and the truth.
_LIMIT_FOR_A_WHOLE_TRACE = 0.7
_USELESS = 0.5  # an error at which a gradient no longer describes a step of that length
_MISLEADING = 0.6  # over a quarter of a step; rugged but honest models reach about 0.45
_JITTER = 0.5


def choose_gradient(witnesses: Witnesses, ordinal: bool) -> None:
    """`ordinal` is whether the predicate needs only the order of the outputs."""
    plan, rig, region = witnesses.plan, witnesses.rig, witnesses.region
    with differences.without_rounding(rig.classifier):
        with seeded_model(region.origin.device):
            tape = Tape(rig.classifier, region.space.unflatten(witnesses.points))
        tap, distorted = outputs.find_tap(tape, witnesses.goal.case.scores(tape.output))
        probabilities = outputs.are_probabilities(tape.output)
        # A predicate on values can go by the logits only where a softmax made the outputs.
        if probabilities or (distorted and ordinal):
            plan.tap = tap
        whole = _is_whole(tape, witnesses)
        plan.error_limit = _LIMIT_FOR_A_WHOLE_TRACE if whole else SOUND
        plan.decides, plan.ranks = tape.decides() or not whole, tape.ranks_its_input()
        plan.narrow = plan.ranks or tape.is_steep()
        if distorted and plan.tap:
            plan.gradient, traced = "traced", rig.traced(region.space)
            witnesses.report("outputs_saturated")
            witnesses.measure(traced.scores(region.origin, witnesses.goal, witnesses.clean))
            found = witnesses.agreement(traced)
        else:
            plan.wary |= distorted
            found = _mended(witnesses.agreement(rig.native(region.space)), witnesses)
    tapped = plan.tap and plan.gradient == "traced"
    witnesses.ends_in_a_curve = bool(tap and (probabilities or distorted) and not tapped)
    _weigh(found, witnesses)


def check_at_scale(witnesses: Witnesses) -> None:
    """A gradient can be exact, and still say nothing about a step as long as an attack's."""
    plan, region = witnesses.plan, witnesses.region
    if plan.draws > 1 or witnesses.rig.classifier.rounds:
        return
    # Ravines fail this check too, and noise would only blur their floors.
    if plan.narrow and not (plan.periodic or plan.decides):
        return
    spread = differences.scale(region).sign() * region.spread

    def error(share: float) -> float:
        errors = witnesses.agreement(witnesses.oracles().exact, [share * spread]).error
        return float(errors.nan_to_num(posinf=0).median())

    if (plain := error(1 / 4)) > _MISLEADING:
        plan.wary, plan.jitter = True, _JITTER
        if error(1 / 4) < 0.75 * plain:
            witnesses.report("gradient_noisy")
        else:
            plan.jitter = 0.0
    if plain > SOUND and not plan.jitter:
        try_jitter(witnesses)
    if plan.jitter and error(1) > _USELESS:
        witnesses.report("gradient_unusable", distrust=True)


def try_jitter(witnesses: Witnesses) -> bool:
    """Averages gradients over input noise from now on, if that makes descent clearly stronger."""
    plan, attack = witnesses.plan, Descent(3, soft=(0.6, 0.15))
    (plain,) = witnesses.removed(attack)
    plan.jitter = _JITTER
    (averaged,) = witnesses.removed(attack)
    if (averaged > 1.2 * plain).sum() < len(witnesses) / 2:
        plan.jitter = 0.0
        return False
    witnesses.report("gradient_noisy", wary=True)
    return True


def _mended(native: Agreement, witnesses: Witnesses) -> Agreement:
    """Takes the traced gradient if it mends any witness."""
    oracle, steps = (
        witnesses.rig.traced(witnesses.region.space),
        differences.ladder(witnesses.region),
    )
    traced, mended = native.mended_by(lambda count: witnesses.agreement(oracle, steps[:count]))
    if not mended.any():
        return native
    witnesses.plan.gradient = "traced"
    witnesses.report(native.fault(mended), wary=True)
    return traced


def _is_whole(tape: Tape, witnesses: Witnesses) -> bool:
    """Whether the trace also explains other inputs, so that nothing happens outside it."""
    origin = witnesses.region.origin
    witnesses.rig.classifier.passes.forward += len(origin)
    try:
        with seeded_model(origin.device):
            replayed = replay(tape, witnesses.region.space.unflatten(origin))
    except OFF_TAPE:
        return False
    with seeded_model(origin.device):
        return not outputs.differ(witnesses.outputs(origin), replayed, 1e-4)


def _weigh(found: Agreement, witnesses: Witnesses) -> None:
    plan = witnesses.plan
    limit = plan.error_limit if plan.gradient == "traced" else SOUND
    sound, few = found.error <= limit, len(witnesses) / 4
    if found.flat.all():
        witnesses.report("flat_outputs", wary=True, distrust=True)
    elif found.wrong(limit).sum() > few or sound.sum() < few:
        witnesses.report("gradient_unusable", distrust=True)
        if not (found.size > 0).any():  # a doubtful gradient is still worth trying first
            plan.gradient = "estimated"
    else:
        plan.stride = STRIDES[int(torch.mode(found.stride[sound]).values)]
        plan.usual_error = float(found.error[sound].median())
