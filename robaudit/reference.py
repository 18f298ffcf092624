"""A name in the user's own code, written `file.py:name` or `package.module:name`."""

import hashlib
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic import GetCoreSchemaHandler
from pydantic_core import core_schema

from robaudit.errors import InputError
from robaudit.fields import spec_folder, suggest
from robaudit.paths import typed_path
from robaudit.user_code import blame
from robaudit.user_modules import Imported, import_source, without_bytecode


@dataclass(frozen=True)
class Reference:
    source: Path | str  # a file, or a module's dotted name
    name: str
    folder: Path  # the spec's, where imports are looked for too
    afresh: bool = False  # whether its module runs again, even if another reference has run it

    def __str__(self) -> str:
        return f"{self.source}:{self.name}"

    def __reduce__(self) -> tuple[type, tuple]:
        return Reference, (self.source, self.name, self.folder)

    def load(self) -> Any:
        module = self.imported.module
        try:
            return attrgetter(self.name)(module)
        except AttributeError:
            names = [name for name, value in vars(module).items() if callable(value)]
            remedy = suggest(self.name, names) if names else "define it there"
            raise InputError(f"{self.source} has no {self.name}; {remedy}") from None

    def call(self, arguments: dict[str, Any]) -> Any:
        """A function may import more of the user's modules when it runs."""
        with without_bytecode():
            return self.load()(**deepcopy(arguments))

    def code_digest(self) -> str:
        """Of the user's source files behind the name, wherever they lie on disk."""
        digests = sorted(hashlib.sha256(text).digest() for text in self.imported.texts.values())
        return hashlib.sha256(b"".join(digests)).hexdigest()

    @cached_property
    def imported(self) -> Imported:
        # Once, so that an edit during a run cannot part the code from its digest.
        if isinstance(self.source, Path) and not self.source.is_file():
            raise InputError(f"{self.source} does not exist; paths are relative to the spec")
        with blame(f"importing {self.source}", "mend it, or install what it imports"):
            return import_source(self.source, self.folder, self.afresh)

    @classmethod
    def _read(cls, value: Any, info: core_schema.ValidationInfo) -> Reference:
        if isinstance(value, cls):
            return value
        source, _, name = (part.strip() for part in str(value).rpartition(":"))
        folder = spec_folder(info)
        if _is_dotted(name) and source.endswith(".py"):
            return cls(folder / typed_path(source), name, folder)
        if _is_dotted(name) and _is_dotted(source):
            return cls(source, name, folder)
        raise ValueError(f"{value!r} names no code; write file.py:name or package.module:name")

    @classmethod
    def __get_pydantic_core_schema__(
        cls, source: Any, handler: GetCoreSchemaHandler
    ) -> core_schema.CoreSchema:
        return core_schema.with_info_plain_validator_function(
            cls._read,
            json_schema_input_schema=core_schema.str_schema(),
            serialization=core_schema.to_string_ser_schema(when_used="always"),
        )


def _is_dotted(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))
