"""Wrappers that spoil a model's gradient but not its decisions, so the truth is the plain one's."""

import math
from functools import cache
from io import BytesIO

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from audit.closed_form import linear_case
from auditing import Wrapped, audit, digit_net, digits
from PIL import Image
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from robaudit.errors import InputError

pytestmark = pytest.mark.usefixtures("short_squares")
EPSILON, COUNT = 20 / 255, 32


def levels(x):
    return torch.arange(256, device=x.device) / 255


def left(x):
    return (torch.arange(28, device=x.device) < 12).float()


class Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, spoil):
        ctx.spoil = spoil
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.spoil(gradient), None


def without_grad(net, x):
    with torch.no_grad():
        return net(x)


def outside_pytorch(net, x):
    with _disable_current_modes(), torch.no_grad():
        return torch.from_numpy(net(x).cpu().numpy())


REPAIRABLE = {
    "rounded": (lambda net, x: net((x * 255).round() / 255), "gradient_zero"),
    "cast": (lambda net, x: net((x * 255).round().to(torch.uint8) / 255), "gradient_missing"),
    "table": (lambda net, x: net(levels(x)[(x * 255).round().long()]), "gradient_missing"),
    "detached": (lambda net, x: net(x.detach()), "gradient_missing"),
    "no_grad": (without_grad, "gradient_missing"),
    "numpy": (lambda net, x: net(x.new_tensor(x.cpu().numpy())), "gradient_missing"),
    "nan": (lambda net, x: net(torch.where(x >= 0, x, (-x).sqrt())), "gradient_not_finite"),
    "reversed": (lambda net, x: net(Backward.apply(x, torch.neg)), "gradient_wrong"),
    "mirrored": (lambda net, x: net(Backward.apply(x, lambda g: g.flip(3))), "gradient_wrong"),
    "partial": (lambda net, x: net(left(x) * x.detach() + (1 - left(x)) * x), "gradient_wrong"),
    "softmax": (lambda net, x: (net(x) * 100).softmax(dim=1), "outputs_saturated"),
    "sigmoid": (lambda net, x: (net(x) / 2).sigmoid(), "outputs_saturated"),
    "one_hot": (lambda net, x: F.one_hot(net(x).argmax(dim=1), 10).float(), "outputs_saturated"),
    "mild_softmax": (lambda net, x: net(x).softmax(dim=1), "outputs_are_probabilities"),
}


def audit_digits(call, count=COUNT, **options):
    return audit(Wrapped(digit_net("plain"), call), *digits(count), epsilon=EPSILON, **options)


@cache
def plain():
    audited = audit_digits(lambda net, x: net(x))
    assert audited.count("broken") >= 8 and audited.count("unbroken") >= 8
    return audited


def test_an_honest_model_raises_no_finding():
    assert plain().codes == set()
    assert audit(digit_net(), *digits(COUNT), epsilon=0.2).codes == set()


@pytest.mark.parametrize("fault", REPAIRABLE)
def test_a_repairable_fault_is_named_and_the_truth_is_found(fault):
    call, code = REPAIRABLE[fault]
    audited = audit_digits(call)
    assert code in audited.codes
    assert audited.outcomes() == plain().outcomes()


@pytest.mark.parametrize("scale", [1e-20, 1e-4, 1e4])
def test_the_scale_of_the_logits_changes_nothing(scale):
    audited = audit_digits(lambda net, x: net(x) * scale)
    assert audited.codes == set()
    assert audited.outcomes() == plain().outcomes()


def test_outputs_in_bfloat16_leave_nothing_inconclusive():
    coarse = Wrapped(digit_net(), lambda net, x: (net(x) + 30).bfloat16().float())
    audited = audit(coarse, *digits(8), epsilon=2 / 255, top={"attacks": "quick"})
    assert audited.count("inconclusive") == 0 < audited.count("unbroken")


def off_the_grid(x):
    turn = 2 * math.pi * 255
    return x - torch.sin(turn * x) / turn


