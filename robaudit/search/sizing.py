"""Sizes of batches and shards. They come from rules, not timings, so that a run can be repeated."""

from dataclasses import dataclass

import torch

from robaudit.results.plan import Plan

# What one step costs even the smallest model, as multiplications for each element of its input.
_OVERHEAD = 300
# Multiplications that two CPU cores get through in half a minute. A step takes two passes.
_SHARD_WORK = 4e12
_GPU_SPEED = 50


@dataclass(frozen=True)
class Sizes:
    products: float  # multiplications in one pass of one sample
    written: float  # elements in all of its activations
    largest: float  # in the largest one
    elements: int  # in its input
    device: torch.device

    @property
    def witnesses(self) -> int:
        return 8 if self.products < 2e7 else 4

    @property
    def batch(self) -> int:
        """On a CPU the activations should stay in cache; a GPU must be kept busy."""
        if self.device.type == "cpu":
            return _between(8, 2**20 / self.largest, 512)
        return _between(16, 2**26 / self.largest, 4096)

    @property
    def wave(self) -> int:
        """Batches of jobs that a search holds, and packs full again at each step.

        For a light model, more would push the steps' own arithmetic out of a CPU's cache.
        """
        return _between(2, self.products / (5 * _OVERHEAD * self.elements), 8)

    @property
    def blocks(self) -> int:
        """Finite differences in an estimated gradient."""
        return min(self.elements, _between(48, self._work / 64 / self._pass, 4096))

    @property
    def segments(self) -> int:
        """In a line across the domain, along which the outputs are watched for jumps."""
        return _between(24, min(2e8 / self._pass, 2**19 / self.elements), 400)

    def shard(self, plan: Plan, steps: float) -> int:
        """For an attack of `steps` on the average sample."""
        passes = {"native": 2, "traced": 3, "estimated": 2}[plan.gradient] * steps * plan.draws
        passes += 2 * plan.blocks * ("gradient_unusable" in plan.distrust)
        held = 2**22 * (1 if self.device.type == "cpu" else 8) / self.elements
        return _between(2, min(held, self._work / (passes * self._pass)), 4096)

    @property
    def _pass(self) -> float:
        return self.products + _OVERHEAD * self.elements

    @property
    def _work(self) -> float:
        return _SHARD_WORK * (1 if self.device.type == "cpu" else _GPU_SPEED)


def _between(least: int, value: float, most: int) -> int:
    return max(least, min(int(value), most))
