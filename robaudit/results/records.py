"""What is stored about a sample, a shard and an audit. A number that is not finite becomes null."""

from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import astuple

Outcome = Literal["clean_failure", "broken", "unbroken", "inconclusive", "not_applicable"]


class Displacement(Struct, gc=False):
    linf: float | None
    l2: float | None
    l1: float | None
    l0: int
    linear_gain: float | None


class Checks(Struct, gc=False):
    """A candidate's constraints, each tested on the input that was judged. None: not asked."""

    finite: bool
    in_domain: bool
    within_epsilon: bool
    round_trip: bool | None = None
    frozen_kept: bool | None = None
    whole_numbers: bool | None = None

    @property
    def passed(self) -> bool:
        return False not in astuple(self)


class Answer(Struct, gc=False):
    """What the user's model said. There is no prediction where an output is not finite."""

    prediction: int | None
    confidence: float | None
    outputs: list[float | None]


class Draws(Struct, gc=False):
    """How often a randomized model satisfied the predicate."""

    successes: int
    total: int


class Trial(Answer):
    """One candidate, as the judge saw it. `attack` is the stage that proposed it."""

    attack: str
    objective: str
    proposed: Displacement
    realized: Displacement
    loss_change: float | None
    checks: Checks
    success: bool
    draws: Draws | None = None


class Record(Struct, gc=False):
    """A line of samples.jsonl."""

    id: str
    label: int
    target: int | None
    outcome: Outcome
    clean: Answer
    probe: Trial | None  # None where the sample was not attacked
    final: Trial  # the clean input, with attack "clean", where the sample was not attacked
    counterexample: str | None = None  # its file, relative to the audit's folder
    counterexample_sha256: str | None = None
    smallest_epsilon: float | None = None  # an upper bound, over all the epsilons of the run
    survives_rounding: bool | None = None  # for a float counterexample on 8-bit data
    findings: list[str] = []  # the codes of findings about this sample


class Finding(Struct):
    code: str
    message: str


class Passes(Struct):
    forward: int = 0
    backward: int = 0


class Cost(Struct):
    passes: Passes = field(default_factory=Passes)
    seconds: float = 0.0

    def __add__(self, other: Cost) -> Cost:
        forward = self.passes.forward + other.passes.forward
        backward = self.passes.backward + other.passes.backward
        return Cost(Passes(forward, backward), self.seconds + other.seconds)


class Counterexample(Struct, gc=False):
    suffix: str
    content: bytes


class Shard(Struct):
    """One audit's answers for a slice of the samples."""

    records: list[Record]  # `counterexample` is left for the store to fill in
    counterexamples: dict[str, Counterexample]  # by sample id
    costs: dict[str, Cost]  # by stage, in the order run
    findings: list[Finding]  # one for each code that a record names


class AuditInfo(Struct, kw_only=True):
    """An audit's audit.json: all that is known of it, apart from its records."""

    name: str
    checkpoint: str | None
    norm: str
    epsilon: float
    objective: str
    samples: int  # how many records it has when it is complete
    input_shape: list[int] | None  # None for inputs of mixed sizes
    value_range: tuple[float | None, float | None]
    class_names: list[str]
    feature_names: list[str] | None
    spec: dict[str, Any]  # resolved, as JSON
    digests: dict[str, str]  # "weights", "data", "question" and others
    versions: dict[str, str]
    device: str
    plan: dict[str, Any]  # how the search was set up for this model
    findings: list[Finding]
    costs: dict[str, Cost]  # by stage, in the order run; their passes add up to the audit's
    seconds: float
