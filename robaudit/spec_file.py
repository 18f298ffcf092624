"""From a spec file and its `--set` overrides, or from a mapping, to a Spec."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from robaudit.document import Document, Keys
from robaudit.errors import InputError
from robaudit.paths import typed_path
from robaudit.spec import Spec
from robaudit.yaml_file import read_document, read_value

_PATHS = {("model", "weights"), ("model", "exported"), ("data", "path"), ("gate", "baseline")}
_REPLACES: dict[Keys, str] = {("data", "first"): "draw", ("data", "draw"): "first"}


def read_spec(path: Path, overrides: Sequence[str] = ()) -> Spec:
    """Each override is `key=value`. Its paths are relative to the current folder."""
    document = read_document(Path(path))
    for override in overrides:
        _set(document, override)
    if document.mapping.get("gate", True) is None:
        raise InputError(document.describe(("gate",), "is empty; add a rule, or remove the line"))
    return document.validate(Spec)


def spec_from_mapping(mapping: Mapping[str, Any], folder: Path) -> Spec:
    return Document(_copy(mapping), Path(folder).absolute(), "spec").validate(Spec)


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | Spec.model_json_schema()


def _copy(value: Any) -> Any:
    """Containers only: a caller's model and tensors may be among the values."""
    if isinstance(value, Mapping):
        return {key: _copy(item) for key, item in value.items()}
    return [_copy(item) for item in value] if isinstance(value, list) else value


def _set(document: Document, override: str) -> None:
    dotted, _, text = (part.strip() for part in override.partition("="))
    words = dotted.replace("[", ".").replace("]", "").split(".")
    if not text or not all(words):
        raise InputError(f"--set {override}: write key=value, such as threat.epsilon=4/255")
    keys: Keys = ()
    parent: Any = document.mapping
    for word in words:
        if keys:
            inner = parent.get(keys[-1]) if isinstance(parent, dict) else parent[keys[-1]]
            parent[keys[-1]] = inner if isinstance(inner, dict | list) else {}
            parent = parent[keys[-1]]
        if isinstance(parent, list) and word not in map(str, range(len(parent))):
            message = f"{keys[-1]} is a list of {len(parent)}; name an item by its index, from 0"
            raise InputError(f"--set {dotted}: {message}")
        keys += (int(word) if isinstance(parent, list) else word,)

    value = _from_here(read_value(text, keys, f"--set {dotted}"), keys)
    parent[keys[-1]] = value
    if value is None and "args" not in keys[:-1]:
        del parent[keys[-1]]
    elif keys in _REPLACES:
        parent.pop(_REPLACES[keys], None)
    origins = {at: origin for at, origin in document.origins.items() if at[: len(keys)] != keys}
    made = {keys[:depth]: "--set" for depth in range(1, len(keys) + 1)}
    document.origins = made | origins


def _from_here(value: Any, keys: Keys) -> Any:
    """Makes paths absolute, so that they are not taken to lie beside the spec."""
    if isinstance(value, dict):
        return {key: _from_here(item, (*keys, key)) for key, item in value.items()}
    if not isinstance(value, str | int) or "args" in keys or not str(value).strip():
        return value
    path = typed_path(str(value))
    is_code = keys[-1] in ("factory", "python") and ".py:" in str(value)
    is_folder = keys in (("model", "timm"), ("model", "transformers")) and path.is_dir()
    return str(path.absolute()) if keys in _PATHS or is_code or is_folder else value
