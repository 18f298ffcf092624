"""The release gate: its rules, and what each makes of an audit."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from msgspec import Struct
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from robaudit.errors import InputError
from robaudit.fields import Number, Section, SpecPath
from robaudit.results.binomial import fraction, lower_bound
from robaudit.results.compare import Baseline, Change
from robaudit.results.tally import Counts, Tally

Verdict = Literal["error", "fail", "inconclusive", "pass", "ungated"]  # the gravest first
MINIMUMS = ("min_clean_accuracy", "min_robust_accuracy", "min_class_robust_accuracy")


def _no_percent(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)? ?%", value):
        raise ValueError(
            f"give a share from 0 to 1 (for {value}, write {float(value[:-1]) / 100:g})"
        )
    return value


def _share(value: float) -> float:
    if not 0 <= value <= 1:
        hint = f"for {value:g}%, write {value / 100:g}" if 1 < value <= 100 else "such as 0.45"
        raise ValueError(f"give a share from 0 to 1 ({hint})")
    return value


def _confidence(value: float) -> float:
    # Below a half, the bound would lie above the measured rate and so loosen the gate.
    if not 0.5 <= value < 1:
        raise ValueError("give a confidence of at least 0.5 and under 1, such as 0.95")
    return value


Limit = Annotated[
    Number,
    BeforeValidator(_no_percent, json_schema_input_type=float | str),
    AfterValidator(_share),
    Field(json_schema_extra={"minimum": 0, "maximum": 1}),
]


class Gate(Section):
    """Rules that every audit of the run must meet."""

    min_robust_accuracy: Limit | None = None
    min_clean_accuracy: Limit | None = None
    min_class_robust_accuracy: Limit | None = None
    confidence: Annotated[Limit, AfterValidator(_confidence)] | None = None
    baseline: SpecPath | None = None
    max_drop: Limit | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _not_empty(cls, value: Any) -> Any:
        if value is None or value == "":
            raise ValueError("is empty; give it a value, or remove the line")
        return value

    @model_validator(mode="after")
    def _has_a_rule(self) -> Self:
        if self.max_drop is not None and self.baseline is None:
            raise ValueError("max_drop needs a baseline; add `baseline:` with an earlier run")
        if self.confidence and not self.minimums:
            raise ValueError(f"confidence applies to {', '.join(MINIMUMS)}; add one of them")
        if not self.minimums and self.baseline is None:
            raise ValueError("has no rule; add one such as `min_robust_accuracy: 0.45`")
        return self

    @model_serializer(mode="wrap")
    def _as_written(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if value is not None}

    @property
    def minimums(self) -> dict[str, float]:
        return {rule: limit for rule in MINIMUMS if (limit := getattr(self, rule)) is not None}


class Ruling(Struct):
    """One rule, applied to one audit."""

    rule: str
    verdict: Verdict
    limit: float
    value: float  # what was held against the limit, with inconclusive samples counted as broken
    message: str


def rulings(
    gate: Gate, tally: Tally, class_names: Sequence[str], change: Change | None
) -> Iterator[Ruling]:
    """`tally` must have no gap. `change` is from the gate's baseline."""
    groups: dict[str, dict[int | None, Counts]] = {
        "min_clean_accuracy": {None: Counts(tally.correct.total(), 0, tally.recorded)},
        "min_robust_accuracy": {None: tally.counts},
        "min_class_robust_accuracy": {
            label: counts for label, counts in tally.classes.items() if counts.total
        },
    }
    for rule, limit in gate.minimums.items():
        yield _minimum(rule, limit, gate.confidence, groups[rule], class_names)
    if change:
        yield _max_drop(gate.max_drop or 0.0, change)


def _decide(holds_if_broken: bool, holds_if_unbroken: bool) -> Verdict:
    return "pass" if holds_if_broken else "inconclusive" if holds_if_unbroken else "fail"


def _minimum(
    rule: str,
    limit: float,
    confidence: float | None,
    groups: dict[int | None, Counts],
    class_names: Sequence[str],
) -> Ruling:
    """Every group (a class, or None for all) must reach the limit. The ruling names the worst."""

    def measure(count: int, total: int) -> float:
        return lower_bound(count, total, confidence) if confidence else count / total

    spans = [
        (measure(counts.robust, counts.total), measure(counts.at_best, counts.total), label)
        for label, counts in groups.items()
    ]
    value, at_best, label = min([span for span in spans if span[1] < limit] or spans)
    verdict, counts = _decide(value >= limit, at_best >= limit), groups[label]
    message = fraction(counts.robust, counts.total)
    if label is not None:
        message = f"class {class_names[label]} has {message}"
    if confidence:
        message += f", at least {value:.2%} with {confidence * 100:g}% confidence"
    message += f"; needs {limit * 100:g}%"
    if verdict == "inconclusive":
        message += f", which hangs on {counts.doubtful:,} inconclusive"
    return Ruling(rule, verdict, limit, value, message)


def _max_drop(limit: float, change: Change) -> Ruling:
    old, new = change.old, change.new

    def drop(count: int) -> float:  # one division, so that a drop equal to the limit passes
        return (old.at_best * new.total - count * old.total) / (old.total * new.total)

    value = drop(new.robust)
    verdict = _decide(value <= limit, drop(new.at_best) <= limit)
    moved = (
        f"{'down' if value > 0 else 'up'} {abs(value) * 100:.2f} points" if value else "unchanged"
    )
    message = f"{moved} from {fraction(old.at_best, old.total)}; may drop {limit * 100:g} points"
    if verdict == "inconclusive":
        message += f", which hangs on {new.doubtful:,} inconclusive"
    return Ruling("max_drop", verdict, limit, value, message)


def preflight(
    gate: Gate | None,
    *,
    names: Iterable[str],
    labels: Sequence[int],
    target: int | None,
    digests: dict[str, str],
    spec_json: dict[str, Any],
    out: Path,
) -> list[str]:
    """Refuses, before any attack, a gate that could never pass. Returns notes to show."""
    if gate is None:
        return []
    # The target's own class is in no robustness figure.
    sizes = Counter(label for label in labels if label != target)
    available = (len(labels), sizes.total(), min(sizes.values(), default=0))
    for rule, size in zip(MINIMUMS, available, strict=True):
        if gate.confidence and rule in gate.minimums:
            _require_enough(rule, gate.minimums[rule], gate.confidence, size)
    if gate.baseline is None:
        return []
    baseline, epsilons = Baseline(gate.baseline, out), spec_json["threat"]["epsilon"]
    for name in names:
        for epsilon in epsilons if isinstance(epsilons, list | tuple) else [epsilons]:
            baseline.match(name, epsilon, digests, spec_json)
    return [f"Baseline: {gate.baseline}, with the same data, threat and attacks."]


def _require_enough(rule: str, limit: float, confidence: float, size: int) -> None:
    # The lower bound of a perfect score, in closed form.
    best = (1 - confidence) ** (1 / size) if size else 0.0
    if best >= limit:
        return
    where = " in the smallest class" if "class" in rule else ""
    remedy = "lower the limit or remove gate.confidence"
    if limit < 1:
        needed = math.ceil(math.log(1 - confidence) / math.log(limit))
        remedy = f"audit at least {needed:,} samples{where}, {remedy}"
    raise InputError(
        f"gate.{rule}: the sample is too small ever to pass. With {size:,} samples{where}, a "
        f"perfect score shows only {best:.2%} at confidence {confidence:g}, and the rule needs "
        f"{limit * 100:g}%; {remedy}"
    )
