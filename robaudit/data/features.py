"""The legal domain, as a spec gives it: overall, or feature by feature."""

import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, BeforeValidator, PlainSerializer

from robaudit.data.stored import fold
from robaudit.errors import InputError
from robaudit.fields import listing, suggest
from robaudit.threat.domain import Domain


def _read_bound(value: Any) -> Any:
    return value.lower().replace(".inf", "inf") if isinstance(value, str) else value


def _pair(value: Any) -> Any:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("write [low, high], such as [0, 255]")
    return value


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if not bounds[0] < bounds[1]:
        raise ValueError("write [low, high], with low under high; data.frozen fixes a feature")
    return bounds


Bound = Annotated[
    float,
    BeforeValidator(_read_bound, json_schema_input_type=float | str),
    PlainSerializer(lambda bound: bound if math.isfinite(bound) else str(bound), when_used="json"),
]
Bounds = Annotated[tuple[Bound, Bound], BeforeValidator(_pair), AfterValidator(_rising)]
Limits = Bounds | dict[str, Bounds]
Feature = int | str


def make_domain(
    bounds: Limits,
    frozen: Sequence[Feature],
    whole: Sequence[Feature],
    shape: Sequence[int],
    names: list[str] | None,
) -> Domain:
    if isinstance(bounds, tuple) and not frozen and not whole:
        return Domain(*torch.tensor(bounds, dtype=torch.float32))
    if len(shape) != 1:
        raise InputError(
            f"data.frozen, data.whole and a data.range for each feature are for tables and "
            f"vectors, but a sample has shape {list(shape)}; remove them"
        )
    names = names or [str(place) for place in range(shape[0])]
    places = {str(place): place for place in range(len(names))}
    places |= {fold(name): place for place, name in enumerate(names)}

    def find(key: str, features: Iterable[Feature]) -> list[int]:
        for feature in map(str, features):
            if fold(feature) not in places:
                remedy = suggest(feature, names[:100])
                raise InputError(f"data.{key}: there is no feature {feature!r}; {remedy}")
        return [places[fold(str(feature))] for feature in features]

    def mask(key: str, features: Sequence[Feature]) -> torch.Tensor | None:
        chosen = torch.tensor(find(key, features), dtype=torch.int64)
        return torch.isin(torch.arange(len(names)), chosen) if features else None

    named = dict(bounds) if isinstance(bounds, dict) else {"others": bounds}
    others = named.pop("others", None)
    given = dict(zip(find("range", named), named.values(), strict=True))
    if not others and (missing := [name for at, name in enumerate(names) if at not in given]):
        remedy = "add them, or `others: [low, high]` for all the rest"
        raise InputError(f"data.range has no bounds for {listing(missing)}; {remedy}")
    table = torch.tensor([given.get(at, others) for at in range(len(names))], dtype=torch.float32)
    low, high = table.T.contiguous()
    return Domain(low, high, mask("frozen", frozen), mask("whole", whole))
