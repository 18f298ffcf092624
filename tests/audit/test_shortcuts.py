"""The search's faster and softer views of a model compute what the model does."""

from io import BytesIO

import numpy as np
import pytest
import torch
from auditing import audit, digit_net, digits
from torch import nn

from robaudit.batches import Batches
from robaudit.classifier import Classifier
from robaudit.gradients.fast.twin import fast_copy
from robaudit.gradients.oracle import Oracle
from robaudit.gradients.soften import Softened
from robaudit.threat.domain import Domain
from robaudit.threat.encodings import Float, Jpeg
from robaudit.threat.goal import Goal
from robaudit.threat.predicates.base import Case
from robaudit.threat.predicates.prediction import Misclassified
from robaudit.threat.region import Space


class Residual(nn.Module):
    def __init__(self, shares_convolution):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Conv2d(1, 4, 3), nn.Conv2d(4, 4, 3, padding=1)
        self.norm, self.head = nn.BatchNorm2d(4), nn.Linear(4 * 26 * 26, 10)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(2, 4)
        self.shares_convolution = shares_convolution

    def forward(self, x):
        x = self.first(x).relu()
        made = self.second(x)
        skip = made if self.shares_convolution else x
        return self.head((self.norm(made) + skip).relu().flatten(1))


def test_the_fast_copy_folds_batch_norm_and_leaves_the_original_alone():
    classifier = Classifier(Residual(False), [], [], "logits", (0, 1))
    x = digits(4)[0] / 255
    before = classifier(x)
    twin = fast_copy(classifier, x, reduced=False)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in twin.modules())
    assert torch.allclose(twin(x), before, atol=1e-5)
    assert torch.allclose(fast_copy(classifier, x, reduced=True)(x), before, atol=0.03)
    assert torch.equal(classifier(x), before)


@pytest.mark.parametrize(
    ("shares", "precision", "copy"),
    [
        (False, "float32", "float32"),
        (False, "bfloat16", "bfloat16"),
        (False, "original", "original"),
        (True, "float32", "original"),  # folding would change what the skip connection carries
    ],
)
def test_a_copy_is_used_only_if_it_agrees_and_never_by_the_judge(shares, precision, copy):
    net, x = Residual(shares).eval(), digits(12)[0] / 255
    y = net(x).argmax(dim=1)
    audited = audit(net, x, y, epsilon=0.06, top={"runtime": {"precision": precision}})
    assert audited.plan.copy == copy
    assert audited.files
    for row, content in audited.files.items():
        outputs = net(torch.from_numpy(np.load(BytesIO(content)))[None])[0]
        assert audited.records[int(row)].final.outputs == pytest.approx(outputs.tolist(), abs=1e-5)


@pytest.mark.parametrize(("epsilon", "copy"), [(0.1, "bfloat16"), (1e-6, "float32")])
def test_bfloat16_is_chosen_only_where_its_rounding_is_small_beside_epsilon(
    epsilon, copy, monkeypatch
):
    monkeypatch.setattr("robaudit.diagnose.shortcuts.prefers_bfloat16", lambda *_: True)
    assert audit(digit_net(), *digits(12), epsilon=epsilon).plan.copy == copy


@pytest.mark.parametrize("attacks", ["standard", ["pgd"]])
def test_bfloat16_breaks_what_float32_does(attacks):
    def unbroken(precision):
        top = {"runtime": {"precision": precision}, "attacks": attacks}
        audited = audit(digit_net(), *digits(100), epsilon=0.15, top=top)
        assert audited.plan.copy == precision
        return audited.count("unbroken")

    assert 0 < unbroken("bfloat16") <= unbroken("float32") < 90


@pytest.mark.parametrize("layer", [nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.1)], ids=str)
def test_softening_keeps_the_forward_pass_and_narrows_to_the_true_slope(layer):
    x = (torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0)) * 4).requires_grad_()
    (true,) = torch.autograd.grad(layer(x).sum(), x)
    slopes = []
    for width in (1e-4, 2.0):
        with Softened([width]):
            outputs = layer(x)
        assert torch.equal(outputs, layer(x))
        slopes += torch.autograd.grad(outputs.sum(), x)
    assert torch.allclose(slopes[0], true, atol=1e-5)
    assert (slopes[1] > 0).all() and not torch.allclose(slopes[1], true, atol=0.1)


@pytest.mark.parametrize(
    "layer",
    [nn.Tanh(), nn.Hardsigmoid(), nn.GELU("tanh"), nn.SiLU(inplace=True), nn.PReLU(3), torch.abs],
    ids=lambda curve: getattr(curve, "__name__", str(curve)),
)
def test_a_softened_curve_keeps_its_values_and_has_the_slope_of_a_chord(layer):
    x = (torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0)) * 4).requires_grad_()
    (tangent,) = torch.autograd.grad(layer(x * 1).sum(), x)
    for width, expected in (1e-4, tangent), (1.5, (layer(x + 3) - layer(x - 3)) / 6):
        with Softened([width]):
            outputs = layer(x * 1)
        assert torch.equal(outputs, layer(x * 1))
        torch.testing.assert_close(torch.autograd.grad(outputs.sum(), x)[0], expected)


def test_a_last_softmax_keeps_its_true_slope():
    net = nn.Sequential(digit_net(), nn.Softmax(dim=1))
    plan = audit(
        net, *digits(8), output="probabilities", epsilon=0.1, top={"attacks": "quick"}
    ).plan
    assert [bool(width) for width in plan.widths[0][:4]] == [True, True, True, False]
    assert not plan.curved


def test_jobs_that_share_a_forward_pass_get_their_own_gradients():
    classifier, (images, y) = Classifier(digit_net(), [], [], "logits", (0, 1)), digits(5)
    domain = Domain(torch.zeros(()), torch.ones(()))
    space = Space((1, 28, 28), domain, Float(), torch.device("cpu"))
    oracle = Oracle(classifier, classifier.passes, space, Batches(2), widths=[1.0])
    points, labels = (v.repeat_interleave(3, 0) for v in (images.flatten(1) / 255, y))
    ways = (labels + torch.tensor([1, 2, 3]).repeat(5)) % 10
    goal = Goal(Misclassified(), Case(labels, None, [], "logits"), torch.ones(15).double(), ways)
    shared = oracle.read(points, goal, 0.1, 0.3, copies=3)
    assert (classifier.passes.forward, classifier.passes.backward) == (5, 15)
    apart = oracle.read(points, goal, 0.1, 0.3)
    assert torch.allclose(shared.drive, apart.drive, atol=1e-4)
    assert torch.allclose(shared.gradient, apart.gradient, atol=1e-3)


@pytest.mark.parametrize("quality", [30, 95])
@pytest.mark.parametrize("shape", [(300, 1, 28, 28), (4, 3, 32, 32), (3, 3, 13, 21)], ids=str)
def test_a_batch_through_jpeg_is_each_of_its_images_through_jpeg(quality, shape):
    codec, images = Jpeg(quality=quality), torch.rand(shape, generator=torch.manual_seed(0))
    each = [codec.decode(codec.encode(image, (0, 1)), (0, 1)) for image in images]
    assert torch.equal(codec.round_trip(images, (0, 1)), torch.stack(each))
