"""The spec's `attacks`: a preset, or a list of stages."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, PlainSerializer, PlainValidator, TypeAdapter

from robaudit.attacks.apgd import Apgd
from robaudit.attacks.base import Round, Stage
from robaudit.attacks.cascade import PERSISTENT, STANDARD, Cascade, patient
from robaudit.attacks.pgd import Pgd
from robaudit.attacks.square import Square
from robaudit.fields import OneOf, suggest


class Probe(Stage):
    """The one-step probe. Every record holds one, so it runs first whether it is listed or not."""

    name = "probe"

    def rounds(self) -> tuple[Round, ...]:
        return ()


PRESETS: dict[str, Sequence[Round]] = {
    "quick": Pgd(steps=10).rounds(),
    "standard": STANDARD,
    "thorough": (
        *STANDARD,
        *patient(STANDARD, 4),
        *PERSISTENT,
        *(replace(round, within=0.2) for round in Apgd().rounds()),
        *(replace(round, within=0.1) for round in Square().rounds()),
    ),
}

Preset = Literal["quick", "standard", "thorough"]
_Stages = Annotated[
    tuple[Annotated[Stage, OneOf(Probe, Pgd, Apgd, Square, Cascade)], ...], Field(min_length=1)
]
_STAGES: TypeAdapter[_Stages] = TypeAdapter(_Stages)


def _read(value: Any) -> str | tuple[Stage, ...]:
    if isinstance(value, list | tuple):
        return _STAGES.validate_python(value)
    if str(value).lower() not in PRESETS:
        remedy = suggest(str(value), PRESETS)
        raise ValueError(f"{value!r} is neither a list of stages nor a preset; {remedy}")
    return value.lower()


def _write(attacks: str | Sequence[Stage]) -> Any:
    return attacks if isinstance(attacks, str) else [stage.written() for stage in attacks]


Attacks = Annotated[
    Preset | tuple[Stage, ...],
    PlainValidator(_read, json_schema_input_type=Preset | _Stages),
    PlainSerializer(_write),
]


def rounds_of(attacks: str | Sequence[Stage]) -> tuple[Round, ...]:
    if isinstance(attacks, str):
        return tuple(PRESETS[attacks])
    return tuple(round for stage in attacks for round in stage.rounds())
