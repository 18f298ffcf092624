"""Honest models on which a short descent, or one size of finite difference, would mislead."""

import math

import pytest
import torch
import torch.nn.functional as F
from auditing import Wrapped, audit, digit_net, digits
from torch import nn
from torch.jit._trace import trace

pytestmark = pytest.mark.usefixtures("short_squares")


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


def test_an_ordinary_model_gets_no_extra_rounds():
    plan = audit(digit_net("robust"), *digits(8), epsilon=0.1).plan
    assert not (plan.decides or plan.narrow or plan.jumps or plan.guided or plan.whole)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_softened_like_its_module():
    net, (x, y) = digit_net("robust"), digits(60)
    eager, scripted = (audit(each, x, y, epsilon=0.2) for each in (net, trace(net, x)))
    assert scripted.plan.widths[0] == pytest.approx(eager.plan.widths[0], rel=1e-3)
    assert 0 < scripted.count("unbroken") <= eager.count("unbroken")


def test_a_log_spectrum_fares_no_better_than_under_apgd():
    torch.manual_seed(0)
    net, x = nn.Linear(65, 3), 0.5 + 0.1 * torch.randn(40, 128)
    spectral = Wrapped(net, lambda net, x: net(torch.fft.rfft(x - 0.5).abs().add(1e-6).log()))
    y = spectral(x).argmax(dim=1)
    standard, apgd = (
        audit(spectral, x, y, norm="l2", epsilon=0.01, top={"attacks": attacks})
        for attacks in ("standard", ["apgd"])
    )
    assert standard.plan.narrow and 0 < standard.count("unbroken") <= apgd.count("unbroken")


def test_one_margin_hides_no_easier_class(tmp_path):
    """The class that leads is out of reach, and the last is not."""
    torch.manual_seed(0)
    net, x = nn.Linear(200, 4), torch.full((8, 200), 0.5)
    net.weight.data[-1] = net.weight[-1].sign() * 3
    net.bias.data = -torch.tensor([0, 5, 6, 50.0]) - net.weight.sum(dim=1) / 2
    (tmp_path / "rule.py").write_text(
        "def lead(outputs, labels):\n    return outputs[:, 0] - outputs[:, 1:].amax(dim=1)\n"
    )
    success = {"python": f"{tmp_path / 'rule.py'}:lead"}
    audited = audit(net, x, torch.zeros(8, dtype=torch.int64), epsilon=0.1, success=success)
    assert audited.count("broken") == 8


@pytest.mark.parametrize(
    "best",
    [lambda z: z.amax(2), lambda z: -torch.min(-z, dim=2).values, lambda z: z.logsumexp(2)],
    ids=["amax", "min", "logsumexp"],
)
def test_a_member_behind_its_class_leader_is_tried(best):
    """The leader comes near, and the one behind it, which ignores those inputs, gets there."""
    net, x = nn.Linear(400, 4), torch.full((8, 400), 0.5)
    net.weight.data.zero_()
    net.weight.data[2, :200], net.weight.data[3, 200:] = 4.5, 15 * torch.tensor([1, -1] * 100)
    net.bias.data = -torch.tensor([0, 50, 100, 280]) - net.weight.sum(dim=1) / 2
    merged = Wrapped(net, lambda net, x: best(net(x).view(-1, 2, 2)))
    audited = audit(merged, x, torch.zeros(8, dtype=torch.int64), epsilon=0.1)
    assert audited.plan.members == 2 and audited.count("broken") == 8


def test_elements_that_gain_only_together_are_found_under_l1():
    """Six elements have the steepest slopes, and fall just short. The next six win as a whole."""
    layer, x = nn.Linear(200, 1, bias=False), torch.zeros(8, 200)
    layer.weight.data = torch.tensor([[0.15] * 6 + [0.02] * 6 + [0.01] * 188])

    def call(layer, x):
        return F.pad(layer(x) + 20 * x[:, 6:12].prod(dim=1, keepdim=True) - 1, (1, 0))

    y = torch.zeros(8, dtype=torch.int64)
    assert audit(Wrapped(layer, call), x, y, norm="l1", epsilon=6).count("broken") == 8


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b: (a.softmax(1) + b.softmax(1)) / 2,
        lambda a, b: torch.stack([a, b]).softmax(2).mean(0),
        lambda a, b: (a.log_softmax(1).exp() + b.log_softmax(1).exp()).log(),
        lambda a, b: torch.stack([a, b]).log_softmax(2).logsumexp(0),
        lambda a, b: torch.logaddexp(a.log_softmax(1), b.log_softmax(1)),
        lambda a, b: a + b.tanh(),
    ],
)
def test_a_confident_member_of_an_ensemble_is_attacked_too(combine):
    """The first member cannot be turned. The second, on other features, is sure but brittle."""
    torch.manual_seed(0)
    net, x = nn.Linear(400, 2, bias=False), torch.rand(16, 400) * 0.01 + 0.495
    net.weight.data = torch.randn(2, 400).sign() * torch.tensor([[0.002], [2.0]])
    net.weight.data[1, 200:], net.weight.data[0, :200] = 0, 0

    def call(net, x):
        leads = net(x - 0.5) + torch.tensor([0.6, 35], device=x.device)
        return combine(*(torch.stack([lead, -lead, -9 - lead.abs()], 1) for lead in leads.T))

    audited = audit(Wrapped(net, call), x, torch.zeros(16, dtype=torch.int64), epsilon=0.1)
    assert audited.count("broken") == 16
