"""What every model source has."""

import importlib
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, ValidationInfo
from torch import nn

from robaudit.chance import seeded_model
from robaudit.errors import InputError
from robaudit.fields import Section, SpecPath, listing, spec_folder
from robaudit.models.checkpoints import list_checkpoints, passed_over, read_checkpoint
from robaudit.models.weights import load_weights
from robaudit.paths import typed_path
from robaudit.steps import Geometry, Normalize, Scale, Step
from robaudit.steps.outputs import Output

CPU = torch.device("cpu")
Published = tuple[tuple[Geometry, ...], tuple[Step, ...]]  # before and after the perturbation


def _unpublished() -> Published:
    raise InputError(
        "preprocessing: pretrained needs a model named by torchvision, timm or transformers; "
        "list this model's steps instead, or write [] for none"
    )


@dataclass(frozen=True)
class LoadedModel:
    net: nn.Module
    class_names: list[str] | None = None  # of the net's outputs, before any postprocessing
    published: Callable[[], Published] = _unpublished

    @property
    def channels(self) -> int | None:
        """What the first convolution takes."""
        for layer in self.net.modules():
            weight = getattr(layer, "weight", None)
            if isinstance(weight, torch.Tensor) and weight.ndim > 2:
                return getattr(layer, "in_channels", weight.shape[1]) or None
        return None


class Source(Section):
    weights: SpecPath | None = None
    weights_key: str | None = None
    output: Output = "logits"

    def checkpoints(self) -> list[Path | None]:
        """In natural order. None stands for the weights that the model brings."""
        return [*list_checkpoints(self.weights)] if self.weights else [None]

    def notes(self) -> list[str]:
        if not (self.weights and (left := passed_over(self.weights))):
            return []
        folders = listing(dict.fromkeys(file.parent.name for file in left), 3)
        return [
            f'Subfolders ({folders}) are not audited; to include them, give "{self.weights}/**".'
        ]

    def load(self, checkpoint: Path | None, device: torch.device = CPU) -> LoadedModel:
        if self.weights_key is not None and checkpoint is None:
            raise InputError("model.weights_key picks from a checkpoint; give model.weights too")
        with seeded_model(CPU):  # so that every process builds the same model
            model = self._load(checkpoint, device)
        if any(map(nn.parameter.is_lazy, [*model.net.parameters(), *model.net.buffers()])):
            raise InputError(
                "the model has lazy layers with no weights yet; load its weights first"
            )
        return model

    def code_digest(self) -> str:
        """Of the user's files that define the computation, apart from the checkpoint."""
        return ""

    @abstractmethod
    def _load(self, checkpoint: Path | None, device: torch.device) -> LoadedModel:
        """`device` is where it will run, for a format that builds that into the model."""

    def _fill(self, net: nn.Module, checkpoint: Path | None) -> nn.Module:
        if checkpoint:
            load_weights(net, read_checkpoint(checkpoint), checkpoint, self.weights_key)
        return net


def require(library: str) -> ModuleType:
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise InputError(f"model.{library}: {error}; run: pip install {library}") from None


def normalization(mean: Any, std: Any) -> tuple[Step, ...]:
    """A library's statistics are those of pixels in [0, 1], whatever `data.range` is."""
    return Scale(to=(0, 1)), Normalize(mean=mean, std=std)


def _folder_or_name(name: str, info: ValidationInfo) -> str:
    folder = spec_folder(info) / typed_path(name)
    if (folder / "config.json").is_file():
        return str(folder)
    if name.startswith((".", "/", "~")):
        raise ValueError(
            f"{folder} holds no config.json; name the folder that the model is saved in"
        )
    return name


FolderOrName = Annotated[str, AfterValidator(_folder_or_name)]
