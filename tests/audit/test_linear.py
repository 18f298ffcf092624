"""On a linear model the worst case is known, so every attack can be held to it."""

from itertools import combinations

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from audit.closed_form import (
    arrays,
    assert_exact,
    best_gain,
    least_margins,
    least_worst,
    linear_case,
)
from auditing import audit
from scipy.optimize import minimize
from scipy.special import logsumexp

EPSILONS = {"linf": 0.02, "l2": 0.08, "l1": 0.15}
every_norm = pytest.mark.parametrize("norm", EPSILONS)
both_places = pytest.mark.parametrize("edge", [False, True], ids=["interior", "edge"])


def radius(norm, edge):
    return EPSILONS[norm] * (5 if edge else 1)


@every_norm
@both_places
@pytest.mark.parametrize("goal", [{}, {"goal": "targeted", "target": "random"}], ids=["away", "to"])
def test_the_probe_is_exact_for_two_classes(norm, edge, goal):
    (net, x, y), epsilon = linear_case(2, edge=edge), radius(norm, edge)
    audited = audit(net, x, y, norm=norm, epsilon=epsilon, top={"attacks": ["probe"]}, **goal)
    margins = least_margins(net, x, y, norm, epsilon)
    assert_exact(audited, margins, slack=1e-3)
    for record, label, margin in zip(audited.records, y.tolist(), margins, strict=True):
        outputs = record.probe.outputs
        assert outputs[label] - outputs[1 - label] == pytest.approx(margin, abs=1e-3)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@both_places
@pytest.mark.parametrize("goal", [{}, {"goal": "targeted", "target": "random"}], ids=["away", "to"])
@pytest.mark.parametrize("stage", ["pgd", {"apgd": {"steps": 40, "classes": 0}}], ids=str)
def test_iterative_attacks_are_exact_without_the_probe(norm, edge, goal, stage, monkeypatch):
    monkeypatch.setattr("robaudit.audit.shard.ShardAudit._probe", lambda self, ledger: None)
    (net, x, y), epsilon = linear_case(2, edge=edge), radius(norm, edge)
    audited = audit(net, x, y, norm=norm, epsilon=epsilon, top={"attacks": [stage]}, **goal)
    margins = least_margins(net, x, y, norm, epsilon)
    assert_exact(audited, margins, slack=2e-3)
    for record, label, margin in zip(audited.records, y.tolist(), margins, strict=True):
        if record.outcome == "unbroken":
            outputs = record.final.outputs
            assert outputs[label] - outputs[1 - label] == pytest.approx(margin, abs=2e-3)


@every_norm
def test_square_needs_no_gradient_to_come_close(norm, monkeypatch):
    monkeypatch.setattr("robaudit.audit.shard.ShardAudit._probe", lambda self, ledger: None)
    net, x, y = linear_case(2, features=8)
    top = {"attacks": [{"square": 400}]}
    audited = audit(net, x, y, norm=norm, epsilon=EPSILONS[norm], top=top)
    assert_exact(audited, least_margins(net, x, y, norm, EPSILONS[norm]), slack=0.05)
    assert {record.final.attack for record in audited.records} == {"square"}


@every_norm
@both_places
@pytest.mark.parametrize("classes", [3, 10, 300])
def test_standard_breaks_exactly_what_can_be_broken(norm, edge, classes):
    (net, x, y), epsilon = linear_case(classes, edge=edge, samples=40), radius(norm, edge) / 2
    audited = audit(net, x, y, norm=norm, epsilon=epsilon)
    assert_exact(audited, least_margins(net, x, y, norm, epsilon), slack=1e-3)


@every_norm
def test_standard_finds_a_class_that_ranks_last_but_moves_most(norm):
    net, x, _ = linear_case(1000, features=64, samples=12)
    x[:, :8] = 0.5
    net.weight[:, :8] = 0
    net.weight[-1] = 0
    net.weight[-1, :8] = torch.tensor([1.0, -1.0] * 4)
    epsilon = EPSILONS[norm] / 20
    unit = best_gain(net.weight[-1].numpy(), x[0].numpy(), norm, epsilon)
    net.weight[-1] *= 20 / unit
    net.bias.copy_(-net.weight.sum(dim=1) / 2)
    net.bias[-1] = net(x).amax(dim=1).median() - 20
    y = net(x).argmax(dim=1)
    assert (net(x).argmin(dim=1) == 999).all()
    audited = audit(net, x, y, norm=norm, epsilon=epsilon)
    assert_exact(audited, least_margins(net, x, y, norm, epsilon), slack=5e-3)


@both_places
def test_a_target_must_beat_every_class(edge):
    (net, x, y), epsilon = linear_case(8, edge=edge), 2.5 * radius("linf", edge)
    audited = audit(net, x, y, epsilon=epsilon, goal="targeted", target="random")
    weights, logits, inputs = arrays(net, x)
    margins = []
    for record, z, at in zip(audited.records, logits, inputs, strict=True):
        others = np.arange(8) != record.target
        slopes, offsets = weights[others] - weights[record.target], z[others] - z[record.target]
        margins.append(least_worst(slopes, offsets, at, epsilon))
    assert_exact(audited, np.array(margins), slack=0.01)
    assert all(r.final.prediction == r.target for r in audited.records if r.outcome == "broken")
    # Some attacks ended in another wrong class, and those are no successes.
    assert any(r.outcome == "unbroken" and r.final.prediction != r.label for r in audited.records)


