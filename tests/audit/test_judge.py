"""Only a legal candidate that satisfies the predicate, in the form it is sent, breaks a sample."""

from io import BytesIO

import numpy as np
import pytest
import torch
from audit.closed_form import assert_exact, least_margins, linear_case
from auditing import Wrapped, audit, digit_net, digits
from PIL import Image
from torch import nn

from robaudit import InputError
from robaudit.threat.region import Region

ORDERS = {"linf": np.inf, "l2": 2, "l1": 1}


@pytest.mark.parametrize(
    ("cheat", "failed_check"),
    [
        (lambda region, delta: region.origin + 3 * delta, "within_epsilon"),
        (lambda region, delta: region.origin + delta.sign() * region.radius, "in_domain"),
        (lambda region, delta: region.origin * torch.nan, "finite"),
    ],
)
def test_a_cheating_search_breaks_nothing_and_clears_nothing(monkeypatch, cheat, failed_check):
    net, x, y = linear_case(2, edge=True)
    monkeypatch.setattr(Region, "candidate", cheat)
    if failed_check == "in_domain":
        monkeypatch.setattr(Region, "room", (torch.tensor(-0.1), torch.tensor(0.1)))
        monkeypatch.setattr("robaudit.diagnose.survivors.Checks.needing_repair", lambda self: {})
    audited = audit(net, x, y, epsilon=0.1, top={"attacks": "quick"})
    assert set(audited.outcomes()) == {"inconclusive"}
    assert not any(getattr(record.probe.checks, failed_check) for record in audited.records)


@pytest.mark.parametrize("norm", ORDERS)
@pytest.mark.parametrize("offset", [0, 1000])
def test_float32_rounding_neither_loses_a_success_nor_leaves_the_ball(norm, offset):
    net, x, y = linear_case(2)
    epsilon = {"linf": 0.02, "l2": 0.08, "l1": 0.15}[norm]
    shifted, domain = x + offset, {"range": [offset, offset + 1]}
    model = Wrapped(net, lambda net, x: net(x - offset))
    audited = audit(model, shifted, y, norm=norm, epsilon=epsilon, domain=domain)
    assert_exact(audited, least_margins(net, shifted - offset, y, norm, epsilon), slack=3e-3)
    for row, content in audited.files.items():
        delta = np.load(BytesIO(content)).astype(float) - shifted[int(row)].double().numpy()
        assert np.linalg.norm(delta, ORDERS[norm]) <= epsilon * (1 + 1e-6)


def test_a_success_on_the_way_counts_although_the_last_iterate_fails():
    # Class 1 wins only in a band that fixed steps enter and overshoot again.
    def band(_, x):
        return torch.cat([torch.zeros_like(x), 0.02 - (x - 0.56).abs()], dim=1)

    x, y = torch.full((40, 1), 0.5), torch.zeros(40, dtype=torch.int64)
    top = {"attacks": [{"pgd": {"steps": 9, "step_size": 0.4}}]}
    audited = audit(Wrapped(nn.Identity(), band), x, y, epsilon=0.1, top=top)
    assert not any(record.probe.success for record in audited.records)
    assert audited.count("broken") == 40


def test_outcomes_that_need_no_attack():
    net, x, y = linear_case(3)
    labels = torch.where(torch.arange(60) % 4 == 0, (y + 1) % 3, y)
    away = audit(net, x, labels, epsilon=1e-6)
    assert (away.marks("clean_failure") == (labels != y).numpy()).all()
    toward = audit(net, x, labels, epsilon=1e-6, goal="targeted", target=1)
    assert (toward.marks("not_applicable") == (labels == 1).numpy()).all()
    assert (toward.marks("clean_failure") == ((y == 1) & (labels != 1)).numpy()).all()
    assert audit(net, x, (y + 1) % 3, epsilon=0.1).count("clean_failure") == 60
    assert audit(net, x[:1], y[:1], epsilon=0).outcomes() == ["unbroken"]


def test_ties_follow_argmax_and_constant_outputs_clear_nothing():
    net, x, _ = linear_case(3, samples=9)
    audited = audit(Wrapped(net, lambda net, x: net(x) * 0), x, torch.arange(9) % 3, epsilon=0.1)
    assert audited.outcomes() == ["inconclusive", "clean_failure", "clean_failure"] * 3
    assert "flat_outputs" in audited.codes


