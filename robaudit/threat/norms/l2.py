import torch
from torch import Tensor

from robaudit.threat.norms.base import TINY, Norm, room_along, unblocked

_NEARLY_FULL = 1 - 1e-4


class L2(Norm):
    """The Euclidean length of the change."""

    name = "l2"
    aliases = ("2", "l_2")
    order = 2
    dual_order = 2
    stride = 2.0  # a step of one radius turns a point on the sphere by at most 45 degrees

    def steepest(self, gradient: Tensor) -> Tensor:
        # Scaled first, because the squares of a faint gradient underflow.
        peak = gradient.abs().amax(dim=1, keepdim=True)
        gradient = gradient / peak.masked_fill_(peak == 0, 1)
        return gradient.div_(self.measure(gradient).clamp_(min=TINY))

    def best_step(self, gradient: Tensor, radius: float, below: Tensor, above: Tensor) -> Tensor:
        direction = self.steepest(gradient * room_along(gradient, below, above).sign_())
        return self._stretch(direction, 1 / TINY, radius, below, above)

    def project(self, delta: Tensor, radius: float, below: Tensor, above: Tensor) -> Tensor:
        return self._stretch(delta, 1, radius, below, above)

    def heading(
        self, gradient: Tensor, delta: Tensor, radius: float, below: Tensor, above: Tensor
    ) -> Tensor:
        free = unblocked(gradient, delta, below, above)
        return free.mul_(radius / self.measure(free).clamp_(min=TINY))

    def _stretch(
        self, vector: Tensor, most: float, radius: float, below: Tensor, above: Tensor
    ) -> Tensor:
        """`clip(t * vector)` for the largest `t <= most` that fits.

        The squared length is concave in `t * t`, so Newton's method from below never overshoots.
        """
        scale = (radius / self.measure(vector).clamp_(min=TINY)).clamp_(max=most)
        for _ in range(16):
            scaled = vector * scale
            clipped = scaled.clamp(below, above)
            length = self.measure(clipped)
            short = (length < radius * _NEARLY_FULL) & (scale < most)
            if not short.any():
                break
            growing = self.measure(clipped.eq(scaled).to(scaled.dtype).mul_(scaled)).square_()
            short &= growing > 0
            growth = (1 + (radius**2 - length.square()) / growing).sqrt_()
            scale = torch.where(short, (scale * growth).clamp_(max=most), scale)
        return clipped
