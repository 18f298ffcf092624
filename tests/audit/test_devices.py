"""What changes with the device. Where there is a GPU, every other audit in the tests runs on it."""

import json
from io import BytesIO

import numpy as np
import pytest
import torch
from auditing import Wrapped, audit, digit_net, digits
from torch import nn

import robaudit

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
QUICK = {"attacks": "quick"}


@pytest.fixture
def loose_arithmetic():
    """As a training script leaves it."""
    torch.set_float32_matmul_precision("medium")
    torch.backends.cudnn.benchmark = True
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.benchmark = False


def test_the_judge_works_at_full_precision_and_the_callers_settings_stay(loose_arithmetic):
    seen = set()

    def noting(net, x):
        families = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
        seen.update(family.fp32_precision for family in families)
        return net(x)

    audited = audit(Wrapped(digit_net(), noting), *digits(64), epsilon=0.2, top=QUICK)
    assert seen == {"ieee"} and audited.files
    for row, content in audited.files.items():
        exact = digit_net().double()(torch.from_numpy(np.load(BytesIO(content)))[None].double())[0]
        assert audited.records[int(row)].final.outputs == pytest.approx(exact.tolist(), abs=2e-5)
    assert torch.get_float32_matmul_precision() == "medium" and torch.backends.cudnn.benchmark


def test_a_recurrent_model_has_a_gradient():
    torch.manual_seed(0)
    net = Wrapped(nn.LSTM(28, 10, batch_first=True), lambda net, x: net(x[:, 0])[0][:, -1])
    x = digits(8)[0] / 255
    audited = audit(net, x, net(x).argmax(dim=1), epsilon=0.1, top=QUICK)
    assert audited.plan.gradient == "native" and not audited.count("inconclusive")


@needs_gpu
def test_the_gpu_finds_what_the_cpu_does():
    on_cpu, on_gpu = (
        audit(digit_net(), *digits(200), epsilon=0.15, top={"runtime": {"device": device}})
        for device in ("cpu", "cuda")
    )
    assert on_gpu.outcomes() == on_cpu.outcomes()


@needs_gpu
@pytest.mark.parametrize(
    ("call", "device"),
    [
        (lambda net, x: net(x * torch.ones(28).cuda()), "cuda"),
        (lambda net, x: net(x * torch.ones(28)), "cpu"),
    ],
)
def test_a_model_that_is_tied_to_a_device_runs_there(call, device):
    audited = audit(Wrapped(digit_net(), call), *digits(16), epsilon=0.2, top=QUICK)
    assert audited.subject.auditor.device.type == device and audited.count("broken")


@needs_gpu
def test_a_model_and_data_on_the_gpu_stay_as_they_were(tmp_path):
    net, data = digit_net().cuda(), tuple(part.cuda() for part in digits(16))
    state = torch.cuda.get_rng_state()
    threat = {"norm": "linf", "epsilon": 0.2}
    result = robaudit.audit_model(net, data, preprocessing=[], threat=threat, out=tmp_path, **QUICK)
    assert "cuda" in result.summary.audits[0].device
    assert all(weight.is_cuda for weight in net.parameters())
    assert torch.equal(torch.cuda.get_rng_state(), state)


class Positioned(nn.Module):
    """Makes a tensor as it runs, so an export of it names a device."""

    def __init__(self):
        super().__init__()
        self.net = digit_net()

    def forward(self, x):
        return self.net(x + torch.arange(28, device=x.device) / 1000)


@needs_gpu
@pytest.mark.parametrize("made_on", ["cpu", "cuda"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_exported_model_runs_on_any_device(tmp_path, made_on, device):
    x, y = digits(8)
    program = torch.export.export(Positioned().to(made_on).eval(), (x.to(made_on) / 255,))
    torch.export.save(program, tmp_path / "net.pt2")
    np.savez(tmp_path / "data.npz", x=x[:, 0].numpy(), y=y.numpy())
    spec = QUICK | {
        "model": {"exported": str(tmp_path / "net.pt2")},
        "data": {"path": str(tmp_path / "data.npz")},
        "preprocessing": [],
        "threat": {"norm": "linf", "epsilon": 0.3},
        "runtime": {"device": device},
    }
    robaudit.run_spec(spec, out=tmp_path / "run")
    (found,) = json.loads((tmp_path / "run" / "summary.json").read_text())["audits"]
    assert found["device"].startswith(device) and found["outcomes"]["broken"]


@needs_gpu
def test_a_batch_too_large_for_the_gpu_is_halved():
    def hungry(net, x):
        if len(x) > 20:
            torch.empty(2**40, device=x.device)
        return net(x)

    whole, halved = (
        audit(net, *digits(100), epsilon=0.15, top=QUICK)
        for net in (digit_net(), Wrapped(digit_net(), hungry))
    )
    assert halved.outcomes() == whole.outcomes()
