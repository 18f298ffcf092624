"""Square (Andriushchenko et al., 2020): random search that needs nothing but outputs."""

from bisect import bisect_left
from dataclasses import dataclass
from math import prod, sqrt

import torch
from torch import Tensor

from robaudit.attacks.base import Greedy, Round, Stage, State
from robaudit.attacks.pgd import Restarts, Steps
from robaudit.chance import Chance
from robaudit.threat.region import Region

# The window's area halves after each of these shares of the queries.
_HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
_MOST_CHANNELS = 4


@dataclass(frozen=True)
class RandomWindows(Greedy):
    area: float = 0.8
    resume: bool = False  # from the closest point so far, rather than from stripes

    def start(self, region: Region, closest: Tensor, chance: Chance) -> tuple[Tensor, State]:
        channels, height, width = _as_image(region.space.shape)
        each = 3 + channels
        dice = chance.uniform(self.steps * each + channels * width, like=closest)
        dice, stripes = dice.split([self.steps * each, channels * width], dim=1)
        stripes = _signs(stripes).reshape(-1, channels, 1, width).expand(-1, -1, height, -1)
        delta = closest if self.resume else stripes.flatten(1) * region.spread
        return delta, {"dice": dice.reshape(-1, self.steps, each)}

    def vary(self, index: int, best: Tensor, dice: Tensor, region: Region) -> Tensor:
        channels, height, width = _as_image(region.space.shape)
        area = self.area / 2 ** bisect_left(_HALVINGS, index / self.steps)
        tall = max(1, round(sqrt(area) * height))
        wide = min(width, max(1, round(area * height * width / tall)))
        top, left, luck, colour = dice.split([1, 1, 1, channels], dim=1)
        window = (
            _span(top, tall, height)[:, None, :, None] * _span(left, wide, width)[:, None, None]
        )
        # Outside L∞, the window takes a random share of the budget from the rest of the input.
        share = (luck.square() / 2 + area).clamp_(max=1)
        level = region.radius * (share / (channels * tall * wide)) ** (1 / region.norm.order)
        paint = (_signs(colour) * level)[..., None, None]

        def painted(paint: Tensor) -> Tensor:
            return best.view(-1, channels, height, width).lerp(paint, window).flatten(1)

        unchanged = (painted(paint).clamp_(*region.room) - best).abs_().amax(dim=1) == 0
        return painted(paint * (1 - 2 * unchanged.view(-1, 1, 1, 1)))


class Square(Stage):
    name = "square"

    queries: Steps = 5000
    restarts: Restarts = 1

    def rounds(self) -> list[Round]:
        return [Round(self.name, RandomWindows(self.queries))] * self.restarts


def _as_image(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Vectors and sequences are low images, in which a window is a block of neighbours."""
    channels = shape[0] if len(shape) > 1 and shape[0] <= _MOST_CHANNELS else 1
    return channels, prod(shape[:-1]) // channels, shape[-1]


def _signs(uniform: Tensor) -> Tensor:
    return (uniform >= 0.5) * 2.0 - 1


def _span(place: Tensor, length: int, side: int) -> Tensor:
    offsets = torch.arange(side, device=place.device) - (place * (side - length + 1)).floor()
    return ((offsets >= 0) & (offsets < length)).float()
