"""What every data source shares: its keys, and the way from stored rows to Samples."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BeforeValidator, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from robaudit.data.classes import ClassMap
from robaudit.data.features import Feature, Limits
from robaudit.data.inputs import Inputs
from robaudit.data.layout import Layout
from robaudit.data.samples import Samples
from robaudit.data.stored import Rows, Stored
from robaudit.data.units import Normalized
from robaudit.errors import InputError
from robaudit.fields import Range, Section, SpecPath, listing
from robaudit.steps import Geometry, Prepare


@dataclass(frozen=True)
class ModelFacts:
    channels: int | None  # what the first layer takes
    class_names: list[str] | None
    prepare: Sequence[Geometry]  # the model's published steps, used where the spec gives none
    count_classes: Callable[[Tensor], int]  # runs the classifier on one clean, unbatched input


def _spell_mode(mode: Any) -> str:
    return str(mode).lower().replace("gray", "grey").removesuffix("scale")


class Source(Section):
    first: PositiveInt | None = None
    draw: PositiveInt | None = None
    mode: Annotated[Literal["rgb", "grey"], BeforeValidator(_spell_mode)] | None = None
    layout: Layout | None = None
    classes: tuple[str, ...] | dict[str, NonNegativeInt] | None = None
    prepare: Prepare | None = None
    range: Limits = (0.0, 1.0)
    normalized: Normalized | None = None
    frozen: tuple[Feature, ...] = ()
    whole: tuple[Feature, ...] = ()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.first and self.draw:
            raise ValueError("give first or draw, not both")
        if self.range == {}:
            raise ValueError("range is empty; give [low, high], or bounds for each feature")
        return self

    @property
    def value_range(self) -> Range:
        pairs = self.range.values() if isinstance(self.range, dict) else [self.range]
        return min(low for low, _ in pairs), max(high for _, high in pairs)

    def stored(self) -> Stored:
        raise NotImplementedError

    def open(self, facts: ModelFacts, seed: int) -> Samples:
        stored = self.stored()
        rows, notes = self._choose(stored, seed), list(stored.notes)
        if len(rows) < (self.first or self.draw or 0):
            notes.append(f"{stored.name} has only {stored.count:,} samples; all are audited.")
        names = stored.feature_names or []
        features = f"The model gets these {len(names)} features, in order: {listing(names)}."
        notes += [features] * bool(names)
        inputs = Inputs(self, stored, rows, facts)

        # The scan is the long part, so the model and the labels are tried before it.
        found, first = stored.labels(rows), inputs.first()
        try:
            outputs = facts.count_classes(first)
        except InputError as error:
            raise InputError(f"{error}. {features}" if names else str(error)) from error.__cause__
        classes = ClassMap(stored, found, self.classes, facts.class_names, outputs)
        labels, targets = classes.indices(found, rows, "label"), None
        notes += [classes.note, *inputs.notes]
        if stored.targets:
            try:
                targets = classes.indices(stored.targets(rows), rows, "target")
            except InputError as error:  # only `threat.target: from_data` needs them
                notes.append(f"The data's targets cannot be used: {error}.")

        ids = [stored.ids[row] if stored.ids else str(row) for row in rows.tolist()]
        digest = hashlib.sha256(inputs.scan() + json.dumps(ids).encode() + labels.tobytes())
        digest.update(b"" if targets is None else targets.tobytes())
        return Samples(
            ids=ids,
            labels=labels,
            targets=targets,
            class_names=classes.names,
            feature_names=stored.feature_names,
            domain=inputs.domain,
            eight_bit=inputs.eight_bit,
            shape=inputs.shape,
            digest=digest.hexdigest(),
            notes=notes,
            read=inputs.read,
        )

    def _choose(self, stored: Stored, seed: int) -> Rows:
        """Rising, so that files are read from front to back. A larger draw holds a smaller."""
        if not stored.count:
            raise InputError(f"{stored.name} holds no samples; give data that has some")
        if self.draw:
            return np.sort(np.random.default_rng(seed).permutation(stored.count)[: self.draw])
        if self.first and self.first < stored.count and _is_sorted(stored):
            raise InputError(
                f"data.first: {stored.name} is sorted by class, so its first {self.first:,} "
                f"samples misrepresent it; write `draw: {self.first}` instead"
            )
        return np.arange(min(self.first or stored.count, stored.count))


class PathSource(Source):
    suffixes: ClassVar[tuple[str, ...]] = ()

    path: SpecPath

    def existing(self) -> Path:
        if not self.path.exists():
            raise InputError(f"data.path: {self.path} does not exist; paths start at the spec")
        return self.path


def _is_sorted(stored: Stored) -> bool:
    """Looks at pairs of neighbours spread over the set, since a Dataset's labels may be dear."""
    starts = np.linspace(0, stored.count - 2, 100).astype(np.int64)
    labels = stored.labels(np.array(sorted({*starts, *(starts + 1)})))
    stretches = sum(1 for _ in groupby(labels))
    return 1 < stretches == len(set(labels)) <= 0.75 * len(labels)


def as_numpy(values: Any) -> NDArray[Any]:
    if not isinstance(values, Tensor):
        return np.asarray(values)
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
