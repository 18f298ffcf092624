"""How a perturbation's size is measured."""

from typing import Annotated

from robaudit.fields import OneOf
from robaudit.threat.norms.base import Norm
from robaudit.threat.norms.l1 import L1
from robaudit.threat.norms.l2 import L2
from robaudit.threat.norms.linf import Linf

AnyNorm = Annotated[Norm, OneOf(Linf, L2, L1)]

__all__ = ["L1", "L2", "AnyNorm", "Linf", "Norm"]
