"""Runs a tape again, for the gradient of what the forward pass computed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from robaudit.gradients.tape import ROUNDING, Call, Tape, tensors_in

# As a replay fails where its points lead to other shapes or indices than were recorded.
OFF_TAPE = (RuntimeError, IndexError, ValueError)
_STRAIGHT_THROUGH = {"detach", *ROUNDING}
_HALVES = (torch.float16, torch.bfloat16)
_LEAST_CORRELATION = 0.5


def replay(
    tape: Tape,
    points: Tensor,
    skipped: int = 0,
    smooth: bool = False,
    holding: Callable[[Call, tuple, Any], None] | None = None,
) -> Tensor:
    """The output for `points`, or the result of the call before the last `skipped`.

    Gradients pass straight through rounding; with `smooth`, the values do too, and half
    precision becomes single. With `holding`, the tape's choices stay as they were recorded, and
    it is shown each call that makes one, with its new arguments and result.
    """
    shadows, connected = {id(tape.input): points}, [points]

    def shadow(recorded: Tensor) -> Tensor:
        if holding and id(recorded) in tape.choices:
            return recorded.clone()
        if id(recorded) not in shadows:
            value = tape.brought.get(id(recorded), recorded)
            fixed = isinstance(value, nn.Parameter)
            shadows[id(recorded)] = value if fixed else _bridged(value.clone(), connected)
        return shadows[id(recorded)]

    calls = tape.calls[: len(tape.calls) - skipped]
    for call in calls:
        args, kwargs = tree_map_only(Tensor, shadow, (call.args, call.kwargs))
        result = _run(call, args, kwargs, smooth)
        if holding and any(id(made) in tape.choices for made in tensors_in(call.result)):
            holding(call, args, result)
        for recorded, value in zip(tensors_in(call.result), tensors_in(result), strict=True):
            shadows[id(recorded)] = value = _bridged(value, connected)
            if value.grad_fn is not None:
                value.grad_fn.register_hook(_finite_only)
                connected.append(value)
    return shadow(calls[-1].result if skipped else tape.output)


def _run(call: Call, args: tuple, kwargs: dict, smooth: bool) -> Any:
    if smooth:
        args, kwargs = tree_map(_at_least_single, (args, kwargs))
    if smooth and call.fakes_integers:
        rounded, in_range = call.op(*args, **kwargs)
        return args[0].where(in_range, rounded), in_range
    if call.is_flat:
        args = tree_map_only(Tensor, Tensor.detach, args)
    if call.name not in _STRAIGHT_THROUGH or not args[0].requires_grad:
        return call.op(*args, **kwargs)
    x = args[0]
    if smooth or call.name == "detach":
        return x
    result = call.op(x.detach(), *args[1:], **kwargs)
    return x if call.op._schema.is_mutable else result + (x - x.detach())


def _at_least_single(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _HALVES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value


def _finite_only(gradients: tuple, _: tuple) -> tuple:
    """Stops a NaN in the branch where it arose, before it is added to sound gradients."""
    return tuple(None if g is None else g.nan_to_num(0, 0, 0) for g in gradients)


def _bridged(value: Tensor, connected: list[Tensor]) -> Tensor:
    """Ties a value that has lost its gradient to an earlier one that it plainly follows.

    That is how it looks when a batch went through NumPy, a codec, integers or a table.
    """
    if value.requires_grad or not value.is_floating_point() or value.dim() < 2:
        return value
    alike = [source for source in connected if source.shape == value.shape]
    if not alike or len(value) != len(connected[0]):
        return value
    over = [d for d in range(value.dim()) if d != 1 or value.dim() == 2]  # a slope per channel
    centred = value - value.mean(over, keepdim=True)
    best, bridge = _LEAST_CORRELATION, value
    for source in (each.to(value.device) for each in alike[:1] + alike[-3:]):
        known = source.detach() - source.detach().mean(over, keepdim=True)
        slope = (centred * known).sum(over, keepdim=True) / known.square().sum(over, keepdim=True)
        slope = slope.nan_to_num(0, 0, 0)
        if (correlation := float((slope * known).norm() / centred.norm())) >= best:
            best, bridge = correlation, value + (slope * (source - source.detach())).to(value.dtype)
    return bridge
