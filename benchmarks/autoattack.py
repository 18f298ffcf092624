"""robaudit beside AutoAttack, on any untargeted specs. Needs: pip install pyautoattack

python benchmarks/autoattack.py [SPEC ...] [--set key=value] [--gradients-only]
"""

import argparse
import time
from pathlib import Path
from statistics import geometric_mean

from common import QUICKSTART, ROOT, PeerCase, run
from pyautoattack import AutoAttack

SAMPLE_MODELS = [
    (QUICKSTART, ["threat.epsilon=0.15"]),
    (QUICKSTART, ["threat.epsilon=0.06", f"model.weights={ROOT}/sample_models/plain.safetensors"]),
]


def compare(spec: Path, overrides: list[str], gradients_only: bool) -> tuple[float, float]:
    ours, case = run(spec, overrides), PeerCase.read(spec, overrides)
    options = {"norm": case.norm.capitalize(), "eps": case.epsilon, "device": case.x.device}
    attack = AutoAttack(case.model, seed=0, **options)
    if gradients_only:
        attack.attacks_to_run = ["apgd-ce", "apgd-t"]
    start = time.perf_counter()
    found, _ = attack.run_standard_evaluation(case.x, case.y, batch_size=250)
    seconds, passes = time.perf_counter() - start, case.passes
    ratios = passes / sum(ours["passes"].values()), seconds / ours["seconds"]
    print(
        f"| {ours['name']}, {case.norm} {case.epsilon:.4g} | {len(case.y)} "
        f"| {ours['outcomes']['unbroken']} | {case.unbroken(found)} | {ratios[0]:.0f}x "
        f"| {ours['seconds']:.1f} s | {seconds:.0f} s | {ratios[1]:.0f}x |",
        flush=True,
    )
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", type=Path, help="default: the sample models")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    parser.add_argument("--gradients-only", action="store_true", help="APGD-CE and APGD-T")
    args = parser.parse_args()
    print(
        "| Case | Samples | Unbroken | AutoAttack's | Fewer passes | Time | AutoAttack's | Faster |"
    )
    print("|---" * 8 + "|")
    cases = [(spec, []) for spec in args.specs] or SAMPLE_MODELS
    ratios = [compare(spec, [*own, *args.overrides], args.gradients_only) for spec, own in cases]
    passes, seconds = (geometric_mean(column) for column in zip(*ratios, strict=True))
    print(f"\nGeometric means: {passes:.0f}x fewer passes, {seconds:.0f}x faster")


if __name__ == "__main__":
    main()
