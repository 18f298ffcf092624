"""What each stage costs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter

from robaudit.results.records import Cost, Passes


@dataclass
class Meter:
    passes: Passes  # the classifier's running count
    costs: dict[str, Cost] = field(default_factory=dict)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        forward, backward, start = self.passes.forward, self.passes.backward, perf_counter()
        yield
        passes = Passes(self.passes.forward - forward, self.passes.backward - backward)
        self.costs[name] = self.costs.get(name, Cost()) + Cost(passes, perf_counter() - start)
