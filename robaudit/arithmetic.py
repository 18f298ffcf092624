"""Holds torch to full precision and to repeatable kernels, whatever the user's code asked for."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import backends, nn


@contextmanager
def strict_arithmetic(model: nn.Module, device: torch.device) -> Iterator[None]:
    """`device` becomes the current one too, for a model that calls `.cuda()` itself."""
    cudnn: Any = backends.cudnn
    onednn: Any = backends.mkldnn
    families = backends.cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv, onednn.rnn
    # cuDNN's recurrent layers have no backward pass in eval mode.
    recurrent = any(isinstance(layer, nn.RNNBase) for layer in model.modules())
    with ExitStack() as undo:
        for owner, key, value in (
            *((family, "fp32_precision", "ieee") for family in families),
            (cudnn, "enabled", not recurrent),
            (cudnn, "benchmark", False),
            (cudnn, "deterministic", True),
        ):
            undo.callback(setattr, owner, key, getattr(owner, key))
            setattr(owner, key, value)
        # What a compiler fuses, a trace cannot see.
        undo.enter_context(torch.jit.optimized_execution(False))
        if "torch._dynamo" in sys.modules:  # else nothing is compiled, and it is slow to import
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        if device.type == "cuda":
            undo.enter_context(torch.cuda.device(device))
        yield
