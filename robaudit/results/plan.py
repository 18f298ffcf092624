"""How the search is set up for one model. It is stored, so that every shard follows the same."""

from typing import Literal

from msgspec import Struct

from robaudit.results.records import Cost, Finding


class Plan(Struct, kw_only=True):
    kind: str  # what the outputs really are: logits, probabilities or log_probabilities
    batch_size: int
    wave: int = 2  # batches of jobs that a search holds at once
    shard_size: int = 1
    draws: int = 1  # gradients averaged for each step; above 1, the model is randomized
    gradient: Literal["native", "traced", "estimated"] = "native"
    tap: int = 0  # operations from the end of a trace to the scores before they were squashed
    jitter: float = 0.0  # gradients are averaged over input noise of this share of epsilon
    blocks: int = 1  # how many finite differences an estimated gradient takes
    widths: list[list[float]] = []  # for each epsilon, how far it moves each activation layer
    copy: Literal["original", "float32", "bfloat16"] = "original"
    kernels: bool = True  # whether that copy's layers are fused and rerouted, where they can be
    noise: float = 0.0  # how far bfloat16 moves a margin, over the spread of the scores
    affine: bool = False
    curved: bool = False  # its activations are not, or not all, of ReLU's kind
    periodic: bool = False  # a near hollow says nothing of the next one
    rugged: bool = False  # descents keep gaining long after their first step
    narrow: bool = False  # the ground has ravines, down which only many short steps get far
    ranks: bool = False  # its first layer reads the extremes or medians of the input
    decides: bool = False  # it compares, rounds or picks, or may do so outside torch
    jumps: bool = False  # the outputs have steps, which no gradient shows
    branches: list[int] = []  # among the first samples, one for each way through the model
    sparse: bool = False  # the norm makes each choice of a few elements a local optimum
    whole: bool = False  # some features move only in whole steps
    guided: bool = False  # the predicate's one margin hides which class is the easiest
    members: int = 1  # a score is the best of up to this many others
    votes: bool = False  # it mixes squashed scores, as an ensemble of probabilities does
    wary: bool = False  # prune late, and search without gradients too
    patience: float = 1.0  # prune only samples this many times as far as usual
    stride: float = 0.0  # of the finite difference that checks a sample's gradient
    usual_error: float = 0.0  # of that difference, on this model
    error_limit: float = 1.0  # above which a repaired gradient is not believed
    distrust: list[str] = []  # codes of the findings that make every survivor inconclusive


class Examination(Struct):
    plan: Plan
    findings: list[Finding]
    cost: Cost
    seeded: list[list[float | None]] = []  # a randomized model's first outputs, if a seed sets them
    traces: dict[str, str] = {}  # a digest of one pass, by the device and torch that made it

    @property
    def trusted(self) -> bool:
        return not self.plan.distrust
