import torch
from torch import Tensor

from robaudit.threat.norms.base import Norm, bisect, room_along, unblocked


class L1(Norm):
    """The sum of the changes. Its best perturbations are sparse."""

    name = "l1"
    aliases = ("1", "l_1")
    order = 1
    dual_order = float("inf")
    is_sparse = True
    stride = 0.75

    def measure(self, rows: Tensor) -> Tensor:
        return rows.abs().sum(dim=1, keepdim=True)

    def steepest(self, gradient: Tensor) -> Tensor:
        largest = gradient.abs().argmax(dim=1, keepdim=True)
        return torch.zeros_like(gradient).scatter_(1, largest, gradient.gather(1, largest).sign())

    def best_step(self, gradient: Tensor, radius: float, below: Tensor, above: Tensor) -> Tensor:
        room = room_along(gradient, below, above)
        worth = gradient.abs().mul_(room.sign())
        # Few elements exhaust the budget, and finding those costs far less than a full sort.
        count = 64
        while True:
            order = worth.topk(min(count, worth.shape[1]), dim=1).indices
            wanted = room.gather(1, order)
            spent = wanted.cumsum(dim=1)
            if count >= worth.shape[1] or (spent[:, -1] >= radius).all():
                break
            count *= 4
        taken = (radius - (spent - wanted)).clamp_(min=0).minimum(wanted)
        return torch.zeros_like(gradient).scatter_(1, order, taken).mul_(gradient.sign())

    def project(self, delta: Tensor, radius: float, below: Tensor, above: Tensor) -> Tensor:
        size, room = delta.abs(), room_along(delta, below, above)

        def shrunk(by: Tensor) -> Tensor:
            return (size - by).clamp_(min=0).clamp_(max=room)

        def fits(by: Tensor) -> Tensor:
            return shrunk(by).sum(dim=1, keepdim=True) <= radius

        enough = size.amax(dim=1, keepdim=True)
        nothing = torch.zeros_like(enough)
        enough.masked_fill_(fits(nothing), 0)
        return shrunk(bisect(fits, enough, nothing, halvings=22)).mul_(delta.sign())

    def heading(
        self, gradient: Tensor, delta: Tensor, radius: float, below: Tensor, above: Tensor
    ) -> Tensor:
        # Onto the few elements that gain most; the projection gives up those that gain least.
        return self.best_step(unblocked(gradient, delta, below, above), radius, below, above)
