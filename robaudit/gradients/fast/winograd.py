"""Wide 3x3 convolutions with a quarter of the multiplications (Lavin and Gray, 2016).

Each 6x6 tile of the input is mapped to 36 values, each of those meets a weight matrix of its own,
and the 36 results are mapped to 4x4 outputs. Both maps are sparse weighted sums of whole pixels,
which is what `embedding_bag` computes, so tiling, padding and cropping cost nothing.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robaudit.gradients.fast.kernels import Kernel, finished, has_slow_products

# Interpolation at 0, ±1, 1/2, -2 and infinity, along one side of a tile. It rounds less than at ±2.
_INPUT = [
    [2, -3, -4, 3, 2, 0],
    [0, -2, 1, 5, 2, 0],
    [0, 2, -5, 1, 2, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 1, -2, -1, 2, 0],
    [0, 2, -3, -4, 3, 2],
]
_KERNEL = [[15, 0, 0], [5, 5, 5], [-5, 5, -5], [-4, -2, -1], [1, -2, 4], [0, 0, 15]]  # over 30
_OUTPUT = [[1, 0, 0, 0], [1, 1, 1, 1], [1, -1, 1, -1], [8, 4, 2, 1], [1, -2, 4, -8], [0, 0, 0, 1]]
_PLANES = 36

# In a smaller layer the maps cost more than they save. Products are for one image.
_LEAST_CHANNELS, _LEAST_PRODUCTS = {torch.float32: 64, torch.bfloat16: 128}, 1e7
_MOST_WEIGHTS = 2**25  # they grow fourfold in each direction, to a gigabyte
_PIXELS_AT_ONCE, _MOST_PIXELS = 2**15, 2**17  # the maps take a kilobyte for each


def worth_tiling(layers: Iterable[nn.Module]) -> list[nn.Module]:
    """The plain layers that gain on this CPU, lightest first, as far as memory allows."""
    # On other chips, bfloat16 is either not native or so quick that the maps would not pay.
    dtype = torch.bfloat16 if has_slow_products() else torch.float32
    fit: list[Any] = [layer for layer in layers if _can_tile(Kernel.of(layer), dtype)]
    fit.sort(key=lambda layer: layer.weight.numel())
    totals = torch.tensor([layer.weight.numel() for layer in fit]).cumsum(0)
    return fit[: int((totals <= _MOST_WEIGHTS).sum())]


def _can_tile(kernel: Kernel, dtype: torch.dtype) -> bool:
    outputs, inputs, *sides = kernel.weight.shape
    plain = (sides, kernel.stride, kernel.dilation, kernel.groups) == ([3, 3], (1, 1), (1, 1), 1)
    wide = kernel.weight.dtype == dtype and min(inputs, outputs) >= _LEAST_CHANNELS[dtype]
    return plain and wide and kernel.padding in ((0, 0), (1, 1))


class Tiled:
    """Computes what `kernel` does."""

    def __init__(self, kernel: Kernel) -> None:
        side = torch.tensor(_KERNEL, dtype=torch.float32) / 30
        taps = kernel.weight.float().permute(2, 3, 1, 0)
        weights = torch.kron(side, side) @ taps.reshape(9, -1)
        self.kernel = kernel
        self.weights = weights.view(_PLANES, *taps.shape[2:]).to(kernel.weight.dtype)

    def __call__(self, x: Tensor, skip: Tensor | None = None, relu: bool = False) -> Tensor:
        kernel, (images, _, height, width) = self.kernel, x.shape
        fills_a_tile = images and min(height, width) + 2 * kernel.padding[0] >= 6
        least = _LEAST_PRODUCTS / kernel.weight.numel()
        if not fills_a_tile or not least <= height * width <= _MOST_PIXELS:
            return kernel(x, skip, relu)
        most = min(1 << (images - 1).bit_length(), max(1, _PIXELS_AT_ONCE // (height * width)))
        maps = _maps(most, height, width, kernel.padding[0], self.weights.dtype)
        parts = [self._convolve(some, *maps) for some in kernel.laid_out(x.detach()).split(most)]
        result = parts[0] if len(parts) == 1 else torch.cat(parts)
        if kernel.bias is not None:
            result += kernel.bias.view(-1, 1, 1)
        return finished(result, skip, relu)

    def _convolve(self, x: Tensor, to_tiles: _Sums, to_pixels: _Sums) -> Tensor:
        images, channels, height, width = x.shape
        tiles = to_tiles.of(x.permute(0, 2, 3, 1).view(-1, channels), images)
        planes = torch.bmm(tiles.view(-1, _PLANES, channels).transpose(0, 1), self.weights)
        pixels = to_pixels.of(planes.flatten(0, 1), images, plane=planes.shape[1])
        size = (side + 2 * self.kernel.padding[0] - 2 for side in (height, width))
        # Not a view, so that a ReLU may work in place on the result.
        return pixels.view(images, *size, -1).permute(0, 3, 1, 2).detach()


class _Sums(NamedTuple):
    """A sparse matrix by rows, for a batch of images. Its first rows serve a smaller batch."""

    columns: Tensor
    planes: Tensor  # of each column, where the values lie plane after plane
    factors: Tensor
    starts: Tensor
    images: int

    def of(self, values: Tensor, images: int, plane: int = 0) -> Tensor:
        terms, rows = (len(whole) * images // self.images for whole in (self.factors, self.starts))
        columns = self.columns[:terms]
        return F.embedding_bag(
            columns.add(self.planes[:terms], alpha=plane) if plane else columns,
            values,
            self.starts[:rows],
            mode="sum",
            per_sample_weights=self.factors[:terms],
        )


@lru_cache(maxsize=32)
def _maps(
    images: int, height: int, width: int, padding: int, dtype: torch.dtype
) -> tuple[_Sums, _Sums]:
    """From the input's pixels to its tiles, and from the result's tiles to its pixels."""

    def along(block: list[list[int]], length: int) -> Tensor:
        """[tiles, 6, pixels] along one side."""
        made = length + 2 * padding - 2
        tiles = -(-made // 4)
        band = torch.zeros(tiles, 6, 4 * tiles + 2, dtype=torch.float32)
        for tile in range(tiles):
            band[tile, :, 4 * tile : 4 * tile + len(block[0])] = torch.tensor(block)
        return band[..., padding : padding + length] if block is _INPUT else band[..., :made]

    def sums(block: list[list[int]]) -> _Sums:
        down, across = along(block, height), along(block, width)
        i, a, y = (index[:, None] for index in down.nonzero(as_tuple=True))
        j, b, x = across.nonzero(as_tuple=True)
        tile, plane = (i * len(across) + j).flatten(), (a * 6 + b).flatten()
        pixel, factor = (y * across.shape[2] + x).flatten(), down[i, a, y] * across[j, b, x]
        tiles, pixels = len(down) * len(across), down.shape[2] * across.shape[2]
        row, rows, column, columns = (
            (tile * _PLANES + plane, tiles * _PLANES, pixel, pixels)
            if block is _INPUT
            else (pixel, pixels, tile, tiles)
        )
        order, counts = row.argsort(stable=True), row.bincount(minlength=rows).repeat(images)
        return _Sums(
            (column[order] + torch.arange(images)[:, None] * columns).flatten().int(),
            plane[order].int().repeat(images),
            factor.flatten()[order].repeat(images).to(dtype),
            (counts.cumsum(0) - counts).int(),
            images,
        )

    return sums(_INPUT), sums(_OUTPUT)
