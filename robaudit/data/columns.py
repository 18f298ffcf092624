"""What CSV and Parquet files share: named columns, each with a role."""

import re
from collections import Counter
from collections.abc import Sequence

from robaudit.data.source import PathSource
from robaudit.data.stored import Names, fold
from robaudit.errors import InputError
from robaudit.fields import suggest

LABELS = ("label", "labels", "class")
_ROW_NUMBERS = re.compile(r"|unnamed: 0(\.\d+)*|index level 0")  # as pandas writes its index


class ColumnSource(PathSource):
    columns: Names = Names()
    features: tuple[str, ...] | None = None

    def roles(self, header: Sequence[str], inputs: Sequence[str]) -> dict[str, str]:
        repeated = [
            name for name, count in Counter(map(fold, header)).items() if name and count > 1
        ]
        if repeated:
            raise InputError(f"{self.path} has two columns called {repeated[0]!r}; rename one")
        usual = {"input": () if self.features else inputs, "label": LABELS, "target": ["target"]}
        return self.columns.resolve(header, str(self.path), "columns", **usual)

    def feature_columns(self, header: Sequence[str], roles: dict[str, str]) -> list[str]:
        """In the model's order: as `features` lists them, else as the file does."""
        free = {fold(name): name for name in header if name not in roles.values()}
        for name in self.features or ():
            if fold(name) not in free:
                message = f"{self.path} has no feature {name!r}; {suggest(name, free.values())}"
                raise InputError(f"data.features: {message}")
        chosen = map(fold, self.features) if self.features else free
        if names := [free[key] for key in chosen if not _ROW_NUMBERS.fullmatch(key)]:
            return names
        raise InputError(f"{self.path} has only labels; add a `file` column, or feature columns")
