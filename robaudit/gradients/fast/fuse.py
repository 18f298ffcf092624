"""Rewrites a model's forward methods, so that its convolutions run in chains."""

import inspect
import operator
from collections.abc import Callable, Mapping
from itertools import groupby
from types import EllipsisType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from robaudit.gradients.fast.chain import Chain, Link
from robaudit.gradients.fast.convolution import Convolution

Layers = Mapping[nn.Module | None, Convolution]

_IDLE = (nn.Identity, nn.Dropout, nn.Dropout2d)  # in eval mode
_RELUS = (nn.ReLU, F.relu, torch.relu, torch.relu_, "relu", "relu_")
_SUMS = (operator.add, operator.iadd, torch.add, "add")
_COPYING = (nn.Conv2d, nn.AvgPool2d, F.pad)  # these neither edit their input nor share it
_QUESTIONS = ("size", "dim", "numel", "nelement", "item", "tolist", "numpy", "detach", "cpu")


def fuse(module: nn.Module, layers: Layers) -> None:
    """Takes the outermost modules that do the same to every input, and single layers elsewhere."""
    if module in layers:
        module.forward = Chain([Link(layers[module])], [1])
    elif layers.keys().isdisjoint(module.modules()):
        return
    elif traced := _traced(module):
        module.forward = _rewritten(traced, layers)
    else:
        for child in module.children():
            fuse(child, layers)


class _Proxy(fx.Proxy):
    """Keeps `+=` and its kin in place, where torch's own would trace `+`."""


def _in_place(operation: Callable) -> Callable:
    return lambda *given: given[0].tracer.create_proxy("call_function", operation, given, {})


for _name in ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow"):
    setattr(_Proxy, f"__{_name}__", _in_place(getattr(operator, _name)))


class _Tracer(fx.Tracer):
    """Gives up on code that may keep counts or records, lest a stand-in tensor end up there."""

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_proxy(self, kind: str, target: Any, *args: Any, **kwargs: Any) -> fx.Proxy:
        if target is getattr or (kind == "call_method" and target in _QUESTIONS):
            raise fx.proxy.TraceError(target)
        return super().create_proxy(kind, target, *args, **kwargs)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return _is_hooked(m) or super().is_leaf_module(m, module_qualified_name)


def _is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _traced(module: nn.Module) -> fx.GraphModule | None:
    # A trace would take an optional argument as given.
    if len(inspect.signature(module.forward).parameters) != 1 or "forward" in vars(module):
        return None
    try:
        return fx.GraphModule(module, _Tracer().trace(module))
    except Exception:  # it asks for a value or a shape, or leaves torch
        return None


def _rewritten(traced: fx.GraphModule, layers: Layers) -> Any:
    graph = traced.graph
    for node in list(graph.nodes):
        if _operation(node) in _IDLE and len(node.args) == 1:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif node.target is operator.getitem and _are_slices(node.args[1]):
            if list(node.users) == [node.next] and _operation(node.next) in _COPYING:
                node.target = _sliced
        else:
            _absorb(node, layers)
    stretches = groupby(list(graph.nodes), lambda node: _is_link(node, layers))
    for nodes in [list(nodes) for linked, nodes in stretches if linked]:
        _chain(nodes, layers)
    traced.recompile()
    return traced.forward


def _absorb(node: fx.Node, layers: Layers) -> None:
    """If `node` is a sum or a ReLU, a convolution that nothing else reads takes it on."""
    operation = _operation(node)
    given = [value for value in node.args if isinstance(value, fx.Node)]
    is_sum = operation in _SUMS and len(set(given)) == 2 and not node.kwargs
    takers = given[:1] if operation is operator.iadd else given
    for made in takers if node.users and (is_sum or operation in _RELUS) else ():
        settled = "relu" in made.kwargs or (is_sum and "skip" in made.kwargs)
        if (
            _is_link(made, layers)
            and len(made.users) == 1
            and not settled
            and _can_wait(made, node)
        ):
            extra = {"skip": given[1 - given.index(made)]} if is_sum else {"relu": True}
            made.kwargs = {**made.kwargs, **extra}
            node.append(made)
            node.replace_all_uses_with(made)
            node.graph.erase_node(node)
            break


def _can_wait(node: fx.Node, until: fx.Node) -> bool:
    """Whether nothing between the two could edit what `node` reads."""
    while (node := node.next) is not until:
        if _operation(node) not in (*_COPYING, operator.getitem, _sliced):
            return False
    return True


def _chain(nodes: list[fx.Node], layers: Layers) -> None:
    graph = nodes[0].graph
    read = (given for node in nodes for given in node.all_input_nodes)
    inputs = [given for given in dict.fromkeys(read) if given not in nodes]
    results = [node for node in nodes if node.users.keys() - nodes]
    place: dict[Any, Any] = {node: number for number, node in enumerate(inputs + nodes)}
    links = [
        Link(
            layers[_layer(n)], place[n.args[0]], place.get(n.kwargs.get("skip")), "relu" in n.kwargs
        )
        for n in nodes
    ]
    chain = Chain(links, [place[node] for node in results])
    with graph.inserting_before(nodes[0]):
        call = graph.call_function(chain.__call__, tuple(inputs))
        for number, node in enumerate(results):
            one = graph.call_function(operator.getitem, (call, number)) if results[1:] else call
            node.replace_all_uses_with(one)
    for node in reversed(nodes):
        graph.erase_node(node)


def _layer(node: fx.Node) -> nn.Module | None:
    """The module that `node` calls, unless a hook may change what it does."""
    if node.op != "call_module" or node.graph.owning_module is None:
        return None
    layer = node.graph.owning_module.get_submodule(str(node.target))
    return None if _is_hooked(layer) else layer


def _is_link(node: fx.Node, layers: Layers) -> bool:
    return _layer(node) in layers and len(node.args) == 1 and bool(node.users)


def _operation(node: fx.Node) -> Any:
    return node.target if node.op in ("call_function", "call_method") else type(_layer(node))


def _are_slices(index: Any) -> bool:
    return isinstance(index, tuple) and all(isinstance(i, slice | EllipsisType) for i in index)


def _sliced(x: Any, index: tuple) -> Any:
    """Autograd would give the slice's gradient in a layout that slows all that it meets."""
    return _Slice.apply(x, index) if isinstance(x, Tensor) and x.dim() == 4 else x[index]


class _Slice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: tuple) -> Tensor:
        ctx.shape, ctx.index = x.shape, index
        return x[index].clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        whole = torch.empty(ctx.shape, dtype=gradients[0].dtype, memory_format=torch.channels_last)
        whole.zero_()[ctx.index] = gradients[0]
        return whole, None
