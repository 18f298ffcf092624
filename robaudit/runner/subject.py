"""From a spec to an Auditor: one checkpoint, loaded, with its data."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import torch
from torch import Tensor

from robaudit.arithmetic import strict_arithmetic
from robaudit.audit.auditor import Auditor
from robaudit.chance import seeded_model
from robaudit.classifier import Classifier
from robaudit.data import ModelFacts
from robaudit.data.samples import Samples
from robaudit.errors import InputError
from robaudit.late_imports import refuse_shared_names
from robaudit.models import Source
from robaudit.models.source import CPU
from robaudit.reference import Reference
from robaudit.results import gate
from robaudit.results.records import Cost
from robaudit.runner import identity
from robaudit.runner.names import checkpoint_names
from robaudit.spec import Spec


class RunError(InputError):
    """A fault that no other checkpoint would escape."""


@dataclass(frozen=True)
class Subject:
    classifier: Classifier
    samples: Samples
    auditor: Auditor
    digests: dict[str, str]
    started: float

    def setup_cost(self) -> Cost:
        """All that it has cost so far."""
        return Cost(copy(self.classifier.passes), perf_counter() - self.started)


class Loader:
    """Loads a spec's checkpoints in turn. The data is opened once, for the first that loads."""

    def __init__(self, spec: Spec, slot: int = 0) -> None:
        self.spec = spec
        self.device = _device(spec.runtime.device, slot)
        self.samples: Samples | None = None
        self._cleared = False
        self._may_leave_gpu = spec.runtime.device == "auto" and self.device != CPU
        self._notes = spec.model.notes()

    @property
    def device_name(self) -> str:
        gpu = f" ({torch.cuda.get_device_name(self.device)})" if self.device.type == "cuda" else ""
        return f"{self.device}{gpu}"

    def load(self, checkpoint: Path | None, weights_digest: str = "") -> Subject:
        """Under `device: auto`, a model that runs only on the CPU goes there."""
        try:
            return self._load(checkpoint, weights_digest)
        except InputError as failure:
            if not self._may_leave_gpu:
                raise
            gpu, self.device = self.device, CPU
            try:
                subject = self._load(checkpoint, weights_digest)
            except InputError:
                self.device = gpu
                raise failure from None
            self._notes.append(f"The model runs only on the CPU. On {gpu}: {failure.__cause__}")
            return subject

    def _load(self, checkpoint: Path | None, weights_digest: str) -> Subject:
        started, spec = perf_counter(), self.spec
        if checkpoint and not weights_digest:
            weights_digest = identity.file_digest(checkpoint)
        model = spec.model.load(checkpoint, self.device)
        weights_digest = weights_digest or identity.net_digest(model.net)
        written = spec.preprocessing
        prepare, steps = model.published() if isinstance(written, str) else ((), written)
        classifier = Classifier(
            model.net, steps, spec.postprocessing, spec.model.output, spec.data.value_range
        ).to(self.device)

        def count_classes(x: Tensor) -> int:
            with torch.no_grad(), strict_arithmetic(classifier, self.device):
                classes = classifier(x[None].to(self.device)).shape[1]
            self._may_leave_gpu = False
            return classes

        if self.samples is None:
            names = classifier.name_classes(model.class_names)
            self.samples = self._open(ModelFacts(model.channels, names, prepare, count_classes))
        elif count_classes(self.samples.read([0])[0]) != len(self.samples.class_names):
            raise InputError(
                f"{checkpoint} has another number of classes than the checkpoints before it; "
                "audit it on its own"
            )
        samples, runtime = self.samples, spec.runtime
        auditor = Auditor(
            classifier,
            samples,
            spec.threat,
            spec.attacks,
            spec.seed,
            device=self.device,
            batch_size=runtime.batch_size,
            precision=runtime.precision,
        )
        question = identity.question_digest(spec, weights_digest, samples)
        digests = {"weights": weights_digest, "data": samples.digest, "question": question}
        digests["domain"] = identity.domain_digest(samples.domain)
        if predicate := spec.threat.code_digest():
            digests["predicate"] = predicate
        return Subject(classifier, samples, auditor, digests, started)

    def _open(self, facts: ModelFacts) -> Samples:
        # A factory that draws random numbers must build the same data in every process.
        with _for_the_whole_run(), seeded_model(self.device):
            return self.spec.data.open(facts, self.spec.seed)

    def preflight(self, subject: Subject, out: Path) -> list[str]:
        """Once: refuses a threat or gate that does not fit the data, and gives notes to show."""
        if self._cleared:
            return []
        self._cleared, samples = True, subject.samples
        parts = self.spec.model, self.spec.data, self.spec.threat.predicate
        references = [value for part in parts for _, value in part if isinstance(value, Reference)]
        with _for_the_whole_run():
            refuse_shared_names([reference.imported for reference in references])
            notes = [*self._notes, *samples.notes, *self.spec.threat.check(samples)]
            return notes + gate.preflight(
                self.spec.gate,
                names=named_checkpoints(self.spec),
                labels=samples.labels.tolist(),
                target=self.spec.threat.fixed_target(samples.class_names),
                digests=subject.digests,
                spec_json=self.spec.model_dump(mode="json"),
                out=out,
            )


@contextmanager
def _for_the_whole_run() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise RunError(str(error)) from error.__cause__


def named_checkpoints(spec: Spec) -> dict[str, Path | None]:
    paths = [path for path in spec.model.checkpoints() if path]
    if paths:
        return dict(zip(checkpoint_names(paths), paths, strict=True))
    source = next(iter(spec.model.model_dump(mode="json", exclude={*Source.model_fields}).values()))
    return {Path(source.rpartition(":")[2]).name: None}


def _device(name: str, slot: int) -> torch.device:
    """Workers take the GPUs in turn."""
    gpus = 0 if name == "cpu" else torch.cuda.device_count()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(f"cuda:{slot % gpus}" if name == "cuda" and gpus else name)
        torch.zeros(1, dtype=torch.float64, device=device).item()  # the judge needs float64
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"runtime.device: {name} cannot be used here ({cause}); choose auto, cpu or cuda"
        ) from None
    return device
