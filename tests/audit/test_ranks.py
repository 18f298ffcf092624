"""Models that take maxima, minima or medians."""

from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from auditing import Wrapped, audit, digit_net, digits
from torch import nn

from robaudit.gradients.replay import replay
from robaudit.gradients.soften import Softened
from robaudit.gradients.tape import Tape

FORMS = {
    "tiles": nn.MaxPool2d(2),
    "overlapping": nn.MaxPool2d(3, 2, 1),
    "uneven": nn.MaxPool2d((2, 3), (3, 1), (1, 0), dilation=(1, 2)),
    "rounded up": nn.MaxPool2d(3, 2, ceil_mode=True),
    "with indices": lambda x: F.max_pool2d(x, 2, return_indices=True)[0],
    "one axis": lambda x: F.max_pool1d(x.flatten(2), 5, 3),
    "three axes": nn.MaxPool3d(2),
    "global": nn.AdaptiveMaxPool2d(1),
    "adaptive": nn.AdaptiveMaxPool2d((2, 4)),
    "max": lambda x: x.max(dim=2).values,
    "numpy axis": lambda x: x.max(axis=np.int64(1))[0],
    "max of all": torch.max,
    "amax": lambda x: x.amax((1, -1), keepdim=True),
    "min": lambda x: -torch.min(x, 1, True)[0],
    "median": lambda x: x[..., 1:].median(-1)[0],
    "pairs": lambda x: torch.maximum(x[:, :1], x[:, 1:]),
    "max of two": lambda x: x.max(torch.tensor(0)),
    "masked": lambda x: x.masked_fill(torch.arange(8) > 5, -torch.inf).amax(3),
}


def slope_of(form, x, width):
    with Softened([width], in_full=4):
        outputs = form(x)
    assert torch.equal(outputs, form(x))
    return torch.autograd.grad(outputs.mul_(1).sum(), x)[0]  # a later layer may edit in place


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_softening_keeps_the_values_and_narrows_to_the_true_slope(name, traced):
    order = torch.randperm(384, generator=torch.Generator().manual_seed(0))
    x = (order.view(2, 3, 8, 8) / 100 - 1.905).requires_grad_()
    tape = Tape(FORMS[name], x)
    form = (lambda x: replay(tape, x)) if traced else FORMS[name]
    (true,) = torch.autograd.grad(FORMS[name](x).sum(), x)
    assert torch.allclose(slope_of(form, x, 1e-4), true, atol=1e-5)
    assert slope_of(form, x, 10).count_nonzero() > 1.2 * true.count_nonzero()


@pytest.mark.parametrize(
    ("form", "each"),
    [
        (lambda x: F.max_pool2d(x, 2), 1),
        (lambda x: -F.max_pool2d(x, 2), -1 / 4),
        (lambda x: x.amin(), 1 / 4),
        (lambda x: -x.amin(), -1),
    ],
)
def test_any_rival_can_raise_a_maximum_but_all_must_lower_it(form, each):
    tied = torch.zeros(1, 2, 2, requires_grad=True)
    assert slope_of(form, tied, 1).flatten().tolist() == [each] * 4


@cache
def pooling_net():
    torch.manual_seed(0)
    blocks = [(nn.Conv2d(n, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for n in (1, 8)]
    net = nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(392, 10))
    x, y = digits(400)
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for rows in torch.randint(400, (150, 32)):
        optimizer.zero_grad()
        F.cross_entropy(net(x[rows] / 255), y[rows]).backward()
        optimizer.step()
    return net


def left_by(attacks, net, count, **threat):
    audited = audit(net, *digits(count), top={"attacks": attacks}, **threat)
    assert not audited.count("inconclusive")
    return audited.count("unbroken")


def min_max_scaled(net, x):
    low, high = x.amin((1, 2, 3), keepdim=True), x.amax((1, 2, 3), keepdim=True)
    return net((x - low) / (high - low))


def test_min_max_scaling_is_searched_as_a_ravine():
    net = Wrapped(digit_net(), min_max_scaled)
    ours = left_by("standard", net, 24, epsilon=0.15)
    assert 0 < ours <= left_by([{"pgd": {"steps": 100}}, {"square": 300}], net, 24, epsilon=0.15)


def test_a_check_on_the_range_of_the_input_is_no_ravine():
    net = Wrapped(digit_net(), lambda net, x: net(x if x.max() <= 1 else x / 255))
    assert not audit(net, *digits(8), epsilon=0.1, top={"attacks": "quick"}).plan.narrow


def test_max_pooling_under_l1_fares_no_better_than_under_apgd():
    """On a flat background, the first pixel to move raises every window that it is in."""
    threat = {"norm": "l1", "epsilon": 5}
    ours = left_by("standard", pooling_net(), 100, **threat)
    assert (
        0 < ours <= left_by([{"apgd": {"steps": 30, "classes": 3}}], pooling_net(), 100, **threat)
    )
