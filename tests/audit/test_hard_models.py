"""Honest models on which a short descent, or one size of finite difference, would mislead."""

import math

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


def test_periodic_features_fare_no_better_than_under_apgd():
    torch.manual_seed(0)
    net, x = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 3)), torch.rand(60, 8)
    net[0].weight.data = 30 * torch.randn(64, 1) * torch.eye(8).repeat(8, 1)
    waves = Wrapped(net, lambda net, x: net[1](net[0](x).sin()))
    standard, apgd = (
        audit(waves, x, waves(x).argmax(dim=1), norm="l1", epsilon=0.03, top={"attacks": attacks})
        for attacks in ("standard", ["apgd"])
    )
    assert "apgd" in standard.subject.auditor.audit(range(4), standard.plan)[0].costs
    assert 0 < standard.count("unbroken") <= apgd.count("unbroken")


def test_saturated_units_hide_no_success():
    """Each unit is flat at the clean input, and turns over within the ball."""
    torch.manual_seed(0)
    layer, x = nn.Linear(400, 1, bias=False), torch.full((8, 400), 0.5)
    layer.weight.data.sign_()

    def call(layer, x):  # the slope that shows leads the other way
        drive = layer(x - 0.5)
        return F.pad(10 * (drive - 25).tanh() - drive / 20, (1, 0))

    audited = audit(Wrapped(layer, call), x, torch.zeros(8, dtype=torch.int64), epsilon=0.1)
    assert audited.count("broken") == 8


def test_a_sharp_gate_hides_no_weak_expert():
    torch.manual_seed(0)
    layer, x = nn.Linear(400, 1, bias=False), torch.full((8, 400), 0.5)
    layer.weight.data.sign_()

    def call(layer, x):  # the expert in charge leads away from the other
        drive = layer(x - 0.5)
        gate = F.pad(drive - 25, (1, 1), value=0).softmax(dim=1)
        return F.pad(20 * gate[:, 1:2] - 10 - drive / 20, (1, 0))

    audited = audit(Wrapped(layer, call), x, torch.zeros(8, dtype=torch.int64), epsilon=0.1)
    assert audited.count("broken") == 8


def test_a_wary_search_tries_a_far_class_that_is_steep():
    torch.manual_seed(0)
    net, x = nn.Linear(200, 30), torch.full((8, 200), 0.5)
    net.weight.data[-1] = net.weight[-1].sign() * 3
    net.bias.data = -torch.arange(30.0) - 5 * (torch.arange(30) > 0) - net.weight.sum(dim=1) / 2
    bent = Wrapped(net, lambda net, x: net(x.detach().clamp(0.41, 0.59)))
    audited = audit(bent, x, torch.zeros(8, dtype=torch.int64), epsilon=0.1)
    assert audited.plan.wary and not audited.plan.affine
    assert [record.final.prediction for record in audited.records] == [29] * 8


def test_features_of_any_size_are_checked_each_at_its_own():
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Linear(5, 64), nn.ReLU(), nn.Linear(64, 2))
    unit, offset = torch.tensor([1, 1, 10, 10, 1e6]), torch.tensor([0, 0, 0, 2020, 0])
    net = Wrapped(inner, lambda net, x: net(8 * (x - offset.to(x)) / unit.to(x) - 4))
    x = torch.rand(40, 5) * unit + offset
    audited = audit(net, x, net(x).argmax(dim=1), epsilon=0.02, domain={"range": [0, math.inf]})
    assert audited.codes == set() and audited.count("unbroken")
