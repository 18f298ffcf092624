"""The chosen rows' inputs: checked once from end to end, then read on demand."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from robaudit.data.features import make_domain
from robaudit.data.layout import arrange, infer_layout
from robaudit.data.pictures import Picture, strict_decoding
from robaudit.data.stored import Block, Rows, Spool, Stored
from robaudit.data.units import Units, is_eight_bit, is_image
from robaudit.errors import InputError
from robaudit.steps import prepare

if TYPE_CHECKING:
    from robaudit.data.source import ModelFacts, Source

_MOVED = "The inputs' last axis is taken as the channels and moved to the front (data.layout)."
_UNDONE = "data.normalized is undone on loading; for the model, repeat it in preprocessing."


class Inputs:
    def __init__(self, source: Source, stored: Stored, rows: Rows, facts: ModelFacts) -> None:
        self._stored, self._rows = stored, rows
        self._fetch: Callable[[Rows], Any] = (
            Spool(stored.blocks(rows)).blocks
            if stored.forward_only
            else lambda positions: stored.blocks(rows[positions])
        )
        self._steps = facts.prepare if source.prepare is None else source.prepare
        self._mode = (
            "L" if source.mode == "grey" or (not source.mode and facts.channels == 1) else "RGB"
        )
        self._layout = source.layout
        self.notes = [_UNDONE] if source.normalized else []
        (first,) = self._fetch(np.array([0]))
        if not self._layout and not isinstance(first, Picture):
            self._layout = infer_layout(first, facts.channels, stored.channels_first, stored.name)
            if self._layout == "channels_last":
                self.notes.append(_MOVED)
        shape = self._values(first).shape[1:]
        names = stored.feature_names
        self.domain = make_domain(source.range, source.frozen, source.whole, shape, names)
        self._units = Units(self.domain, source.normalized, names)
        self._normalized = source.normalized is not None
        self._snap = False
        self.shape: tuple[int, ...] | None = None
        self.eight_bit = False

    def first(self) -> Tensor:
        """One input to try the model on, before the scan."""
        ((_, values),) = self._decoded(np.array([0]))
        self._check(values, 0)
        return self._clean(values)[0]

    def read(self, positions: Sequence[int]) -> list[Tensor]:
        blocks = self._decoded(np.asarray(positions, np.int64)) if len(positions) else ()
        return [x for _, values in blocks for x in self._clean(values)]

    def scan(self) -> bytes:
        """Refuses any bad input, sets `shape` and `eight_bit`, and returns a digest."""
        digest, done, kind = hashlib.sha256(), 0, None
        shapes: dict[tuple[int, ...], tuple[int, ...]] = {}  # as stored: as prepared
        levels, floats, raw = True, False, True
        for block, values in self._decoded(np.arange(len(self._rows))):
            self._check(values, done)
            done += len(values)
            levels = levels and self._units.on_levels(values)
            raw = raw and self._units.seems_raw(values)
            floats = floats or not is_eight_bit(values)
            if values.shape[1:] not in shapes and len(set(shapes.values())) < 2:
                shapes[values.shape[1:]] = tuple(self._clean(values[:1])[0].shape)
            # A file's own bytes, because decoders may differ in the last bit.
            if isinstance(block, Picture) and isinstance(block.content, bytes):
                digest.update(block.content)
                continue
            if kind != (kind := (values.shape[1:], values.dtype.str)):
                digest.update(repr(kind).encode())
            digest.update(values.tobytes())
        if raw:
            raise InputError(
                f"data.normalized is given, but the images in {self._stored.name} have no negative "
                "value, so they are raw; move the mean and std to `normalize` under preprocessing"
            )
        self._snap = levels and self._normalized
        self.eight_bit = levels and (self._snap or not floats or not self._steps)
        self.shape = prepared.pop() if len(prepared := set(shapes.values())) == 1 else None
        return digest.digest()

    def _check(self, values: NDArray[Any], start: int) -> None:
        def where(at: int) -> str:
            return self._stored.where(self._rows[start + at])

        if values.dtype.kind not in "buif" or not values.size:
            raise InputError(f"{where(0)} is no array of numbers; give numeric inputs, none empty")
        self._units.check(values, where)

    def _decoded(self, positions: Rows) -> Iterator[tuple[Block, NDArray[Any]]]:
        blocks = iter(self._fetch(positions))
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for block in blocks:
                # Pillow decodes outside the GIL, which repays a thread only for a large file.
                large = isinstance(block, Picture) and block.is_large
                group = [block, *islice(blocks, 15 * large)]
                with strict_decoding():
                    values = list(pool.map(self._values, group)) if large else [self._values(block)]
                yield from zip(group, values, strict=True)

    def _values(self, block: Block) -> NDArray[Any]:
        if isinstance(block, Picture):
            return block.decode(self._mode)
        return arrange(block, self._layout or "channels_first")

    def _clean(self, values: NDArray[Any]) -> Sequence[Tensor]:
        values = self._units.as_eight_bit(values) if self._snap else values
        if not self._steps:
            return self._units.tensor(values).unbind()
        if not is_image(values):
            raise InputError(
                f"data.prepare is for images, but a sample has shape {list(values.shape[1:])}; "
                "write `prepare: []`, or set data.layout to no_channels for grey images"
            )
        if is_eight_bit(values) and values.ndim == 4 and values.shape[1] in (1, 3):
            return [self._units.tensor(self._prepare_pixels(pixels))[0] for pixels in values]
        low, high = self.domain.low, self.domain.high
        return [prepare(self._steps, x).clamp(low, high) for x in self._units.tensor(values)]

    def _prepare_pixels(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Through Pillow, as the libraries' own evaluation does, so the result is 8-bit too."""
        image = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
        return np.atleast_3d(np.asarray(prepare(self._steps, image))).transpose(2, 0, 1)[None]
