"""The Python API."""

import contextlib
import importlib
import random
import sys

import numpy as np
import pytest
import torch
from runner.harness import SAMPLES, labelled, weights
from torch import nn
from torch.jit._script import script
from torch.utils.data import TensorDataset

import robaudit

ASKED = {
    "preprocessing": [],
    "threat": {"norm": "linf", "epsilon": 0.05},
    "attacks": ["probe", {"pgd": {"steps": 3}}],
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head, self.drop = nn.Linear(8, 16), nn.Linear(16, 3), nn.Dropout()
        self.load_state_dict(weights())

    def forward(self, x):
        return self.head(self.drop(self.hidden(x).tanh()))


def outcomes(result):
    return [(record.id, record.outcome) for record in result.run.audits[0].records()]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    result = robaudit.audit_model(Net(), labelled(), out=tmp_path_factory.mktemp("run"), **ASKED)
    assert {outcome for _, outcome in outcomes(result)} == {"broken", "unbroken", "clean_failure"}
    return outcomes(result)


def test_a_spec_a_dataset_and_the_command_agree(project, expected, tmp_path):
    dataset = TensorDataset(*labelled())
    assert outcomes(robaudit.audit_model(Net(), dataset, out=tmp_path / "a", **ASKED)) == expected
    result = robaudit.run_spec(project.path / "spec.yaml", out=project.out)
    assert outcomes(result) == expected
    assert robaudit.read_run(project.out).summary == result.summary
    assert "(examined)" not in project.run().err


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_changes_nothing(mode, expected, tmp_path):
    with mode():
        net, before = Net(), (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"))
    data = labelled()
    with mode():
        result = robaudit.audit_model(net, (data[0].clone(), data[1]), out=tmp_path, **ASKED)
        assert (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == before
    assert outcomes(result) == expected and not result.summary.audits[0].findings


def test_the_callers_defaults_change_nothing(expected, tmp_path):
    net, data = Net(), labelled()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            assert outcomes(robaudit.audit_model(net, data, out=tmp_path, **ASKED)) == expected
            assert (torch.ones(1).dtype, torch.ones(1).device.type) == (torch.float64, "meta")
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_the_random_state_are_left_as_found(tmp_path, fails):
    net = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(36, 3))
    net = net.double().to(memory_format=torch.channels_last)
    net[3].eval().bias.requires_grad_(False)
    data = torch.rand(6, 3, 4, 4) + fails, torch.arange(6) % 3

    def state():
        tensors = net.state_dict(keep_vars=True).values()
        return (
            [(t.tolist(), t.dtype, t.stride(), t.requires_grad, t.grad) for t in tensors],
            [module.training for module in net.modules()],
            (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        )

    before = state()
    with pytest.raises(robaudit.InputError) if fails else contextlib.nullcontext():
        robaudit.audit_model(net, data, out=tmp_path, **ASKED)
    assert state() == before


def test_a_model_in_memory_is_audited_afresh_on_every_call(tmp_path):
    class Guarded(Net):
        def forward(self, x):
            return super().forward(self.defend(x))

    def broken():
        (audit,) = robaudit.audit_model(Guarded(), (x, y), out=tmp_path, **ASKED).summary.audits
        return audit.outcomes["broken"]

    x, y = (labelled()[0] * 4).round() / 4, labelled()[1]
    Guarded.defend = lambda self, x: (x * 4).round() / 4
    assert not broken()
    Guarded.defend = lambda self, x: x  # the same weights, and the same clean outputs
    assert broken()
    assert len(list(tmp_path.glob("earlier/Guarded-*"))) == 1


def test_a_tilde_that_names_no_home_is_part_of_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    robaudit.audit_model(Net(), labelled(), out="~draft-run", **ASKED)
    assert (tmp_path / "~draft-run" / "summary.json").exists()


def test_a_missed_gate_is_a_verdict_and_a_mistake_is_an_error(tmp_path):
    gate, options = {"min_robust_accuracy": 1}, {"draw": SAMPLES // 2}
    summary = robaudit.audit_model(
        Net(), labelled(), out=tmp_path, gate=gate, data_options=options, **ASKED
    ).summary
    assert (summary.verdict, summary.audits[0].samples) == ("fail", SAMPLES // 2)
    with pytest.raises(robaudit.InputError, match="drwa"):
        robaudit.audit_model(Net(), labelled(), out=tmp_path, data_options={"drwa": 1}, **ASKED)
    with pytest.raises(robaudit.InputError, match="running the model"):
        robaudit.audit_model(nn.Linear(2, 3), labelled(), out=tmp_path, **ASKED)
    with pytest.raises(robaudit.InputError, match="gaet"):
        robaudit.audit_model(Net(), labelled(), out=tmp_path, gaet=gate, **ASKED)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_is_audited_like_its_source(tmp_path, expected):
    result = robaudit.audit_model(script(Net()), labelled(), out=tmp_path, **ASKED)
    assert outcomes(result) == expected


def hooked(net):
    kept = net.kept = {}

    def keep(layer, given, made):
        kept["last"] = net.seen = made

    net.hidden.register_forward_hook(keep)
    net.head.register_forward_pre_hook(
        lambda *_: net.drop((net.kept["last"] / 2 + net.seen / 2).tanh())
    )


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: setattr(net, "forward", torch.enable_grad()(net.forward)),
        lambda net: setattr(net, "forward", torch.compile(net.forward)),
        lambda net: setattr(net, "forward", lambda x, inner=net.forward: inner(x)),
        hooked,
    ],
    ids=["decorated", "compiled", "default", "hooked"],
)
def test_a_function_that_encloses_the_model_runs_the_copy(wrap, expected, tmp_path):
    net = Net()  # in training mode, where its dropout would show
    net.history = [net.hidden(labelled()[0])]
    wrap(net)
    result = robaudit.audit_model(net, labelled(), out=tmp_path, **ASKED)
    assert outcomes(result) == expected and not result.summary.audits[0].findings
    assert net.training and net.drop.training and not hasattr(net, "seen")


def test_inputs_may_be_a_list(expected, tmp_path):
    x, y = labelled()
    assert outcomes(robaudit.audit_model(Net(), (list(x), y), out=tmp_path, **ASKED)) == expected


def test_a_result_keeps_its_records_when_its_folder_is_used_again(expected, tmp_path):
    first = robaudit.audit_model(Net(), labelled(), out=tmp_path, **ASKED)
    wider = ASKED | {"threat": {"norm": "linf", "epsilon": 0.5}}
    second = robaudit.audit_model(Net(), labelled(), out=tmp_path, **wider)
    assert outcomes(first) == expected != outcomes(second)


def test_a_verdict_outlasts_its_baseline(tmp_path):
    old, new, weaker = tmp_path / "old", tmp_path / "new", Net()
    weaker.head.bias.data[0] += 5
    robaudit.audit_model(Net(), labelled(), out=old, **ASKED)
    failed = robaudit.audit_model(weaker, labelled(), out=new, gate={"baseline": old}, **ASKED)
    robaudit.audit_model(weaker, labelled(), out=old, **ASKED)
    assert failed.summary.verdict == "fail" and robaudit.read_run(new).summary == failed.summary


def test_a_preset_and_its_stages_are_one_question(tmp_path):
    robaudit.audit_model(Net(), labelled(), out=tmp_path / "a", **ASKED | {"attacks": "standard"})
    listed = ASKED | {"attacks": ["probe", "cascade"], "gate": {"baseline": tmp_path / "a"}}
    result = robaudit.audit_model(Net(), labelled(), out=tmp_path / "b", **listed)
    assert result.summary.verdict == "pass"


def test_a_lazy_model_is_refused(tmp_path):
    with pytest.raises(robaudit.InputError, match="lazy layers"):
        robaudit.audit_model(nn.LazyLinear(3), labelled(), out=tmp_path, **ASKED)


def test_the_callers_module_is_audited_as_edited_and_then_put_back(project, expected, monkeypatch):
    monkeypatch.syspath_prepend(project.path)
    (project.path / "layers.py").write_text("from bends import activation")
    (project.path / "bends.py").write_text("from torch import relu as activation")
    imported = importlib.import_module("bends")
    (project.path / "bends.py").write_text("from torch import tanh as activation  # edited")
    for out in "first", "second":
        result = robaudit.run_spec(project.path / "spec.yaml", out=project.path / out)
        assert outcomes(result) == expected
        assert sys.modules["bends"] is imported
