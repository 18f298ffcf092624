"""Gradients from outputs alone."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robaudit.gradients.oracle import Oracle, Reading
from robaudit.threat.goal import Goal


@dataclass
class EstimatedOracle(Oracle):
    """Takes a finite difference of `stride` for each of at most `blocks` groups of elements."""

    blocks: int = 1
    stride: float = 0.0

    def read(
        self,
        points: Tensor,
        goal: Goal,
        blur: float | None = None,
        softness: float = 0.0,
        copies: int = 1,
    ) -> Reading:
        reading, space = self.look(points, goal, blur), self.space
        block = space.blocks(self.blocks)
        sizes, gradient = torch.bincount(block), torch.empty_like(points)
        for row, point in enumerate(points):
            # Each block moves the way that most of its elements have more room.
            votes = (space.high[0] - point >= point - space.low[0]) * 2.0 - 1
            upward = votes.new_zeros(len(sizes)).index_add_(0, block, votes) >= 0
            steps, drives = (upward * 2 - 1) * self.stride, []
            for some in torch.arange(len(sizes), device=points.device).split(self.batches.size):
                moved = (point + (block == some[:, None]) * steps[some, None]).clamp_(
                    space.low, space.high
                )
                drives.append(self.look(moved, goal[torch.full_like(some, row)], blur).drive)
            slopes = (torch.cat(drives) - reading.drive[row]) / goal.unit[row] / steps / sizes
            gradient[row] = slopes[block]
        return reading.with_gradient(gradient, goal.unit)
