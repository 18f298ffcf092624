"""Sends rows through a model in batches that fit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from robaudit.user_code import is_out_of_memory


@dataclass
class Batches:
    size: int

    def slices(self, rows: int) -> Iterator[slice]:
        size = self.size
        return (slice(start, start + size) for start in range(0, rows, size))

    def map(self, work: Callable[[slice], list[Tensor]], rows: int) -> list[Tensor]:
        """Joins the results of `work` on even slices. Out of memory halves the size for good."""
        parts, done = [], 0
        while done < rows:
            left = rows - done
            count = -(-left // -(-left // self.size))
            try:
                parts.append(work(slice(done, done + count)))
                done += count
            except (RuntimeError, MemoryError) as error:
                if count == 1 or not is_out_of_memory(error):
                    raise
                self.size = count // 2
        return parts[0] if len(parts) == 1 else [torch.cat(p) for p in zip(*parts, strict=True)]
