"""Models that the user's own code makes."""

from pathlib import Path
from uuid import uuid4

import torch
from pydantic import InstanceOf, PrivateAttr, field_serializer
from torch import nn

from robaudit.errors import InputError
from robaudit.fields import Arguments
from robaudit.models.source import LoadedModel, Source
from robaudit.reference import Reference
from robaudit.user_code import blame


def unwrapped(net: nn.Module) -> nn.Module:
    """Without what training put around it, which would tie it to devices or to shapes."""
    if isinstance(net, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(net.module)
    compiled = getattr(net, "_orig_mod", None)
    return net if compiled is None else unwrapped(compiled)


class Factory(Source):
    factory: Reference
    args: Arguments

    def code_digest(self) -> str:
        return self.factory.code_digest()

    def _load(self, checkpoint: Path | None, device: torch.device) -> LoadedModel:
        if isinstance(self.factory.load(), nn.Module):
            raise InputError(
                f"model.factory: {self.factory} is a model already; "
                "name its class, or a function that returns a new one"
            )
        with blame(f"model.factory: calling {self.factory}", "check it and model.args"):
            net = self.factory.call(self.args)
        if not isinstance(net, nn.Module):
            raise InputError(
                f"model.factory: {self.factory} returned {type(net).__name__}; "
                "it must return an nn.Module"
            )
        return LoadedModel(self._fill(unwrapped(net), checkpoint))


class InMemory(Source):
    """A module that the audit may move and freeze."""

    net: InstanceOf[nn.Module]
    _call: str = PrivateAttr(default_factory=lambda: uuid4().hex)

    def code_digest(self) -> str:
        """New for each call: no file vouches for its methods, attributes and globals."""
        return self._call

    @field_serializer("net")
    def _class_name(self, net: nn.Module) -> str:
        return type(net).__name__

    def _load(self, checkpoint: Path | None, device: torch.device) -> LoadedModel:
        return LoadedModel(self._fill(self.net.cpu(), checkpoint))
