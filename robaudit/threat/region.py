"""Where the search may go: the ball around each sample, within the domain, on its grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import torch
from torch import Tensor

from robaudit.fields import Range
from robaudit.rows import Rows
from robaudit.threat.domain import Domain
from robaudit.threat.encodings import Encoding
from robaudit.threat.norms import Norm
from robaudit.threat.norms.base import bisect

# Float32 holds an 8-bit level to better than this share of a level.
_ON_GRID = 1.2e-5
# Summing in float32 errs by less than this share, so a ball this much smaller is safely inside.
_INWARD = 1 - 2e-6


class Space:
    """The inputs of one shape that the service accepts, as flat rows."""

    def __init__(
        self, shape: tuple[int, ...], domain: Domain, encoding: Encoding, device: torch.device
    ) -> None:
        def flat(values: Tensor) -> Tensor:
            # Arithmetic with one value repeated in place is several times slower.
            return values.to(device).expand(shape).reshape(1, -1).contiguous()

        self.shape, self.domain, self.encoding = shape, domain, encoding
        self.low, self.high = flat(domain.low), flat(domain.high)
        self.frozen = None if domain.frozen is None else flat(domain.frozen)
        self.whole = None if domain.whole is None else flat(domain.whole)
        self.bounds: Range = (float(domain.low.min()), float(domain.high.max()))
        # Float32 cannot hold 8-bit levels exactly.
        self.level_error = 1e-7 * max(map(abs, self.bounds)) if encoding.eight_bit else 0
        self.gridded = encoding.eight_bit or self.whole is not None

    def under(self, encoding: Encoding) -> Space:
        return Space(self.shape, self.domain, encoding, self.low.device)

    def unflatten(self, points: Tensor) -> Tensor:
        return points.reshape(-1, *self.shape)

    def blocks(self, most: int) -> Tensor:
        """Each element's cell, on the finest even grid that has at most `most` of them."""
        cells = list(self.shape)
        while prod(cells) > most:
            cells[cells.index(max(cells))] = max(cells) * 7 // 8
        block = torch.zeros((), dtype=torch.int64)
        for length, count in zip(self.shape, cells, strict=True):
            block = block[..., None] * count + torch.arange(length) * count // length
        return block.flatten().to(self.low.device)

    def decode(self, files: Sequence[bytes]) -> Tensor:
        decoded = torch.stack([self.encoding.decode(file, self.bounds) for file in files])
        return decoded.flatten(1).to(self.low)

    def received(self, points: Tensor) -> Tensor:
        """What the model gets when `points` are sent."""
        if self.whole is not None:
            points = torch.where(self.whole, points.round(), points)
        return self.encoding.round_trip(self.unflatten(points), self.bounds).flatten(1)

    def room(self, origin: Tensor, radius: float) -> tuple[Tensor, Tensor]:
        """How far each element can fall and rise."""
        below = (self.low - origin).clamp_(-radius, 0)
        above = (self.high - origin).clamp_(0, radius)
        if self.frozen is not None:
            below, above = below * ~self.frozen, above * ~self.frozen
        if not self.gridded:
            return below, above
        # Ending the room on the grid means that rounding never leaves it.
        low, high = self.bounds
        zero, step = (low, (high - low) / 255) if self.encoding.eight_bit else (0, 1)
        at = (origin.double() - zero) / step
        least = ((at + below / step - _ON_GRID).ceil() - at).mul(step).float().clamp_(max=0)
        most = ((at + above / step + _ON_GRID).floor() - at).mul(step).float().clamp_(min=0)
        if self.whole is None:
            return least, most
        return torch.where(self.whole, least, below), torch.where(self.whole, most, above)


@dataclass
class Region(Rows):
    """Attacks work on displacements from `origin`."""

    space: Space
    norm: Norm
    radius: float
    origin: Tensor

    @cached_property
    def room(self) -> tuple[Tensor, Tensor]:
        return self.space.room(self.origin, self.radius)

    @property
    def spread(self) -> float:
        return self.norm.spread(self.radius, self.origin.shape[1])

    def project(self, delta: Tensor) -> Tensor:
        return self.norm.project(delta, self.radius * _INWARD, *self.room)

    def best_step(self, gradient: Tensor) -> Tensor:
        radius = self.radius if self.norm.is_box else self.radius * _INWARD
        return self.norm.best_step(gradient, radius, *self.room)

    def heading(self, gradient: Tensor, delta: Tensor) -> Tensor:
        return self.norm.heading(gradient, delta, self.radius, *self.room)

    def seen(self, delta: Tensor) -> Tensor:
        """The input that the model would get for a feasible displacement."""
        if self.space.gridded:
            return self.space.received(self._fit_grid(delta))
        return self._moved(delta)

    def candidate(self, delta: Tensor) -> Tensor:
        """The input to hand to the judge for a feasible displacement."""
        if self.space.encoding.lossy:
            return self._fit_grid(delta)
        point = self.seen(delta)
        if self.space.encoding.eight_bit:
            return point
        # Where adding rounded outward, take the next float32 toward the clean input.
        outward = (point - self.origin).abs_().sub_(delta.abs()).sign_().clamp_(min=0)
        if self.space.whole is not None:
            outward *= ~self.space.whole
        return torch.nextafter(point, torch.lerp(point, self.origin, outward))

    def starts_outside(self) -> Tensor:
        """Marks the samples that encoding alone takes out of their ball."""
        return self.norm.measure(self.space.received(self.origin) - self.origin)[:, 0] > self.radius

    def _moved(self, delta: Tensor) -> Tensor:
        return (self.origin + delta).clamp_(self.space.low, self.space.high)

    def _fit_grid(self, delta: Tensor) -> Tensor:
        """A point that follows `delta`, and is within the ball once it is received."""
        space = self.space
        if self.norm.is_box and not space.encoding.lossy:
            return self._moved(delta)
        together = self._stretched(delta)
        if space.whole is None or space.whole.all():
            return together
        # A whole step may need all of the budget, so the other features get only what is left.
        first, second = (
            self._stretched(delta * ~space.whole, (point.round() - self.origin) * space.whole)
            for point in (together, self._stretched(delta * space.whole))
        )
        return first.where(torch.linalg.vecdot(first - second, delta)[:, None] >= 0, second)

    def _stretched(self, delta: Tensor, fixed: Tensor | float = 0.0) -> Tensor:
        """Moved by `fixed`, and by the longest multiple of `delta` that fits once it is received.

        Rounding a scaled gradient is the best step on a grid for its length, so the budget that
        plain rounding would waste goes to the one-level moves that gain most.
        """

        def scaled(share: Tensor) -> Tensor:
            return self._moved((delta * (share / (1 - share))).add_(fixed).clamp_(*self.room))

        def fits(share: Tensor) -> Tensor:
            moved = self.space.received(scaled(share)) - self.origin
            return self.norm.measure(moved) <= self.radius * (1 + 1e-7) + self.space.level_error

        nothing = delta.new_zeros(len(delta), 1)
        halvings = 7 if self.space.encoding.lossy else 14
        return scaled(bisect(fits, nothing, nothing + 1, halvings))
