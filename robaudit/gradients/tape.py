"""A record of the operations that a model really ran, which can be run again with gradients.

It is taken below autograd, so `no_grad`, `detach`, hooks and custom backward passes leave no mark
on it. Running it again gives the gradient of what the forward pass computed.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from robaudit.gradients.soften import Softened

_ROUNDING = {"round", "floor", "ceil", "trunc"}
_STRAIGHT_THROUGH = {"detach", *_ROUNDING}
# These have no useful slope either, and no fixed one to stand in for it.
_FLAT = {"sign", "sgn", "heaviside", "floor_divide", "remainder", "fmod", "frac"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution"}
_STEEP = {"log", "log2", "log10", "log1p", "sqrt", "reciprocal", "angle"}
_MUCH, _NEAR_ZERO = 1 / 32, 0.1
_HALVES = (torch.float16, torch.bfloat16)
_LEAST_CORRELATION = 0.5
_MOST_CHOICES = 16


class Call(NamedTuple):
    op: Any
    args: tuple
    kwargs: dict
    result: Any

    @property
    def name(self) -> str:
        return self.op.overloadpacket.__name__.removesuffix("_")

    @property
    def is_flat(self) -> bool:
        return self.name in _FLAT or bool(self.kwargs.get("rounding_mode"))

    @property
    def fakes_integers(self) -> bool:
        """As in quantization-aware training. Its gradient already passes straight through."""
        return "fake_quantize" in self.name or self.name == "_fused_moving_avg_obs_fq_helper"

    @property
    def is_steep(self) -> bool:
        """Whether it takes a logarithm, root or modulus of values that come near its pole."""
        x, power = self.args[0], self.args[1] if self.name == "pow" else 1
        root = not isinstance(power, Tensor) and power < 1
        if not (root or self.name in _STEEP or (self.name == "abs" and x.is_complex())):
            return False
        distance = (x + (self.name == "log1p")).abs().double()
        return bool(distance.min() < _NEAR_ZERO * distance.mean())


def _tensors(*values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class Tape(TorchDispatchMode):
    def __init__(self, model: Callable[[Tensor], Tensor], points: Tensor) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.input = points.detach()
        self.seen = {id(self.input)}
        self.brought: dict[int, Tensor] = {}  # what no recorded operation made, as it first was
        # Under any function mode, attention layers avoid fused kernels that have no backward.
        with torch.no_grad(), Softened(()), self:
            self.output = model(self.input)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation imports the compiler, which takes seconds

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        for given in _tensors(args, kwargs):
            if id(given) not in self.seen:
                self.brought[id(given)] = (
                    given if isinstance(given, nn.Parameter) else given.clone()
                )
                self.seen.add(id(given))
        result = func(*args, **kwargs)
        self.seen.update(map(id, _tensors(result)))
        self.calls.append(Call(func, args, kwargs, result))
        return result

    def replay(
        self, points: Tensor, skipped: int = 0, smooth: bool = False, held: bool = False
    ) -> Tensor:
        """The output for `points`, or the result of the call before the last `skipped`.

        Gradients pass straight through rounding; with `smooth`, the values do too, and half
        precision becomes single. With `held`, the `choices` stay as they were recorded.
        """
        shadows, connected = {id(self.input): points}, [points]

        def shadow(recorded: Tensor) -> Tensor:
            if held and id(recorded) in self.choices:
                return recorded.clone()
            if id(recorded) not in shadows:
                value = self.brought.get(id(recorded), recorded)
                fixed = isinstance(value, nn.Parameter)
                shadows[id(recorded)] = value if fixed else _bridged(value.clone(), connected)
            return shadows[id(recorded)]

        calls = self.calls[: len(self.calls) - skipped]
        for call in calls:
            args, kwargs = tree_map_only(Tensor, shadow, (call.args, call.kwargs))
            result = _run(call, args, kwargs, smooth)
            for recorded, value in zip(_tensors(call.result), _tensors(result), strict=True):
                shadows[id(recorded)] = value = _bridged(value, connected)
                if value.grad_fn is not None:
                    value.grad_fn.register_hook(_finite_only)
                    connected.append(value)
        return shadow(calls[-1].result if skipped else self.output)

    @cached_property
    def varying(self) -> set[int]:
        """The ids of the tensors that follow from the input."""
        ids = {id(self.input)}
        for call in self.calls:
            if any(id(given) in ids for given in _tensors(call.args, call.kwargs)):
                ids.update(map(id, _tensors(call.result)))
        return ids

    @cached_property
    def choices(self) -> dict[int, Tensor]:
        """By id: the truth values and indices, a few for each row, that pick a branch."""
        most = min(_MOST_CHOICES * len(self.input), self.input.numel() - 1)
        return {
            id(given): given
            for call in self.calls
            for given in _tensors(call.args, call.kwargs)
            if id(given) in self.varying and given.numel() <= most
            if not (given.is_floating_point() or given.is_complex())
        }

    def decides(self) -> bool:
        """Whether the input is ever rounded, or sets a truth value or an index that is used."""
        return any(
            call.is_flat or call.name in _ROUNDING or not given.is_floating_point()
            for call in self.calls
            for given in _tensors(call.args, call.kwargs)
            if id(given) in self.varying and not given.is_complex()
        )

    def is_steep(self) -> bool:
        """Whether a layer reads a steep function of much of the input."""
        layers = [at for at, call in enumerate(self.calls) if call.name in _PRODUCTS]
        return any(
            call.args[0].numel() >= _MUCH * self.input.numel() and call.is_steep
            for call in self.calls[: max(layers, default=0)]
            if call.args and id(call.args[0]) in self.varying
        )

    def bottlenecks(self) -> Iterator[tuple[int, Tensor]]:
        """From the end back to the last layer: results that alone decide the output."""
        needed, varying = {id(self.output)}, self.varying
        for skipped, call in enumerate(reversed(self.calls)):
            made = needed.intersection(map(id, _tensors(call.result)))
            if not made:
                continue
            if len(needed) == 1 and isinstance(call.result, Tensor):
                yield skipped, call.result
            sources = [t for t in _tensors(call.args, call.kwargs) if id(t) in varying]
            if call.name in _PRODUCTS or any(t.numel() > self.output.numel() for t in sources):
                return
            needed = (needed - made).union(map(id, sources))

    def size(self) -> list[float]:
        """For each row: multiplications, and the elements of all results and of the largest."""
        products = 0
        for call in self.calls:
            if call.name in _PRODUCTS:
                last = call.args[1] if call.name == "convolution" else _tensors(call.args)[-1]
                each = last[0].numel() if call.name == "convolution" else last.shape[-2]
                products += call.result.numel() * each
        made = [t.numel() for t in _tensors([c.result for c in self.calls]) if not t._is_view()]
        largest = max([*made, self.input.numel()])
        return [count / len(self.input) for count in (products, sum(made), largest)]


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
