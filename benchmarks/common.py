"""What the benchmarks share: running the command, and a spec as plain tensors for a peer."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from robaudit.runner.subject import Loader
from robaudit.spec_file import read_spec

ROOT = Path(__file__).parents[1]
QUICKSTART = ROOT / "configs" / "quickstart.yaml"
ORDERS = {"linf": float("inf"), "l2": 2, "l1": 1}


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def command(*arguments: object) -> float:
    """Seconds for a whole `robaudit` command. A missed gate is no failure here."""
    line = [sys.executable, "-m", "robaudit", *map(str, arguments)]
    start = time.perf_counter()
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    if done.returncode not in (0, 1, 3):
        sys.exit(f"{' '.join(line)}\n{done.stdout}{done.stderr}")
    return time.perf_counter() - start


def first_audit(out: Path) -> dict:
    return json.loads((out / "summary.json").read_text())["audits"][0]


def run(spec: Path, overrides: Sequence[str] = ()) -> dict:
    """The summary of a fresh audit, with the whole command's time as `command_seconds`."""
    with tempfile.TemporaryDirectory() as out:
        seconds = command("run", spec, "--out", out, *(f"--set={item}" for item in overrides))
        return first_audit(Path(out)) | {"command_seconds": seconds}


@dataclass
class PeerCase:
    """A spec's classifier, as its user built it, and its samples. Counts passes."""

    model: nn.Module
    x: Tensor
    y: Tensor
    classes: int
    norm: str
    epsilon: float
    passes: int = 0

    @classmethod
    def read(cls, path: Path, overrides: Sequence[str] = ()) -> PeerCase:
        spec = read_spec(path, overrides)
        threat = spec.threat
        plain = threat.predicate.name == "misclassified" and threat.encoding.name == "float"
        if not plain or spec.data.value_range != (0, 1) or len(threat.epsilons) > 1:
            sys.exit(
                f"{path}: the peers take only untargeted float audits of one epsilon on [0, 1]"
            )
        loader = Loader(spec)
        subject = loader.load(spec.model.checkpoints()[0])
        samples = subject.samples
        x = torch.stack(samples.read(range(len(samples)))).to(loader.device)
        y = torch.from_numpy(samples.labels).to(loader.device)
        case = cls(
            subject.classifier, x, y, len(samples.class_names), threat.norm.name, *threat.epsilons
        )
        case.model.register_forward_hook(case._count)
        return case

    def _count(self, model: nn.Module, inputs: tuple, outputs: Tensor) -> None:
        def add(rows: Tensor) -> None:
            self.passes += len(rows)

        add(outputs)
        if outputs.requires_grad:
            outputs.register_hook(add)

    def unbroken(self, found: Tensor) -> int:
        """Samples that are right when clean, and for which `found` is no legal counterexample."""
        distance = (found - self.x).flatten(1).norm(p=ORDERS[self.norm], dim=1)
        legal = distance <= self.epsilon * (1 + 1e-4) + 1e-7
        with torch.no_grad():
            clean, attacked = (
                torch.cat([self.model(batch).argmax(dim=1) for batch in inputs.split(64)]) == self.y
                for inputs in (self.x, found)
            )
        return int((clean & (attacked | ~legal)).sum())
