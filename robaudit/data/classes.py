"""Maps the data's labels to the model's outputs."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from typing import Any

import numpy as np

from robaudit.data.stored import Rows, Stored, fold, listing
from robaudit.errors import InputError

Classes = Sequence[str] | Mapping[str, int]
_REMEDY = "list the classes in the model's order in data.classes, or map each name to its index"


class ClassMap:
    """Tries, in order: `data.classes`, indices, WordNet ids, the model's names, sorted names."""

    def __init__(
        self,
        stored: Stored,
        labels: Iterable[Any],
        given: Classes | None,
        published: Sequence[str] | None,
        outputs: int,
    ) -> None:
        self._stored, self._outputs = stored, outputs
        published = published if published and len(published) == outputs else None
        spellings = (self._name(label) for label in (*stored.classes, *labels))
        found = {fold(name): name for name in reversed(dict.fromkeys(spellings)) if name}
        own = {name: index for index, name in enumerate(stored.label_names)}
        numbers = {name: int(name) for name in found if re.fullmatch(r"-?\d{1,18}", name)}

        options: dict[str, Mapping[str, int]]
        if given is not None:
            declared = _declared(given, outputs)
            options = {"data.classes": declared, "their numbers": numbers}
            if own and len(own) == outputs and not set(map(fold, own)) & set(map(fold, declared)):
                options["the data's own order"] = own
        else:
            declared = {}
            in_order = {name: index for index, name in enumerate(sorted(found.values()))}
            named = _by_name(published or ())
            options = {
                "the model's names": named if len(numbers) < len(found) else {},
                "the data's own order": own if len(own) == outputs else {},
                "their numbers": numbers,
                "their WordNet ids": _imagenet() if outputs == 1000 else {},
                "sorted order": in_order if len(found) == outputs else {},
            }
        for way, option in options.items():  # noqa: B007
            self._index = {fold(name): index for name, index in option.items()}
            if found.keys() <= self._index.keys():
                break
        else:
            known = set(map(fold, declared))
            unknown = sorted(name for key, name in found.items() if key not in known)
            cause = "are not in data.classes" if given else f"do not fit {outputs} outputs"
            raise InputError(f"{stored.name}: the classes {listing(unknown)} {cause}; {_REMEDY}")

        pairs = sorted((self._index[key], name) for key, name in found.items())
        self.names = list(published or map(str, range(outputs)))
        by_name = way != "their numbers"
        for index, name in pairs if by_name and not published else ():
            self.names[index] = name
        for name, index in reversed(declared.items()):
            self.names[index] = name
        shown = listing(f"{name} = {index}" for index, name in pairs)
        self.note = f"Classes are mapped to the model's {outputs} outputs by {way}: {shown}."

    def indices(self, labels: Sequence[Any], rows: Rows, role: str) -> Rows:
        index = {label: self._lookup(label) for label in dict.fromkeys(labels)}
        for row, label in zip(rows, labels, strict=True):
            if not 0 <= index[label] < self._outputs:
                cause = f"{label!r:.60} is not among the model's {self._outputs} outputs (from 0)"
                cause = f"{cause}; {_REMEDY}" if self._name(label) else "is empty; give it a class"
                raise InputError(f"{self._stored.where(row)}: the {role} {cause}")
        return np.array([index[label] for label in labels], np.int64)

    def _lookup(self, label: Any) -> int:
        return self._index.get(fold(self._name(label)), -1)

    def _name(self, label: Any) -> str:
        if isinstance(label, int) and 0 <= label < len(self._stored.label_names):
            return self._stored.label_names[label]
        if isinstance(label, bytes):
            label = label.decode(errors="replace")
        text = "" if label is None or label != label else str(label).strip()
        return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", text)  # spreadsheets write 3 as 3.0


def _declared(classes: Classes, outputs: int) -> dict[str, int]:
    if isinstance(classes, Mapping):
        if wrong := [name for name, index in classes.items() if index >= outputs]:
            limit = f"the model's outputs are 0 to {outputs - 1}"
            raise InputError(f"data.classes: {limit}; correct the index of {listing(wrong)}")
        return dict(classes)
    if len(classes) != outputs:
        raise InputError(
            f"data.classes lists {len(classes)} classes, but the model has {outputs} outputs; "
            "list them all, or map each name to its index, as in {cat: 281, dog: 207}"
        )
    return {name: index for index, name in enumerate(classes)}


def _by_name(published: Sequence[str]) -> dict[str, int]:
    """ImageNet's names list synonyms after commas. A name that two classes share is left out."""
    pairs = {
        (fold(name), index)
        for index, names in enumerate(published)
        for name in (names, *names.split(","))
    }
    counts = Counter(name for name, _ in pairs)
    return {name: index for name, index in pairs if counts[name] == 1}


def _imagenet() -> dict[str, int]:
    text = files(__package__).joinpath("imagenet_ids.txt").read_text()
    return {name: index for index, name in enumerate(re.findall(r"n\d{8}", text))}
