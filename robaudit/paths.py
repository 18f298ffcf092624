"""Paths as people type them."""

import os
from pathlib import Path


def typed_path(text: str | Path) -> Path:
    """With `~` expanded where it names a home. Raises ValueError, with the remedy."""
    if not str(text).strip():  # as from an unset variable; it would mean the current folder
        raise ValueError("is empty; name a file or folder")
    return Path(os.path.expanduser(text))  # noqa: PTH111 - Path's own raises for ~best.pt


def is_utf8(name: str | Path) -> bool:
    return str(name).encode(errors="replace").decode() == str(name)
