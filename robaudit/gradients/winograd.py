"""Wide 3x3 convolutions with a quarter of the multiplications (Lavin and Gray, 2016).

Each 6x6 tile of the input is mapped to 36 values, each of those meets a weight matrix of its own,
and the 36 results are mapped to 4x4 outputs. Both maps are sparse weighted sums of whole pixels,
which is what `embedding_bag` computes, so tiling, padding and cropping cost nothing.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Interpolation at 0, ±1, ±2 and infinity, along one side of a tile.
_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_KERNEL = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]  # over 24
_OUTPUT = [[1, 0, 0, 0], [1, 1, 1, 1], [1, -1, 1, -1], [1, 2, 4, 8], [1, -2, 4, -8], [0, 0, 0, 1]]
_PLANES = 36

# In a smaller layer the maps cost more than they save. Products are for one image.
_LEAST_CHANNELS, _LEAST_PRODUCTS = 64, 1e7
_MOST_WEIGHTS = 2**26  # they grow fourfold, to a gigabyte
_PIXELS_AT_ONCE, _MOST_PIXELS = 2**15, 2**17  # the maps take a kilobyte for each


def worth_tiling(layers: Iterable[nn.Module]) -> list[nn.Module]:
    """The layers that gain on this CPU, lightest first, as far as memory allows."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return []  # only x86 has a quick `embedding_bag`
    fit: list[Any] = [
        layer
        for layer in dict.fromkeys(layers)
        if type(layer) is nn.Conv2d
        and (layer.kernel_size, layer.stride, layer.dilation) == ((3, 3), (1, 1), (1, 1))
        and (layer.groups, layer.padding_mode, layer.weight.dtype) == (1, "zeros", torch.float32)
        and layer.padding in ((0, 0), (1, 1), "valid", "same")
        and min(layer.in_channels, layer.out_channels) >= _LEAST_CHANNELS
    ]
    fit.sort(key=lambda layer: layer.weight.numel())
    totals = torch.tensor([layer.weight.numel() for layer in fit]).cumsum(0)
    return fit[: int((totals <= _MOST_WEIGHTS).sum())]


def tiled_forward(layer: Any) -> Callable[[Tensor], Tensor]:
    """Stands in for the forward method of a layer that is `worth_tiling`."""
    side = torch.tensor(_KERNEL, dtype=torch.float32) / 24
    kernels, taps = layer.weight.permute(2, 3, 1, 0).reshape(9, -1), layer.weight.numel()
    weights = (torch.kron(side, side) @ kernels).view(_PLANES, layer.in_channels, -1)
    padding, direct = int(layer.padding in ((1, 1), "same")), layer.forward

    def forward(x: Tensor) -> Tensor:
        *batch, _, height, width = x.shape
        fills_a_tile = batch and batch[0] and min(height, width) + 2 * padding >= 6
        if not fills_a_tile or not _LEAST_PRODUCTS / taps <= height * width <= _MOST_PIXELS:
            return direct(x)
        images = min(1 << (batch[0] - 1).bit_length(), max(1, _PIXELS_AT_ONCE // (height * width)))
        how = weights, layer.bias, *_maps(images, height, width, padding)
        if batch[0] <= images:
            return _Tiled.apply(x, *how)
        return torch.cat([_Tiled.apply(some, *how) for some in x.split(images)])

    return forward


class _Sums(NamedTuple):
    """A sparse matrix by rows, for a batch of images. Its first rows serve a smaller batch."""

    columns: Tensor
    factors: Tensor
    starts: Tensor
    rows: int  # for each image
    terms: int  # for each image

    def of(self, values: Tensor, images: int, columns: Tensor | None = None) -> Tensor:
        terms = images * self.terms
        return F.embedding_bag(
            self.columns[:terms] if columns is None else columns,
            values,
            self.starts[: images * self.rows + 1],
            mode="sum",
            per_sample_weights=self.factors[:terms],
            include_last_offset=True,
        )


class _Map:
    """Between the pixels of images and the values of their tiles. Back is the transpose."""

    def __init__(self, images: int, down: Tensor, across: Tensor) -> None:
        """`down` and `across` are [tiles, 6, pixels] along that side."""
        self.size, self.tiles = (down.shape[2], across.shape[2]), len(down) * len(across)
        i, a, y = (index[:, None] for index in down.nonzero(as_tuple=True))
        j, b, x = across.nonzero(as_tuple=True)
        tile, plane = (i * len(across) + j).flatten(), (a * 6 + b).flatten()
        pixel, factor = (y * self.size[1] + x).flatten(), down[i, a, y] * across[j, b, x]
        pixels, each = self.size[0] * self.size[1], torch.arange(images)[:, None]

        def sums(row: Tensor, rows: int, column: Tensor, columns: int) -> tuple[_Sums, Tensor]:
            order = row.argsort(stable=True)
            starts = F.pad(row.bincount(minlength=rows).repeat(images).cumsum(0), (1, 0)).int()
            places = (column[order] + each * columns).flatten().int()
            factors = factor.flatten()[order].repeat(images)
            return _Sums(places, factors, starts, rows, len(row)), order

        self._in, _ = sums(tile * _PLANES + plane, self.tiles * _PLANES, pixel, pixels)
        self._out, order = sums(pixel, pixels, tile, self.tiles)
        self._planes = plane[order].int().repeat(images)

    def to_tiles(self, x: Tensor) -> Tensor:
        """[36, tiles of all images, channels]."""
        images, channels = x.shape[:2]
        pixels = x.detach().permute(0, 2, 3, 1).contiguous().view(-1, channels)
        return self._in.of(pixels, images).view(-1, _PLANES, channels).transpose(0, 1)

    def to_pixels(self, values: Tensor) -> Tensor:
        _, tiles, channels = values.shape
        images = tiles // self.tiles
        terms = images * self._out.terms
        columns = self._out.columns[:terms].add(self._planes[:terms], alpha=tiles)
        pixels = self._out.of(values.view(-1, channels), images, columns)
        # Not a view, so that a ReLU may work in place on the result.
        return pixels.view(images, *self.size, channels).permute(0, 3, 1, 2).detach()


@lru_cache(maxsize=32)
def _maps(images: int, height: int, width: int, padding: int) -> tuple[_Map, _Map]:
    """Of the input and of the output."""

    def along(block: list[list[int]], length: int, skipped: int) -> Tensor:
        tiles = -(-(length + 2 * padding - 2) // 4)
        band = torch.zeros(tiles, 6, 4 * tiles + 2, dtype=torch.float32)
        for tile in range(tiles):
            band[tile, :, 4 * tile : 4 * tile + len(block[0])] = torch.tensor(block)
        kept = length if block is _INPUT else length + 2 * padding - 2
        return band[..., skipped : skipped + kept]

    return (
        _Map(images, along(_INPUT, height, padding), along(_INPUT, width, padding)),
        _Map(images, along(_OUTPUT, height, 0), along(_OUTPUT, width, 0)),
    )


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, bias: Tensor | None, inputs: _Map, outputs: _Map
    ) -> Tensor:
        ctx.parts = weights, inputs, outputs
        result = outputs.to_pixels(torch.bmm(inputs.to_tiles(x), weights))
        return result if bias is None else result.add_(bias.view(-1, 1, 1))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None, None]:
        weights, inputs, outputs = ctx.parts
        flow = torch.bmm(outputs.to_tiles(gradients[0]), weights.mT)
        return inputs.to_pixels(flow), None, None, None, None
