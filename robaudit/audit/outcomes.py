"""Derives each sample's records from what the judge has said. No outcome is ever assigned."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from robaudit.results.records import (
    Answer,
    Checks,
    Counterexample,
    Displacement,
    Outcome,
    Record,
    Trial,
)
from robaudit.search.result import Result


@dataclass(frozen=True)
class Sample:
    name: str
    label: int
    target: int | None
    clean: Answer
    failed: bool  # the predicate holds with no perturbation
    results: Sequence[Result]  # by rising epsilon

    def records(
        self, epsilons: Sequence[float], objective: str, distrust: Sequence[str]
    ) -> Iterator[tuple[Record, Counterexample | None]]:
        """One for each epsilon. A counterexample serves every larger one that has none."""
        broken = (e for e, r in zip(epsilons, self.results, strict=True) if r.counterexample)
        smallest = 0.0 if self._outcome(None, ()) == "clean_failure" else next(broken, None)
        best = Result()
        for own in self.results:
            best = best if best.counterexample and not own.counterexample else own
            # What was not attacked, and is not settled either, had no finite outputs when clean.
            doubts = [*own.doubts, *distrust] if own.probe else ["non_finite_outputs"]
            outcome = self._outcome(best.counterexample, doubts)
            findings = [*own.notes, *(doubts if outcome == "inconclusive" else ())]
            record = Record(
                id=self.name,
                label=self.label,
                target=self.target,
                outcome=outcome,
                clean=self.clean,
                probe=own.probe,
                final=best.final or self._untouched(objective),
                smallest_epsilon=smallest,
                survives_rounding=best.survives_rounding,
                findings=list(dict.fromkeys(findings)),
            )
            yield record, best.counterexample

    def _outcome(self, counterexample: Counterexample | None, doubts: Sequence[str]) -> Outcome:
        if self.target == self.label:
            return "not_applicable"
        if self.failed:
            return "clean_failure"
        if counterexample:
            return "broken"
        return "inconclusive" if doubts else "unbroken"

    def _untouched(self, objective: str) -> Trial:
        nothing, checks = Displacement(0.0, 0.0, 0.0, 0, 0.0), Checks(True, True, True)
        heard = self.clean.prediction, self.clean.confidence, self.clean.outputs
        success = self.failed and self.target != self.label
        return Trial(*heard, "clean", objective, nothing, nothing, 0.0, checks, success)
