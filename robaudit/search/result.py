"""What the judge has said of one sample under one epsilon."""

from dataclasses import dataclass, field
from math import inf

from robaudit.results.records import Counterexample, Trial


@dataclass
class Result:
    probe: Trial | None = None
    final: Trial | None = None
    margin: float = inf  # of the final trial
    counterexample: Counterexample | None = None
    survives_rounding: bool | None = None
    # Codes of findings, in the order met: those that make a survivor inconclusive, and the rest.
    doubts: dict[str, None] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)

    def offer(self, trial: Trial, margin: float, counterexample: Counterexample | None) -> None:
        """The first trial is the probe, and the best is the final one."""
        self.probe = self.probe or trial
        if self.final is None or (trial.success, -margin) > (self.final.success, -self.margin):
            self.final, self.margin, self.counterexample = trial, margin, counterexample
        if trial.prediction is None:
            self.doubt("non_finite_outputs")
        elif not trial.checks.passed:
            self.doubt("candidate_out_of_bounds")
        elif trial.draws and not trial.success and 2 * trial.draws.successes >= trial.draws.total:
            self.doubt("undecided_draws")

    def doubt(self, code: str) -> None:
        self.doubts[code] = None