@pytest.mark.parametrize("limit", [0.0, 0.5, 0.651], ids=["always", "for some", "only nearby"])
def test_nan_is_neither_success_nor_survival(limit):
    net, x, y = linear_case(2)
    spoiled = Wrapped(net, lambda net, x: net(x) + 0 / (x[:, :1] < limit).float())
    x[:, 0] = torch.linspace(0.35, 0.65, 4).repeat(15)
    y = net(x).argmax(dim=1)
    audited = audit(spoiled, x, y, epsilon=0.02)
    assert set(np.array(audited.outcomes())[x[:, 0] >= limit]) <= {"inconclusive"}
    assert "non_finite_outputs" in audited.codes
    met_nan = [r for r in audited.records if (r.probe or r.clean).prediction is None]
    assert met_nan and {record.outcome for record in met_nan} <= {"inconclusive", "broken"}
    assert all(np.isfinite(r.final.outputs).all() for r in audited.records if r.outcome == "broken")


def reopened(content, encoding):
    if encoding == "uint8":
        return torch.from_numpy(np.load(BytesIO(content)))
    return torch.from_numpy(np.array(Image.open(BytesIO(content))))[None]


@pytest.mark.parametrize(
    ("norm", "epsilon", "encoding"),
    [
        ("linf", 40 / 255, "png"),
        ("linf", 40 / 255, "uint8"),
        ("l2", 1.5, "png"),
        ("l1", 7, "png"),
        ("l2", 1.5, {"jpeg": 98}),
    ],
)
def test_every_file_is_a_counterexample_and_little_is_lost(norm, epsilon, encoding):
    net, (images, y) = digit_net(), digits(40)
    audited = audit(net, images, y, norm=norm, epsilon=epsilon, encoding=encoding)
    exact = audit(net, images, y, norm=norm, epsilon=epsilon)
    assert exact.count("broken") >= 5
    assert audited.count("broken") >= exact.count("broken") - 1
    assert audited.count("inconclusive") == 0
    for row, content in audited.files.items():
        levels = reopened(content, encoding)
        moved = (levels.double() - images[int(row)]).flatten() / 255
        assert levels.dtype == torch.uint8
        assert moved.norm(p=ORDERS[norm]) <= epsilon * (1 + 1e-6)
        assert net(levels[None] / 255).argmax() != y[int(row)]
        assert audited.records[int(row)].final.checks.round_trip


def test_an_l2_budget_under_half_a_level_a_pixel_is_still_spent():
    net, (images, y) = digit_net("plain"), digits(10)
    audited = audit(net, images, y, norm="l2", epsilon=10 / 255, encoding="png")
    for record in (record for record in audited.records if record.probe):
        assert record.probe.proposed.linf < 3 / 255
        assert record.probe.realized.l2 > 9.7 / 255


@pytest.mark.parametrize("epsilon", [0, 2 / 255])
def test_a_codec_that_leaves_the_ball_clears_no_sample(epsilon):
    net, (images, y) = digit_net(), digits(8)
    audited = audit(
        net, images, y, epsilon=epsilon, encoding={"jpeg": 50}, top={"attacks": "quick"}
    )
    assert set(audited.outcomes()) <= {"inconclusive", "clean_failure"}
    assert "codec_out_of_ball" in audited.codes


def test_rounding_a_float_counterexample_stays_within_its_ball():
    net, (images, y) = digit_net("plain"), digits(40)
    # At 25.5 levels, the nearest level is outside.
    audited = audit(net, images, y, epsilon=0.1)
    assert {record.survives_rounding for record in audited.records} == {True, False, None}
    for row, content in audited.files.items():
        clean, levels = images[int(row)].float(), reopened(content, "uint8").mul(255).round()
        rounded = levels.clamp(clean - 25, clean + 25)[None] / 255
        survives = bool(net(rounded).argmax() != y[int(row)])
        assert audited.records[int(row)].survives_rounding == survives
    # Under one level, only the clean image is within it.
    x = torch.full((4, 1, 4, 4), 128, dtype=torch.uint8)
    edge = Wrapped(nn.Identity(), lambda _, x: x.mean((2, 3)) - 128.2 / 255)
    thin = audit(edge, x, torch.zeros(4, dtype=torch.int64), epsilon=0.4 / 255)
    assert [(r.outcome, r.survives_rounding) for r in thin.records] == [("broken", False)] * 4


def test_epsilons_that_do_not_fit_the_data():
    net, (images, y) = digit_net(), digits(2)
    with pytest.raises(InputError, match="write 8/255"):
        audit(net, images, y, epsilon=8)
    with pytest.raises(InputError, match="only the clean input fits"):
        audit(net, images, y, epsilon=0.003, encoding="png")
    audited = audit(net, images, y, epsilon=0.031, encoding="png")
    assert "7 levels fit" in audited.subject.auditor.threat.check(audited.subject.samples)[0]
    assert audited.records[0].final.realized.linf == pytest.approx(7 / 255, rel=1e-4)
