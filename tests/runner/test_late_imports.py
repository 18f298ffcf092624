"""The model's folder and the data's each hold a `utils.py`."""

import sys

import pytest

import robaudit
from robaudit.errors import InputError

NET = """
import torch
{top}
class Net(torch.nn.Module):
    def forward(self, x):
        {inside}
        return x * utils.SCALE
"""
DATA = """
import torch, utils
def make():
    return torch.utils.data.TensorDataset(torch.eye(3), torch.arange(3))
"""


@pytest.fixture
def audited(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(top="", inside="", data="data"):
        files = {
            f"{data}/utils.py": "SCALE = -2",
            f"{data}/sets.py": DATA,
            "model/utils.py": "SCALE = 2",
            "model/net.py": NET.format(top=top, inside=inside),
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        spec = {
            "model": {"factory": f"{tmp_path}/model/net.py:Net"},
            "data": {"factory": f"{tmp_path}/{data}/sets.py:make"},
            "preprocessing": [],
            "threat": {"norm": "linf", "epsilon": 0.1},
        }
        return robaudit.run_spec(spec, out=tmp_path / "run").summary.audits[0]

    return run


def test_imports_at_the_top_stay_apart(audited):
    assert audited(top="import utils").robust_accuracy == 1


def test_an_import_inside_a_function_is_refused(audited):
    with pytest.raises(InputError, match=r"net\.py imports utils .*utils\.py or .*utils\.py"):
        audited(inside="import utils")


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_a_lazy_import_is_refused(audited):
    with pytest.raises(InputError, match="imports utils lazily"):
        audited(top="lazy import utils")


def test_a_late_import_with_one_meaning_runs(audited):
    assert audited(inside="import utils", data="model").robust_accuracy == 1
