"""Turns the failures of the user's code into messages."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from robaudit.errors import InputError

_NOT_THE_USERS = tuple(f"{Path(file).parent}{os.sep}" for file in (os.__file__, __file__))
_NO_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "_alloc_failed")


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an exception class for it in torch."""
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or (isinstance(error, RuntimeError) and any(s in str(error).lower() for s in _NO_MEMORY))
    )


@contextmanager
def blame(doing: str, remedy: str) -> Iterator[None]:
    """For the user's code, or a library that acts for them: its errors are theirs to fix."""
    try:
        yield
    except (Exception, SystemExit) as error:  # a training script may parse arguments on import
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users(f.filename)]
        where = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        cause = f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"
        if len(cause) > 500:  # TorchScript puts a whole traceback before the cause
            cause = f"{cause[:250]} ... {cause[-250:]}"
        raise InputError(f"{doing} failed{where} ({cause}); {remedy}") from error


def is_users(file: str) -> bool:
    installed = "site-packages" in file or "dist-packages" in file
    return not installed and not file.startswith(_NOT_THE_USERS) and Path(file).is_absolute()
