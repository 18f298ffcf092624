"""Forward passes that run well, but could trip the trace or the examination."""

import math

import numpy as np
import pytest
import torch
from audit.closed_form import linear_case
from auditing import Wrapped, audit, digit_net, digits
from torch import nn

pytestmark = pytest.mark.usefixtures("short_squares")


def test_fake_quantization_is_no_cause_for_doubt():
    def quantized(net, x):
        return net(torch.fake_quantize_per_tensor_affine(x, 1 / 32, 0, 0, 32))

    net, (x, y) = digit_net("robust"), digits(30)
    audited = audit(Wrapped(net, quantized), x, y, epsilon=0.1)
    assert audited.count("unbroken") and not audited.count("inconclusive")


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
