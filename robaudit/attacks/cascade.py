"""The self-pruning cascade: a short look at every sample, and long ones at the near misses.

`within` is the margin left over the most that any class's margin has moved, so it has no units.
A `Descent` is given its steps, its origin, its first step size and its first and last softness.
"""

from dataclasses import replace
from math import inf

from robaudit.attacks.base import Round, Stage
from robaudit.attacks.descent import Descent, Vertex
from robaudit.attacks.kicks import Kicks
from robaudit.attacks.square import RandomWindows

_MOST_CELLS, _MOST_MEMBERS = 256, 10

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
        Descent(25, "random", 1.5, (0.25, 0.01)),
        0.06,
        late=0.4,
        ways=2,
        restarts=2,
        enough=3,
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

# For an affine model, whose reach is known for every class before any job runs.
EXACT = Round("classes", Vertex(1), within=0, ways=2**31)

# On rugged ground, where short descents say little of what longer ones would find.
LONG_WALKS = (
    Round("classes", Descent(5, "clean", 2, (0.7, 0.3)), within=4, ways=9, survey=True),
    Round("classes", Descent(14, "clean", 2, (0.7, 0.1)), within=1.5, ways=3),
    Round("classes", Descent(14, "closest", 1.5, (0.5, 0.05)), within=0.6, ways=1),
)

# In a ravine, long steps cross from wall to wall. Short ones, with momentum, follow its floor.
_FOLLOW = Descent(40, "closest", 0.3, momentum=0.8)
DOWN_RAVINES = (
    Round("refine", _FOLLOW, within=3),
    Round("refine", replace(_FOLLOW, origin="clean", size=0.6), within=1.5, late=10, ways=3),
    Round("refine", replace(_FOLLOW, steps=120), within=1, late=4),
    Round("refine", replace(_FOLLOW, steps=300), within=0.3, late=1),
)

# For a predicate with one margin, which follows only the class that leads.
GUIDED = (
    Round("classes", Descent(5, "clean", 2, (0.5, 0.08)), ways=9, guided=True),
    Round("classes", Descent(8, "closest", 1, (0.2, 0.03))),
)

# For a sparse norm: many short descents, each of which begins on other elements.
SCATTERED = (
    Round("refine", Descent(10, "random", 2, (0.5, 0.03)), within=0.6, ways=4),
    Round("refine", Descent(12, "random", 2, (0.3, 0.02)), within=0.35, ways=3, restarts=3),
    Round("refine", Descent(15, "random", 2, (0.15, 0.01)), within=0.2, ways=2, restarts=6),
    Round("refine", Descent(25, "closest", 1, (0.1, 0.01)), within=0.1, ways=1),
)

# After a sign that gradients may mislead.
WITHOUT_GRADIENTS = (
    Round("square", RandomWindows(100, area=0.2, resume=True), within=1.0),
    Round("square", RandomWindows(1000, area=0.1, resume=True), within=0.15),
)

# After such a sign, too: a far class may be steep enough to win.
FAR_CLASSES = (
    Round("classes", Descent(1, "clean", soft=(0.4, 0.4)), ways=100, survey=True, forecast=0.35),
    Round("classes", Descent(10, "closest", 1, (0.3, 0.02)), within=0.2, ways=1),
)

# Where gradients cannot be believed. An estimated one costs a query for each block of the input.
FIRST_ESTIMATE = Round("estimate", Vertex(1), estimated=True)
FROM_OUTPUTS = (
    Round("estimate", Descent(0, "closest"), estimated=True),
    Round("estimate", Descent(2, "closest", size=1), within=0.3, estimated=True),
    Round("estimate", Vertex(1), within=0.2, ways=3, estimated=True),
    Round("square", RandomWindows(1000)),
    Round("square", RandomWindows(2000, area=0.1, resume=True), within=0.3),
)


def behind_leaders(members: int) -> list[Round]:
    """Where a class's score is the best of several `members`, toward each of the next ones."""
    step = Descent(4, "clean", 1, (0.3, 0.05))
    ranks = range(1, min(members, _MOST_MEMBERS))
    toward = [Round("classes", step, within=0.5, ways=3, runner_up=rank) for rank in ranks]
    return [*toward, Round("refine", Descent(15, "closest", 1, (0.15, 0.01)), within=0.1)]


def between_whole_numbers(cells: int) -> Round:
    """The best whole steps are seldom the best real ones, rounded."""
    return Round("square", Kicks(400, min(cells, _MOST_CELLS), varied=True), within=0.4)


def over_jumps(cells: int) -> tuple[Round, ...]:
    """Where the outputs jump, a gap says little of how far a success is until they are found."""
    cells = min(cells, _MOST_CELLS)
    return (
        Round("square", Kicks(2 * cells, cells)),
        Round("square", RandomWindows(100)),
        Round("refine", Descent(60, "random", 1, (0.4, 0.02), momentum=0.9), within=4, ways=3),
        Round("square", RandomWindows(500), within=3),
        Round("square", Kicks(500, cells, varied=True), within=3),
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
