"""Budgets that are spent in whole numbers or 8-bit levels."""

import pytest
import torch
from auditing import audit
from torch import nn

pytestmark = pytest.mark.usefixtures("short_squares")


def test_whole_numbers_are_searched_as_well_as_by_trying_all():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 3))
    net[0].bias.data = -5 * net[0].weight.sum(dim=1).detach()
    x, steps = torch.randint(2, 9, (150, 4)).float(), torch.arange(-2.0, 3)
    moves = torch.cartesian_prod(*[steps] * 4)
    y, ends = net(x).argmax(dim=1), x[:, None] + moves[moves.norm(dim=1) <= 1.8]
    breakable = (net(ends).argmax(dim=2) != y[:, None]).any(dim=1)
    domain = {"range": [0, 10], "whole": [0, 1, 2, 3]}
    audited = audit(net, x, y, norm="l2", epsilon=1.8, domain=domain)
    assert audited.marks("broken").tolist() == breakable.tolist() and 10 < breakable.sum() < 140


@pytest.mark.parametrize("norm", ["l1", "l2"])
def test_a_whole_step_may_take_all_of_the_budget(norm):
    net, x = nn.Linear(2, 2), torch.tensor([[0, 5.0], [0, 4], [0, 3]])
    net.weight.data, net.bias.data = torch.tensor([[0, 0], [3, 1.0]]), torch.tensor([6.5, 0])
    domain = {"range": [0, 10], "whole": [0]}
    audited = audit(net, x, torch.zeros(3, dtype=torch.int64), norm=norm, epsilon=1, domain=domain)
    assert audited.outcomes() == ["broken", "broken", "unbroken"]


@pytest.mark.parametrize("norm", ["l1", "l2"])
def test_a_budget_of_whole_levels_is_spent_from_every_level(norm):
    """The class turns when the first pixel is four levels above the mean of the others."""
    net, x = nn.Sequential(nn.Flatten(), nn.Linear(16, 2)), torch.zeros(200, 1, 4, 4)
    x[:] = torch.arange(200).view(-1, 1, 1, 1) / 255
    net[1].weight.data = torch.tensor([[0.0] * 16, [255] + [-255 / 15] * 15])
    net[1].bias.data = torch.tensor([3.99, 0])
    y = torch.zeros(200, dtype=torch.int64)
    assert audit(net, x, y, norm=norm, epsilon=4 / 255, encoding="png").count("broken") == 200
