import importlib
import pickle
import sys

import pytest
from pydantic import TypeAdapter, ValidationError

from robaudit.errors import InputError
from robaudit.reference import Reference

ADAPTER = TypeAdapter(Reference)


@pytest.fixture(autouse=True)
def _restore_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def refer(folder, text="nets.py:build", files=None):
    for name, source in (files or {}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source)
    return ADAPTER.validate_python(text, context={"folder": folder})


def project(value):
    return {"nets.py": "from layers import WIDTH as build", "layers.py": f"WIDTH = {value}"}


def test_same_named_files_and_neighbours_stay_apart(tmp_path):
    values = [refer(tmp_path / str(n), files=project(n)).load() for n in (1, 2, 1)]
    assert values == [1, 2, 1]
    assert not list(tmp_path.rglob("__pycache__"))


def test_an_edit_counts_for_the_next_spec_and_not_for_a_running_one(tmp_path):
    old = refer(tmp_path, files=project(1))
    digest = old.code_digest()
    new = refer(tmp_path, files=project(2))
    assert (old.load(), old.code_digest()) == (1, digest)
    assert new.load() == 2
    assert new.code_digest() != digest


def test_an_edit_counts_even_if_the_caller_imported_the_module_before_it(tmp_path):
    (tmp_path / "widths.py").write_text("WIDTH = 1")
    sys.path.insert(0, str(tmp_path))
    assert importlib.import_module("widths").WIDTH == 1
    files = {"nets.py": "from widths import WIDTH as build", "widths.py": "WIDTH = 22"}
    assert refer(tmp_path, files=files).load() == 22


def test_the_digest_ignores_the_place_and_unrelated_files(tmp_path):
    one = refer(tmp_path / "a", files=project(1)).code_digest()
    assert refer(tmp_path / "b", files={**project(1), "train.py": "x = 1"}).code_digest() == one


def test_the_digest_covers_an_import_inside_a_function(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    nets = "def build():\n    from parts.deep import WIDTH\n    return WIDTH"
    first = refer(tmp_path, files={"nets.py": nets, "parts/deep.py": "WIDTH = 1"})
    digest = first.code_digest()
    assert first.call({}) == 1
    second = refer(tmp_path, files={"parts/deep.py": "WIDTH = 2"})
    assert second.code_digest() != digest
    assert second.call({}) == 2


@pytest.mark.parametrize("text", ["zoo/nets.py:build", "zoo.nets:build"])
def test_a_package_with_relative_imports(tmp_path, text):
    files = {"zoo/__init__.py": "", "zoo/nets.py": "from .sizes import WIDTH as build"}
    first = refer(tmp_path, text, {**files, "zoo/sizes.py": "WIDTH = 3"})
    assert first.load() == 3
    second = refer(tmp_path, text, {"zoo/sizes.py": "WIDTH = 4"})
    assert second.load() == 4
    assert second.code_digest() != first.code_digest()


def test_a_file_named_like_a_standard_module(tmp_path):
    assert refer(tmp_path, "json.py:build", {"json.py": "build = 5"}).load() == 5
    assert hasattr(sys.modules["json"], "dumps")


def test_dumps_and_pickles_after_loading(tmp_path):
    reference = refer(tmp_path, files=project(7))
    reference.load()
    assert ADAPTER.dump_python(reference) == f"{tmp_path / 'nets.py'}:build"
    assert pickle.loads(pickle.dumps(reference)).load() == 7


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "does not exist"),
        ("def built(): ...", "did you mean built"),
        ("\n1 / 0", r"nets.py, line 2 \(ZeroDivisionError"),
        ("def (", "SyntaxError"),
        ("import not_installed_anywhere", "not_installed_anywhere"),
        ("raise SystemExit(2)", "SystemExit"),
    ],
)
def test_failures_are_the_users_to_fix(tmp_path, source, message):
    with pytest.raises(InputError, match=message):
        refer(tmp_path, files={"nets.py": source} if source else {}).load()


@pytest.mark.parametrize("text", ["nets.py", "nets.py:", "a/b:c", "nets.py:build()", 3])
def test_malformed(tmp_path, text):
    with pytest.raises(ValidationError, match=r"file\.py:name"):
        refer(tmp_path, text)
