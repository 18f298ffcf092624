"""PGD-40 beside three libraries, at equal settings, on an L∞ spec.

pip install foolbox adversarial-robustness-toolbox && pip install --no-deps torchattacks
python benchmarks/pgd.py [SPEC] [--set key=value] [--batch N] [--peers NAME ...]
"""

import argparse
import time
from pathlib import Path

import torch
from common import QUICKSTART, PeerCase, run
from torch import Tensor

STEPS, STEP_SIZE = 40, 0.25


def with_torchattacks(case: PeerCase, x: Tensor, y: Tensor) -> Tensor:
    from torchattacks import PGD

    return PGD(case.model, case.epsilon, STEP_SIZE * case.epsilon, STEPS)(x, y)


def with_foolbox(case: PeerCase, x: Tensor, y: Tensor) -> Tensor:
    import foolbox

    model = foolbox.PyTorchModel(case.model, bounds=(0, 1), device=x.device)
    attack = foolbox.attacks.LinfPGD(rel_stepsize=STEP_SIZE, steps=STEPS)
    return attack(model, x, y, epsilons=case.epsilon)[1]


def with_art(case: PeerCase, x: Tensor, y: Tensor) -> Tensor:
    from art.attacks.evasion import ProjectedGradientDescentPyTorch
    from art.estimators.classification import PyTorchClassifier

    loss, shape = torch.nn.CrossEntropyLoss(), tuple(x.shape[1:])
    model = PyTorchClassifier(case.model, loss, shape, case.classes, clip_values=(0, 1))
    attack = ProjectedGradientDescentPyTorch(
        model,
        eps=case.epsilon,
        eps_step=STEP_SIZE * case.epsilon,
        max_iter=STEPS,
        num_random_init=1,
        batch_size=len(x),
        verbose=False,
    )
    return torch.from_numpy(attack.generate(x.cpu().numpy(), y.cpu().numpy())).to(x.device)


PEERS = {"torchattacks": with_torchattacks, "foolbox": with_foolbox, "art": with_art}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", nargs="?", type=Path, default=QUICKSTART)
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    parser.add_argument("--batch", type=int, default=100, help="the peers' batch size")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    args = parser.parse_args()

    attacks = f"attacks=[{{pgd: {{steps: {STEPS}, step_size: {STEP_SIZE}}}}}]"
    ours, case = (
        run(args.spec, [*args.overrides, attacks]),
        PeerCase.read(args.spec, args.overrides),
    )
    whole, attack = ours["seconds"], sum(stage["seconds"] for stage in ours["stages"])
    print("| Library | Unbroken | Seconds | Over the whole audit | Over its probe and PGD |")
    print("|---" * 5 + "|")
    print(f"| robaudit | {ours['outcomes']['unbroken']} | {whole:.1f} | | {attack:.1f} s |")
    for name in args.peers:
        PEERS[name](case, case.x[:1], case.y[:1])  # its imports are not timed
        torch.manual_seed(0)
        start = time.perf_counter()
        batches = zip(case.x.split(args.batch), case.y.split(args.batch), strict=True)
        found = torch.cat([PEERS[name](case, x, y) for x, y in batches])
        seconds = time.perf_counter() - start
        ratios = f"{seconds / whole:.1f}x | {seconds / attack:.1f}x"
        print(f"| {name} | {case.unbroken(found)} | {seconds:.1f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
