"""A folder of class folders."""

import os
from collections import Counter
from pathlib import Path

from robaudit.data.pictures import SUFFIXES, UNREADABLE, Picture
from robaudit.data.source import PathSource
from robaudit.data.stored import Stored, pick
from robaudit.errors import InputError
from robaudit.fields import listing
from robaudit.paths import is_utf8
from robaudit.results import store

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}


class Folder(PathSource):
    """A folder that holds a folder of images for each class."""

    def stored(self) -> Stored:
        root = self.existing()
        if not root.is_dir():
            raise InputError(
                f"data.path: {root} is no folder, and no .npz, .safetensors, .csv or .parquet "
                "file; convert it to one of these, or load it in a data.factory"
            )
        ids: list[str] = []
        strays: Counter[str] = Counter()
        unreadable = []
        for name in _files(root):
            suffix = Path(name).suffix.lower()
            if "/" in name and suffix in SUFFIXES:
                ids.append(name)
            else:
                strays[suffix or "no suffix"] += 1
                unreadable += [name] * ("/" in name and suffix in UNREADABLE)
        stems = {name.rpartition(".")[0] for name in ids}  # a camera saves each shot twice
        if lost := [name for name in unreadable if name.rpartition(".")[0] not in stems]:
            raise InputError(
                f"data.path: {root} has images in a format that cannot be read "
                f"({listing(sorted(lost), 3)}); convert them to PNG or JPEG, or move them away"
            )
        others = listing(f"{count:,} {suffix}" for suffix, count in strays.items())
        if not ids:
            raise InputError(
                f"data.path: {root} has no images in class folders (other files: {others}); "
                "lay them out as <class>/<image>, or name a CSV manifest or a Parquet file"
            )
        ids.sort(key=lambda name: name.split("/"))
        labels = [name.partition("/")[0] for name in ids]
        if {label.lower() for label in labels} <= _SPLITS and any(n.count("/") > 1 for n in ids):
            raise InputError(
                f"data.path: {root} holds splits ({listing(dict.fromkeys(labels))}), not classes; "
                "name the folder of one split"
            )
        return Stored(
            name=str(root),
            count=len(ids),
            blocks=lambda rows: (Picture.from_file(root / ids[row]) for row in rows),
            labels=pick(labels),
            classes=labels,
            ids=ids,
            notes=[f"Left out, as no image in a class folder: {others}."] if strays else [],
        )


def _files(folder: Path, above: tuple[Path, ...] = ()) -> list[str]:
    """Relative paths. Links are followed, unless they lead back up."""
    if (real := folder.resolve()) in above:
        return []
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise InputError(f"{folder}: cannot list this folder ({error.strerror})") from None
    if {store.INFO, store.EXAMINATION} <= {entry.name for entry in entries}:
        return []  # an audit's own counterexamples
    names = []
    for entry in entries:
        if entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir"):
            continue
        if not is_utf8(entry.name):
            raise InputError(f"{entry.path!r}: this name is not UTF-8; rename it")
        if entry.is_symlink() and not Path(entry).exists():
            raise InputError(f"{entry.path} is a link that leads nowhere; mend or remove it")
        if entry.is_dir():
            names += [f"{entry.name}/{name}" for name in _files(Path(entry), (*above, real))]
        else:
            names.append(entry.name)
    return names
