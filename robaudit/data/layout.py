"""Brings stored inputs into the order that torch uses: channels first."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from robaudit.errors import InputError

Layout = Literal["channels_first", "channels_last", "no_channels"]


def arrange(block: NDArray[Any], layout: Layout) -> NDArray[Any]:
    if layout == "no_channels" or block.ndim == 1:
        return block[:, None]
    return np.moveaxis(block, -1, 1) if layout == "channels_last" else block


def infer_layout(block: NDArray[Any], channels: int | None, is_tensor: bool, name: str) -> Layout:
    """`channels` is what the model's first layer takes, where it has such a layer."""
    shape = block.shape[1:]
    if len(shape) == 2:
        if channels == 1 and 1 not in shape:
            return "no_channels"
        if channels is None and block.dtype == np.uint8:
            return "no_channels"
    if len(shape) < 2 or (len(shape) == 2 and channels not in shape):
        return "channels_first"
    if layout := _by_shape(shape, channels):
        return layout
    if is_tensor:
        return "channels_first"
    raise InputError(
        f"{name}: a sample has shape {list(shape)}, and either end could be the channels; "
        "set data.layout to channels_first or channels_last"
    )


def _by_shape(shape: Sequence[int], channels: int | None) -> Layout | None:
    first, last = shape[0], shape[-1]
    if first == last:
        return None
    for counts in ((channels,), (1, 3), (2, 4)):
        if first in counts or last in counts:
            if first in counts and last in counts:
                return None
            return "channels_first" if first in counts else "channels_last"
    # Many channels, as in a multispectral image: the two equal axes are height and width.
    if shape[1] == last:
        return "channels_first"
    return "channels_last" if shape[1] == first else None
