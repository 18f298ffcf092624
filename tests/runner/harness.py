"""Runs the real command in a process of its own, forked from one that has torch imported."""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import save_file

SAMPLES = 48
NETS = """
import os, signal, time
from pathlib import Path
from torch import nn
from layers import activation

def signal_file(name):
    return Path(__file__).with_name(name)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(8, 16), nn.Linear(16, 3)
        self.in_worker = os.environ.get("COMMAND_PID", str(os.getpid())) != str(os.getpid())
        scale = signal_file("scale.txt")
        self.scale = float(scale.read_text()) if scale.exists() else 1.0
        self.hold = signal_file("hold-worker" if self.in_worker else "hold")
        self.holds = self.hold.exists()
        if self.in_worker:
            with signal_file("workers.txt").open("a") as log:
                print(os.getpid(), file=log)

    def forward(self, x):
        if self.holds:
            signal_file("held").touch()
            while self.hold.exists():
                time.sleep(0.01)
        if self.in_worker:
            for death in Path(__file__).parent.glob("die-*"):
                try:
                    death.unlink()
                except FileNotFoundError:
                    continue
                os.kill(os.getpid(), signal.SIGKILL)
        return self.head(activation(self.hidden(x))) * self.scale
"""
SPEC = """
model: {factory: "nets.py:Net", weights: net.safetensors}
data: {path: data.npz}
preprocessing: []
threat: {norm: linf, epsilon: 0.05}
attacks: [probe, {pgd: {steps: 3}}]
"""

_context = multiprocessing.get_context("forkserver")
_OURS = "runner.batch", "cli", "display", "spec_file", "reports.html", "reports.terminal"
_context.set_forkserver_preload(["pytest", "scipy.special", *(f"robaudit.{n}" for n in _OURS)])


def weights(seed=0):
    """The same teacher each time, and noise that grows with `seed`."""
    teacher, noise = torch.Generator().manual_seed(7), torch.Generator().manual_seed(seed)
    shapes = {"hidden.weight": (16, 8), "head.weight": (3, 16)}
    state = {
        name: torch.randn(shape, generator=teacher)
        + seed / 50 * torch.randn(shape, generator=noise)
        for name, shape in shapes.items()
    }
    return state | {"hidden.bias": -state["hidden.weight"].sum(1) / 2, "head.bias": torch.zeros(3)}


def labelled():
    x, state = torch.rand(SAMPLES, 8, generator=torch.Generator().manual_seed(1)), weights()
    hidden = torch.tanh(x @ state["hidden.weight"].T + state["hidden.bias"])
    y = (hidden @ state["head.weight"].T).argmax(1)
    y[5] = (y[5] + 1) % 3
    return x, y


@dataclass
class Done:
    code: int
    out: str
    err: str


@dataclass
class Mishap:
    """What befalls the command at its `step`th change to a file: a signal, or an errno."""

    step: int
    signal: int = 0
    delay: float = 0.0  # dies this long after that step, wherever it then is
    errno: int = 0


class Running:
    def __init__(self, folder, words, shard_size, mishap):
        self.logs = [tempfile.NamedTemporaryFile("r", encoding="utf-8") for _ in "12"]  # noqa: SIM115
        details = folder, words, [log.name for log in self.logs], shard_size, mishap
        self.process = _context.Process(target=_command, args=details)
        self.process.start()

    def wait(self):
        self.process.join(300)
        code = self.process.exitcode
        self.process.kill()
        with self.logs[0] as out, self.logs[1] as err:
            return Done(code, out.read(), err.read())


class Project:
    """A model, its data and a spec, in a folder that commands are run from."""

    def __init__(self, path):
        self.path, self.out = path, path / "runs" / "spec"
        path.mkdir(parents=True, exist_ok=True)
        (path / "nets.py").write_text(NETS)
        (path / "layers.py").write_text("from torch import tanh as activation\n")
        (path / "spec.yaml").write_text(SPEC)
        self.save_weights("net.safetensors")
        x, y = labelled()
        np.savez(path / "data.npz", x=x.numpy(), y=y.numpy())

    def save_weights(self, name, seed=0):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        save_file(weights(seed), self.path / name)

    def start(self, *words, shard_size=16, mishap=None):
        return Running(self.path, [str(word) for word in words], shard_size, mishap)

    def command(self, *words, **options):
        return self.start(*words, **options).wait()

    def run(self, *words, expect=0, **options):
        """A word with `=` in it is a --set."""
        words = [f"--set={word}" if "=" in str(word) else word for word in words]
        done = self.command("run", "spec.yaml", *words, **options)
        assert expect in (None, done.code), done.out + done.err
        return done

    def summary(self, out=None):
        return json.loads((self.path / (out or self.out) / "summary.json").read_text())

    def answers(self, out=None):
        """Every record and saved file of the latest command, to compare byte for byte."""
        out = self.path / (out or self.out)
        folders = [out / audit["folder"] for audit in self.summary(out)["audits"]]
        return {
            file.relative_to(out): file.read_bytes()
            for folder in folders
            for file in [folder / "samples.jsonl", *folder.glob("counterexamples/*")]
        }

    def outcomes(self, out=None):
        return {
            (path, record["id"]): (record["outcome"], record["counterexample"])
            for path, content in self.answers(out).items()
            if path.suffix == ".jsonl"
            for record in map(json.loads, content.splitlines())
        }


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def _command(folder, words, logs, shard_size, mishap):
    from robaudit import cli
    from robaudit.audit.auditor import Auditor

    os.chdir(folder)
    os.environ.update(COMMAND_PID=str(os.getpid()), COLUMNS="200", OMP_NUM_THREADS="1")
    os.environ["HOME"] = str(folder.parent)  # Ray keeps a file there
    for name in ("GITHUB_STEP_SUMMARY", "RAY_ADDRESS", "FORCE_COLOR"):
        os.environ.pop(name, None)
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for descriptor, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    examine = Auditor.examine

    def examine_for_small_shards(auditor):
        print("(examined)", file=sys.stderr)
        examination = examine(auditor)
        examination.plan.shard_size = shard_size
        return examination

    Auditor.examine = examine_for_small_shards
    if mishap:
        sys.addaudithook(_striker(mishap))
    sys.argv = ["robaudit", *words]
    cli.main()


def _striker(mishap):
    steps = 0

    def hook(event, details):
        nonlocal steps
        writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if not (writes or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir")):
            return
        steps += "runs" in str(details[0])
        if mishap.errno and writes and steps >= mishap.step:
            raise OSError(mishap.errno, os.strerror(mishap.errno), details[0])
        if mishap.signal and steps == mishap.step:
            steps += 1
            if mishap.delay:
                signal.setitimer(signal.ITIMER_REAL, mishap.delay)  # unhandled, so as abrupt
            else:
                os.kill(os.getpid(), mishap.signal)

    return hook
