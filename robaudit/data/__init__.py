"""Where the samples come from. A new source is one class, and one entry in `FileSource`."""

from pathlib import PurePath
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, SerializeAsAny, ValidationInfo

from robaudit.data.arrays import Arrays
from robaudit.data.csv_file import Csv
from robaudit.data.datasets import Factory, InMemory
from robaudit.data.folder import Folder
from robaudit.data.parquet import Parquet
from robaudit.data.source import ModelFacts, Source

__all__ = ["Data", "InMemory", "ModelFacts"]

FileSource = Arrays | Csv | Parquet | Folder


def _choose_source(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, dict):
        return value
    if "factory" in value and "path" in value:
        raise ValueError("give path or factory, not both")
    suffix = PurePath(str(value.get("path"))).suffix.lower()
    kind = next((kind for kind in get_args(FileSource) if suffix in kind.suffixes), Folder)
    return (Factory if "factory" in value else kind).model_validate(value, context=info.context)


Data = Annotated[
    SerializeAsAny[Source],
    BeforeValidator(_choose_source, json_schema_input_type=FileSource | Factory),
]