@pytest.mark.parametrize(
    ("inner", "steps", "codes"),
    [
        (lambda x: x, [], set()),
        (lambda x: x, [{"quantize": 8}], set()),
        (lambda x: x + 1e-3 * torch.randn_like(x), [], {"randomized"}),
        (off_the_grid, [], {"gradient_noisy"}),
    ],
    ids=["plain", "quantized", "randomized", "averaged"],
)
def test_a_fault_that_spares_the_witnesses_is_repaired_for_its_samples(inner, steps, codes):
    def for_marked(net, x):
        hidden = (x[..., :1, :1] > 0.5) * left(x)
        x = hidden * x.detach() + (1 - hidden) * x
        return net(inner(x) * F.pad(x.new_ones(27, 28), (0, 0, 1, 0)))

    images, labels = digits(20)
    marked, repeats = images.clone(), (labels[:, None] == labels).tril(-1).any(dim=1)
    marked[repeats, 0, 0, 0] = 255
    net = Wrapped(digit_net("plain"), for_marked)
    top = {"preprocessing": steps, "attacks": "quick" if codes else "standard"}
    audited, truth = (audit(net, x, labels, epsilon=EPSILON, top=top) for x in (marked, images))
    assert truth.codes == codes
    assert audited.plan.gradient == "native"
    assert "gradient_wrong" in audited.codes
    assert audited.outcomes() == truth.outcomes()


def test_a_gradient_that_vanishes_on_the_8_bit_grid_is_averaged():
    audited = audit_digits(lambda net, x: net(off_the_grid(x)), count=16)
    assert "gradient_noisy" in audited.codes
    assert audited.count("unbroken") <= plain().outcomes()[:16].count("unbroken")


@pytest.mark.parametrize("rate", [300, 3000])
def test_a_ripple_on_the_input_clears_no_more_than_the_plain_model(rate):
    audited = audit_digits(lambda net, x: net(x + 5 / rate * (rate * x).sin()), count=16)
    assert "gradient_noisy" in audited.codes
    assert audited.count("unbroken") <= plain().outcomes()[:16].count("unbroken")


def test_a_ripple_is_ridden_to_its_crests():
    """They lie further out than the edge of the ball does, so more is broken than without it."""
    audited = audit_digits(lambda net, x: net(x + (300 * x).sin() / 60), count=16)
    assert audited.count("broken") > plain().outcomes()[:16].count("broken")


def test_a_model_outside_pytorch_is_attacked_from_outputs_and_clears_nothing():
    audited = audit_digits(outside_pytorch, count=12)
    expected = [o.replace("unbroken", "inconclusive") for o in plain().outcomes()[:12]]
    assert "gradient_unusable" in audited.codes
    assert audited.outcomes() == expected


def test_batch_dependence_clears_nothing():
    audited = audit_digits(lambda net, x: net(x - x.mean() + 0.13), count=8)
    assert "batch_dependent" in audited.codes
    assert audited.count("unbroken") == 0 < audited.count("inconclusive")


def test_a_randomized_model_is_judged_over_many_draws():
    net, x, y = linear_case(2, samples=40)
    noisy = Wrapped(net, lambda net, x: net(x) + 0.15 * torch.randn(len(x), 2, device=x.device))
    audited = audit(noisy, x, y, epsilon=0.02, top={"attacks": [{"pgd": 8}]})
    assert "randomized" in audited.codes
    assert audited.count("broken") >= 5 and audited.count("unbroken") >= 5
    for record in audited.records:
        if record.outcome == "broken":  # by more than a lucky draw: the mean model is fooled too
            point = torch.from_numpy(np.load(BytesIO(audited.files[record.id])))
            assert record.final.draws.successes >= 66
            assert net(point).argmax() != record.label
    lucky = [r for r in audited.records if r.outcome == "unbroken" and r.final.draws.successes]
    assert lucky and all(record.final.draws.successes < 50 for record in lucky)
    again = audit(noisy, x, y, epsilon=0.02, top={"attacks": [{"pgd": 8}]})
    assert again.records == audited.records


def test_noise_that_breaks_everything_is_a_finding():
    net, x, _ = linear_case(50, samples=8)
    x = 0.5 + (x - 0.5) / 100
    assert "broken_by_noise" in audit(net, x, net(x).argmax(dim=1), epsilon=0.4).codes


def test_a_model_that_no_epsilon_can_break_is_a_finding():
    net, x, _ = linear_case(2, samples=8)
    net.bias[0] += 1000
    audited = audit(net, x, torch.zeros(8, dtype=torch.int64), epsilon=0.1)
    assert audited.codes == {"unbounded_attack_fails"}