@pytest.mark.parametrize("k", [1, 2, 3])
def test_outside_top_k(k):
    (net, x, y), epsilon = linear_case(6, samples=40), 0.012 * k
    audited = audit(net, x, y, epsilon=epsilon, success={"outside_top_k": k})
    weights, logits, inputs = arrays(net, x)
    margins = [
        min(
            least_worst(weights[label] - weights[[*some]], z[label] - z[[*some]], at, epsilon)
            for some in combinations(set(range(6)) - {label}, k)
        )
        for z, at, label in zip(logits, inputs, y.tolist(), strict=True)
    ]
    assert_exact(audited, np.array(margins), slack=0.005)


@pytest.mark.parametrize("goal", [{}, {"goal": "targeted", "target": "random"}], ids=["away", "to"])
@pytest.mark.parametrize("output", ["logits", "probabilities"])
def test_confident(goal, output):
    (net, x, y), epsilon = linear_case(4, samples=30), 0.1 if goal else 0.085
    model = net if output == "logits" else torch.nn.Sequential(net, torch.nn.Softmax(dim=1))
    audited = audit(model, x, y, output=output, epsilon=epsilon, success={"confident": 0.7}, **goal)
    weights, logits, _ = arrays(net, x)

    def least_odds_against(z, wanted):
        def odds(delta):
            moved = z + weights @ delta
            return logsumexp(np.delete(moved, wanted)) - moved[wanted]

        return minimize(odds, np.zeros(24), bounds=[(-epsilon, epsilon)] * 24).fun

    margins = [
        min(least_odds_against(z, c) for c in ({r.target} if goal else {0, 1, 2, 3} - {r.label}))
        for z, r in zip(logits, audited.records, strict=True)
    ]
    assert_exact(audited, np.array(margins) + np.log(0.7 / 0.3), slack=0.005)
    assert all(r.final.confidence >= 0.7 for r in audited.records if r.outcome == "broken")


@every_norm
@pytest.mark.parametrize(("side", "sign"), [("above", 1), ("below", -1)])
def test_score(norm, side, sign):
    net, x, y = linear_case(4)
    success = {"score": {"class": 2, side: sign * 0.6}}
    audited = audit(net, x, y, norm=norm, epsilon=EPSILONS[norm], success=success)
    weights, logits, inputs = arrays(net, x)
    gains = np.array([best_gain(sign * weights[2], at, norm, EPSILONS[norm]) for at in inputs])
    assert_exact(audited, 0.6 - sign * logits[:, 2] - gains, slack=1e-3)
    assert (audited.marks("clean_failure") == (sign * logits[:, 2] > 0.6)).all()


@pytest.mark.parametrize("body", ["0.4 - lead", "lead > 0.4"], ids=["margin", "bool"])
def test_python(tmp_path, body):
    source = "def wins(outputs, labels):\n"
    source += "    lead = outputs[:, 3] - outputs.gather(1, labels[:, None])[:, 0]\n"
    (tmp_path / "rule.py").write_text(f"{source}    return {body}\n")
    net, x, y = linear_case(4, samples=40)
    audited = audit(net, x, y, epsilon=0.04, success={"python": f"{tmp_path}/rule.py:wins"})
    weights, logits, inputs = arrays(net, x)
    margins = [
        0.4 - (z[3] - z[label]) - best_gain(weights[3] - weights[label], at, "linf", 0.04)
        for z, at, label in zip(logits, inputs, y.tolist(), strict=True)
    ]
    margins = np.where(y == 3, 0, margins)  # there the predicate is constant, and nothing is known
    assert_exact(audited, margins, slack=1e-3)


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2)])
@pytest.mark.parametrize("targeted", [False, True])
def test_a_record_sets_the_proposed_step_beside_the_realized_one(norm, dual, targeted):
    (net, x, y), epsilon = linear_case(3, edge=True, samples=10), 0.05
    goal = {"goal": "targeted", "target": "least_likely"} if targeted else {}
    audited = audit(net, x, y, norm=norm, epsilon=epsilon, **goal)
    aim = net(x).argmin(dim=1) if targeted else y
    point = x.clone().requires_grad_()
    losses = F.cross_entropy(net(point).double(), aim, reduction="none")
    (gradients,) = torch.autograd.grad(losses.sum(), point)
    sign = -1 if targeted else 1
    for record, gradient, at, wanted, loss in zip(
        audited.records, gradients, x, aim, losses.tolist(), strict=True
    ):
        probe = record.probe
        assert record.target == (wanted if targeted else None)
        assert probe.objective.startswith("minimize" if targeted else "maximize")
        assert getattr(probe.proposed, norm) == pytest.approx(epsilon, rel=1e-5)
        blocked = torch.where(sign * gradient > 0, at == 1, at == 0).sum()
        assert (probe.proposed.l0, probe.realized.l0) == (24, 24 - blocked)
        free = epsilon * float(gradient.norm(p=dual))
        assert sign * probe.proposed.linear_gain == pytest.approx(free, rel=1e-3)
        boxed = best_gain(sign * gradient.double().numpy(), at.double().numpy(), norm, epsilon)
        assert sign * probe.realized.linear_gain == pytest.approx(boxed, rel=1e-3)
        after = float(F.cross_entropy(torch.tensor(probe.outputs).double(), wanted))
        assert probe.loss_change == pytest.approx(after - loss, rel=1e-3, abs=1e-6)
        assert sign * probe.loss_change > 0
        assert probe.checks.passed
