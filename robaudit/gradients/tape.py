"""A record of the operations that a model really ran.

It is taken below autograd, so `no_grad`, `detach`, hooks and custom backward passes leave no mark
on it.
"""

import hashlib
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from robaudit.rows import tensor_bytes

ROUNDING = {"round", "floor", "ceil", "trunc"}
# These have no useful slope either, and no fixed one to stand in for it.
_FLAT = {"sign", "sgn", "heaviside", "floor_divide", "remainder", "fmod", "frac"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution"}
_STEEP = {"log", "log2", "log10", "log1p", "sqrt", "reciprocal", "angle"}
_RANKING = {"max", "min", "amax", "amin", "aminmax", "median", "kthvalue", "sort"}
_MUCH, _NEAR_ZERO = 1 / 32, 0.1
_MOST_CHOICES = 16
_TO_PYTHON = {Tensor.tolist, Tensor.item, Tensor.__float__, Tensor.numpy, Tensor.__array__}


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


def tensors_in(*values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class _Exits(TorchFunctionMode):
    """Notes the tensors whose values leave torch, of which a dispatcher sees nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func in _TO_PYTHON:
            self.tensors.append(args[0])
        return func(*args, **(kwargs or {}))


class Tape(TorchDispatchMode):
    def __init__(self, model: Callable[[Tensor], Tensor], points: Tensor) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.input = points.detach()
        self.seen = {id(self.input)}
        self.brought: dict[int, Tensor] = {}  # what no recorded operation made, as it first was
        # Under any function mode, attention layers avoid fused kernels that have no backward.
        with torch.no_grad(), _Exits() as exits, self:
            self.output = model(self.input)
        self.exits = [tensor for tensor in exits.tensors if id(tensor) in self.varying]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation imports the compiler, which takes seconds

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        for given in tensors_in(args, kwargs):
            if id(given) not in self.seen:
                self.brought[id(given)] = (
                    given if isinstance(given, nn.Parameter) else given.clone()
                )
                self.seen.add(id(given))
        result = func(*args, **kwargs)
        self.seen.update(map(id, tensors_in(result)))
        self.calls.append(Call(func, args, kwargs, result))
        return result

    @cached_property
    def varying(self) -> set[int]:
        """The ids of the tensors that follow from the input."""
        return self._following([self.input])

    def _following(self, tensors: list[Tensor]) -> set[int]:
        ids = set(map(id, tensors))
        for call in self.calls:
            if any(id(given) in ids for given in tensors_in(call.args, call.kwargs)):
                ids.update(map(id, tensors_in(call.result)))
        return ids

    @cached_property
    def choices(self) -> dict[int, Tensor]:
        """By id: the truth values and indices, a few for each row, that pick a branch."""
        most = min(_MOST_CHOICES * len(self.input), self.input.numel() - 1)
        return {
            id(given): given
            for given in tensors_in(self.exits, [(call.args, call.kwargs) for call in self.calls])
            if id(given) in self.varying and given.numel() <= most
            if not (given.is_floating_point() or given.is_complex())
        }

    def decides(self) -> bool:
        """Whether the input is ever rounded, read by Python, or used as a truth value or index."""
        return bool(self.exits) or any(
            call.is_flat or call.name in ROUNDING or not given.is_floating_point()
            for call in self.calls
            for given in tensors_in(call.args, call.kwargs)
            if id(given) in self.varying and not given.is_complex()
        )

    @cached_property
    def _layers(self) -> list[int]:
        return [at for at, call in enumerate(self.calls) if call.name in _PRODUCTS]

    def is_steep(self) -> bool:
        """Whether a layer reads a steep function of much of the input."""
        return any(
            call.args[0].numel() >= _MUCH * self.input.numel() and call.is_steep
            for call in self.calls[: max(self._layers, default=0)]
            if call.args and id(call.args[0]) in self.varying
        )

    def ranks_its_input(self) -> bool:
        """Whether the first layer reads extremes or medians, as after min-max scaling."""
        if not self._layers:
            return False
        first = self._layers[0]
        ranked = tensors_in([call.result for call in self.calls[:first] if call.name in _RANKING])
        following = self._following([each for each in ranked if id(each) in self.varying])
        return any(id(given) in following for given in tensors_in(self.calls[first].args))

    def bottlenecks(self) -> Iterator[tuple[int, Tensor]]:
        """From the end back to the last layer: results that alone decide the output."""
        needed, varying = {id(self.output)}, self.varying
        for skipped, call in enumerate(reversed(self.calls)):
            made = needed.intersection(map(id, tensors_in(call.result)))
            if not made:
                continue
            if len(needed) == 1 and isinstance(call.result, Tensor):
                yield skipped, call.result
            sources = [t for t in tensors_in(call.args, call.kwargs) if id(t) in varying]
            if call.name in _PRODUCTS or any(t.numel() > self.output.numel() for t in sources):
                return
            needed = (needed - made).union(map(id, sources))

    def digest(self) -> str:
        """Of the operations and of every constant in them, wherever the model got it."""
        digest = hashlib.sha256()
        for call in self.calls:
            leaves = tree_leaves((call.args, call.kwargs))
            numbers = [leaf for leaf in leaves if isinstance(leaf, int | float)]
            digest.update(f"{call.op} {numbers}".encode())
        for constant in self.brought.values():
            if type(constant) is Tensor:  # parameters have a digest of their own
                digest.update(tensor_bytes(constant))
        return digest.hexdigest()

    def size(self) -> list[float]:
        """For each row: multiplications, and the elements of all results and of the largest."""
        products = 0
        for call in self.calls:
            if call.name in _PRODUCTS:
                last = call.args[1] if call.name == "convolution" else tensors_in(call.args)[-1]
                each = last[0].numel() if call.name == "convolution" else last.shape[-2]
                products += call.result.numel() * each
        made = [t.numel() for t in tensors_in([c.result for c in self.calls]) if not t._is_view()]
        largest = max([*made, self.input.numel()])
        return [count / len(self.input) for count in (products, sum(made), largest)]
