"""What a model's outputs are like, as a few calls show."""

import torch
from torch import Tensor

from robaudit.classifier import Classifier
from robaudit.gradients.tape import Tape
from robaudit.gradients.traced import as_logits


def centred(values: Tensor, dim: int = 1) -> Tensor:
    return values - values.mean(dim=dim, keepdim=True)


def differ(first: Tensor, second: Tensor, share: float) -> bool:
    """By more than `share` of the spread of the outputs, and more than float32 rounding."""
    allowed = share * centred(first).abs().amax() + 1e-5 * first.abs().amax()
    return not (first - second).abs().amax() <= allowed


def are_probabilities(outputs: Tensor) -> bool:
    return bool(outputs.min() >= 0 and (outputs.sum(dim=1) - 1).abs().max() < 1e-2)


def noise_share(classifier: Classifier) -> float:
    """How much the outputs may honestly change with the size of the batch."""
    half = classifier.own_type is not None and classifier.own_type.element_size() < 4
    return 5e-2 if half else 2e-3


def find_tap(tape: Tape, scores: Tensor) -> tuple[int, bool]:
    """Where the logits lie in the trace, and whether the scores distort them.

    The logits are the earliest values that alone decide the outputs and rank the classes alike,
    or the last rescaling of those. Zero calls from the end is the outputs themselves.
    """
    rows, classes = scores.shape
    candidates = []
    for skipped, values in tape.bottlenecks():
        fits = values.numel() == rows * classes or (classes == 2 and values.numel() == rows)
        if skipped and fits and values.is_floating_point():
            logits = as_logits(values, rows)
            if logits.isfinite().all() and _ranks_alike(logits, scores):
                candidates.append((skipped, logits))
    if not candidates:
        return 0, False
    earliest = candidates[-1][1]
    if earliest.min() > 0 and _is_affine(earliest.log(), scores):  # as in a mean of softmaxes
        return 0, False
    tap = next(at for at, logits in candidates if _is_affine(earliest, logits))
    # One less a sigmoid has lost most of its digits long before it is zero.
    coarse = classes == 2 and are_probabilities(tape.output) and bool(tape.output.min() < 1e-3)
    return tap, coarse or not _is_affine(earliest, scores)


def _ranks_alike(logits: Tensor, scores: Tensor) -> bool:
    ordered = scores.gather(1, logits.argsort(dim=1))
    rises = ordered.diff(dim=1)
    return bool((rises >= 0).all() and (rises > 0).any())


def _is_affine(source: Tensor, result: Tensor) -> bool:
    """Whether `result` is `source` rescaled: as a whole but for a shift per row, or per class."""

    def fits(centre: int, over: tuple[int, ...]) -> bool:
        x, y = centred(source, centre), centred(result, centre)
        slope = (x * y).sum(over, keepdim=True) / x.square().sum(over, keepdim=True)
        return bool(torch.dist(slope.nan_to_num(0) * x, y) < 0.02 * y.norm())

    return fits(centre=1, over=(0, 1)) or fits(centre=0, over=(0,))
