"""Rounds that are added for what the examination found in a model or threat."""

from dataclasses import replace

from robaudit.attacks.base import Round
from robaudit.attacks.descent import Descent, Vertex
from robaudit.attacks.kicks import Kicks
from robaudit.attacks.square import RandomWindows

_MOST_CELLS, _MOST_MEMBERS = 256, 10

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

# The edge of the ball may lie in a ripple's trough. From just inside it, steps shorter than the
# ripple take each element to a crest.
ONTO_CRESTS = tuple(
    Round("refine", Descent(8, "closest", inset / 4, inset=inset), within=1, sharp=True)
    for inset in (0.025, 0.05, 0.1, 0.2, 0.4)
)

# An input's extreme moves only when all its rivals do, as whole windows can make them.
PAST_EXTREMES = Round("square", RandomWindows(1000))

# Until a sure member is turned, a gap says nothing of what turning it would gain. Momentum keeps it
# turned while the others are worked on.
_CANVASS = Descent(20, "closest", 0.5, (0.4, 0.02), momentum=0.7)
AMONG_VOTERS = (
    Round("refine", _CANVASS, ways=3),
    Round("refine", replace(_CANVASS, origin="clean"), within=0.3, ways=3),
)

# For a predicate with one margin, which follows only the class that leads.
GUIDED = (
    Round("classes", Descent(5, "clean", 2, (0.5, 0.08)), ways=9, guided=True),
    Round("classes", Descent(8, "closest", 1, (0.2, 0.03))),
)

# For a sparse norm, under which a descent keeps to the few elements that it began on. Chance picks
# those, or a larger budget does, which shows the elements that gain only together.
_DRAWN_IN = Round(
    "refine",
    Descent(8, "clean", 0.5, (0.1, 0.02)),
    within=0.4,
    ways=2,
    uneven=1,
    wider=3,
    lead_in=Descent(8, size=1, soft=(1, 0.15)),
)
SCATTERED = (
    Round("refine", Descent(10, "random", 2, (0.5, 0.03)), within=0.6, ways=4),
    *[_DRAWN_IN] * 4,
    Round("refine", Descent(12, "random", 2, (0.3, 0.02)), within=0.2, ways=3, restarts=3),
    Round("refine", Descent(15, "random", 2, (0.15, 0.01)), within=0.12, ways=2, restarts=6),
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


def along_branches(count: int) -> list[Round]:
    """A branch that the model turns away from, or never took, may be the easier to fool."""
    walk = Descent(20, size=0.7, soft=(0.2, 0.01), momentum=0.5)
    # Steering alone is not enough: it would make a gate on confidence sure of the right class.
    return [
        Round("classes", walk, ways=ways, branch=branch, steered=steered)
        for steered, ways in ((True, 3), (False, 9))
        for branch in range(count)
    ]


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
