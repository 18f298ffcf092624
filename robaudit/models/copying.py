"""Copies a caller's module so that running the copy can neither read nor change the original."""

import copy
from collections.abc import Iterable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn


def copied(net: nn.Module) -> nn.Module:
    """`deepcopy` refuses tensors with a history, and shares functions with all that they enclose.

    So a hook or a wrapped `forward` that refers to the model gets a twin that refers to the copy.
    """
    held = _reached([net], through_functions=False)
    owned = {at for at, part in held.items() if isinstance(part, nn.Module | Tensor | dict | list)}

    def is_tied(value: Any) -> bool:
        return not owned.isdisjoint(_reached([value], through_functions=True))

    def own(value: Any) -> Any:
        return copy.deepcopy(value, memo) if is_tied(value) else value

    parts = _reached([net], through_functions=True).values()
    tied = [part for part in parts if isinstance(part, FunctionType) and is_tied(part)]
    memo: dict[int, Any] = {id(function): _blank(function) for function in tied}
    for part in parts:
        if isinstance(part, Tensor) and not part.is_leaf:
            memo[id(part)] = part.detach().clone()
    with torch.no_grad():  # or a scripted module's copied weights would have a history too
        twin = copy.deepcopy(net, memo)
        for function in tied:
            blank = memo[id(function)]
            for old, new in zip(function.__closure__ or (), blank.__closure__ or (), strict=True):
                new.cell_contents = own(old.cell_contents)
            blank.__globals__.update({name: own(value) for name, value in _named(function).items()})
            blank.__defaults__ = own(function.__defaults__)
            blank.__kwdefaults__ = own(function.__kwdefaults__)
    return twin


def _reached(waiting: list[Any], through_functions: bool) -> dict[int, Any]:
    found: dict[int, Any] = {}
    while waiting:
        if id(value := waiting.pop()) not in found:
            found[id(value)] = value
            if through_functions or not isinstance(value, FunctionType):
                waiting += _parts(value)
    return found


def _parts(value: Any) -> Iterable[Any]:
    match value:
        case nn.Module():
            return vars(value).values()
        case dict():
            return value.values()
        case list() | tuple():
            return value
        case partial():
            return value.func, value.args, value.keywords
        case MethodType():
            return [value.__self__]
        case FunctionType():
            cells = (cell.cell_contents for cell in value.__closure__ or ())
            return *cells, *_named(value).values(), value.__defaults__, value.__kwdefaults__
    return ()


def _named(function: FunctionType) -> dict[str, Any]:
    """The globals that it uses."""
    scope = function.__globals__
    return {name: scope[name] for name in function.__code__.co_names if name in scope}


def _blank(function: FunctionType) -> FunctionType:
    cells = tuple(CellType() for _ in function.__closure__ or ())
    return FunctionType(function.__code__, dict(function.__globals__), closure=cells)
