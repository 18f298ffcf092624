"""Settings for a process that robaudit has to itself. The Python API applies none of them."""

import ctypes
import gc
import platform
from importlib import import_module

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    """Import the heavy modules, and spare each model pass the allocator and the collector."""
    if platform.system() == "Linux" and hasattr(libc := ctypes.CDLL(None), "gnu_get_libc_version"):
        # By default glibc returns large blocks at once, so every pass faults its activations in.
        for size in (1 << 25, 1 << 30):  # older versions refuse the second
            libc.mallopt(_M_MMAP_THRESHOLD, size)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    gc.disable()
    try:
        import_module("robaudit.runner.subject")
        gc.freeze()
    finally:
        gc.enable()
