"""Reads YAML as people type it: values stay text until a schema says what they are."""

import re
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeVar

import yaml

from robaudit.document import Document, Keys
from robaudit.errors import InputError
from robaudit.fields import suggest

T = TypeVar("T")

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with every alias expanded
SECTIONS = (
    *("model", "data", "preprocessing", "postprocessing", "threat"),
    *("attacks", "seed", "runtime", "gate"),
)

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DIGITS = r"\d+(?:_\d+)*"
_DECIMAL = rf"(?:{_DIGITS}\.?\d*|\.\d+)(?:e[-+]?\d+)?"


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read this spec ({error.strerror})") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over 1 MiB, too large for a spec; give a YAML spec")
    parser = _Parser(content, str(path))
    mapping = parser.parse(())
    if not isinstance(mapping, dict):
        raise InputError(f"{path} holds no `key: value` lines; `robaudit init` writes an example")
    document = Document(mapping, path.absolute().parent, str(path), parser.origins)
    for key in mapping:
        if key not in SECTIONS:
            raise InputError(document.describe((key,), f"unknown key; {suggest(key, SECTIONS)}"))
    return document


def read_value(text: str, keys: Keys, origin: str) -> Any:
    """A value from the command line. The shell has eaten its quotes, so `*.pt` needs none."""
    if text.startswith(("[", "{", '"', "'")):
        return _Parser(text.encode(errors="replace"), origin).parse(keys)
    return _plain(text, keys)


def read_section(path: Path, key: str, kind: type[T]) -> T | None:
    """One top-level key of a spec. The other keys' values are not validated."""
    document = read_document(Path(path))
    if key in document.mapping:
        return document.validate(kind, key)
    for keys in document.origins:
        if keys[-1:] == (key,) and "args" not in keys:
            raise InputError(document.describe(keys, "belongs at the top level; remove its indent"))
    return None


def _plain(text: str, keys: Keys) -> Any:
    """An unquoted value. Under `args` there is no schema, so its spelling decides its type."""
    word = text.lower()
    if word in ("", "~", "null"):
        return None
    if keys[1:2] != ("args",):
        # Only these turn back into the very same text, should the schema want text.
        return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,20}", text) else text
    if len(word) > 100:
        return text
    if re.fullmatch(rf"[-+]?{_DIGITS}", word):
        return int(word)
    if re.fullmatch(rf"[-+]?({_DECIMAL}|\.?inf)", word):
        return float(word.replace(".inf", "inf"))
    if fraction := re.fullmatch(r"([-+]?\d+\.?\d*)/([1-9]\d*\.?\d*)", word):
        return float(fraction[1]) / float(fraction[2])
    return None if text == "None" else _TRUTHS.get(word, text)


class _Parser:
    """Builds values from the parser's events, so that limits apply before the work is done."""

    def __init__(self, content: bytes, name: str) -> None:
        self.origins: dict[Keys, str] = {}
        self._content = content
        self._name = name
        self._events: Iterator[Any] = yaml.parse(content, _LOADER)
        self._anchors: dict[str, Any] = {}
        self._values = 0

    def parse(self, keys: Keys) -> Any:
        found = None
        try:
            for event in self._events:
                if not isinstance(event, yaml.NodeEvent):
                    continue
                value = self._value(event, keys)
                if value is not None and found is not None:
                    raise self._error(event, "a second document starts here; keep one to a file")
                found = found if value is None else value
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except yaml.YAMLError:
            raise InputError(f"{self._name} is not UTF-8 text; save it as UTF-8") from None
        return found

    def _value(self, event: Any, keys: Keys) -> Any:
        self._count(event, keys)
        self.origins.setdefault(keys, self._origin(event))
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                remedy = "if it is text, quote it"
                raise self._error(event, f"*{event.anchor} names no earlier anchor; {remedy}")
            self._count(event, keys, self._anchors[event.anchor])
            return deepcopy(self._anchors[event.anchor])
        if event.tag and not re.fullmatch(r"tag:yaml.org,2002:[a-z]+", event.tag):
            raise self._error(event, f"tags such as {event.tag} are not read; write a plain value")
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            is_text = event.style or (event.tag or "").endswith(":str")
            value = event.value if is_text else _plain(event.value, keys)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, (*keys, i)) for i, item in enumerate(self._members())]
        else:
            value = self._mapping(keys)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _mapping(self, keys: Keys) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for event in self._members():
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error(event, "a key must be a word; if this is text, quote it")
            key = event.value
            if key in mapping:
                raise self._error(event, f"{key} is repeated; keep one of them")
            self.origins[*keys, key] = self._origin(event)
            mapping[key] = self._value(next(self._events), (*keys, key))
        merged = mapping.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise InputError(f"{self.origins[*keys, '<<']}: << takes the alias of a mapping")
            mapping = other | mapping
        return mapping

    def _members(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _count(self, event: Any, keys: Keys, value: Any = None) -> None:
        self._values += 1
        if self._values > MAX_VALUES:
            raise self._error(event, f"over {MAX_VALUES:,} values, aliases expanded; use fewer")
        if len(keys) > MAX_DEPTH:
            raise self._error(event, f"nested over {MAX_DEPTH} levels deep; flatten it")
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                self._count(event, (*keys, 0), item)

    def _origin(self, event: Any) -> str:
        return f"{self._name}, line {event.start_mark.line + 1}"

    def _error(self, event: Any, message: str) -> InputError:
        return InputError(f"{self._origin(event)}: {message}")

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> InputError:
        marks = [mark for mark in (error.context_mark, error.problem_mark) if mark]
        # An unclosed bracket or quote, or a missing colon, is noticed only further down.
        number = marks[-1 if "block" in (error.context or "") else 0].line
        line = b"".join(self._content.splitlines()[number : number + 1])
        if re.match(rb" *\t", line):
            remedy = "indent with spaces, not tabs"
        elif re.search(rb"[\s\[,][*@%`]", line) or "quoted" in (error.context or ""):
            remedy = "if this is text, quote it, as in '*.pt'"
        else:
            remedy = "check the indent, the brackets and the space after each colon"
        return InputError(f"{self._name}, line {number + 1}: {error.problem}; {remedy}")
