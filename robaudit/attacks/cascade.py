"""The self-pruning cascade: a short look at every sample, and long ones at the near misses.

`within` is the margin left over the most that any class's margin has moved, so it has no units.
A `Descent` is given its steps, its origin, its first step size and its first and last softness.
"""

from dataclasses import replace
from math import inf

from robaudit.attacks.base import Round, Stage
from robaudit.attacks.descent import Descent

STANDARD = (
    # Every sample, against all of its classes at once.
    Round("pgd", Descent(1, "closest", soft=(0.5, 0.5), blurs=(0.15, 0.15))),
    Round("pgd", Descent(2, "closest", 1.5, (0.5, 0.15), (0.12, 0.08), scaled=True)),
    Round("pgd", Descent(5, "closest", 2, (0.7, 0.08), (0.1, 0.02)), within=0.5),
    # One class at a time, since the nearest is not always the easiest.
    Round("classes", Descent(1, "clean", soft=(0.4, 0.4)), 0.6, ways=9, survey=True, forecast=0.35),
    Round("classes", Descent(4, "random", 2, (0.5, 0.08)), within=0.35, ways=5),
    # Near misses, by turns from their best point and afresh.
    Round("refine", Descent(10, "closest", 1, (0.15, 0.02)), 0.2, late=3, ways=2, enough=3),
    Round("refine", Descent(15, "random", 1.5, (0.4, 0.02)), 0.15, late=0.6, ways=3, enough=3),
    Round("refine", Descent(15, "closest", 2, (0.2, 0.01)), 0.1, late=0.5, ways=1, enough=3),
    Round(
        "refine",
        Descent(15, "clean", 0.6, (0.12, 0.02)),
        0.06,
        late=0.4,
        ways=2,
        enough=3,
        uneven=0.7,
        lead_in=Descent(10, size=1, soft=(0.8, 0.15)),
        wider=2,
    ),
    Round("refine", Descent(15, "closest", 1, (0.05, 0.01)), 0.04, late=0.25, ways=1, enough=3),
    Round("refine", Descent(20, "closest", 1, (0.05, 0.005), scaled=True), 0.02, late=0.1, ways=1),
    Round(
        "refine", Descent(25, "closest", 0.3, scaled=True, momentum=0.5), 0.008, late=0.04, ways=1
    ),
)

# In place of the first three, from a counterexample at the next larger epsilon.
_NEIGHBOURLY = (
    Round("pgd", Descent(0, "closest")),
    Round("pgd", Descent(2, "closest", 0.8, (0.2, 0.1), (0.12, 0.08), scaled=True)),
    replace(STANDARD[2], within=0.35),
)

# For a final sign-off: ever more restarts on ever fewer samples. Evenly softened descents tend to
# end alike wherever they start, so each round softens the layers in proportions of its own.
_RESTART = Descent(25, "patches", 1.3, (0.35, 0.006))
_POLISH = Descent(30, "closest", 0.7, (0.08, 0.004))
# Within, ways, rounds, and the restarts in each.
_NARROWING = (2, 1, 2, 1), (1, 2, 5, 1), (0.5, 1, 12, 2), (0.3, 1, 16, 2), (0.15, 1, 24, 3)
PERSISTENT = tuple(
    round
    for within, ways, rounds, restarts in _NARROWING
    for round in (
        *[Round("refine", _RESTART, within, ways, restarts, late=8 * within, uneven=0.7)] * rounds,
        Round("refine", _POLISH, within / 2, ways=1),
    )
)


def patient(rounds: tuple[Round, ...], factor: float) -> tuple[Round, ...]:
    """The same rounds, for samples `factor` times as far and for that many times the ways."""
    return tuple(
        replace(
            r,
            within=r.within * factor,
            ways=_more(r.ways, factor),
            enough=inf,
            late=inf,
            forecast=r.forecast * factor,
        )
        for r in rounds
    )


def with_head_start(rounds: tuple[Round, ...]) -> tuple[Round, ...]:
    return _NEIGHBOURLY + rounds[3:] if rounds[:3] == STANDARD[:3] else rounds


def _more(ways: int, factor: float) -> int:
    return max(ways, min(round(ways * factor), 9))


class Cascade(Stage):
    """`standard`, as a stage that a list can name."""

    name = "cascade"
    aliases = ("standard",)

    def rounds(self) -> tuple[Round, ...]:
        return STANDARD
