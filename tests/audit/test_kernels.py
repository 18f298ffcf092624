"""The search's CPU kernels give the outputs and gradients of the layers that they replace."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from auditing import audit, digit_net, digits
from torch import nn

from robaudit.gradients.fast import blocks, dense, kernels, winograd
from robaudit.gradients.fast.convolution import Convolution, is_plain
from robaudit.gradients.fast.fuse import fuse
from robaudit.gradients.fast.kernels import has_kernels
from robaudit.gradients.soften import Softened

pytestmark = pytest.mark.skipif(not has_kernels(torch.float32), reason="they are for x86")


def fused(net, tiled=False):
    twin = copy.deepcopy(net.eval().requires_grad_(False))
    plain = [layer for layer in twin.modules() if is_plain(layer)]
    fuse(twin, {layer: Convolution(layer, torch.float32, tiled) for layer in plain})
    return twin


def steps_of(result):
    """The names of all that autograd recorded."""
    found, waiting = set(), [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in found:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node.name() for node in found]


def assert_same(net, twin, shape, soft=False, tolerance=1e-5):
    x = torch.randn(shape, requires_grad=True)
    results = []
    for model in (net, twin):
        with Softened([0.3, 1.0, 0.1]) if soft else nullcontext():
            results.append(model(x))
    assert not any("Convolution" in name for name in steps_of(results[1]))
    torch.testing.assert_close(*results, atol=tolerance, rtol=1e-5)
    flow = torch.randn_like(results[0])
    gradients = [torch.autograd.grad(result, x, flow)[0] for result in results]
    torch.testing.assert_close(*gradients, atol=tolerance, rtol=1e-5)
    return steps_of(results[1])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[False, True], ids=["apart", "fused"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(kernels, "_worth_fusing", lambda x: request.param)


@pytest.mark.parametrize("inputs", [1, 3, 16])
@pytest.mark.parametrize("stride", [1, 2, 3, 4, (1, 2)])
def test_a_convolution_of_any_geometry(inputs, stride):
    for kernel, padding in [(1, 0), (1, 1), (2, 0), (3, 0), (3, 1), (4, 1), (7, 3), ((1, 3), 1)]:
        layer = nn.Conv2d(inputs, 5, kernel, stride, padding)
        twin = fused(layer)
        for size in [(12, 12), (11, 14), (15, 9)]:
            assert_same(layer, twin, (2, inputs, *size))


@pytest.mark.parametrize(
    "options",
    [
        {"groups": 2},
        {"groups": 4, "stride": 2, "bias": False},
        {"dilation": 2, "padding": "same"},
        {"dilation": (1, 2), "padding": "valid"},
    ],
    ids=str,
)
def test_a_grouped_or_dilated_convolution(options):
    layer = nn.Conv2d(4, 8, 3, **options)
    assert_same(layer, fused(layer), (3, 4, 9, 10))


@pytest.mark.parametrize(("kernel", "padding"), [(1, 0), (3, 0), (3, 1), (4, 1), (7, 3)])
def test_a_strided_first_layer_goes_backward_by_blocks(kernel, padding):
    assert blocks.block_side(kernels.Kernel.of(nn.Conv2d(3, 5, kernel, 2, padding))) == 2


def test_layers_that_the_kernels_cannot_take_are_left_alone():
    assert not is_plain(nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"))
    assert not is_plain(nn.Conv2d(4, 4, 2, padding="same"))
    assert not is_plain(nn.Conv2d(4, 4, 3, dtype=torch.float64))


class Wired(nn.Module):
    def __init__(self, wiring, width=4):
        super().__init__()
        self.a, self.b, self.c = (nn.Conv2d(width, width, 3, padding=1) for _ in range(3))
        self.relu, self.drop, self.wiring = nn.ReLU(inplace=True), nn.Dropout(), wiring

    def forward(self, x):
        return self.wiring(self, x)


def residual(m, x):
    x = m.relu(m.drop(m.a(x)))
    return m.relu(m.c(F.relu(m.b(x))) + x)


def added_in_place(m, x):
    y = m.b(m.a(x).relu())
    y += m.c(x)
    return m.relu(y)


def edited_through_an_alias(m, x):
    kept = y = m.a(x)
    y += m.b(x)
    y *= 2
    return m.c(kept)


def edited_through_a_slice(m, x):
    y = m.a(x)
    y[:, :2].mul_(2)
    return m.b(y)


def edited_under_a_slice(m, x):
    y = m.a(x)
    part = y[..., 1:]
    y.mul_(2)
    return m.b(part)


def edited_before_the_sum(m, x):
    x = x * 2
    y = m.a(x)
    x.neg_()
    return y + x


EDITS = (added_in_place, edited_through_an_alias, edited_through_a_slice, edited_under_a_slice)
WIRINGS = {
    **{wiring.__name__: wiring for wiring in EDITS},
    "two branches": lambda m, x: (m.a(x) + m.b(x)).relu(),
    "read twice": lambda m, x: (y := m.a(x)).relu() + m.b(y),
    "used twice": lambda m, x: m.a(m.a(x).relu()).relu(),
    "added to itself": lambda m, x: (y := m.a(x)) + y,
    "added after the ReLU": lambda m, x: m.a(x).relu() + x,
    "added twice": lambda m, x: m.a(x) + x + x,
    "scaled sum": lambda m, x: torch.add(m.a(x), x, alpha=2),
    "smaller skip": lambda m, x: (m.a(x) + x.mean((2, 3), keepdim=True)).relu(),
    "larger skip": lambda m, x: (m.a(x.mean((2, 3), keepdim=True)) + x).relu(),
    "number as skip": lambda m, x: m.a(x) + x.size(1),
    "two results": lambda m, x: torch.cat([y := m.a(x).relu(), m.b(y).relu()], 1),
    "edited in place": lambda m, x: m.b(F.silu(m.a(x), inplace=True)),
    "sliced": lambda m, x: m.b(m.a(x).relu()[..., ::2, 1:]).relu(),
    "branching": lambda m, x: residual(m, x) if x.sum() > -1e9 else x,
}


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("wiring", WIRINGS)
def test_any_wiring_of_convolutions_sums_and_relus(wiring, soft, either_way):
    net = Wired(WIRINGS[wiring])
    assert_same(net, fused(net), (3, 4, 8, 8), soft)


def test_a_convolution_reads_its_input_before_a_later_edit():
    net, x = Wired(edited_before_the_sum), torch.randn(2, 4, 8, 8)
    torch.testing.assert_close(fused(net)(x), net(x))


@pytest.mark.parametrize("soft", [False, True])
def test_residual_blocks_are_one_step_of_autograd(soft, either_way):
    net = nn.Sequential(Wired(residual), Wired(added_in_place))
    steps = assert_same(net, fused(net), (3, 4, 8, 8), soft)
    assert sorted(steps) == ["_PassBackward", "torch::autograd::AccumulateGrad"]


@pytest.mark.parametrize("wiring", [residual, WIRINGS["two branches"]])
def test_a_nan_passes_through_a_fused_relu(wiring, either_way):
    net, x = Wired(wiring), torch.randn(2, 4, 8, 8)
    x[0, 0, 4, 4] = torch.nan
    assert torch.equal(fused(net)(x).isnan(), net(x).isnan())


@pytest.mark.parametrize("count", [len, lambda x: x.shape[0], lambda x: x.size(0)])
def test_a_model_that_keeps_count_goes_on_counting(count):
    rows = []
    net = Wired(lambda m, x: rows.append(count(x)) or residual(m, x))
    assert_same(net, fused(net), (3, 4, 8, 8))
    assert rows == [3, 3]


def test_hooks_see_real_tensors():
    seen, net = [], nn.Sequential(Wired(residual), Wired(residual))
    for module in (net[0], net[1].b):
        module.register_forward_hook(lambda module, given, made: seen.append(type(made)))
    x = torch.randn(2, 4, 8, 8)
    torch.testing.assert_close(fused(net)(x), net(x))
    assert seen == [torch.Tensor] * 4


def test_a_model_whose_kernels_fail_still_gets_a_copy(monkeypatch):
    def plan():
        top = {"attacks": "quick", "runtime": {"device": "cpu"}}
        return audit(digit_net(), *digits(8), epsilon=0.1, top=top).plan

    assert (plan().copy, plan().kernels) == ("float32", True)
    monkeypatch.setattr("robaudit.gradients.fast.chain._through_relu", lambda flow, *_: -flow)
    assert (plan().copy, plan().kernels) == ("float32", False)


@pytest.mark.parametrize(("padding", "bias"), [(0, True), (1, True), ("same", False)])
@pytest.mark.parametrize("shape", [(1, 64, 18, 18), (3, 64, 15, 22), (5, 64, 120, 100)], ids=str)
def test_a_tiled_convolution(padding, bias, shape):
    layer = nn.Conv2d(64, 72, 3, padding=padding, bias=bias)
    winograd._maps.cache_clear()
    assert_same(layer, fused(layer, tiled=True), shape, tolerance=1e-4)
    assert winograd._maps.cache_info().currsize


def test_a_tiled_result_may_be_edited_in_place():
    net = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.SiLU(inplace=True))
    assert_same(net, fused(net, tiled=True), (2, 64, 18, 18), tolerance=1e-4)


def test_tiled_convolutions_take_on_sums_and_relus():
    net = Wired(residual, width=64)
    assert_same(net, fused(net, tiled=True), (2, 64, 18, 18), soft=True, tolerance=1e-4)


def test_only_plain_wide_convolutions_are_tiled(monkeypatch):
    monkeypatch.setattr(winograd, "has_slow_products", lambda: False)
    changes = [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": 2}, {"padding": (0, 1)}]
    others = [nn.Conv2d(64, 64, 3, **change) for change in changes]
    others += [nn.Conv2d(3, 64, 3), nn.Conv2d(64, 64, 5)]
    plain = nn.Conv2d(64, 64, 3, padding=1)
    assert winograd.worth_tiling([*others, plain]) == [plain]


@pytest.mark.parametrize("shape", [(5, 400), (2, 7, 400)], ids=str)
def test_a_rerouted_linear_layer(shape, monkeypatch):
    monkeypatch.setattr(dense, "has_slow_products", lambda: True)
    net = nn.Sequential(nn.Linear(400, 300), nn.ReLU(inplace=True)).requires_grad_(False)
    twin = copy.deepcopy(net)
    dense.reroute(twin[0])
    assert "_ProductBackward" in assert_same(net, twin, shape)
