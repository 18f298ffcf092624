"""The spec: what is asked, how the work is done, and the gate."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, ValidationInfo, field_validator

from robaudit.attacks import Attacks
from robaudit.data import Data
from robaudit.fields import Section, any_case
from robaudit.models import Model
from robaudit.results.gate import Gate
from robaudit.steps import Postprocessing, Preprocessing
from robaudit.threat.threat import Threat


class Question(Section):
    """What is asked. A stored answer serves only the same question."""

    model: Model
    data: Data
    preprocessing: Preprocessing
    postprocessing: Postprocessing = ()
    threat: Threat
    attacks: Attacks = "standard"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0

    @field_validator("threat", mode="before")
    @classmethod
    def _epsilon_in_raw_units(cls, threat: Any, info: ValidationInfo) -> Any:
        """Runs first, because a validated epsilon no longer shows that it was a fraction."""
        data = info.data.get("data")
        if data and data.value_range == (0, 255) and isinstance(threat, dict):
            written = str(threat.get("epsilon"))
            if levels := re.search(r"([\d.]{1,20}) */ *255(?!\d)", written):
                raise ValueError(
                    f"epsilon {levels[0]} is meant for inputs in [0, 1], but data.range is "
                    f"[0, 255]; write {levels[1]}"
                )
        return threat


class Runtime(Section):
    """How the work is done, never what is asked."""

    device: str = "auto"
    batch_size: PositiveInt | None = None
    workers: PositiveInt = 1
    engine: Literal["local", "ray"] = "local"
    precision: Literal["auto", "float32", "bfloat16", "original"] = "auto"
    save: Annotated[int, Field(ge=0)] | Literal["all"] = "all"

    _any_case = field_validator("device", "engine", "precision", "save", mode="before")(any_case)


class Spec(Question):
    runtime: Runtime = Runtime()
    gate: Gate | None = None
