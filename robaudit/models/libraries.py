"""Models named in torchvision and timm."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch

from robaudit.errors import InputError
from robaudit.fields import Arguments, suggest
from robaudit.models.source import (
    FolderOrName,
    LoadedModel,
    Published,
    Source,
    normalization,
    require,
)
from robaudit.steps import CenterCrop, Resize
from robaudit.user_code import blame

DOWNLOAD_REMEDY = "check the name, model.args and the network, or give a file as model.weights"
_RESCALING = ("googlenet", "inception_v3")


class Torchvision(Source):
    """`resnet50`, or `resnet50.IMAGENET1K_V1` for other weights than the default."""

    torchvision: str
    args: Arguments

    def _load(self, checkpoint: Path | None, device: torch.device) -> LoadedModel:
        models = require("torchvision").models
        name, _, tag = self.torchvision.lower().partition(".")
        if name not in (names := models.list_models(models)):
            raise InputError(f"model.torchvision: {name} is no classifier; {suggest(name, names)}")
        if self.args.keys() & {"weights", "pretrained"}:
            raise InputError(
                f"model.args cannot choose weights; write torchvision: {name}.IMAGENET1K_V1, "
                "or give a file as model.weights"
            )
        # torchvision turns this on with its published weights, and a checkpoint does not show it.
        if checkpoint and name in _RESCALING and "transform_input" not in self.args:
            raise InputError(
                f"model.args: {name} needs transform_input: true if {checkpoint.name} is or was "
                "fine-tuned from torchvision's weights, and transform_input: false otherwise"
            )
        versions = models.get_model_weights(name).__members__
        if (version := versions.get(tag.upper() or "DEFAULT")) is None:
            raise InputError(f"model.torchvision: {name} has only {', '.join(versions)}")
        with blame(f"model.torchvision: loading {name}", DOWNLOAD_REMEDY):
            net = models.get_model(name, weights=None if checkpoint else version, **self.args)

        def published() -> Published:
            preset = version.transforms()
            resize = Resize(size=preset.resize_size[0], interpolation=preset.interpolation.value)
            crop = CenterCrop(size=preset.crop_size[0])
            return (resize, crop), normalization(preset.mean, preset.std)

        classes = version.meta["categories"]
        same_head = self.args.get("num_classes", len(classes)) == len(classes)
        return LoadedModel(self._fill(net, checkpoint), classes if same_head else None, published)


class Timm(Source):
    """A name in timm's registry, a repository on the Hugging Face hub, or a saved folder."""

    timm: FolderOrName
    args: Arguments

    def _load(self, checkpoint: Path | None, device: torch.device) -> LoadedModel:
        timm = require("timm")
        name = self.timm.removeprefix("timm/")
        if Path(name).is_absolute():
            name = f"local-dir:{name}"
        elif ":" not in name and "/" in name:
            name = f"hf-hub:{name}"
        elif ":" not in name and not timm.is_model(name):
            near = suggest(name, timm.list_models())
            remedy = near if near.endswith("?") else "see timm.list_models()"
            raise InputError(f"model.timm: {name} is unknown; {remedy}")
        if self.args.keys() & {"pretrained", "checkpoint_path"}:
            raise InputError("model.args cannot choose weights; give a file as model.weights")
        with blame(f"model.timm: loading {self.timm}", DOWNLOAD_REMEDY):
            net = timm.create_model(name, pretrained=not checkpoint, **self.args)

        config = net.pretrained_cfg
        same_head = net.num_classes == config.get("num_classes")
        if not checkpoint and not (same_head and net.num_classes):
            raise InputError(
                f"model.timm: the published weights of {self.timm} have no head for "
                f"{net.num_classes or 'any'} classes; give a trained checkpoint as model.weights"
            )
        names = _timm_classes(config) if same_head else None
        sizes = {"img_size": self.args["img_size"]} if "img_size" in self.args else {}
        published = partial(timm_steps, timm.data.resolve_model_data_config(net), **sizes)
        return LoadedModel(self._fill(net, checkpoint), names, published)


def _timm_classes(config: dict[str, Any]) -> list[str] | None:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if labels := config.get("label_names"):
        return [str(label) for label in labels]
    subset = infer_imagenet_subset(config)
    return list(ImageNetInfo(subset).label_descriptions()) if subset else None


def timm_steps(config: dict[str, Any], img_size: Any = None) -> Published:
    """The evaluation transform that timm makes from a data config."""
    size = img_size or config["input_size"][1:]
    height, width = (size, size) if isinstance(size, int) else size
    scaled = math.floor(height / config["crop_pct"]), math.floor(width / config["crop_pct"])
    squash = config["crop_mode"] == "squash"
    if not squash and (config["crop_mode"] != "center" or height != width):
        raise InputError(
            "preprocessing: pretrained cannot reproduce this model's padded or oblong crop; "
            "list the steps under data.prepare and preprocessing"
        )
    resize = Resize(size=scaled if squash else scaled[0], interpolation=config["interpolation"])
    return (resize, CenterCrop(size=(height, width))), normalization(config["mean"], config["std"])
