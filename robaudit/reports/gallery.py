"""Clean input, magnified perturbation and counterexample, side by side."""

import base64
import io
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from robaudit.reports.spreadsheet import Row
from robaudit.results.records import AuditInfo

_SIDE = 160  # pixels; a larger picture is scaled down
_FEATURES = 8  # of a table's row, those that changed most

Array = NDArray[np.floating]


class Feature(NamedTuple):
    name: str
    clean: float
    changed: float

    @property
    def digits(self) -> int:
        """Enough to tell the two apart. Nine do that for any float32."""
        return next((n for n in (6, 7, 8) if f"{self.clean:.{n}g}" != f"{self.changed:.{n}g}"), 9)


class Card(NamedTuple):
    row: Row
    pictures: list[str]  # as data URLs: clean, perturbation, counterexample
    magnification: float
    features: list[Feature]  # instead of pictures, for inputs that are not images
    changed: int  # how many values differ


def cards(
    folder: Path, info: AuditInfo, clean: dict[str, Array], rows: list[Row], budget: int
) -> Iterator[Card]:
    """As many as fit in `budget` bytes. A lost or damaged file is for `verify` to report."""
    for row in rows:
        path = folder / (row.counterexample or "")
        try:
            found = _read(path, clean[row.id].shape, _bounds(info, clean[row.id]))
        except OSError, ValueError, EOFError:
            continue
        card = _card(row, info, clean[row.id], found)
        budget -= sum(map(len, card.pictures))
        if budget < 0:
            return
        yield card


def clean_inputs(path: Path) -> dict[str, Array]:
    """Nothing if the file is lost or damaged: the verdict does not hang on it."""
    with suppress(OSError, ValueError, EOFError, KeyError, BadZipFile), np.load(path) as arrays:
        return {str(name): arrays[f"clean_{index}"] for index, name in enumerate(arrays["ids"])}
    return {}


def _bounds(info: AuditInfo, clean: Array) -> tuple[float, float]:
    low, high = info.value_range
    return (float(clean.min()), float(clean.max())) if low is None or high is None else (low, high)


def _read(path: Path, shape: tuple[int, ...], value_range: tuple[float, float]) -> Array:
    if path.suffix == ".npy":
        values = np.load(path)
    else:
        with Image.open(path) as image:
            values = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    if values.dtype == np.uint8:
        low, high = value_range
        values = low + values / 255 * (high - low)
    return values.astype(np.float32).reshape(shape)


def _card(row: Row, info: AuditInfo, clean: Array, found: Array) -> Card:
    delta = found - clean
    changed = int(np.count_nonzero(delta))
    if info.feature_names or clean.ndim != 3 or len(clean) not in (1, 3):
        features = [
            Feature(
                info.feature_names[at] if info.feature_names else _position(int(at), clean.shape),
                float(clean.flat[at]),
                float(found.flat[at]),
            )
            for at in np.argsort(-np.abs(delta), axis=None, kind="stable")[
                : min(changed, _FEATURES)
            ]
        ]
        return Card(row, [], 1, features, changed)
    low, high = _bounds(info, clean)
    span = (high - low) or 1.0
    largest = float(np.abs(delta).max()) or span
    pictures = [
        _picture((clean - low) / span),
        _picture(0.5 + delta / (2 * largest), Image.Resampling.NEAREST),  # averaging greys it out
        _picture((found - low) / span),
    ]
    return Card(row, pictures, span / (2 * largest), [], changed)


def _position(index: int, shape: tuple[int, ...]) -> str:
    return f"x{[int(axis) for axis in np.unravel_index(index, shape)]}"


def _picture(values: Array, resample: Image.Resampling = Image.Resampling.BICUBIC) -> str:
    levels = np.rint(values.clip(0, 1) * 255).astype(np.uint8)
    image = Image.fromarray(levels[0] if len(levels) == 1 else levels.transpose(1, 2, 0))
    image.thumbnail((_SIDE, _SIDE), resample)
    kind, content = "png" if max(image.size) <= 64 else "jpeg", io.BytesIO()
    image.save(content, kind, quality=80)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
