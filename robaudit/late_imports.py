"""Refuses an import that runs late, when its name may stand for another reference's module.

Each reference is imported with its own folders first. By the time that a function or a lazy import
runs, another's may be.
"""

import ast
from collections.abc import Iterator, Sequence
from itertools import permutations

from robaudit.errors import InputError
from robaudit.user_modules import Imported, first_file, imports_in, parsed


def refuse_shared_names(imports: Sequence[Imported]) -> None:
    for own, other in permutations(imports, 2):
        for file, text in own.texts.items():
            for parts in _imported_late(text):
                meant, rival = (first_file(each.folders, parts) for each in (own, other))
                if meant and rival and meant != rival:
                    raise InputError(
                        f"{file} imports {'.'.join(parts)} lazily or inside a function, and that "
                        f"could be {meant} or {rival}; rename one of them, or make it a plain "
                        "import at the top of the file"
                    )


def _imported_late(text: bytes) -> Iterator[list[str]]:
    any_may_be_lazy = b"__lazy_modules__" in text
    for node in ast.walk(parsed(text)):
        if any_may_be_lazy or getattr(node, "is_lazy", False) or isinstance(node, ast.FunctionDef):
            yield from (parts for level, parts in imports_in(node) if not level)
