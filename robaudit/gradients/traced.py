"""Gradients of what the model computed, whatever it told autograd."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from robaudit.gradients.oracle import PLAIN, Oracle
from robaudit.gradients.replay import replay
from robaudit.gradients.tape import Tape
from robaudit.threat.goal import Goal
from robaudit.threat.predicates.base import Case


@dataclass
class TracedOracle(Oracle):
    tap: int = 0  # how many operations from the end the scores are taken

    def forward(
        self, batch: Tensor, case: Case, mode: AbstractContextManager = PLAIN
    ) -> tuple[Tensor, Tensor]:
        smooth = getattr(self.model, "smooth", False)
        if not (batch.requires_grad or self.tap or smooth):
            return super().forward(batch, case)
        # The replay then draws the same noise as the recording.
        with torch.random.fork_rng([batch.device] if batch.is_cuda else [], self.draws > 1):
            tape = Tape(self.model, batch)
        self.passes.forward += len(batch)
        with torch.enable_grad(), mode:  # what has a gradient is what a replay can smooth
            leaf = batch if batch.requires_grad else batch.detach().requires_grad_()
            result = replay(tape, leaf, self.tap, smooth)
        scores = as_logits(result, len(batch)).log_softmax(1) if self.tap else case.scores(result)
        return tape.output, scores

    def scores(self, points: Tensor, goal: Goal, outputs: Tensor) -> Tensor:
        return self._heard(points, goal)[1] if self.tap else goal.case.scores(outputs)


class ScriptOracle(TracedOracle):
    """TorchScript runs its layers out of Python's sight, so only a trace can soften them."""

    def forward(
        self, batch: Tensor, case: Case, mode: AbstractContextManager = PLAIN
    ) -> tuple[Tensor, Tensor]:
        kind = Oracle if mode is PLAIN else TracedOracle
        return kind.forward(self, batch, case, mode)


def as_logits(values: Tensor, rows: int) -> Tensor:
    """One logit stands for two classes."""
    values = values.double().reshape(rows, -1)
    return values if values.shape[1] > 1 else torch.cat([torch.zeros_like(values), values], dim=1)
