"""The spec: what is asked, how the work is done, and the gate."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from robaudit.attacks import Attacks
from robaudit.data import Data
from robaudit.fields import Section
from robaudit.gate import Gate
from robaudit.models import Model
from robaudit.steps import Postprocessing, Preprocessing
from robaudit.threat import Threat


class Question(Section):
    """What is asked. A stored answer serves only the same question."""

    model: Model
    data: Data
    preprocessing: Preprocessing
    postprocessing: Postprocessing = ()
    threat: Threat
    attacks: Attacks = "standard"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0


class Runtime(Section):
    """How the work is done, never what is asked."""

    device: str = "auto"
    batch_size: PositiveInt | None = None
    workers: PositiveInt = 1
    engine: Literal["local", "ray"] = "local"
    precision: Literal["auto", "float32", "bfloat16", "original"] = "auto"
    save: Annotated[int, Field(ge=0)] | Literal["all"] = "all"


class Spec(Question):
    runtime: Runtime = Runtime()
    gate: Gate | None = None