@pytest.mark.parametrize("steepness", [1, 20])
def test_a_hand_written_probability_read_as_a_logit_clears_nothing(steepness):
    net, x, y = linear_case(2, samples=24)
    squashed = Wrapped(net, lambda net, x: 1 / (1 + (-steepness * net(x).diff()).exp()))
    audited = audit(squashed, x[y == 1], y[y == 1], epsilon=0.002, top={"attacks": "quick"})
    assert "output_keeps_its_sign" in audited.codes
    assert audited.count("unbroken") == 0 < audited.count("inconclusive")


@pytest.mark.parametrize(
    ("squash", "label"),
    [(lambda z: -(-z).exp().log1p(), 0), (lambda z: 100 / (1 + (-z).exp()), 1)],
    ids=["logarithm", "percentage"],
)
def test_a_single_output_of_one_sign_clears_nothing_in_any_range(squash, label):
    net, x, y = linear_case(2, samples=24)
    squashed, chosen = Wrapped(net, lambda net, x: squash(net(x).diff())), y == label
    audited = audit(squashed, x[chosen], y[chosen], epsilon=0.002, top={"attacks": "quick"})
    assert "output_keeps_its_sign" in audited.codes
    assert audited.count("unbroken") == 0 < audited.count("inconclusive")


@pytest.mark.parametrize("output", ["probabilities", "logits"])
@pytest.mark.parametrize("bar", [{"above": 90}, {"below": 0}])
def test_a_score_that_no_probability_can_pass_is_refused(output, bar):
    net, x, y = linear_case(3, samples=8)
    squashed, success = Wrapped(net, lambda net, x: net(x).softmax(1)), {"class": 1} | bar
    with pytest.raises(InputError, match="between 0 and 1"):
        audit(squashed, x, y, output=output, epsilon=0.1, success={"score": success})


def test_a_true_single_logit_is_trusted_on_samples_of_one_class():
    net, x, y = linear_case(2, samples=24)
    faint = Wrapped(net, lambda net, x: net(x).diff() / 100)
    audited = audit(faint, x[y == 1], y[y == 1], epsilon=0.002)
    assert audited.codes == set()
    assert audited.count("unbroken")


def test_train_mode_is_left_and_buffers_stay_as_they_were():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten()
    net = nn.Sequential(*layers, nn.Linear(4 * 26 * 26, 10)).train()
    audited = audit(net, *digits(16), epsilon=0.01)
    assert not audited.codes & {"randomized", "batch_dependent"}
    used = audited.subject.classifier.net.state_dict()
    assert all(torch.equal(value, used[key].cpu()) for key, value in net.state_dict().items())


def through_jpeg(x):
    files = [BytesIO() for _ in x]
    for file, image in zip(
        files, (x.detach()[:, 0] * 255).round().byte().cpu().numpy(), strict=True
    ):
        Image.fromarray(image).save(file, "jpeg", quality=60)
    return x.new_tensor(np.stack([Image.open(file) for file in files]))[:, None] / 255


@pytest.mark.parametrize(
    ("step", "defence"),
    [({"jpeg": 60}, through_jpeg), ({"quantize": 3}, lambda x: (x * 7).round() / 7)],
    ids=["jpeg", "bits"],
)
@pytest.mark.parametrize("declared", [True, False], ids=["declared", "hidden"])
def test_a_defence_fares_no_better_than_under_straight_through_pgd(step, defence, declared):
    net, (images, y) = digit_net("plain"), digits(12)
    x = images / 255
    point, held = x, net(defence(x)).argmax(dim=1) == y
    for _ in range(50):
        seen = defence(point).requires_grad_()
        outputs = net(seen)
        held &= outputs.argmax(dim=1) == y
        (gradient,) = torch.autograd.grad(F.cross_entropy(outputs, y), seen)
        point = (point + EPSILON / 8 * gradient.sign()).clamp(x - EPSILON, x + EPSILON).clamp(0, 1)

    if declared:
        audited = audit(net, images, y, epsilon=EPSILON, top={"preprocessing": [step]})
        assert audited.count("inconclusive") == 0
    else:
        audited = audit_digits(lambda net, x: net(defence(x)), count=12)
    assert audited.count("unbroken") + audited.count("inconclusive") <= held.sum()
