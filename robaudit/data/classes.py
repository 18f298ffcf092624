"""Maps the data's labels to the model's outputs."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Any

import numpy as np

from robaudit.data.stored import Rows, Stored, fold
from robaudit.errors import InputError
from robaudit.fields import listing

Classes = Sequence[str] | Mapping[str, int]
Finder = Callable[[str], int | None]
_REMEDY = "list the classes in the model's order in data.classes, or map each name to its index"


class ClassMap:
    """Takes the first way that finds an output for every class in the data."""

    def __init__(
        self,
        stored: Stored,
        labels: Iterable[Any],
        given: Classes | None,
        published: Sequence[str] | None,
        outputs: int,
    ) -> None:
        self._stored, self._outputs = stored, outputs
        self._given = _declared(given, outputs) if given else []
        self._published = published if published and len(published) == outputs else ()
        own = stored.label_names
        self._own = own if len(set(own)) == len(own) else ()
        by_use = [self._name(label) for label, _ in Counter(stored.classes or labels).most_common()]
        found = sorted(set(by_use) - {""})
        usual = sorted({fold(name): name for name in reversed(by_use) if name}.values())

        fitting = (way for way in self._ways(found, usual) if None not in map(way[1], found))
        if not (way := next(fitting, None)):
            strays = [name for name in found if _number(name) is None]
            if not given and 0 < len(strays) < len(found) / 2:
                row = next(
                    at
                    for at, label in enumerate(stored.labels(np.arange(stored.count)))
                    if self._name(label) in strays
                )
                raise InputError(
                    f"{stored.where(row)}: most labels are numbers, but not {listing(strays)}; "
                    f"correct those, or {_REMEDY}"
                )
            find = _finder(self._given)
            unknown = listing(name for name in found if find(name) is None)
            cause = "are not in data.classes" if given else f"do not fit {outputs} outputs"
            raise InputError(f"{stored.name}: the classes {unknown} {cause}; {_REMEDY}")
        how, self._find = way

        pairs = sorted(((name, self._find(name) or 0) for name in found), key=lambda pair: pair[1])
        shown = listing(f"{name} = {index}" for name, index in pairs)
        plain = self._find is _number and all(name == str(index) for name, index in pairs)
        self.note = f"The model has {outputs} outputs. " + (
            f"The labels are their indices: {listing(name for name, _ in pairs)}."
            if plain
            else f"Classes are mapped to them by {how}: {shown}."
        )
        self.names = list(self._published or map(str, range(outputs)))
        learnt = [] if self._published or self._find is _number else pairs
        for name, index in reversed(self._given + learnt):
            self.names[index] = name

    def _ways(self, found: list[str], usual: list[str]) -> Iterator[tuple[str, Finder]]:
        """`found` has every spelling of a class, and `usual` only its commonest."""
        own = _finder(_numbered(self._own if len(self._own) == self._outputs else ()))
        if self._given:
            given = _finder(self._given)
            yield "data.classes", given
            # Else a map such as {1: 0, 2: 1} that lacks one class would be dropped whole.
            if all(given(name) in (None, _number(name)) for name in found):
                yield "their numbers", _number
            if all(given(name) is None for name in self._own):
                yield "the data's own order", own
            return
        named = _finder(  # ImageNet's names list synonyms after commas
            (name, index)
            for index, names in enumerate(self._published)
            for name in (names, *names.split(","))
        )
        if self._own or None in map(_number, found):
            yield "the model's names", named
        elif None not in map(named, found) and any(named(name) != _number(name) for name in found):
            raise InputError(
                f"{self._stored.name}: the labels could be indices or the model's class names "
                f"({listing(self._published)}); {_REMEDY}"
            )
        yield "the data's own order", own
        yield "their numbers", _number
        if self._outputs == 1000:
            text = files(__package__).joinpath("imagenet_ids.txt").read_text()
            yield "their WordNet ids", _finder(_numbered(re.findall(r"n\d{8}", text)))
        for names in (found, usual):
            agrees = all(named(name) in (None, index) for index, name in enumerate(names))
            if len(names) == self._outputs and agrees and not self._own:
                yield "sorted order", _finder(_numbered(names))

    def indices(self, labels: Sequence[Any], rows: Rows, role: str) -> Rows:
        index = {label: self._find(self._name(label)) for label in set(labels)}
        legal = {label for label, at in index.items() if at is not None and 0 <= at < self._outputs}
        for row, label in zip(rows, labels, strict=True):
            if label not in legal:
                cause = f"{label!r:.60} is none of the model's outputs, 0 to {self._outputs - 1}"
                cause = f"{cause}; {_REMEDY}" if self._name(label) else "is empty; give it a class"
                raise InputError(f"{self._stored.where(row)}: the {role} {cause}")
        return np.array([index[label] for label in labels], np.int64)

    def _name(self, label: Any) -> str:
        if isinstance(label, int) and 0 <= label < len(self._own):
            return self._own[label]
        if isinstance(label, bytes):
            label = label.decode(errors="replace")
        if isinstance(label, bool):
            label = int(label)
        text = "" if label is None or label != label else str(label).strip()
        # Spreadsheets write 3 as 3.00, and NumPy as 3.000e+00.
        decimal = re.fullmatch(r"-?\d{1,15}[.,]\d+([eE][-+]\d+)?", text)
        if decimal and (value := float(text.replace(",", "."))).is_integer():
            return str(int(value))
        return text


def _declared(classes: Classes, outputs: int) -> list[tuple[str, int]]:
    if isinstance(classes, Mapping):
        if wrong := [name for name, index in classes.items() if index >= outputs]:
            limit = f"the model's outputs are 0 to {outputs - 1}"
            raise InputError(f"data.classes: {limit}; correct the index of {listing(wrong)}")
        return list(classes.items())
    if len(classes) != outputs:
        raise InputError(
            f"data.classes lists {len(classes)} classes, but the model has {outputs} outputs; "
            "list them all, or map each name to its index, as in {cat: 281, dog: 207}"
        )
    return _numbered(classes)


def _numbered(names: Iterable[str]) -> list[tuple[str, int]]:
    return [(name, index) for index, name in enumerate(names)]


def _number(name: str) -> int | None:
    return int(name) if re.fullmatch(r"-?\d{1,18}", name) else None


def _finder(pairs: Iterable[tuple[str, int]]) -> Finder:
    """An exact name wins, so A and a can be two classes. A name with two outputs finds none."""

    def unique(pairs: set[tuple[str, int]]) -> dict[str, int]:
        counts = Counter(name for name, _ in pairs)
        return {name: index for name, index in pairs if counts[name] == 1}

    known = {(name.strip(), index) for name, index in pairs}
    exact, folded = unique(known), unique({(fold(name), index) for name, index in known})
    return lambda name: exact.get(name, folded.get(fold(name)))
