"""Models whose outputs jump at a bin, a threshold, an early exit or a router."""

import pytest
import torch
import torch.nn.functional as F
from audit.closed_form import linear_case
from auditing import Wrapped, audit
from torch import nn

pytestmark = pytest.mark.usefixtures("short_squares")


def test_binned_features_are_found_and_searched_across():
    torch.manual_seed(0)
    net, x = nn.Linear(6, 2), torch.rand(60, 6)

    def binned(net, x):  # steps far larger than the slope gives
        steps = torch.bucketize(x, torch.linspace(0.1, 0.9, 9, device=x.device)) % 2
        return net(x) + F.pad(steps.sum(dim=1, keepdim=True) / 5 - 0.6, (1, 0))

    y, corners = binned(net, x).argmax(dim=1), torch.cartesian_prod(*[torch.tensor([-1, 1])] * 6)
    ends = (x[:, None] + 0.0299 * corners).clamp(0, 1).flatten(0, 1)
    breakable = (binned(net, ends).argmax(dim=1).view(60, -1) != y[:, None]).any(dim=1)
    audited = audit(Wrapped(net, binned), x, y, epsilon=0.03)
    assert "outputs_jump" in audited.codes and audited.count("unbroken")
    assert breakable.sum() > 10 and audited.marks("broken")[breakable].all()


def test_a_steep_ramp_is_no_jump():
    net, x, y = linear_case(2, samples=8)
    assert not audit(Wrapped(net, lambda net, x: net((x * 30).sin())), x, y, epsilon=0.1).plan.jumps


def test_a_threshold_that_no_witness_is_near_is_still_found():
    torch.manual_seed(0)
    net, x = nn.Linear(12, 2), torch.rand(40, 12) * 0.6 + 0.1
    net.bias.data, x[20:, 3] = torch.tensor([5.0, -5.0]), 0.885

    def flagged(net, x):
        return net(x) + F.pad(20.0 * (x[:, 3:4] > 0.9), (1, 0))

    audited = audit(
        Wrapped(net, flagged), x, torch.zeros(40, dtype=torch.int64), norm="l2", epsilon=0.02
    )
    assert "outputs_jump" in audited.codes
    assert audited.outcomes() == ["unbroken"] * 20 + ["broken"] * 20


@pytest.mark.parametrize("picks_rows", [False, True])
def test_an_early_exit_is_attacked_on_samples_that_do_not_take_it(picks_rows):
    """The exit is taken where it is sure. The fallback is right wherever the ball reaches."""
    torch.manual_seed(0)
    early, x = nn.Linear(400, 1, bias=False), torch.full((8, 400), 0.5)
    early.weight.data.sign_()
    x[0] -= 0.1 * early.weight.data[0]

    def call(early, x):
        first = F.pad(early(x - 0.5), (1, 0))
        sure, late = first[:, 1].abs() > 30, F.pad(x[:, :1] - 1, (1, 0))
        if not picks_rows:
            return torch.where(sure[:, None], first, late)
        late[sure] = first[sure]
        return late

    audited = audit(Wrapped(early, call), x, torch.zeros(8, dtype=torch.int64), epsilon=0.1)
    assert audited.outcomes() == ["unbroken"] + ["broken"] * 7


@pytest.mark.parametrize("read", [lambda x: x.tolist(), lambda x: [each.item() for each in x]])
def test_a_threshold_in_python_is_found_though_no_witness_is_near_it(read):
    net, x = nn.Linear(2, 2), torch.tensor([[0.2, 0.5]] * 32 + [[0.78, 0.5]])
    net.weight.data, net.bias.data = torch.tensor([[0, 1.0], [0, 0]]), torch.zeros(2)

    def call(net, x):
        rows = zip(net(x), read(x[:, 0]), strict=True)
        return torch.stack([scores.flip(0) if first > 0.8 else scores for scores, first in rows])

    audited = audit(Wrapped(net, call), x, torch.zeros(33, dtype=torch.int64), epsilon=0.03)
    assert audited.outcomes() == ["unbroken"] * 32 + ["broken"]


@pytest.mark.parametrize(
    "pick",
    [lambda s: s.argmax(1), lambda s: s.topk(1).indices[:, 0], lambda s: (s[:, 1] > 0).long()],
)
def test_a_router_is_steered_to_another_specialist(pick):
    """No gradient reaches the router. The data is sorted by class, and class 1 is out of reach."""
    torch.manual_seed(0)
    router, x = nn.Linear(2000, 1, bias=False), torch.full((41, 2000), 0.5)
    router.weight.data.sign_()
    x[-1] += 0.3 * router.weight.data[0]

    def call(router, x):
        specialist = pick(F.pad(router(x - 0.5) - 190, (1, 0)))
        return 5 * F.one_hot(specialist, 2) + F.pad(x[:, :1], (1, 0))

    audited = audit(Wrapped(router, call), x, torch.tensor([0] * 40 + [1]), epsilon=0.1)
    assert audited.outcomes() == ["broken"] * 40 + ["unbroken"]
