"""The samples of an audit, however they are stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from robaudit.threat.domain import Domain


@dataclass(frozen=True)
class Samples:
    """Position `i` in each sequence is the audit's sample `i`. Inputs are read on demand."""

    ids: Sequence[str]
    labels: NDArray[np.int64]
    targets: NDArray[np.int64] | None  # for `threat.target: from_data`
    class_names: list[str]  # one for each of the classifier's outputs
    feature_names: list[str] | None  # for a table
    domain: Domain
    eight_bit: bool  # the stored values are 8-bit levels, scaled to the domain
    shape: tuple[int, ...] | None  # of one input; None where sizes are mixed
    digest: str  # of the ids, labels, targets and stored inputs, wherever they lie on disk
    notes: list[str]  # what was inferred and is worth showing, such as the class map
    read: Callable[[Sequence[int]], list[Tensor]]  # clean float32 inputs: raw units, channels first

    def __len__(self) -> int:
        return len(self.ids)
