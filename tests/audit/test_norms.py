import numpy as np
import pytest
import torch
from audit.closed_form import best_gain
from hypothesis import given, settings
from hypothesis import strategies as st

from robaudit.threat.norms import L1, L2, Linf

every_norm = pytest.mark.parametrize("norm", [Linf(), L2(), L1()], ids=lambda norm: norm.name)
seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)
cases = given(seed=st.integers(0, 10**6), radius=st.floats(1e-3, 4), length=st.integers(1, 300))


def draw(seed, radius, length):
    """A vector with zeros in it, an input with saturated elements, and the room around that."""
    generator = torch.Generator().manual_seed(seed)
    vector, mask, x = torch.randn(3, 4, length, generator=generator)
    x = (x / 2 + 0.5).clamp(0, 1)
    return vector * (mask > -1), x, (-x).clamp(min=-radius), (1 - x).clamp(max=radius)


def assert_feasible(norm, delta, radius, below, above):
    assert (norm.measure(delta.double()) <= radius * (1 + 2e-6)).all()
    assert ((below <= delta) & (delta <= above)).all()


@every_norm
@seeded
@cases
def test_projection_is_feasible_idempotent_and_nearest(norm, seed, radius, length):
    vector, _, below, above = draw(seed, radius, length)
    projected = norm.project(vector, radius, below, above)
    assert_feasible(norm, projected, radius, below, above)
    assert torch.allclose(norm.project(projected, radius, below, above), projected, atol=1e-5)
    # Of the nearest point, no feasible point lies any further toward the vector.
    away = vector - projected
    furthest = norm.best_step(away, radius, below, above)
    assert ((away * (furthest - projected)).sum(dim=1) <= 1e-3 * (1 + away.norm(dim=1))).all()


@every_norm
@seeded
@cases
def test_best_step_is_feasible_and_gains_the_most(norm, seed, radius, length):
    gradient, x, below, above = draw(seed, radius, length)
    step = norm.best_step(gradient, radius, below, above)
    assert_feasible(norm, step, radius, below, above)
    pairs = zip(gradient.double().numpy(), x.double().numpy(), strict=True)
    exact = [best_gain(g, at, norm.name, radius) for g, at in pairs]
    np.testing.assert_allclose((step * gradient).sum(dim=1), exact, rtol=2e-4, atol=1e-6)
    assert (step[gradient == 0] == 0).all()


@every_norm
@pytest.mark.parametrize("scale", [1e-30, 1e-20, 1, 1e30])
def test_steepest_step_attains_the_dual_norm_at_any_scale(norm, scale):
    gradient = torch.tensor([[3.0, 0.0, -4.0]])
    step = norm.steepest(gradient * scale)
    assert float(norm.measure(step)) == pytest.approx(1)
    assert float((step * gradient).sum()) == pytest.approx({"linf": 7, "l2": 5, "l1": 4}[norm.name])
    assert step[0, 1] == 0


@every_norm
def test_a_zero_gradient_gives_no_step(norm):
    zero, room = torch.zeros(2, 5), torch.ones(2, 5)
    assert torch.equal(norm.steepest(zero), zero)
    assert torch.equal(norm.best_step(zero, 1, -room, room), zero)
    assert torch.equal(norm.heading(zero, zero, 1, -room, room), zero)
