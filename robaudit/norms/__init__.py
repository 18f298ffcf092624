"""How a perturbation's size is measured."""

from typing import Annotated

from robaudit.fields import OneOf
from robaudit.norms.base import Norm
from robaudit.norms.l1 import L1
from robaudit.norms.l2 import L2
from robaudit.norms.linf import Linf

AnyNorm = Annotated[Norm, OneOf(Linf, L2, L1)]

__all__ = ["L1", "L2", "AnyNorm", "Linf", "Norm"]
