"""Times each feature, small and large, through the command and through the Python API.

python benchmarks/features.py [features] [commands] [scale] [models]
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import inputs
import torch
from common import QUICKSTART, command, first_audit, run, timed

import robaudit
from robaudit import reports
from robaudit.classifier import Classifier
from robaudit.gradients import traced
from robaudit.runner.audit_folder import AuditFolder

SMALL, LARGE = 100, 1000
CURVE = [0.025 * step for step in range(1, 9)]
VARIANTS: dict[str, dict] = {
    "default": {},
    "`l2`": {"threat": {"norm": "l2", "epsilon": 1}},
    "`l1`": {"threat": {"norm": "l1", "epsilon": 3}},
    "`quick`": {"attacks": "quick"},
    "`thorough`": {"attacks": "thorough"},
    "targeted": {"threat": {"goal": "targeted", "target": "random"}},
    "`outside_top_k`": {"threat": {"success": {"outside_top_k": 3}}},
    "`confident`": {"threat": {"success": {"confident": 0.9}}},
    "`score`": {"threat": {"success": {"score": {"class": "label", "below": 0}}}},
    "`python`": {"threat": {"success": {"python": f"{__file__}:zero_leads"}}},
    "`uint8`": {"threat": {"encoding": "uint8"}},
    "`png`": {"threat": {"encoding": "png"}},
    "`jpeg`": {"threat": {"encoding": {"jpeg": 98}}},
    "8 epsilons": {"threat": {"epsilon": CURVE}},
}
SOURCES = {"class folders": "folder", "manifest": "csv", "Parquet": "parquet", "Dataset": "dataset"}
# A child's peak memory starts at its parent's size, so a small process must stand between.
PEAK_OF = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], capture_output=True, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def zero_leads(outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return outputs[:, 1:].amax(dim=1) - outputs[:, 0]


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def through_api(spec: dict) -> float:
    with tempfile.TemporaryDirectory() as out:
        return timed(lambda: robaudit.run_spec(spec, out=out))


@contextmanager
def stopwatch(*targets: tuple[object, str]) -> Iterator[list[float]]:
    """Collects the time of each call to those attributes."""
    times: list[float] = []

    def watched(original: Callable) -> Callable:
        def call(*args: object, **kwargs: object) -> object:
            start = time.perf_counter()
            result = original(*args, **kwargs)
            times.append(time.perf_counter() - start)
            return result

        return call

    with ExitStack() as patches:
        for owner, name in targets:
            patches.enter_context(patch.object(owner, name, watched(getattr(owner, name))))
        yield times


def features(folder: Path) -> None:
    header("Feature", f"Command, {SMALL}", f"Command, {LARGE}", f"API, {SMALL}", f"API, {LARGE}")
    cases = {name: ("npz", change) for name, change in VARIANTS.items()}
    for name, (source, change) in (cases | {n: (s, {}) for n, s in SOURCES.items()}).items():
        specs = [inputs.digit_spec(folder, count, source) for count in (SMALL, LARGE)]
        specs = [s | change | {"threat": s["threat"] | change.get("threat", {})} for s in specs]
        seconds = [run(inputs.written(folder, spec))["command_seconds"] for spec in specs]
        row(name, *(f"{each:.1f}" for each in [*seconds, *map(through_api, specs)]))


def commands(folder: Path) -> None:
    header("Command", "Seconds", "Over `import torch`")
    importing = partial(subprocess.run, [sys.executable, "-c", "import torch"], check=True)
    unit, out = min(timed(importing) for _ in range(3)), folder / "quick"
    for name, arguments in {
        "`--help`": ["--help"],
        "`run`, the quick start": ["run", QUICKSTART, "--out", out],
        "`run` again, with nothing left": ["run", QUICKSTART, "--out", out],
        "`check`": ["check", QUICKSTART],
        "`verify`": ["verify", out],
    }.items():
        row(name, f"{(seconds := command(*arguments)):.2f}", f"{seconds / unit:.2f}")
    out, spec = folder / "many", inputs.digit_spec(folder, 50_000) | {"attacks": ["probe"]}
    command("run", inputs.written(folder, spec), "--out", out)
    (out / first_audit(out)["folder"] / "samples.csv").unlink()
    for name, arguments in {"report": [out], "compare": [out, out]}.items():
        seconds = command(name, *arguments)
        row(f"`{name}`, 50,000 samples", f"{seconds:.2f}", f"{seconds / unit:.2f}")


def scale(folder: Path) -> None:
    def measure(name: str, spec: dict) -> float:
        with tempfile.TemporaryDirectory() as out:
            audit = [sys.executable, "-m", "robaudit", "run", inputs.written(folder, spec)]
            line = [sys.executable, "-c", PEAK_OF, *audit, "--out", out]
            seconds, peak = map(float, subprocess.check_output(line).split())
        row(name, f"{seconds:.1f}", round(peak / 1024))
        return seconds

    header("Run", "Seconds", "Peak MB")
    for count in (5000, 50_000):
        measure(f"{count:,} samples", inputs.digit_spec(folder, count))
    spec, seconds = inputs.digit_spec(folder, LARGE), {}
    for count in (1, 2, 20):
        model = spec["model"] | {"weights": str(inputs.checkpoints(folder, count))}
        seconds[count] = measure(f"checkpoints: {count}", spec | {"model": model})
    print(f"\n20 checkpoints take {seconds[20] / seconds[1] / 20:.2f} of the time of 20 commands.")

    with stopwatch((AuditFolder, "commit"), (AuditFolder, "finish"), (reports, "write")) as writing:
        total = through_api(inputs.digit_spec(folder, 10_000))
    print(f"Writing takes {sum(writing) / total:.0%} of an audit of 10,000 samples.")


def models(folder: Path) -> None:
    header("Model", "Samples", "Seconds", "In the model's passes")
    resnet, vit = {"timm": "resnet18.a1_in1k"}, {"transformers": "google/vit-base-patch16-224"}
    for name, count, make in [
        ("the sample CNN", 5000, partial(inputs.digit_spec, folder)),
        ("ResNet-18, 224 px", 16, partial(inputs.photo_spec, folder, resnet, epsilon=1e-4)),
        ("ResNet-18, 224 px", 160, partial(inputs.photo_spec, folder, resnet, epsilon=1e-4)),
        ("ViT-B/16, 224 px", 4, partial(inputs.photo_spec, folder, vit, epsilon=1e-4)),
    ]:
        spec = make(count)
        with (
            tempfile.TemporaryDirectory() as out,
            stopwatch(
                (Classifier, "forward"), (traced, "replay"), (torch.autograd, "grad")
            ) as passes,
        ):
            robaudit.run_spec(spec, out=out)
            seconds = first_audit(Path(out))["seconds"]
        row(name, count, f"{seconds:.1f}", f"{sum(passes) / seconds:.0%}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (features, commands, scale, models)}
    with tempfile.TemporaryDirectory() as scratch:
        for chosen in sys.argv[1:] or parts:
            parts[chosen](Path(scratch))
