"""Honest models on which a short descent, or one size of finite difference, would mislead."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from audit.closed_form import linear_case
from auditing import Wrapped, audit, digit_net, digits
from torch import nn
from torch.jit._trace import trace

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


def test_fake_quantization_is_no_cause_for_doubt():
    def quantized(net, x):
        return net(torch.fake_quantize_per_tensor_affine(x, 1 / 32, 0, 0, 32))

    net, (x, y) = digit_net("robust"), digits(30)
    audited = audit(Wrapped(net, quantized), x, y, epsilon=0.1)
    assert audited.count("unbroken") and not audited.count("inconclusive")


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


@pytest.mark.parametrize("norm", ["l1", "l2"])
def test_a_budget_of_whole_levels_is_spent_from_every_level(norm):
    """The class turns when the first pixel is four levels above the mean of the others."""
    net, x = nn.Sequential(nn.Flatten(), nn.Linear(16, 2)), torch.zeros(200, 1, 4, 4)
    x[:] = torch.arange(200).view(-1, 1, 1, 1) / 255
    net[1].weight.data = torch.tensor([[0.0] * 16, [255] + [-255 / 15] * 15])
    net[1].bias.data = torch.tensor([3.99, 0])
    y = torch.zeros(200, dtype=torch.int64)
    assert audit(net, x, y, norm=norm, epsilon=4 / 255, encoding="png").count("broken") == 200


@pytest.mark.parametrize(
    "constant",
    [
        torch.ones(1, 3)[:, 1],
        torch.from_numpy(np.zeros(0)),
        torch.ones(2, dtype=torch.complex64).conj(),
        torch.sparse_coo_tensor([[0], [1]], [1.0], (10**6, 10**6), check_invariants=True),
    ],
)
def test_any_constant_can_be_traced(constant):
    net, x, y = linear_case(2, samples=8)
    model = Wrapped(net, lambda net, x: net(x) + (constant + constant).sum().abs().float())
    assert audit(model, x, y, epsilon=0.1, top={"attacks": ["probe"]}).examination.traces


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


def no_rows(net, x):
    scores, unsure = net(x).clone(), x[:, 0] > 2
    scores[unsure] = net(x[unsure])[..., None].expand(-1, -1, 2).max(dim=2).values
    return scores


def rare_mask(net, x):
    x, hot = x.clone(), x > 0.95
    x[hot] = torch.tensor([0.9] * int(hot.sum()))
    return net(x).where(x[:, :1] > 0.45, -net(x))


def looked_up(net, x):
    return net(x) + net.weight.T[:2][x[:, 0].round().long()]


def guarded(net, x):
    if not x.max() < 1.5:
        raise ValueError("no sensor reads so high")
    return net(x)


@pytest.mark.parametrize("call", [no_rows, rare_mask, looked_up, guarded])
def test_a_model_that_runs_on_every_ball_is_audited(call):
    torch.manual_seed(0)
    model, x = Wrapped(nn.Linear(24, 3), call), torch.rand(200, 24) * 0.7 + 0.1
    x[-1] = x[0].index_fill(0, torch.tensor([3, 5]), 0.99)
    y = model(x).argmax(dim=1)
    epsilon = 1e-4 if call is guarded else 0.01
    audited = audit(model, x, y, epsilon=epsilon, domain={"range": [0, math.inf]})
    assert audited.count("unbroken") and not audited.count("inconclusive")


def test_a_model_may_loop_over_what_it_finds():
    def call(net, x):
        scores = net(x).clone()
        for row, column in (x > 0.5).nonzero():
            scores[row, column] += 0.1
        return scores

    torch.manual_seed(0)
    model, x = Wrapped(nn.Linear(3, 3), call), torch.full((2, 3), 0.5)
    assert not audit(model, x, model(x).argmax(dim=1), epsilon=0.03).count("inconclusive")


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
