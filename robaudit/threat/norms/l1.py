import torch
from torch import Tensor

from robaudit.threat.norms.base import TINY, Norm, bisect, room_along, unblocked


class L1(Norm):
    """The sum of the changes. Its best perturbations are sparse."""

    name = "l1"
    aliases = ("1", "l_1")
    order = 1
    dual_order = float("inf")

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
        # The gradient itself, so long that its top elements cross their room: the projection
        # then keeps only those, and gives up the elements that gain least.
        free = unblocked(gradient, delta, below, above)
        top = self.best_step(free, radius, below, above)
        gain = (top * free).sum(dim=1, keepdim=True).clamp_(min=TINY)
        return free.mul_(top.square_().sum(dim=1, keepdim=True) / gain).mul_(L1_STRIDE)


L1_STRIDE = 1.0
