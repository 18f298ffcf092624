"""Makes inputs that nothing was tuned on: shifted digits in every format, and synthetic photos."""

import shutil
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import yaml
from common import QUICKSTART, ROOT
from PIL import Image
from safetensors.torch import load_file, save_file

from robaudit.runner.subject import Loader
from robaudit.spec_file import read_spec

SAMPLE_MODELS = ROOT / "sample_models"


def digits(count: int) -> tuple[np.ndarray, np.ndarray]:
    stored = np.load(SAMPLE_MODELS / "digits.npz")
    images, labels, random = stored["x"], stored["y"], np.random.default_rng(0)
    rows = np.arange(count) % len(labels)
    shifted = [np.roll(images[row], random.integers(-2, 3, 2), axis=(1, 2)) for row in rows]
    return np.stack(shifted), labels[rows]


def digit_dataset(count: int) -> torch.utils.data.Dataset:
    images, labels = digits(count)
    inputs = torch.from_numpy(images) / 255
    return torch.utils.data.TensorDataset(inputs, torch.from_numpy(labels))


def digit_data(folder: Path, source: str, count: int) -> dict:
    """Writes `count` digits as that kind of source, and returns the spec's `data`."""
    if source == "dataset":
        return {"factory": f"{__file__}:digit_dataset", "args": {"count": count}}
    path = folder / f"digits-{count}.{source}"
    if path.exists():
        return {"path": str(path)}
    images, labels = digits(count)
    if source == "npz":
        np.savez_compressed(path, x=images, y=labels)
    elif source == "parquet":
        import pyarrow
        import pyarrow.parquet

        column = [{"bytes": _png(image), "path": None} for image in images]
        pyarrow.parquet.write_table(pyarrow.table({"image": column, "label": labels}), path)
    else:
        pictures = path.with_suffix(".folder")
        files = [pictures / str(label) / f"{row}.png" for row, label in enumerate(labels)]
        for file, image in zip(files, images, strict=True):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(_png(image))
        if source == "csv":
            lines = (f"{file},{label}\n" for file, label in zip(files, labels, strict=True))
            path.write_text("file,label\n" + "".join(lines))
    return {"path": str(path)}


def digit_spec(folder: Path, count: int, source: str = "npz") -> dict:
    spec = yaml.safe_load(QUICKSTART.read_text().replace("../sample_models", str(SAMPLE_MODELS)))
    del spec["gate"]
    return spec | {"data": digit_data(folder, source, count)}


def checkpoints(folder: Path, count: int) -> Path:
    """Slightly different copies of the robust sample model."""
    path = folder / f"checkpoints-{count}"
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    state = load_file(SAMPLE_MODELS / "robust.safetensors")
    for epoch in range(count):
        nudged = {key: value * (1 + epoch / 1000) for key, value in state.items()}
        save_file(nudged, path / f"epoch-{epoch}.safetensors")
    return path


def photo_spec(folder: Path, model: dict, count: int, epsilon: float) -> dict:
    """Smooth noise at 224 px, labelled with the model's own predictions."""
    coarse = torch.rand(count, 3, 14, 14, generator=torch.Generator().manual_seed(0))
    images = (F.interpolate(coarse, 224, mode="bicubic").clamp(0, 1) * 255).round().byte()
    path = folder / "photos.npz"
    np.savez(path, x=images.numpy(), y=np.zeros(count, np.int64))
    spec = {
        "model": model,
        "data": {"path": str(path), "prepare": []},
        "preprocessing": [{"normalize": {"mean": [0.5] * 3, "std": [0.25] * 3}}],
        "threat": {"norm": "linf", "epsilon": epsilon},
    }
    classifier = Loader(read_spec(written(folder, spec))).load(None).classifier
    np.savez(path, x=images.numpy(), y=classifier(images / 255).argmax(dim=1).numpy())
    return spec


def written(folder: Path, spec: dict) -> Path:
    path = folder / "spec.yaml"
    path.write_text(yaml.safe_dump(spec))
    return path


def _png(image: np.ndarray) -> bytes:
    file = BytesIO()
    Image.fromarray(image[0]).save(file, "png")
    return file.getvalue()
