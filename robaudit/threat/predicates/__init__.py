"""What counts as a success, and how far a model's outputs are from one."""

from typing import Annotated

from robaudit.fields import OneOf
from robaudit.threat.predicates.base import Predicate
from robaudit.threat.predicates.confident import Confident
from robaudit.threat.predicates.prediction import Misclassified, TargetReached
from robaudit.threat.predicates.python import Python
from robaudit.threat.predicates.score import Score
from robaudit.threat.predicates.top_k import OutsideTopK

AnyPredicate = Annotated[
    Predicate, OneOf(Misclassified, TargetReached, OutsideTopK, Confident, Score, Python)
]
