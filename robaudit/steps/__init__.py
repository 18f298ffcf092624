"""Steps before and after the model."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from PIL.Image import Image
from pydantic import PlainSerializer, PlainValidator, TypeAdapter, ValidationInfo
from torch import Tensor

from robaudit.fields import OneOf
from robaudit.steps.base import Step
from robaudit.steps.geometry import CenterCrop, Geometry, Resize
from robaudit.steps.jpeg import Jpeg
from robaudit.steps.outputs import KeepClasses, Mean, MergeClasses, OutputStep, Select
from robaudit.steps.rounding import Quantize, Rounding
from robaudit.steps.values import Channels, Normalize, Scale

_Steps = tuple[
    Annotated[Step, OneOf(Resize, CenterCrop, Normalize, Scale, Channels, Quantize, Jpeg)], ...
]
_STEPS: TypeAdapter[_Steps] = TypeAdapter(_Steps)


def _read_preprocessing(value: Any, info: ValidationInfo) -> _Steps | Literal["pretrained"]:
    if isinstance(value, str) and value.lower() == "pretrained":
        return "pretrained"
    if not isinstance(value, list | tuple):
        raise ValueError('give a list of steps, each after "- "; [] for none; or pretrained')
    steps = _STEPS.validate_python(value, context=info.context)
    for index, step in enumerate(steps):
        if isinstance(step, Rounding) and any(isinstance(s, Normalize) for s in steps[:index]):
            raise ValueError(f"{step.name} works on raw values; put it before normalize")
    return steps


def _write_preprocessing(steps: _Steps | str) -> Any:
    return steps if isinstance(steps, str) else [step.written() for step in steps]


Prepare = tuple[Annotated[Geometry, OneOf(Resize, CenterCrop)], ...]
Preprocessing = Annotated[
    tuple[Step, ...] | Literal["pretrained"],
    PlainValidator(_read_preprocessing, json_schema_input_type=_Steps | Literal["pretrained"]),
    PlainSerializer(_write_preprocessing),
]
Postprocessing = tuple[Annotated[OutputStep, OneOf(Select, Mean, KeepClasses, MergeClasses)], ...]


def prepare[Item: (Image, Tensor)](steps: Sequence[Geometry], item: Item) -> Item:
    """Makes one clean input from a PIL image or a channels-first tensor."""
    for step in steps:
        item = step.prepare_image(item) if isinstance(item, Image) else step.prepare_tensor(item)
    return item
