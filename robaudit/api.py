"""Audits from Python. They run the command's own code, and leave the caller's state alone."""

import gc
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from robaudit import models
from robaudit.chance import seeded_model
from robaudit.data import InMemory
from robaudit.document import Document
from robaudit.errors import InputError
from robaudit.fields import Section
from robaudit.models.copying import copied
from robaudit.models.factory import unwrapped
from robaudit.paths import typed_path
from robaudit.runner.run import Result, Watcher, execute
from robaudit.spec import Spec
from robaudit.spec_file import read_spec, spec_from_mapping
from robaudit.user_modules import callers_modules_kept

Keys = Mapping[str, Any]


def run_spec(spec: str | Path | Keys, *, out: str | Path | None = None) -> Result:
    """What `robaudit run` does. A mapping's paths are relative to the current folder.

    Raises InputError if nothing can be audited. A missed gate is a verdict, and raises nothing.
    """
    if isinstance(spec, Mapping):
        return _run(lambda: spec_from_mapping(spec, Path()), out, "spec", "run_spec(...)")
    path = typed_path(Path(spec))
    return _run(lambda: read_spec(path), out, path.stem, f"run_spec({str(path)!r})", path)


def audit_model(
    model: nn.Module,
    data: tuple[Tensor, Tensor] | tuple[Tensor, Tensor, Tensor] | Dataset[Any],
    *,
    preprocessing: Sequence[str | Keys],
    threat: Keys,
    output: str = "logits",
    data_options: Keys | None = None,
    out: str | Path | None = None,
    **sections: Any,
) -> Result:
    """Audits a copy of `model` on `(inputs, labels)` or a Dataset of such pairs.

    `data_options` holds the keys of a spec's `data`, such as `range` or `draw`. `sections` are
    its other top-level keys: `postprocessing`, `attacks`, `gate`, `runtime` and `seed`.
    """

    def read() -> Spec:
        net = (
            held.enter_context(copied(unwrapped(model))) if isinstance(model, nn.Module) else model
        )
        given = {
            "model": _section(models.InMemory, "model", {"net": net, "output": output}),
            "data": _section(InMemory, "data", {**(data_options or {}), "source": data}),
            "preprocessing": preprocessing,
            "threat": threat,
        }
        return spec_from_mapping(given | sections, Path())

    with ExitStack() as held:
        return _run(read, out, type(model).__name__, "audit_model(...)")


def _section(kind: type[Section], key: str, fields: Keys) -> Section:
    return Document({key: fields}, Path.cwd(), "audit_model").validate(kind, key)


class _Log(Watcher):
    def note(self, text: str) -> None:
        logging.getLogger("robaudit").info("%s", text)


def _run(
    read: Callable[[], Spec], out: str | Path | None, name: str, call: str, path: Path | None = None
) -> Result:
    with _undisturbed():
        folder = typed_path(Path(out or Path("runs", name)))
        result = execute(read, folder, command=f"robaudit.{call}", spec_path=path, watcher=_Log())
    if all(audit.error for audit in result.run.audits):
        raise InputError(result.run.audits[0].error)
    return result


@contextmanager
def _collector_spared() -> Iterator[None]:
    """Or the garbage collector would walk all that the caller holds, torch included, many times."""
    with ExitStack() as undo:
        if not gc.get_freeze_count():
            gc.freeze()
            undo.callback(gc.unfreeze)
        yield


@contextmanager
def _undisturbed() -> Iterator[None]:
    """The caller's modes do not reach the audit, nor the audit's random draws the caller."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    dtype, on_cpu = torch.get_default_dtype(), torch.get_default_device().type == "cpu"
    try:
        torch.set_default_dtype(torch.float32)
        with (
            _collector_spared(),
            callers_modules_kept(),
            nullcontext() if on_cpu else torch.device("cpu"),  # it slows every call a little
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
            torch.random.fork_rng(gpus),
            seeded_model(torch.device("cpu")),
        ):
            yield
    finally:
        torch.set_default_dtype(dtype)
