"""Exact answers for linear models, worked out in NumPy and SciPy without any of robaudit."""

import numpy as np
import torch
from scipy.optimize import brentq, linprog
from torch import nn


def linear_case(classes, features=24, samples=60, edge=False, seed=0):
    """A model, inputs and its own predictions as labels. At the `edge`, many inputs are 0 or 1."""
    generator = torch.Generator().manual_seed(seed)
    net = nn.Linear(features, classes).requires_grad_(False)
    net.weight.copy_(torch.randn(classes, features, generator=generator))
    net.bias.copy_(-net.weight.sum(dim=1) / 2)
    x = torch.rand(samples, features, generator=generator)
    x = (2 * x - 0.5).clamp(0, 1) if edge else 0.35 + 0.3 * x
    return net, x, net(x).argmax(dim=1)


def arrays(net, x):
    return net.weight.double().numpy(), net(x).double().numpy(), x.double().numpy()


def best_gain(gradient, x, norm, epsilon):
    """The most that `gradient . delta` can be, within the ball and [0, 1]."""
    worth, room = np.abs(gradient), np.where(gradient > 0, 1 - x, x)
    if norm == "linf":
        return worth @ np.minimum(room, epsilon)
    if norm == "l1":
        order = np.argsort(-worth)
        before = np.cumsum(room[order]) - room[order]
        return worth[order] @ np.clip(epsilon - before, 0, room[order])
    if np.linalg.norm(room[worth > 0]) <= epsilon:
        return worth @ room
    scale = brentq(lambda t: np.linalg.norm(np.minimum(t * worth, room)) - epsilon, 0, 1e9)
    return worth @ np.minimum(scale * worth, room)


def least_margins(net, x, y, norm, epsilon):
    """For each sample, the lowest that the label's lead over any class can be made."""
    weights, logits, inputs = arrays(net, x)
    return np.array(
        [
            min(
                z[label] - z[rival] - best_gain(weights[rival] - weights[label], at, norm, epsilon)
                for rival in range(len(z))
                if rival != label
            )
            for z, at, label in zip(logits, inputs, y.tolist(), strict=True)
        ]
    )


def least_worst(slopes, offsets, x, epsilon):
    """The lowest that the largest of some affine functions can be made, under L∞."""
    bounds = [*zip(np.maximum(-x, -epsilon), np.minimum(1 - x, epsilon), strict=True), (None, None)]
    limits = np.hstack([slopes, -np.ones((len(slopes), 1))])
    return linprog(np.eye(len(x) + 1)[-1], A_ub=limits, b_ub=-offsets, bounds=bounds).fun


def assert_exact(audited, margins, slack):
    """Nothing out of reach is broken, and all that is in reach by more than `slack` is."""
    attacked = np.array([record.probe is not None for record in audited.records])
    must, cannot = attacked & (margins < -slack), attacked & (margins > 1e-5)
    assert must.sum() >= 3 and cannot.sum() >= 3, "the case must have samples on both sides"
    assert audited.marks("broken")[must].all(), margins[must & ~audited.marks("broken")]
    assert audited.marks("unbroken")[cannot].all()
