"""The specs in configs/, the README and the manual work as they are written."""

import re
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

import robaudit
from robaudit.cli import app
from robaudit.spec_file import read_spec
from robaudit.starter import write_example

ROOT = Path(__file__).parents[1]
FEW = 12
REQUIRED = {"model", "data", "preprocessing", "threat"}
CONFIGS = sorted(ROOT.glob("configs/*.yaml"))
NEEDS_A_DOWNLOAD = ROOT / "configs" / "imagenet.yaml"
DOCUMENTED = [
    pytest.param(block, id=f"{page.stem}-{place}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for place, block in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text("utf-8"), re.S))
    if set(yaml.safe_load(block) or ()) >= REQUIRED
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    monkeypatch.setattr("robaudit.runner.tuning.tune_process", lambda: None)


def assert_audits(spec):
    """So few samples may miss a gate that was set for all of them."""
    done = CliRunner().invoke(app, ["run", str(spec), "--out=out", f"--set=data.draw={FEW}"])
    assert done.exit_code in (0, 1), done.output
    audits = robaudit.read_run("out").summary.audits
    assert audits
    for audit in audits:
        assert (audit.clean.total, audit.outcomes["inconclusive"], audit.findings) == (FEW, 0, [])


@pytest.mark.parametrize("spec", sorted({*CONFIGS} - {NEEDS_A_DOWNLOAD}), ids=lambda p: p.stem)
def test_a_config_runs(spec):
    assert_audits(spec)


def test_the_imagenet_config_is_valid(tmp_path):
    assert read_spec(NEEDS_A_DOWNLOAD, [f"data.path={tmp_path}"]).preprocessing == "pretrained"


def test_the_readme_has_a_whole_spec():
    assert any(spec.id.startswith("README") for spec in DOCUMENTED)


@pytest.mark.parametrize("text", DOCUMENTED)
def test_a_documented_spec_runs_on_the_files_that_init_writes(tmp_path, text):
    spec = write_example(tmp_path)
    spec.write_text(text, "utf-8")
    assert_audits(spec)
