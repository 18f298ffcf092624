"""Names for audits, and file names that are safe on any system."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

_ROW_NUMBER = r"[0-9]{1,20}"
SAMPLE_STEM = re.compile(rf"{_ROW_NUMBER}|.*-[0-9a-f]{{16}}")


def slug(text: str) -> str:
    """Readable, but not unique."""
    return re.sub(r"[^A-Za-z0-9_.=+-]+", "_", text)[-80:].strip("._-") or "_"


def sample_stem(id: str) -> str:
    """A row number as it is. Any other id gains a digest, as two may have one slug."""
    if re.fullmatch(_ROW_NUMBER, id):
        return id
    return f"{slug(id)}-{sha256(id.encode()).hexdigest()[:16]}"


def checkpoint_names(paths: Sequence[Path]) -> list[str]:
    """Each path below their common folder, without its suffix unless that tells two apart."""
    root = os.path.commonpath([path.parent for path in paths])
    full = [path.relative_to(root) for path in paths]
    names = [path.with_suffix("") for path in full]
    uses = Counter([*names, *(path for path in full if path.suffix)])
    pairs = zip(names, full, strict=True)
    return [(name if uses[name] == 1 else path).as_posix() for name, path in pairs]
