"""Opens data as a spec would, for a model that is only described."""

import numpy as np
import torch
from PIL import Image
from pydantic import TypeAdapter

from robaudit.data import Data, ModelFacts

DATA = TypeAdapter(Data)


def open_data(path=None, *, outputs=3, channels=None, names=None, published=(), seed=0, **keys):
    data = DATA.validate_python(keys | ({"path": path} if path else {}))
    return data.open(ModelFacts(channels, names, published, lambda x: outputs), seed)


def read_all(samples):
    return torch.stack(samples.read(range(len(samples))))


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def as_floats(channels_last):
    return torch.from_numpy(channels_last).movedim(-1, -3) / 255


def write_npz(path, x, y=None, save=np.savez, **arrays):
    save(path, x=x, y=np.arange(len(x)) % 3 if y is None else y, **arrays)
    return path


def write_folders(root, names, each=2):
    for number, name in enumerate(names):
        (root / name).mkdir(parents=True)
        for index in range(each):
            image = Image.fromarray(pixels(6, 8, 3, seed=number * each + index))
            image.save(root / name / f"{index}.png")
    return root
