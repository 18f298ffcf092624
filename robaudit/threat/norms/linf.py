from math import inf

from torch import Tensor

from robaudit.threat.norms.base import Norm


class Linf(Norm):
    """The largest change of any element."""

    name = "linf"
    aliases = ("inf", ".inf", "l_inf", "l-inf", "l∞", "infinity")
    order = inf
    dual_order = 1
    is_box = True

    def measure(self, rows: Tensor) -> Tensor:
        return rows.abs().amax(dim=1, keepdim=True)

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def best_step(self, gradient: Tensor, radius: float, below: Tensor, above: Tensor) -> Tensor:
        return gradient.sign().mul_(radius).clamp_(below, above)

    def project(self, delta: Tensor, radius: float, below: Tensor, above: Tensor) -> Tensor:
        return delta.clamp(below, above)

    def heading(
        self, gradient: Tensor, delta: Tensor, radius: float, below: Tensor, above: Tensor
    ) -> Tensor:
        return gradient.sign().mul_(radius)
