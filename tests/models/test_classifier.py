import copy
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from pydantic import TypeAdapter, ValidationError
from torch import nn

from robaudit import audit_model
from robaudit.classifier import Classifier
from robaudit.errors import InputError
from robaudit.steps import Postprocessing, Preprocessing

X = torch.tensor([[0.1, 0.7, 0.2, 0.4], [0.9, 0.3, 0.5, 0.0]])
Pair = namedtuple("Pair", "logits aux_logits")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def classify(net, before=(), after=(), output="logits"):
    net = net if isinstance(net, nn.Module) else Function(net)
    before = TypeAdapter(Preprocessing).validate_python(before)
    return Classifier(
        net, before, TypeAdapter(Postprocessing).validate_python(after), output, (0, 1)
    )


def test_a_net_in_train_mode_is_frozen_in_eval_mode():
    net = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout())
    before = copy.deepcopy(net.state_dict())
    classifier = classify(net).train()
    assert torch.equal(classifier(X), classifier(X))
    assert all(torch.equal(before[name], value) for name, value in net.state_dict().items())
    assert not classifier(X[:1]).requires_grad
    assert classifier.passes.forward == 5


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("shape", [lambda z: z, torch.squeeze, lambda z: z[:, 0]])
@pytest.mark.parametrize(
    ("output", "head", "probability"),
    [
        ("logits", lambda z: z, lambda y: y.softmax(1)),
        ("probabilities", torch.sigmoid, lambda y: y),
        ("log_probabilities", nn.functional.logsigmoid, torch.exp),
    ],
)
def test_one_output_becomes_two_classes(rows, shape, output, head, probability):
    y = classify(lambda x: shape(head(x[:, :1])), output=output)(X[:rows])
    p = X[:rows, :1].sigmoid()
    assert torch.allclose(probability(y), torch.cat([1 - p, p], 1))


def test_a_certain_log_probability_stays_finite():
    assert classify(lambda x: 0 * x[:, 0], output="log_probabilities")(X).isfinite().all()


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: (x,),
        lambda x: (x.sum(), x, None),
        lambda x: [x, x.argmax(1), x.view(-1, 1, 2, 2)],
        lambda x: {"out": x},
        lambda x: {"features": -x, "logits": x},
        lambda x: SimpleNamespace(logits=x, hidden=-x),
        lambda x: Pair(x, -x),
        lambda x: x[:, :, None, None],
        lambda x: x.squeeze(),
        lambda x: x.numpy(),
    ],
)
def test_the_plain_choice_is_taken(wrap, rows):
    assert torch.equal(classify(wrap)(X[:rows]), X[:rows])


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda x: (x, x[:, :3]), r"0: \[2, 4\], 1: \[2, 3\].*select"),
        (lambda x: {"a": x, "b": x}, r"a: \[2, 4\], b: \[2, 4\]"),
        (lambda x: x.view(2, 2, 2), r"\[2, 2, 2\].*mean"),
        (lambda x: x.argmax(1), "int64"),
        (lambda x: x[:1], r"batch of 2.*\[1, 4\]"),
        (lambda x: None, "NoneType"),
    ],
)
def test_otherwise_the_choices_are_listed(wrap, message):
    with pytest.raises(InputError, match=message):
        classify(wrap)(X)


@pytest.mark.parametrize(
    ("wrap", "step"),
    [
        (lambda x: (-x, x), {"select": "1"}),
        (lambda x: (-x, x), {"select": -1}),
        (lambda x: {"logits": -x, "b": x}, {"select": "b"}),
        (lambda x: Pair(-x, x), {"select": "aux_logits"}),
        (lambda x: torch.stack([-x, x], 1), {"select": 1}),
        (lambda x: (0 * x, 2 * x), "mean"),
        (lambda x: torch.stack([0 * x, 2 * x], 1), "mean"),
        (lambda x: torch.stack([0 * x, 2 * x]), {"mean": {"dim": 0}}),
    ],
)
def test_select_and_mean(wrap, step):
    assert torch.equal(classify(wrap, after=[step])(X), X)


