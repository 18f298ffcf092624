"""Where a model comes from."""

from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from robaudit.fields import suggest
from robaudit.models.exported import Exported
from robaudit.models.factory import Factory, InMemory
from robaudit.models.huggingface import Transformers
from robaudit.models.libraries import Timm, Torchvision
from robaudit.models.source import LoadedModel, Source

__all__ = ["Factory", "InMemory", "LoadedModel", "Model", "Source", "Torchvision"]

_Named = Factory | Torchvision | Timm | Transformers | Exported
_SOURCES: dict[str, type[Source]] = {kind.__name__.lower(): kind for kind in _Named.__args__}


def _read(value: Any, info: ValidationInfo) -> Source:
    if isinstance(value, Source):
        return value
    keys = [str(key) for key in value] if isinstance(value, dict) else []
    given = [key for key in keys if key in _SOURCES]
    if len(given) == 1:
        return _SOURCES[given[0]].model_validate(value, context=info.context)
    for key in keys:
        if key not in (*_SOURCES, *Factory.model_fields):
            raise ValueError(f"{key} is unknown; {suggest(key, [*_SOURCES, *Source.model_fields])}")
    raise ValueError(f"give exactly one of {', '.join(_SOURCES)}, such as factory: nets.py:build")


Model = Annotated[
    Source,
    PlainValidator(_read, json_schema_input_type=_Named),
    PlainSerializer(lambda source: source.model_dump(mode="json")),
]
