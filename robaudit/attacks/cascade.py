"""The self-pruning cascade: a short look at every sample, and long ones at the near misses.

`within` is the margin left over the most that any class's margin has moved, so it has no units.
"""

from dataclasses import replace

from robaudit.attacks.base import Round, Stage
from robaudit.attacks.descent import Descent, Vertex
from robaudit.attacks.square import RandomWindows

NARROW, WIDE, FINE = (0.4, 0.02), (2.0, 0.05), (0.1, 0.005)

STANDARD = (
    Round("pgd", Descent(3, "closest", soft=(0.5, 0.1), blurs=(0.15, 0.1), scaled=True)),
    Round("pgd", Descent(3, "random", soft=(3.0, 0.5), blurs=(0.1, 0.05)), within=2.0),
    Round("classes", Descent(3, soft=(0.5, 0.1), scaled=True), within=0.6, ways=9),
    Round("classes", Descent(8, size=1, soft=WIDE), within=0.25, ways=5),
    Round("refine", Descent(15, "random", soft=NARROW, scaled=True), within=0.1, ways=3),
    Round("refine", Descent(25, "random", size=1, soft=NARROW), within=0.05, ways=3),
    Round("refine", Descent(25, "closest", size=0.5, soft=FINE), within=0.03, ways=1),
    Round("refine", Descent(60, "random", size=1, soft=NARROW), within=0.02, ways=2),
    Round("refine", Descent(40, "closest", 0.2, scaled=True, momentum=0.5), within=0.01, ways=1),
)

# For an affine model, whose reach is known for every class before any job runs.
EXACT = Round("classes", Vertex(1), within=0, ways=2**31)

# After a sign that gradients may mislead.
WITHOUT_GRADIENTS = (
    Round("square", RandomWindows(100, area=0.2, resume=True), within=1.0),
    Round("square", RandomWindows(1000, area=0.1, resume=True), within=0.15),
)

# Where each gradient costs a query for every block of the input.
FROM_OUTPUTS = (
    Round("estimate", Descent(0, "closest")),
    Round("estimate", Descent(2, "closest", size=1), within=0.3),
    Round("estimate", Vertex(1), within=0.3, ways=3),
    Round("square", RandomWindows(1000)),
    Round("square", RandomWindows(2000, area=0.1, resume=True), within=0.3),
)


def patient(rounds: tuple[Round, ...], factor: float) -> tuple[Round, ...]:
    """The same rounds, for samples `factor` times as far and for that many times the ways."""
    return tuple(replace(r, within=r.within * factor, ways=_more(r.ways, factor)) for r in rounds)


def _more(ways: int, factor: float) -> int:
    return max(ways, min(round(ways * factor), 9))


class Cascade(Stage):
    """`standard`, as a stage that a list can name."""

    name = "cascade"
    aliases = ("standard",)

    def rounds(self) -> tuple[Round, ...]:
        return STANDARD
