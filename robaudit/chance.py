"""Random numbers that belong to a sample, whatever it is batched or sharded with."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Chance:
    """One stream for each name, set by the seed, that name and the purpose."""

    seed: int
    names: Sequence[str]
    purpose: str

    def integers(self, low: int, high: int) -> Tensor:
        """One for each name. Stored runs hold targets drawn so, so the method must not change."""
        seeds = (_number(self.seed, name, self.purpose) for name in self.names)
        return torch.tensor([np.random.default_rng(seed).integers(low, high) for seed in seeds])

    def _streams(self) -> Iterator[np.random.Generator]:
        """Each lasts until the next is taken: setting a state is far quicker than seeding."""
        stream = np.random.Generator(np.random.PCG64(0))
        state: Any = stream.bit_generator.state
        for name in self.names:
            state["state"]["state"] = _number(self.seed, name, self.purpose)
            stream.bit_generator.state = state
            yield stream

    def uniform(self, *shape: int, like: Tensor) -> Tensor:
        """[names, *shape] of values in [0, 1), on the device of `like`."""
        values = np.empty((len(self.names), *shape), np.float32)
        for row, stream in zip(values, self._streams(), strict=True):
            stream.random(dtype=np.float32, out=row)
        return torch.from_numpy(values).to(like.device)

    def signs(self, *shape: int, like: Tensor) -> Tensor:
        count = prod(shape)
        words = np.stack([s.bit_generator.random_raw(-(-count // 64)) for s in self._streams()])
        bits = torch.from_numpy(np.unpackbits(words.view(np.uint8), axis=1, count=count))
        return bits.to(like.device).view(-1, *shape).float().mul_(2).sub_(1)


@contextmanager
def seeded_model(device: torch.device, *parts: object) -> Iterator[None]:
    """Seeds the global generators that a randomized model draws from, then restores them."""
    seed = _number(*parts) % 2**32
    numpy_state, python_state = np.random.get_state(), random.getstate()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)


def _number(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=16).digest())
