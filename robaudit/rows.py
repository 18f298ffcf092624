"""Dataclasses whose tensors hold one row for each sample or job."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor


@dataclass
class Rows:
    def __getitem__(self, index: Tensor | slice) -> Self:
        """Those rows of every tensor, and of every `Rows`, that this holds."""
        return type(self)(
            *(_take(getattr(self, name), index) for name in self.__dataclass_fields__)
        )


def finite_rows(values: Tensor) -> Tensor:
    """Several times quicker than `isfinite`: nought times infinity is NaN."""
    return (values * 0).sum(dim=1) == 0


def tensor_bytes(tensor: Tensor) -> bytes:
    if "sparse" in str(tensor.layout):
        entries = tensor.to_sparse_coo().coalesce()
        return tensor_bytes(entries.indices()) + tensor_bytes(entries.values())
    plain = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    packed = plain.flatten().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return packed.view(torch.uint8).numpy().tobytes()


def _take(value: Any, index: Tensor | slice) -> Any:
    if isinstance(value, Tensor):
        return value[index] if isinstance(index, slice) else value.index_select(0, index)
    if isinstance(value, dict):
        return {key: _take(item, index) for key, item in value.items()}
    return value[index] if isinstance(value, Rows) else value
