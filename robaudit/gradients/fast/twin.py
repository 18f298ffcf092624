"""Makes the copy. The search uses it only once it is shown to agree with the original."""

import copy
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from robaudit.classifier import Classifier
from robaudit.gradients.fast.convolution import Convolution, is_plain
from robaudit.gradients.fast.dense import reroute
from robaudit.gradients.fast.fuse import fuse
from robaudit.gradients.fast.kernels import has_kernels
from robaudit.gradients.fast.winograd import worth_tiling

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
# Casting costs more than bfloat16 saves below this many multiplications: for a sample, and on a
# CPU for each element that the model writes.
_WORTH_REDUCING, _DENSE_ENOUGH = 2e7, 30


def prefers_bfloat16(device: torch.device, products: float, written: float) -> bool:
    """A rule rather than a timing, because the choice can move an outcome."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8 and products >= _WORTH_REDUCING
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return native and products >= max(_WORTH_REDUCING, _DENSE_ENOUGH * written)


def fast_copy(
    classifier: Classifier, example: Tensor, reduced: bool, kernels: bool = True
) -> Callable[[Tensor], Tensor]:
    """With batch norm folded into convolutions, channels last and, if `reduced`, in bfloat16."""
    # The weights are shared until they are replaced, and the count of passes always.
    memo: dict[int, Any] = {id(classifier.passes): classifier.passes}
    for weight in classifier.parameters():
        memo[id(weight)] = nn.Parameter(weight.data, requires_grad=False)
    twin = copy.deepcopy(classifier, memo)
    calls = _layer_calls(twin, example)
    _fold_batch_norms(twin, calls)
    if example.dim() == 4:
        twin.to(memory_format=torch.channels_last)
    layers = [layer for layer, _, _ in calls if not isinstance(layer, _BATCH_NORMS)]
    # The first layer must see perturbations finer than bfloat16, and the last one sets the margin.
    ends = set(layers[:1] + layers[-1:])
    for layer in set(layers) - ends if reduced else ():
        layer.to(torch.bfloat16)
    if kernels:
        _use_kernels(twin.net, layers, torch.bfloat16 if reduced else torch.float32)
    if not reduced:
        return twin
    for layer in ends:
        layer.forward = _at_full_precision(layer.forward, example.device.type)
    return torch.autocast(example.device.type, torch.bfloat16)(twin.__call__)


def _use_kernels(net: nn.Module, layers: list[nn.Module], flow: torch.dtype) -> None:
    plain = [layer for layer in dict.fromkeys(layers) if has_kernels(flow) and is_plain(layer)]
    tiled = worth_tiling(plain)
    fuse(net, {layer: Convolution(layer, flow, layer in tiled) for layer in plain})
    for layer in layers:
        reroute(layer)


def _layer_calls(model: nn.Module, example: Tensor) -> list[tuple[nn.Module, Tensor, Tensor]]:
    """Each weighted layer that ran, with its input and output. Hooks follow any control flow."""
    calls = []
    hooks = [
        layer.register_forward_hook(lambda layer, given, made: calls.append((layer, *given, made)))
        for layer in model.modules()
        if type(layer) in (*_CONVOLUTIONS, *_BATCH_NORMS, nn.Linear)
    ]
    model(example)
    for hook in hooks:
        hook.remove()
    return calls


def _fold_batch_norms(model: nn.Module, calls: list[tuple[nn.Module, Tensor, Tensor]]) -> None:
    uses = Counter(layer for layer, _, _ in calls)
    # A result that was edited in place, as by a ReLU, is no longer what its layer made.
    makers = {id(made): layer for layer, _, made in calls if not made._version}
    folded = set()
    for norm, given, _ in calls:
        conv = makers.get(id(given))
        if not isinstance(norm, _BATCH_NORMS) or not isinstance(conv, _CONVOLUTIONS):
            continue
        if uses[norm] == uses[conv] == 1 and norm.running_var is not None:
            assert norm.running_mean is not None
            statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
            conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
            folded.add(norm)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if child in folded:
                setattr(parent, name, nn.Identity())


def _at_full_precision(forward: Callable, device_type: str) -> Callable[[Tensor], Tensor]:
    def run(x: Tensor) -> Tensor:
        with torch.autocast(device_type, enabled=False):
            return forward(x.float())

    return run
