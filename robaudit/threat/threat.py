"""What the attacker may do, and what it must achieve."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BeforeValidator, Field, model_validator
from torch import Tensor

from robaudit.chance import Chance
from robaudit.data.samples import Samples
from robaudit.errors import InputError
from robaudit.fields import Number, Section, any_case
from robaudit.threat.encodings import AnyEncoding, Float
from robaudit.threat.norms import AnyNorm
from robaudit.threat.predicates import AnyPredicate
from robaudit.threat.predicates.base import Predicate, class_index
from robaudit.threat.predicates.prediction import Misclassified, TargetReached
from robaudit.threat.predicates.python import Python
from robaudit.threat.predicates.score import Score

MOST_EPSILONS = 64
TARGET_RULES = ("least_likely", "random", "from_data")

Epsilon = Annotated[Number, Field(ge=0, le=1e15)]  # its square must fit in float32


class Threat(Section):
    norm: AnyNorm
    epsilon: Epsilon | Annotated[list[Epsilon], Field(min_length=1, max_length=MOST_EPSILONS)]
    goal: Annotated[Literal["untargeted", "targeted"], BeforeValidator(any_case)] = "untargeted"
    target: int | str | None = None
    success: AnyPredicate | None = None
    encoding: AnyEncoding = Float()

    @model_validator(mode="before")
    @classmethod
    def _name_the_default(cls, fields: Any) -> Any:
        # Written out, so that leaving it out asks the same question as giving it.
        if not isinstance(fields, dict) or fields.get("success") is not None:
            return fields
        targeted = any_case(fields.get("goal")) == "targeted"
        return fields | {"success": TargetReached() if targeted else Misclassified()}

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.targeted and self.target is None:
            raise ValueError(f"a targeted goal needs a target: a class, {', '.join(TARGET_RULES)}")
        if not self.targeted and self.target is not None:
            raise ValueError("target is given, but the goal is untargeted; add goal: targeted")
        aimed = isinstance(self.success, Score) and self.success.of == "target"
        goals = ("targeted",) if aimed else self.predicate.goals
        if self.goal not in goals:
            raise ValueError(f"this success predicate needs goal: {goals[0]}; change one of them")
        return self

    @property
    def targeted(self) -> bool:
        return self.goal == "targeted"

    @property
    def predicate(self) -> Predicate:
        assert self.success is not None
        return self.success

    @property
    def objective(self) -> str:
        return self.predicate.objective(self.targeted)

    @property
    def epsilons(self) -> tuple[float, ...]:
        listed = self.epsilon if isinstance(self.epsilon, list) else [self.epsilon]
        return tuple(sorted(set(listed)))

    def code_digest(self) -> str:
        return self.success.function.code_digest() if isinstance(self.success, Python) else ""

    def targets(
        self, samples: Samples, rows: Sequence[int], clean_outputs: Callable[[], Tensor], seed: int
    ) -> Tensor | None:
        if self.target is None:
            return None
        labels, classes = samples.labels[list(rows)], len(samples.class_names)
        match any_case(self.target):
            case "least_likely":
                wrong = (
                    clean_outputs().cpu().scatter(1, torch.from_numpy(labels)[:, None], math.inf)
                )
                return wrong.argmin(dim=1)
            case "random":
                chance = Chance(seed, [samples.ids[row] for row in rows], "target")
                return (torch.from_numpy(labels) + chance.integers(1, classes)) % classes
            case "from_data":
                assert samples.targets is not None
                return torch.from_numpy(samples.targets[list(rows)])
        return torch.tensor([self.fixed_target(samples.class_names)] * len(rows))

    def fixed_target(self, class_names: list[str]) -> int | None:
        if self.target is None or any_case(self.target) in TARGET_RULES:
            return None
        return class_index(self.target, class_names, "threat.target")

    def check(self, samples: Samples) -> list[str]:
        """Refuses a threat that does not fit the data, and returns what is worth saying."""
        self.predicate.check(samples.class_names)
        if any_case(self.target) == "from_data" and samples.targets is None:
            raise InputError(
                "threat.target is from_data, but the data has no targets; "
                "add a `target` array or column, or name a class"
            )
        self.fixed_target(samples.class_names)
        low, high = float(samples.domain.low.min()), float(samples.domain.high.max())
        self._check_encoding(samples, high - low)
        notes = (self._check_epsilon(epsilon, high - low) for epsilon in self.epsilons if epsilon)
        return [note for note in notes if note]

    def _check_encoding(self, samples: Samples, span: float) -> None:
        name = self.encoding.name
        if self.encoding.eight_bit and (samples.feature_names or not math.isfinite(span)):
            raise InputError(
                f"threat.encoding: {name} is for inputs with one finite data.range, and not for "
                "tables; use float, and list whole-number features in data.whole"
            )
        shape = samples.read([0])[0].shape
        if self.encoding.images_only and (len(shape) != 3 or shape[0] not in (1, 3)):
            raise InputError(
                f"threat.encoding: {name} holds grey or RGB images, not inputs of shape "
                f"{list(shape)}; use uint8 or float"
            )

    def _check_epsilon(self, epsilon: float, span: float) -> str | None:
        if self.norm.is_box and epsilon >= span and (epsilon > span or epsilon == 1):
            raise InputError(
                f"threat.epsilon: {epsilon:g} lets any input become any other, since data.range "
                f"spans {span:g}; for {epsilon:g} of 255 levels, write {epsilon * span:g}/255"
            )
        if not self.encoding.eight_bit:
            return None
        levels = epsilon / span * 255
        whole = math.floor(levels * (1 + 1e-6))
        if whole == 0:
            raise InputError(
                f"threat.epsilon: {epsilon:g} is under one 8-bit level ({span / 255:g}), so only "
                "the clean input fits; raise it, or set threat.encoding to float"
            )
        if self.norm.is_box and not math.isclose(levels, whole, rel_tol=1e-6):
            return f"Epsilon {epsilon:g} is {levels:.2f} 8-bit levels, so {whole} levels fit."
        return None
