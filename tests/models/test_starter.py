import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from robaudit.errors import InputError
from robaudit.spec_file import json_schema, read_spec
from robaudit.starter import write_draft, write_example

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "sample_models"
DIGITS, ROBUST = SAMPLES / "digits.npz", SAMPLES / "robust.safetensors"


def settled(path, *overrides):
    return read_spec(path, ["preprocessing=[]", *overrides])


def test_the_example_stands_alone_and_points_to_its_schema(tmp_path):
    path = write_example(tmp_path / "new" / "folder")
    spec = read_spec(path)
    assert {spec.model.weights.parent, spec.model.factory.source.parent, spec.data.path.parent} == {
        path.parent
    }
    assert spec.model.load(*spec.model.checkpoints()).channels == 1
    assert spec.data.path.read_bytes() == DIGITS.read_bytes()
    schema = path.read_text().splitlines()[0].removeprefix("# yaml-language-server: $schema=")
    assert json.loads((path.parent / schema).read_text()) == json_schema()
    assert write_example(path.parent) == path


@pytest.mark.parametrize("name", ["nets.py", "audit.yaml"])
def test_a_users_file_stops_everything(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=name):
        write_example(tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_a_draft_lacks_only_the_preprocessing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = Path(shutil.copy(ROBUST, "é: #1.safetensors"))
    shutil.copy(SAMPLES / "nets.py", ".")
    path = write_draft(Path("audits"), weights, DIGITS, "nets.py:small_cnn")
    with pytest.raises(InputError, match=r"^[^\n]*preprocessing: is required[^\n]*$"):
        read_spec(path)
    spec = settled(path)
    assert spec.model.load(*spec.model.checkpoints()).channels == 1
    assert spec.data.path.samefile(DIGITS)


def test_a_draft_marks_what_it_cannot_know(tmp_path):
    weights, table = SAMPLES / "wine.safetensors", SAMPLES / "wine.csv"
    text = write_draft(tmp_path / "a", weights, table).read_text()
    assert all(f"# {key}: " in text for key in ("factory", "range", "epsilon"))
    text = write_draft(tmp_path / "b", weights, table, f"{SAMPLES}/nets.py:small_mlp").read_text()
    assert "TODO: model.factory" in text and "'features'" in text


def test_a_draft_recognizes_a_torchvision_checkpoint(tmp_path):
    state = torchvision.models.shufflenet_v2_x0_5(num_classes=2).state_dict()
    torch.save({"model": state, "model_ema": dict(state)}, tmp_path / "last.pth")
    for name in ("cat", "dog\nseed: 1"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(tmp_path / "photos" / name / "a.png")
    path = write_draft(tmp_path, tmp_path / "last.pth", tmp_path / "photos")
    spec = settled(path)
    assert (spec.model.torchvision, spec.model.args) == ("shufflenet_v2_x0_5", {"num_classes": 2})
    assert "choose from model, model_ema" in path.read_text()
    assert spec.seed == 0


def test_a_draft_never_guesses_a_normalization(tmp_path):
    np.savez(tmp_path / "d.npz", x=np.float32([[[[-2, 2.5]]]] * 2), y=[0, 1])
    path = write_draft(tmp_path, ROBUST, tmp_path / "d.npz", f"{SAMPLES}/nets.py:small_cnn")
    assert "from -2 to 2.5" in path.read_text()
    assert settled(path, "threat.epsilon=0.1").data.normalized is None


@pytest.mark.parametrize(
    "files",
    [
        ("absent.pt", DIGITS),
        (ROBUST, "absent.npz"),
        (ROBUST, DIGITS, "absent.py:a"),
        (ROBUST, DIGITS, "absent"),
    ],
)
def test_a_draft_of_missing_files_writes_nothing(tmp_path, files):
    with pytest.raises(InputError, match="absent"):
        write_draft(tmp_path / "new", *map(Path, files[:2]), *files[2:])
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_every_config_is_valid(path):
    assert all(file is None or file.is_file() for file in read_spec(path).model.checkpoints())
