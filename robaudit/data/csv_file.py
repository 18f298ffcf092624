"""A CSV file: a manifest of image files, or a table of features."""

import csv
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from robaudit.data.columns import LABELS, ColumnSource
from robaudit.data.pictures import Picture
from robaudit.data.stored import BLOCK_BYTES, Rows, Stored, fold, pick
from robaudit.errors import InputError
from robaudit.fields import listing

MAX_LINE = 2**24
MAX_TITLE_LINES = 50
_FILES = ("file", "file_name", "filename", "file_path", "filepath", "path", "image_path", "image")
# 1,5 and 0,125 have a decimal comma; 1,250 alone could be either.
_DECIMAL_COMMA = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?\d*,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")  # or three decimals
_NUMERIC = re.compile(r"[-+\d.,]+")
_TRUTH = {"true": 1.0, "false": 0.0}


class Csv(ColumnSource):
    """A manifest with columns file and label, or a table with feature columns and label."""

    suffixes = (".csv", ".tsv", ".txt")

    def stored(self) -> Stored:
        sheet = _Sheet(self.existing(), self.columns.label)
        roles = self.roles(sheet.header, _FILES)
        features = None if "input" in roles else self.feature_columns(sheet.header, roles)
        places = [sheet.header.index(name) for name in features or ()]
        lines, decimal_comma = [], False
        cells: dict[str, list[str]] = {role: [] for role in roles}
        columns = [(role, sheet.header.index(name)) for role, name in roles.items()]
        for line, row in sheet.rows():
            lines.append(line)
            for role, place in columns:
                cells[role].append(row[place].strip())
            if not decimal_comma and "," in "".join(row):
                decimal_comma = any(_DECIMAL_COMMA.fullmatch(row[at].strip()) for at in places)
        if not decimal_comma and sheet.separator != ",":
            _refuse_doubtful_points(sheet, places)
        stored = Stored(
            name=str(self.path),
            count=len(lines),
            blocks=partial(_numbers, sheet, places, decimal_comma),
            labels=pick(cells["label"]),
            targets=pick(cells["target"]) if "target" in cells else None,
            classes=cells["label"],
            lines=lines,
            feature_names=features,
            forward_only=True,
        )
        return stored if features else self._manifest(stored, cells["input"])

    def _manifest(self, stored: Stored, files: list[str]) -> Stored:
        folder = self.path.parent
        rows: dict[str, int] = {}
        for row, file in enumerate(files):
            file = file.replace("\\", "/")
            # macOS and Linux write an accent in different ways, and only macOS takes either.
            forms = (file, normalize("NFC", file), normalize("NFD", file))
            if not (path := next(filter(os.path.isfile, (folder / form for form in forms)), None)):
                remedy = "give each image's path, relative to the manifest"
                raise InputError(f"{stored.where(row)}: there is no file {file!r:.200}; {remedy}")
            name = normalize("NFC", Path(os.path.relpath(path, folder)).as_posix())
            if rows.setdefault(name, row) != row:
                raise InputError(f"{stored.where(row)}: {file} is listed twice; keep one row")
            files[row] = str(path)

        def blocks(chosen: Rows) -> Iterator[Picture]:
            return (Picture.from_file(Path(files[row])) for row in chosen)

        return replace(stored, blocks=blocks, ids=list(rows), forward_only=False)


