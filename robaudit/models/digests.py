"""Digests of a module itself, for one that no file vouches for."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_COVERED_ELSEWHERE = ("training", "_parameters", "_modules")
_DEPTH = 4  # far enough for a config object, and short of all that a trainer holds


def net_digest(net: nn.Module) -> str:
    """For a model that has no checkpoint file, and perhaps no source file."""
    digest = hashlib.sha256()
    for kind in map(type, net.modules()):
        code = getattr(getattr(kind, "forward", None), "__code__", None)
        digest.update(repr([kind.__name__, code and (code.co_code, code.co_names)]).encode())
    for name, tensor in net.state_dict().items():
        if isinstance(tensor, Tensor):
            plain = _plain(tensor)
            digest.update(f"{name} {plain.dtype} {tuple(plain.shape)}".encode())
            digest.update(_content(plain))
    return digest.hexdigest()


def settings_digest(net: nn.Module) -> str:
    """Of what it holds besides its weights, such as a noise level or a threshold."""
    digest = hashlib.sha256()
    for layer in net.modules():
        held = {key: value for key, value in vars(layer).items() if key not in _COVERED_ELSEWHERE}
        for part in _parts([held, getattr(type(layer), "forward", None)], _DEPTH + 1):
            digest.update(part)
    return digest.hexdigest()


def _plain(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()


def _content(plain: Tensor) -> memoryview:
    return plain.cpu().contiguous().flatten().view(torch.uint8).numpy().data


def _parts(value: Any, depth: int) -> Iterator[bytes]:
    yield type(value).__name__.encode()
    inner: Any = ()
    match value:
        case int() | float() | str() | bytes() | np.generic():
            yield repr(value).encode()
        case Tensor() if not (value.is_meta or nn.parameter.is_lazy(value)):
            yield bytes(_content(_plain(value)))
        case np.ndarray() if not value.dtype.hasobject:
            yield value.tobytes()
        case dict():
            inner = [*value, *value.values()]
        case list() | tuple():
            inner = value
        case FunctionType():
            inner = [value.__code__, value.__defaults__]
            with suppress(ValueError):  # a variable that is not yet assigned
                inner += [cell.cell_contents for cell in value.__closure__ or ()]
        case CodeType():
            inner = [value.co_code, *value.co_names, *value.co_consts]
        case _ if not isinstance(value, nn.Module | type):
            inner = getattr(value, "__dict__", {}).values()
    for item in inner if depth else ():
        yield from _parts(item, depth - 1)
