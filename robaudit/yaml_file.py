"""Reads YAML as people type it: values stay text until a schema says what they are."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from robaudit.document import MISPLACED, SECTIONS, Document, Keys
from robaudit.errors import InputError
from robaudit.fields import suggest

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with every alias expanded

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TOO_DEEP = f"nested over {MAX_DEPTH} levels deep; flatten it"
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
    return _plain(text, keys, origin)


def read_section[T](path: Path, key: str, kind: type[T]) -> T | None:
    """One top-level key of a spec. The other keys' values are not validated."""
    document = read_document(Path(path))
    if key in document.mapping:
        return document.validate(kind, key)
    for keys in document.origins:
        if keys[-1:] == (key,) and "args" not in keys:
            raise InputError(document.describe(keys, MISPLACED))
    return None


def _plain(text: str, keys: Keys, origin: str) -> Any:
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
        if math.isinf(number := float(word.replace(".inf", "inf"))):
            remedy = "write a large number, or quote it and convert it in the factory"
            raise InputError(f"{origin}: {text} cannot be stored with the results; {remedy}")
        return number
    if fraction := re.fullmatch(r"([-+]?\d+\.?\d*)/([1-9]\d*\.?\d*)", word):
        return float(fraction[1]) / float(fraction[2])
    return None if text == "None" else _TRUTHS.get(word, text)


class _Parser:
    """Builds values from the parser's events, so that limits apply before the work is done."""

    def __init__(self, content: bytes, name: str) -> None:
        self.origins: dict[Keys, str] = {}
        self._content = content
        self._name = name
        self._stream = yaml.parse(content, _LOADER)
        self._events: list[Any] = []  # kept, because an alias reads its anchor's events again
        self._at = 0
        self._anchors: dict[str, int] = {}
        self._values = 0

    def parse(self, keys: Keys) -> Any:
        found = None
        try:
            while not isinstance(event := self._next(), yaml.StreamEndEvent):
                value = self._value(event, keys, 0) if isinstance(event, yaml.NodeEvent) else None
                if value is not None and found is not None:
                    raise self._error(event, "a second document starts here; keep one to a file")
                found = found if value is None else value
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except yaml.YAMLError:
            raise InputError(f"{self._name} is not UTF-8 text; save it as UTF-8") from None
        return found

    def _next(self) -> Any:
        if self._at == len(self._events):
            event: Any = next(self._stream)
            self._events.append(event)
            if getattr(event, "anchor", None) and not isinstance(event, yaml.AliasEvent):
                self._anchors[event.anchor] = self._at
        self._at += 1
        return self._events[self._at - 1]

    def _members(self) -> Iterator[Any]:
        while not isinstance(event := self._next(), yaml.CollectionEndEvent):
            yield event

    def _value(self, event: Any, keys: Keys, depth: int) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise self._error(event, f"over {MAX_VALUES:,} values, aliases expanded; use fewer")
        if depth > MAX_DEPTH:
            raise self._error(event, _TOO_DEEP)
        self.origins.setdefault(keys, self._origin(event))
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, keys, depth)
        if event.tag and not re.fullmatch(r"tag:yaml.org,2002:[a-z]+", event.tag):
            raise self._error(event, f"tags such as {event.tag} are not read; write a plain value")
        if isinstance(event, yaml.SequenceStartEvent):
            items = enumerate(self._members())
            return [self._value(item, (*keys, index), depth + 1) for index, item in items]
        if isinstance(event, yaml.MappingStartEvent):
            return self._mapping(keys, depth + 1)
        is_text = event.style or (event.tag or "").endswith(":str")
        return event.value if is_text else _plain(event.value, keys, self._origin(event))

    def _alias(self, event: Any, keys: Keys, depth: int) -> Any:
        if event.anchor not in self._anchors:
            raise self._error(event, f"*{event.anchor} names no anchor; if it is text, quote it")
        resume, self._at = self._at, self._anchors[event.anchor]
        value = self._value(self._next(), keys, depth)
        self._at = resume
        return value

    def _mapping(self, keys: Keys, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for event in self._members():
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error(event, "a key must be a word; if this is text, quote it")
            if (key := event.value) in mapping:
                raise self._error(event, f"{key} is repeated; keep one of them")
            self.origins[*keys, key] = self._origin(event)
            mapping[key] = self._value(self._next(), keys if key == "<<" else (*keys, key), depth)
        merged = mapping.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise InputError(f"{self.origins[*keys, '<<']}: << takes the alias of a mapping")
            mapping = other | mapping
        return mapping

    def _origin(self, event: Any) -> str:
        return f"{self._name}, line {event.start_mark.line + 1}"

    def _error(self, event: Any, message: str) -> InputError:
        return InputError(f"{self._origin(event)}: {message}")

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> InputError:
        marks = [mark for mark in (error.context_mark, error.problem_mark) if mark]
        # An unclosed bracket or quote, or a missing colon, is noticed only further down.
        number = marks[-1 if "block" in (error.context or "") else 0].line
        line = b"".join(self._content.splitlines()[number : number + 1])
        if "nesting" in (error.problem or ""):  # libyaml looks ahead, and has a limit of its own
            remedy = _TOO_DEEP
        elif re.match(rb" *\t", line):
            remedy = "indent with spaces, not tabs"
        elif re.search(rb"[\s\[,][*@%`]", line) or "quoted" in (error.context or ""):
            remedy = "if this is text, quote it, as in '*.pt'"
        elif b"\xc2\xa0" in self._content:
            remedy = "retype the no-break spaces, which text from a web page brings along"
        else:
            remedy = "check the indent, the brackets and the space after each colon"
        return InputError(f"{self._name}, line {number + 1}: {error.problem}; {remedy}")
