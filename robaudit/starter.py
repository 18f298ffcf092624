"""Writes a spec to start from: a working example, or a draft for the user's own files."""

import json
import os
from pathlib import Path

from robaudit.errors import InputError
from robaudit.spec_file import json_schema

SPEC = "audit.yaml"
SCHEMA = "robaudit.schema.json"
_EXAMPLE_FILES = ("nets.py", "robust.safetensors", "plain.safetensors", "digits.npz")


def write_example(folder: Path) -> Path:
    """Copies the quick start into `folder`, and returns its spec."""
    spec = (_shipped("configs") / "quickstart.yaml").read_text(encoding="utf-8")
    files = {name: (_shipped("sample_models") / name).read_bytes() for name in _EXAMPLE_FILES}
    return _write(folder, spec.replace("../sample_models/", ""), files)


def write_draft(folder: Path, weights: Path, data: Path, factory: str | None = None) -> Path:
    """Writes a spec with what the files tell, and a TODO for what they do not. Returns it."""
    from robaudit.draft import draft

    return _write(folder, draft(folder, weights, data, factory), {})


def _shipped(name: str) -> Path:
    """A wheel has these folders inside the package, and a checkout has them beside it."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def _write(folder: Path, spec: str, files: dict[str, bytes]) -> Path:
    files = {**files, SPEC: f"# yaml-language-server: $schema={SCHEMA}\n{spec}".encode()}
    try:
        for name, content in files.items():
            file = folder / name
            if os.path.lexists(file) and not (file.is_file() and file.read_bytes() == content):
                raise InputError(f"{file} is in the way; move it, or name another folder")
        folder.mkdir(parents=True, exist_ok=True)
        files[SCHEMA] = json.dumps(json_schema(), indent=1).encode()
        for name, content in files.items():
            if not os.path.lexists(folder / name):
                (folder / name).write_bytes(content)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}; name a writable folder") from None
    return folder / SPEC
