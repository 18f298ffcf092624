"""What the spec's sections are made of."""

from collections.abc import Iterable
from difflib import get_close_matches
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import (
    AllowInfNan,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    TypeAdapter,
)
from pydantic_core import core_schema
from pydantic_core.core_schema import ValidationInfo

from robaudit.paths import typed_path


class Section(BaseModel):
    """A mapping in the spec. Validate it with `context={"folder": the spec's folder}`."""

    model_config = ConfigDict(extra="forbid", frozen=True)


def suggest(word: str, known: Iterable[str]) -> str:
    """The remedy for a word that is not among `known`."""
    known = list(known)
    close = get_close_matches(word.lower(), known, n=1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"


def listing(items: Iterable[Any], most: int = 12) -> str:
    words = [f"{item!s:.100}" for item in items]
    rest = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest or "none"


def _read_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("write a number, such as 0.03 or 8/255")
    if not isinstance(value, str) or "/" not in value:
        return value
    try:
        above, below = value.split("/")
        return float(Fraction(float(above)) / Fraction(float(below)))
    except ValueError, ZeroDivisionError, OverflowError:
        raise ValueError(f"{value!r} is no fraction; write one such as 8/255") from None


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def any_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def spec_folder(info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", "")).absolute()


def _beside_spec(path: Any, info: ValidationInfo) -> Any:
    return spec_folder(info) / typed_path(path) if isinstance(path, str | Path) else path


Number = Annotated[
    float, AllowInfNan(False), BeforeValidator(_read_number, json_schema_input_type=float | str)
]
Numbers = Annotated[
    tuple[Number, ...],
    Field(min_length=1),
    BeforeValidator(_listed, json_schema_input_type=Number | list[Number]),
]
SpecPath = Annotated[Path, BeforeValidator(_beside_spec)]
Arguments = Annotated[dict[str, Any], Field(default_factory=dict)]
Range = tuple[float, float]


class Choice(Section):
    """One of several alternatives, written `name`, `{name: {fields}}` or `{name: value}`.

    In the last form, the value goes to the class's first field.
    """

    name: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()

    def written(self) -> str | dict[str, Any]:
        """As a spec would give it."""
        fields = self.model_dump(mode="json")
        return {self.name: fields} if fields else self.name


class OneOf:
    """Registry, validator and JSON Schema of a `Choice`: `Annotated[Norm, OneOf(Linf, L2)]`."""

    def __init__(self, *members: type[Choice]) -> None:
        self.members = members

    def _read(self, value: Any, info: ValidationInfo) -> Choice:
        if isinstance(value, self.members):
            return value
        names = [member.name for member in self.members]
        if isinstance(value, dict) and len(value) != 1:
            raise ValueError(
                f"give exactly one of {', '.join(names)} here, with its settings indented under it"
            )
        word, fields = next(iter(value.items())) if isinstance(value, dict) else (value, None)
        for member in self.members:
            if str(word).lower() not in (member.name, *member.aliases):
                continue
            if fields is not None and not isinstance(fields, dict):
                if not member.model_fields:
                    raise ValueError(f"{member.name} takes no settings; write it alone")
                name, first = next(iter(member.model_fields.items()))
                fields = {first.alias or name: fields}
            # Under its word, so that a mistake's location holds that too.
            adapter = TypeAdapter(dict[Any, member])  # type: ignore[valid-type]
            return adapter.validate_python({word: fields or {}}, context=info.context)[word]
        raise ValueError(f"{word!r} is unknown; {suggest(str(word), names)}")

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> core_schema.CoreSchema:
        serializer = core_schema.plain_serializer_function_ser_schema(Choice.written)
        return core_schema.with_info_plain_validator_function(self._read, serialization=serializer)

    def __get_pydantic_json_schema__(
        self, schema: core_schema.CoreSchema, handler: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        forms: list[dict[str, Any]] = []
        for member in self.members:
            fields = handler.resolve_ref_schema(handler(member.__pydantic_core_schema__))
            if not fields.get("required"):
                forms.append({"enum": [member.name, *member.aliases]})
            if fields["properties"]:
                settings = {"anyOf": [fields, next(iter(fields["properties"].values()))]}
                forms.append(
                    {
                        "type": "object",
                        "properties": {member.name: settings},
                        "required": [member.name],
                        "additionalProperties": False,
                    }
                )
        return {"anyOf": forms}
