import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import TypeAdapter, ValidationError
from torch import nn
from torchvision import transforms

from robaudit.classifier import Classifier
from robaudit.errors import InputError
from robaudit.steps import Prepare, Preprocessing, prepare

STEPS = TypeAdapter(Preprocessing)


def noise(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def chain(*steps, value_range=(0, 1)):
    return Classifier(nn.Flatten(), STEPS.validate_python(steps), (), "logits", value_range)


@pytest.mark.parametrize("size", [(41, 64), (67, 40), (45, 45)])
@pytest.mark.parametrize("kernel", ["bilinear", "bicubic", "nearest", "lanczos"])
def test_prepare_matches_torchvision_on_images(size, kernel):
    image = Image.fromarray((noise(*size, 3) * 255).byte().numpy())
    steps = [{"resize": {"size": 30, "interpolation": kernel}}, {"center_crop": [23, 24]}]
    resized = transforms.Resize(30, transforms.InterpolationMode(kernel))(image)
    ours = prepare(TypeAdapter(Prepare).validate_python(steps), image)
    assert np.array_equal(ours, transforms.CenterCrop((23, 24))(resized))


def test_resize_and_crop_match_torchvision_on_tensors():
    x = noise(2, 3, 41, 64)
    theirs = transforms.CenterCrop(23)(transforms.Resize(30)(x))
    assert torch.equal(chain({"resize": 30}, {"center_crop": 23})(x), theirs.flatten(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_prepare_keeps_a_tensor_in_its_domain(dtype):
    steps = TypeAdapter(Prepare).validate_python(
        [{"resize": {"size": 20, "interpolation": "bicubic"}}]
    )
    item = prepare(steps, noise(1, 8, 8).round().to(dtype))
    assert (item.shape, item.dtype, item.min(), item.max()) == ((1, 20, 20), dtype, 0, 1)


@pytest.mark.parametrize(
    ("shape", "view"),
    [((4, 2), (2,)), ((4, 2, 5), (2, 1)), ((4, 5, 2), (2,)), ((1, 2, 3, 2), (2, 1, 1))],
)
def test_normalize_vectors_sequences_and_images(shape, view):
    x, mean, std = noise(*shape), torch.tensor([0.1, 0.5]), torch.tensor([2.0, 4.0])
    ours = chain({"normalize": {"mean": [0.1, 0.5], "std": [2, 4]}})(x)
    assert torch.equal(ours, ((x - mean.view(view)) / std.view(view)).flatten(1))


def test_constants_first_made_in_inference_mode_serve_a_gradient():
    classifier, x = chain({"normalize": {"mean": [0, 0], "std": [0.125, 0.0625]}}), noise(1, 2)
    with torch.inference_mode():
        classifier(x)
    classifier(x.requires_grad_()).sum().backward()
    assert x.grad.tolist() == [[8, 16]]


def test_scale_and_channels():
    x = torch.tensor([[0.0, 51, 255]])
    assert chain({"scale": {"factor": 2, "offset": 1}})(x).tolist() == [[1, 103, 511]]
    assert chain({"channels": "BGR"})(x).tolist() == [[255, 51, 0]]
    mapped = chain({"scale": {"to": [-1, 1]}}, value_range=(0, 255))(x)
    assert mapped[0].tolist() == pytest.approx([-1, -0.6, 1])


@pytest.mark.parametrize("setting", [2, {"levels": 4}])
def test_quantize_rounds_over_the_current_range_and_passes_the_gradient(setting):
    classifier = chain({"scale": 30}, {"quantize": setting})
    x = torch.tensor([[0.1, 0.2, 0.6, 0.9]], requires_grad=True)
    y = classifier(x)
    y.sum().backward()
    assert y[0].tolist() == pytest.approx([0, 10, 20, 30])
    assert x.grad.tolist() == [[30] * 4]
    assert classifier.rounds and not chain({"scale": 30}).rounds


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("top", [1, 255])
def test_jpeg_is_pillows_codec(channels, top):
    levels = (noise(2, channels, 19, 30) * 255).byte()
    x = (levels / 255 * top).requires_grad_()
    ours = chain({"jpeg": 60}, value_range=(0, top))(x).detach().view(levels.shape)
    for row, pixels in zip(ours, levels, strict=True):
        file = io.BytesIO()
        transforms.ToPILImage()(pixels).save(file, "JPEG", quality=60)
        assert torch.allclose(row / top, transforms.ToTensor()(Image.open(file)), atol=1e-6)


@pytest.mark.parametrize("step", ["quantize", {"jpeg": 40}])
@pytest.mark.parametrize("channels", [1, 3])
def test_the_gradient_is_that_of_the_smooth_forward(step, channels):
    classifier, x = chain(step), noise(1, channels, 19, 12).double().requires_grad_()
    weights, move = noise(x.numel()).double() - 0.5, 1e-7 * x.detach().flip(3)
    (gradient,) = torch.autograd.grad(classifier(x) @ weights, x)
    classifier.smooth = True
    change = (classifier(x + move) - classifier(x - move)).detach() @ weights / 2
    assert float(change) == pytest.approx(float((gradient * move).sum()), rel=1e-5)


def test_the_jpeg_surrogate_climbs_higher_than_straight_through():
    (step,) = STEPS.validate_python([{"jpeg": 50}])
    clean = F.interpolate(noise(8, 3, 4, 4), 16, mode="bilinear")
    weights = noise(3, 16, 16) - 0.5

    def climb(forward):
        x, best = clean, torch.full((8,), -torch.inf)
        for _ in range(20):
            score = (forward(x.requires_grad_()) * weights).sum((1, 2, 3))
            best = best.maximum(score.detach())
            x = x.detach() + torch.autograd.grad(score.sum(), x)[0].sign() / 255
            x = x.clamp(clean - 4 / 255, clean + 4 / 255).clamp(0, 1)
        return best.mean()

    straight = climb(lambda x: step.exact(x.detach(), (0, 1)) + x - x.detach())
    assert climb(lambda x: step.apply(x, (0, 1))) > straight


@pytest.mark.parametrize(
    ("step", "shape", "message"),
    [
        ({"resize": 8}, (2, 5), "not images"),
        ({"center_crop": 9}, (2, 1, 8, 8), "put a resize"),
        ({"normalize": {"mean": [0, 0, 0], "std": 1}}, (2, 1, 8, 8), "grey channel"),
        ({"channels": "bgr"}, (2, 1, 8, 8), "no channel 2"),
        ("jpeg", (2, 4, 8, 8), "not grey or RGB"),
    ],
)
def test_a_step_that_does_not_fit_the_data(step, shape, message):
    with pytest.raises(InputError, match=message):
        chain(step)(noise(*shape))


def test_rounding_needs_a_bounded_range():
    with pytest.raises(InputError, match=r"data\.range"):
        chain("quantize", value_range=(0, float("inf")))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([{"normalize": {"mean": 0, "std": 0}}], "above 0"),
        ([{"normalize": {"mean": [0, 0], "std": [1, 1, 1]}}], "as many"),
        ([{"normalize": {"mean": 0, "std": 1}}, "jpeg"], "before normalize"),
        ([{"quantize": 256}], "levels"),
        ([{"resize": [3, 8, 8]}], "height, width"),
        (["scale"], "factor"),
        ([{"scale": 0}], "every input the same"),
        ([{"channels": "xyz"}], "bgr"),
        (None, "for none"),
    ],
)
def test_bad_settings(steps, message):
    with pytest.raises(ValidationError, match=message):
        STEPS.validate_python(steps)


def test_steps_read_back_what_they_dump():
    written = [{"resize": [4, 5]}, {"center_crop": 3}, {"scale": {"to": [0, 2]}}, "quantize"]
    written += ["jpeg", {"channels": "bgr"}, {"normalize": {"mean": "1/2", "std": 1}}]
    steps = STEPS.validate_python(written)
    assert STEPS.validate_python(STEPS.dump_python(steps, mode="json")) == steps