class _Sheet:
    def __init__(self, path: Path, label: str | None) -> None:
        self.path = path
        wanted = {fold(name) for name in ([label] if label else LABELS)}
        top = list(islice(self._lines(), MAX_TITLE_LINES))
        if not (found := _find_header(top, wanted)):
            first = next((text.strip() for text in top if text.strip()), "")
            raise InputError(
                f"{path} has no header row with a {label or 'label'!r} column and another, split "
                f"by commas, semicolons or tabs (it starts {first!r:.200}); add one, or name the "
                "column in data.columns.label"
            )
        self.header, self.separator, self._skip = found

    def _lines(self) -> Iterator[str]:
        try:
            with self.path.open(encoding="utf-8-sig", newline="") as file:
                while text := file.readline(MAX_LINE):
                    if len(text) == MAX_LINE:
                        raise InputError(f"{self.path} has a line over 16 MiB; use an .npz file")
                    yield text
        except UnicodeDecodeError:
            raise InputError(f"{self.path} is not UTF-8 text; save it as CSV UTF-8") from None
        except OSError as error:
            raise InputError(f"{self.path}: cannot read this file ({error.strerror})") from None

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row of data with its line number, as wide as the header."""
        body = islice(self._lines(), self._skip, None)
        reader = csv.reader(body, delimiter=self.separator, skipinitialspace=True)
        width, line = len(self.header), self._skip + 1
        named = max(place for place, name in enumerate(self.header) if name) + 1
        try:
            for row in reader:
                if any(map(str.strip, row)) and list(map(str.strip, row)) != self.header:
                    if any(map(str.strip, row[named:])):
                        raise InputError(
                            f"{self.path}, line {line} has more cells than the header "
                            f"({listing(row)}); quote a value that holds {self.separator!r}"
                        )
                    # A stray quote would otherwise swallow the rows below it without a sign.
                    if self._skip + reader.line_num > line and self._has_rows(row):
                        raise csv.Error("a quoted value runs on into the next rows")
                    yield line, row + [""] * (width - len(row))
                line = self._skip + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self.path}, line {line}: {error}; check its quotes") from None

    def _has_rows(self, row: list[str]) -> bool:
        inner = (text for cell in row for text in cell.splitlines()[1:])
        return any(text.count(self.separator) == len(self.header) - 1 for text in inner)


class _Row(NamedTuple):
    cells: list[str]
    separator: str
    end: int  # its last line


def _find_header(top: list[str], labels: set[str]) -> _Row | None:
    """The last row that names a label column before the data begins: a title may do so too."""
    header: _Row | None = None
    for start in range(len(top)):
        if header and start < header.end:
            continue
        rows = list(_readings(top, start))
        under = [row for row in rows if header and row.separator == header.separator]
        named = [row for row in under or rows if labels.intersection(map(fold, row.cells))]
        if named and not (header and any(map(_NUMERIC.fullmatch, named[0].cells))):
            header = named[0]
        elif under:
            break
    return header


def _readings(lines: list[str], start: int) -> Iterator[_Row]:
    """By each separator that parts that row, the commonest first."""
    for separator in sorted(",;\t|", key=lines[start].count, reverse=True):
        reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
        with suppress(csv.Error):
            cells = [re.sub(r"\s*\n\s*", " ", cell.strip()) for cell in next(reader)]
            if sum(map(bool, cells)) > 1:
                yield _Row(cells, separator, start + reader.line_num)


def _refuse_doubtful_points(sheet: _Sheet, places: list[int]) -> None:
    """Where commas do not part the cells, 80.000 may be eighty thousand."""
    cells = ((line, at, row[at].strip()) for line, row in sheet.rows() for at in places)
    pointed = (cell for cell in cells if "." in cell[2])
    first = next(pointed, None)
    if first and all(_THOUSANDS.fullmatch(text) for *_, text in chain([first], pointed)):
        line, place, text = first
        raise InputError(
            f"{sheet.path}, line {line}: {sheet.header[place]} is {text}, and no value shows "
            "whether a point marks decimals or thousands; write the numbers without thousands "
            "separators, or part the cells with commas"
        )


def _numbers(
    sheet: _Sheet, places: list[int], decimal_comma: bool, chosen: Rows
) -> Iterator[NDArray[Any]]:
    def number(line: int, cells: list[str], place: int) -> float:
        text = cells[place].replace("\N{MINUS SIGN}", "-")
        if ("." if decimal_comma else ",") not in text:
            try:
                return float(text.replace(",", "."))
            except ValueError:
                if (word := text.strip().lower()) in _TRUTH:
                    return _TRUTH[word]
        example = "1250,5 (as elsewhere in this file)" if decimal_comma else "1250.5"
        raise InputError(
            f"{sheet.path}, line {line}: {sheet.header[place]} is {cells[place]!r:.60}; write a "
            f"plain number such as {example}, or leave the column out with data.features"
        )

    wanted = set(chosen.tolist())
    rows = islice(sheet.rows(), int(chosen[-1]) + 1)
    table = (
        [number(line, cells, place) for place in places]
        for row, (line, cells) in enumerate(rows)
        if row in wanted
    )
    for block in batched(table, max(1, BLOCK_BYTES // (8 * len(places))), strict=False):
        yield np.array(block)
