"""The deployed computation, from raw inputs to class scores."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import torch
from torch import Tensor, nn

from robaudit.errors import InputError
from robaudit.fields import Range
from robaudit.results.records import Passes
from robaudit.steps import OutputStep, Rounding, Step
from robaudit.steps.outputs import Output, is_single_logit, scores
from robaudit.user_code import blame

_SHAPE_REMEDY = (
    "check that data.mode, data.layout, data.features, data.prepare and preprocessing give what "
    "it takes"
)
# As autograd names the operations.
_SQUASHES = re.compile("(Log)?(Sigmoid|Softmax)")
_KEEPS_KIND = re.compile("View|Reshape|[Ss]queeze|Select|Slice|Index|Cat|Stack|Mean|Clone|ToCopy")


class Classifier(nn.Module):
    """Gives [N, K] scores of the kind that `output` declares. It freezes `net` in eval mode."""

    own_type: Tensor | None

    def __init__(
        self,
        net: nn.Module,
        preprocessing: Sequence[Step],
        postprocessing: Sequence[OutputStep],
        output: Output,
        value_range: Range,
    ) -> None:
        super().__init__()
        self.net = net
        self.output = output
        self.passes = Passes()
        self.rounds = any(isinstance(step, Rounding) for step in preprocessing)
        self.scripted = any(isinstance(layer, torch.jit.ScriptModule) for layer in net.modules())
        self.smooth = False  # whether rounding steps run their surrogate in the forward pass too
        self._tried = False
        self.postprocessing = tuple(postprocessing)
        self.preprocessing: list[tuple[Step, Range]] = []
        for step in preprocessing:
            self.preprocessing.append((step, value_range))
            value_range = step.range_after(value_range)

        # A net built in half or double precision takes only that. A buffer follows later casts.
        dtype = next((w.dtype for w in net.parameters() if w.is_floating_point()), torch.float32)
        own_type = None if dtype == torch.float32 else torch.empty(0, dtype=dtype)
        self.register_buffer("own_type", own_type, persistent=False)
        for weight in net.parameters():
            weight.requires_grad = False
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """Stays in eval mode."""
        try:
            return super().train(False)
        except NotImplementedError:  # from an exported module, whose mode is part of its graph
            for module in self.modules():
                module.training = False
            return self

    def name_classes(self, names: list[str] | None) -> list[str] | None:
        """The names of this classifier's outputs, given those of the net's."""
        for step in self.postprocessing:
            names = names and step.names_after(names)
        return names

    def forward(self, raw: Tensor) -> Tensor:
        found = self._scores(raw)
        if not self._tried:
            self._tried = True
            if is_single_logit(found, self.output):
                self._require_logit(raw[:1])
        return found

    def _require_logit(self, raw: Tensor) -> None:
        """A probability is never below 0, so as a logit it would make class 1 unbreakable."""
        node = None
        with torch.enable_grad(), suppress(InputError):  # some models run only without a gradient
            node = self._scores(raw.detach().clone().requires_grad_()).grad_fn
        while node and _KEEPS_KIND.search(node.name()):
            node = next(earlier for earlier, _ in node.next_functions if earlier)
        if node and (last := _SQUASHES.match(node.name())):
            kind = "log_probabilities" if last[1] else "probabilities"
            raise InputError(
                f"the model's single output comes from {last[0]}, so it is no logit; "
                f"set model.output: {kind}"
            )

    def _scores(self, raw: Tensor) -> Tensor:
        x, rows = raw, len(raw)
        for step, bounds in self.preprocessing:
            x = step.surrogate(x, bounds) if self.smooth else step.apply(x, bounds)
        if self.own_type is not None:
            x = x.to(self.own_type.dtype)
        if x is raw or x._is_view():  # the net may edit its input in place
            x = x.clone()
        with blame(f"running the model on a batch of shape {list(x.shape)}", _SHAPE_REMEDY):
            value = self.net(x)
        self.passes.forward += rows
        for last_step in self.postprocessing:
            value = last_step.apply(value, rows, self.output)
        return scores(value, rows, self.output).to(raw.device)
