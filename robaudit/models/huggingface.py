"""Image classifiers from Hugging Face's transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image

from robaudit.errors import InputError
from robaudit.fields import Arguments
from robaudit.models.checkpoints import read_checkpoint
from robaudit.models.libraries import DOWNLOAD_REMEDY, timm_steps
from robaudit.models.source import FolderOrName, LoadedModel, Published, Source, require
from robaudit.models.weights import entries, load_weights
from robaudit.steps import CenterCrop, Channels, Geometry, Normalize, Resize, Scale, Step, prepare
from robaudit.user_code import blame

_CONVNEXT_WARPS_FROM = 384


class Transformers(Source):
    """A repository on the hub, or a folder that `save_pretrained` wrote."""

    transformers: FolderOrName
    args: Arguments

    def _load(self, checkpoint: Path | None, device: torch.device) -> LoadedModel:
        library = require("transformers")
        auto, name = library.AutoModelForImageClassification, self.transformers
        options = {**self.args, "trust_remote_code": False}
        with _quiet(library), blame(f"model.transformers: loading {name}", DOWNLOAD_REMEDY):
            if checkpoint:
                config = library.AutoConfig.from_pretrained(name, **options)
                net = self._refill(auto.from_config(config, dtype=torch.float32), checkpoint)
            else:
                net, untrained, _ = _from_pretrained(auto, name, **options)
                if untrained:
                    raise InputError(
                        f"model.transformers: {name} has no weights that fit {min(untrained)}; "
                        "name a trained classifier, or give model.weights"
                    )
        names = [net.config.id2label.get(index) for index in range(net.config.num_labels)]
        named = all(names) and len(names) > 1 and names[0] != "LABEL_0"
        return LoadedModel(net, names if named else None, self._published)

    def _refill(self, net: Any, checkpoint: Path) -> Any:
        """`save_pretrained` gives some layers other names, which only its own loader maps back."""
        contents = read_checkpoint(checkpoint)
        try:
            load_weights(net, contents, checkpoint, self.weights_key)
        except InputError:
            stored = {key: entry.value for key, entry in entries(contents, checkpoint).items()}
            net, *misfits = _from_pretrained(type(net), None, config=net.config, state_dict=stored)
            if any(misfits) or self.weights_key:
                raise
        return net

    def _published(self) -> Published:
        library = require("transformers")
        remedy = "list the steps under data.prepare and preprocessing"
        with _quiet(library), blame(f"reading the image processor of {self.transformers}", remedy):
            hub = {key: self.args[key] for key in self.args.keys() & {"revision", "subfolder"}}
            processor = library.AutoImageProcessor.from_pretrained(
                self.transformers, trust_remote_code=False, **hub
            )
            if hasattr(processor, "data_config"):  # it wraps a timm model
                return timm_steps(processor.data_config)
            steps = _geometry(processor), _arithmetic(processor)
            if _reproduces(steps, processor):
                return steps
        name = type(processor).__name__
        raise InputError(f"preprocessing: pretrained cannot reproduce {name}; {remedy}")


def _from_pretrained(kind: Any, name: str | None, **options: Any) -> tuple[Any, list, list]:
    """The net, the tensors that the library left random, and those that it left unused."""
    fixed = {"dtype": torch.float32, "ignore_mismatched_sizes": True, "weights_only": True}
    net, report = kind.from_pretrained(name, output_loading_info=True, **options | fixed)
    untrained = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    return net, untrained, [*report["unexpected_keys"]]


@contextmanager
def _quiet(library: ModuleType) -> Iterator[None]:
    """Its progress bars and load reports would repeat for every checkpoint and worker."""
    log = library.logging
    verbosity, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(verbosity)
        if bars:
            log.enable_progress_bar()


def _geometry(processor: Any) -> tuple[Geometry, ...]:
    def sides(size: Any) -> Any:
        return size.get("shortest_edge") or (size["height"], size["width"])

    size = sides(processor.size) if processor.do_resize else None
    crop = sides(processor.crop_size) if getattr(processor, "do_center_crop", None) else None
    if size and (share := getattr(processor, "crop_pct", None)):
        if not crop and size >= _CONVNEXT_WARPS_FROM:
            size = size, size
        else:
            size, crop = int(size / share), crop or size
    interpolation: Any = Image.Resampling(processor.resample).name
    resize = [Resize(size=size, interpolation=interpolation)] if size else []
    return (*resize, CenterCrop(size=crop, round_down=True)) if crop else (*resize,)


def _arithmetic(processor: Any) -> tuple[Step, ...]:
    top = 255 * processor.rescale_factor if processor.do_rescale else 255
    steps: list[Step] = [Scale(to=(0, top))]
    if getattr(processor, "do_normalize", None):
        steps.append(Normalize(mean=processor.image_mean, std=processor.image_std))
    if getattr(processor, "include_top", None):  # EfficientNet divides twice
        steps.append(Normalize(mean=(0,), std=processor.image_std))
    if getattr(processor, "do_flip_channel_order", None):
        steps.append(Channels(order=(2, 1, 0)))
    return tuple(steps)


def _reproduces(steps: Published, processor: Any) -> bool:
    """A processor may run any code, so its settings are believed only after a trial on noise."""
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(331, 402, 3), dtype="u1"))
    theirs = processor(image, return_tensors="pt")["pixel_values"]
    ours = torch.tensor(np.array(prepare(steps[0], image))).permute(2, 0, 1)[None].float()
    for step in steps[1]:
        ours = step.apply(ours, (0, 255))
    # Resizing kernels round differently, by a level here and there.
    spread = theirs.std(dim=(2, 3)).mean()
    return ours.shape == theirs.shape and bool((ours - theirs).abs().mean() < 0.05 * spread)
