"""Validates a spec's values, and says where each mistake was written."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from robaudit.errors import InputError
from robaudit.fields import suggest

Keys = tuple[str | int, ...]

SECTIONS = "model data preprocessing postprocessing threat attacks seed runtime gate".split()  # noqa: SIM905
MISPLACED = "belongs at the top level; remove its indent"
MAX_MISTAKES = 8
_NO_PREPROCESSING = (
    "is required: list the steps between a raw input and the model, such as "
    "`preprocessing: [{normalize: {mean: [0.5], std: [0.5]}}]`. Write `preprocessing: []` if the "
    "model takes raw inputs, or `preprocessing: pretrained` for what a named model publishes"
)
_EXPECTED = {
    "model_type": "`key: value` lines indented under it",
    "dict_type": "`key: value` lines indented under it",
    "tuple_type": "a list, such as [a, b]",
    "list_type": "a list, such as [a, b]",
    "int_parsing": "a whole number",
    "float_parsing": "a number, such as 0.03 or 8/255",
}


@dataclass
class Document:
    mapping: dict[str, Any]
    folder: Path  # that its paths are relative to
    name: str
    origins: dict[Keys, str] = field(default_factory=dict)  # "spec.yaml, line 3", or "--set"

    def describe(self, keys: Keys, message: str) -> str:
        known = (keys[:n] for n in range(len(keys), 0, -1) if keys[:n] in self.origins)
        origin = self.origins[found] if (found := next(known, None)) else self.name
        dotted = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
        return ": ".join(filter(None, [origin, dotted.removeprefix("."), message]))

    def validate[T](self, kind: type[T], *keys: str) -> T:
        """What stands at `keys`, as a `kind`."""
        adapter = TypeAdapter(kind)
        while True:
            try:
                return adapter.validate_python(self._at(keys), context={"folder": self.folder})
            except ValidationError as error:
                mistakes = [(self._locate(keys, found), found) for found in error.errors()]
            # Where a whole number is refused, it may be a name: a class 10, or a folder 2024.
            numbers = {at for at, found in mistakes if type(self._at(at)) is int}
            if not numbers:
                raise InputError(self._report(mistakes, adapter, len(keys)))
            for at in numbers:
                self._at(at[:-1])[at[-1]] = str(self._at(at))

    def _at(self, keys: Keys) -> Any:
        value: Any = self.mapping
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else value[key]
        return value

    def _locate(self, keys: Keys, mistake: ErrorDetails) -> Keys:
        """Pydantic's location also names union members and short forms' fields; this is real."""
        for key in mistake["loc"]:
            value = self._at(keys)
            places = range(len(value)) if isinstance(value, list) else ()
            if key in (value if isinstance(value, dict) else places):
                keys += (key,)
        return keys

    def _report(
        self, mistakes: list[tuple[Keys, ErrorDetails]], adapter: TypeAdapter[Any], depth: int
    ) -> str:
        messages: dict[Keys, str] = {}
        for keys, mistake in mistakes:
            kind, value = mistake["type"], mistake["input"]
            if kind == "missing" and isinstance(mistake["loc"][-1], str):
                keys, message = (*keys, mistake["loc"][-1]), "is required; add it"
            elif any(len(at) > len(keys) and at[: len(keys)] == keys for at, _ in mistakes[:50]):
                continue  # another member of the union came closer
            elif kind == "extra_forbidden":
                message = _unknown(keys[depth:], adapter.json_schema())
            elif kind == "missing":
                message = f"needs more items than {value!r:.60}"
            elif value is None:
                message = "is empty; give it a value, or remove the line"
            elif kind in _EXPECTED:
                words = (found for at, found in mistakes if at == keys and "ctx" in found)
                others = [found["ctx"].get("expected") for found in words]
                wanted = " or ".join(filter(None, [_EXPECTED[kind], *others]))
                message = f"write {wanted}, not {value!r:.60}"
            elif kind == "too_short":
                message = "is an empty list; give at least one item"
            elif kind.startswith(("greater_than", "less_than")):  # it may have been read as text
                message = f"{mistake['msg'].removeprefix('Input ')}, not {value!s:.60}"
            elif kind == "value_error":
                message = mistake["msg"].removeprefix("Value error, ")
            else:
                message = f"{mistake['msg'].removeprefix('Input ')}, not {value!r:.60}"
            if keys == ("preprocessing",) and self._at(keys) is None:
                message = _NO_PREPROCESSING
            messages.setdefault(keys, self.describe(keys, message))
            if len(messages) == MAX_MISTAKES:
                break
        return "\n".join(messages.values())


def _unknown(keys: Keys, schema: dict[str, Any]) -> str:
    """The remedy for the last of `keys`, from those that the schema allows beside it."""

    def forms(node: dict[str, Any]) -> Iterator[dict[str, Any]]:
        node = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
        yield node
        for member in node.get("anyOf", ()):
            yield from forms(member)

    nodes = list(forms(schema))
    for key in keys[:-1]:
        children = (
            node.get("items")
            if isinstance(key, int)
            else node.get("properties", {}).get(key.lower())
            for node in nodes
        )
        nodes = [form for child in children if child for form in forms(child)]
    if keys[-1] in SECTIONS:
        return MISPLACED
    known = dict.fromkeys(key for node in nodes for key in node.get("properties", ()))
    if keys[-1] in known:
        return "does not go with the keys beside it; remove it"
    return f"unknown key; {suggest(str(keys[-1]), known)}"