@pytest.mark.parametrize(
    ("output", "head", "probability"),
    [
        ("logits", lambda z: z, lambda y: y.softmax(1)),
        ("probabilities", lambda z: z.softmax(1), lambda y: y),
        ("log_probabilities", lambda z: z.log_softmax(1), torch.exp),
    ],
)
def test_keeping_and_merging_mean_the_same_for_every_kind(output, head, probability):
    kept = classify(head, after=[{"keep_classes": [3, 0]}], output=output)
    merged = classify(head, after=[{"merge_classes": [[0, 2], [1]]}], output=output)
    p = X[:, :3].softmax(1)
    assert torch.allclose(probability(kept(X)), X[:, [3, 0]].softmax(1))
    assert torch.allclose(probability(merged(X)), torch.stack([1 - p[:, 1], p[:, 1]], 1))
    assert kept.name_classes(list("abcd")) == ["d", "a"]
    assert merged.name_classes(list("abcd")) == ["a / c", "b"]


@pytest.mark.parametrize("step", [{"keep_classes": [0, 4]}, {"select": 0}, "mean"])
def test_postprocessing_that_does_not_fit(step):
    with pytest.raises(InputError, match="postprocessing"):
        classify(nn.Identity(), after=[step])(X)


@pytest.mark.parametrize("step", [{"keep_classes": [1]}, {"merge_classes": [[0, 1], [1]]}])
def test_classes_must_stay_apart(step):
    with pytest.raises(ValidationError, match="at most once"):
        classify(nn.Identity(), after=[step])


@pytest.mark.parametrize(
    "steps", [[], [{"center_crop": 2}], [{"scale": 1}], [{"scale": 2}], ["jpeg"]]
)
def test_a_net_that_edits_its_input_leaves_the_callers_alone(steps):
    x = torch.ones(2, 1, 4, 4, requires_grad=True)
    classifier = classify(lambda x: x.mul_(3).flatten(1), steps)
    classifier(x).sum().backward()
    classifier(x.detach())
    assert x.eq(1).all() and x.grad.any()


def test_a_shape_mismatch_is_explained():
    with pytest.raises(InputError, match=r"shape \[2, 4\].*data\.prepare"):
        classify(nn.Linear(5, 2))(X)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        MemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    ],
)
def test_running_out_of_memory_passes_through(error):
    def net(x):
        raise error

    with pytest.raises(type(error)) as caught:
        classify(net)(X)
    assert caught.value is error


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_a_net_of_another_precision_takes_float32(dtype):
    classifier = classify(nn.Linear(4, 2, dtype=dtype))
    assert torch.allclose(classifier(X).double(), classifier.double()(X.double()), atol=1e-2)


def test_copies_casts_and_layouts_agree():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 3))
    steps = ["jpeg", {"resize": 8}, {"normalize": {"mean": [0.4, 0.5, 0.6], "std": 0.3}}]
    classifier, x = classify(net, steps), torch.rand(2, 3, 12, 12).mul(255).round() / 255
    y = classifier(x)
    assert torch.allclose(copy.deepcopy(classifier).double()(x.double()).float(), y, atol=1e-5)
    assert torch.allclose(classifier(x.to(memory_format=torch.channels_last)), y, atol=1e-5)
    with torch.autocast("cpu", torch.bfloat16):
        rough = classifier(x.requires_grad_())
    rough.sum().backward()
    assert rough.dtype == torch.float32 and torch.allclose(rough, y, atol=0.05)
    assert x.grad.isfinite().all() and classifier.passes.forward == 6


@pytest.mark.parametrize(
    ("last", "kind"), [(nn.Sigmoid(), "probabilities"), (nn.LogSigmoid(), "log_probabilities")]
)
def test_a_single_probability_is_not_audited_as_a_logit(last, kind):
    net = nn.Sequential(nn.Linear(1, 1), last, nn.Flatten(0))
    x = torch.linspace(0, 1, 20)[:, None]
    data = x, torch.ones(20, dtype=torch.int64)
    with pytest.raises(InputError, match=f"set model.output: {kind}"):
        audit_model(net, data, preprocessing=[], threat={"norm": "linf", "epsilon": 0.1})
    assert Classifier(net, [], [], kind, (0, 1))(x.requires_grad_()).shape == (20, 2)
