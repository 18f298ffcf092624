"""Drafts a spec from a user's checkpoint and data. What they do not tell becomes a TODO."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter

from robaudit.data import Data
from robaudit.data.pictures import Picture
from robaudit.data.stored import Stored
from robaudit.document import Document
from robaudit.errors import InputError
from robaudit.fields import listing
from robaudit.models import Factory, Torchvision
from robaudit.models.checkpoints import file_kind, list_checkpoints, read_checkpoint
from robaudit.models.weights import entries

ENOUGH_SAMPLES = 1000


def draft(folder: Path, weights: Path, data: Path, factory: str | None) -> str:
    stored = TypeAdapter[Any](Data).validate_python({"path": data}).stored()
    if not stored.count:
        raise InputError(f"{data} holds no samples; give data that has some")
    model = list(_model(folder, weights, factory))
    data_lines, epsilon = _data(stored)
    lines = [
        "# Settle each TODO, and then try: robaudit check THIS_FILE",
        "model:",
        *(f"  {line}" for line in model),
        "  # output: probabilities  # if the model ends in a softmax or sigmoid",
        "data:",
        f"  path: {_relative(data, folder)}",
        *(f"  {line}" for line in data_lines),
        "# TODO: preprocessing is required, and only your training code knows it. Write one of:",
        "# preprocessing:",
        "#   - normalize: {mean: [...], std: [...]}",
        "# preprocessing: []          # the model takes raw inputs",
        "# preprocessing: pretrained  # as torchvision, timm or transformers publishes it",
        "threat:",
        "  norm: linf",
        f"  {epsilon}",
    ]
    # Names from the user's files stand in comments, and must not end one.
    return "".join("".join(c if c.isprintable() else " " for c in line) + "\n" for line in lines)


def _relative(path: Path, folder: Path, suffix: str = "") -> str:
    text = Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix()
    is_plain = re.fullmatch(r"[\w./][\w./-]*[./][\w-]+", text)
    return text + suffix if is_plain else json.dumps(text + suffix, ensure_ascii=False)


def _model(folder: Path, weights: Path, factory: str | None) -> Iterator[str]:
    if not factory and (library := _library_of(weights / "config.json")):
        yield f"{library}: {_relative(weights, folder)}"
        return
    first = list_checkpoints(weights.absolute())[0]
    if not factory and file_kind(first) in ("pt2", "torchscript"):
        yield "# TODO: loading an exported file can run code. If you trust this one, uncomment:"
        yield f"# exported: {_relative(first, folder)}"
        return

    sets = defaultdict(list)
    for name, (home, value) in entries(read_checkpoint(first), first).items():
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        if is_float and "running_" not in name and "optim" not in home:
            sets[home].append(value)
    sizes = {home: sum(map(torch.numel, values)) for home, values in sets.items()}
    twins = [home for home, size in sizes.items() if size == max(sizes.values())]

    if factory:
        file, _, name = factory.rpartition(":")
        is_file = file.endswith(".py")
        yield f"factory: {_relative(Path(file), folder, f':{name}') if is_file else factory}"
        source = Document({"factory": factory}, Path.cwd(), "--factory").validate(Factory)
        source.factory.load()  # a wrong name is an error now, and no TODO
        try:
            source.load(first)
        except InputError as error:
            yield f"# TODO: {error}"
    elif twins and (found := _torchvision_model(first, twins[0], sets[twins[0]])):
        yield f"torchvision: {found[0]}  # TODO: confirm; every tensor fits this architecture"
        yield f"args: {{num_classes: {found[1]}}}"
    else:
        yield "# TODO: name what builds the model, or use torchvision or timm instead:"
        yield "# factory: model.py:Net"
        yield "# args: {}"
    yield f"weights: {_relative(weights, folder)}"
    if len(twins) > 1 and not factory:
        yield f"# weights_key: {twins[0]}  # TODO: choose from {listing(twins)}"


def _library_of(config: Path) -> str | None:
    """Which library saved the folder that holds this file."""
    text = config.read_bytes() if config.is_file() else b""
    marks = {"transformers": b'"transformers_version"', "timm": b'"pretrained_cfg"'}
    return next((library for library, mark in marks.items() if mark in text), None)


def _torchvision_model(
    checkpoint: Path, key: str, parameters: list[torch.Tensor]
) -> tuple[str, int] | None:
    """Its name and number of classes. Published parameter counts narrow down what to try."""
    from torchvision import models

    count = sum(map(torch.numel, parameters))
    heads = {(len(weight), weight.shape[1]) for weight in parameters if weight.ndim > 1}
    for name in models.list_models(models):
        published = models.get_model_weights(name).DEFAULT.meta["num_params"]
        for classes, width in heads:
            if count + (1000 - classes) * (width + 1) == published:
                args = {"num_classes": classes}
                try:
                    Torchvision(torchvision=name, args=args, weights_key=key).load(checkpoint)
                except InputError:
                    continue
                return name, classes
    return None


def _data(stored: Stored) -> tuple[list[str], str]:
    """Its lines under `data`, and a line for epsilon."""
    rows = np.arange(min(stored.count, 200))
    block = next(iter(stored.blocks(rows)))
    classes = sorted(set(map(str, stored.label_names or stored.classes or stored.labels(rows))))
    kind = "image files" if isinstance(block, Picture) else f"arrays of {list(block.shape[1:])}"
    lines = [f"# {stored.count:,} {kind}, with the classes {listing(classes)}"]
    if stored.count > ENOUGH_SAMPLES:
        lines.append(f"draw: {ENOUGH_SAMPLES}  # remove this line to audit them all")
    if not stored.label_names and not all(name.isdigit() for name in classes):
        lines.append("# classes: [...]  # TODO: in the model's order, unless that is alphabetical")

    if isinstance(block, Picture):
        lines.append("# prepare: [{resize: 256}, {center_crop: 224}]  # TODO: as in evaluation")
    if isinstance(block, Picture) or (block.dtype == np.uint8 and block.ndim > 2):
        return lines, "epsilon: 8/255  # TODO: 8 levels in each pixel is common; choose your own"
    if block.dtype.kind in "iuf" and not 0 <= block.min() <= block.max() <= 1:
        seen = f"the first values run from {block.min():.4g} to {block.max():.4g}"
        lines.append(f"# TODO: {seen}. Give the legal range, or undo a normalization:")
        names = [json.dumps(name) for name in (stored.feature_names or ())[:1]]
        bounds = f"{{{names[0]}: [low, high], others: [low, high]}}" if names else "[low, high]"
        lines += [f"# range: {bounds}", "# normalized: {mean: [...], std: [...]}"]
    return lines, "# epsilon: ...  # TODO: the largest change to any value, in the data's raw units"
