"""Copies a caller's module, so that an audit leaves it as it was."""

import copy
import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from robaudit.user_code import blame


@contextmanager
def copied(net: nn.Module) -> Iterator[nn.Module]:
    """A deep copy shares the functions that a model holds, such as hooks or a wrapped `forward`.

    They may refer to the original. So while they can run, each layer of it is a view of its copy.
    """
    held = tree_leaves([list(vars(layer).values()) for layer in net.modules()])
    functions = [part for part in held if _is_custom_function(part)]
    # deepcopy refuses tensors with a history, such as pruned weights and kept activations.
    memo: dict[int, Any] = {
        id(part): part.detach().clone()
        for part in held
        if isinstance(part, Tensor) and not part.is_leaf
    }
    # Where a hook leaves activations, the copy must look for them.
    cells = [cell for part in functions for cell in getattr(part, "__closure__", None) or ()]
    memo |= {id(box): box for box in gc.get_referents(*cells) if type(box) in (dict, list)}
    # With gradients on, a scripted module's copied weights would have a history too.
    with blame("copying the model", "remove what copy.deepcopy cannot copy"), torch.no_grad():
        twin = copy.deepcopy(net, memo)
    with ExitStack() as undo:
        for layer in list(net.modules()) if functions else ():
            if id(layer) in memo:
                undo.callback(object.__setattr__, layer, "__dict__", vars(layer))
                object.__setattr__(layer, "__dict__", vars(memo[id(layer)]))
        yield twin


def _is_custom_function(value: Any) -> bool:
    """Rather than one of torch's activations, which many layers keep."""
    if not callable(value) or isinstance(value, nn.Module | type):
        return False
    name = getattr(value, "__name__", "")
    return all(getattr(home, name, None) is not value for home in (torch, nn.functional))
