"""Audits in this process and without a run folder, and the models that such tests share."""

import copy
import importlib.util
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from robaudit import data, models
from robaudit.runner.subject import Loader
from robaudit.spec_file import spec_from_mapping

SAMPLE_MODELS = Path(__file__).parents[1] / "sample_models"


@dataclass
class Audited:
    subject: object
    examination: object
    by_epsilon: list
    files: dict
    passes: int

    @property
    def records(self):
        return self.by_epsilon[-1]

    @property
    def plan(self):
        return self.examination.plan

    @property
    def codes(self):
        own = {code for record in self.records for code in record.findings}
        return own | {finding.code for finding in self.examination.findings}

    def outcomes(self, level=-1):
        return [record.outcome for record in self.by_epsilon[level]]

    def count(self, outcome, level=-1):
        return self.outcomes(level).count(outcome)

    def marks(self, outcome):
        return np.array(self.outcomes()) == outcome


def audit(net, x, y, *, shard=None, output="logits", domain=None, top=None, **threat):
    """`threat` holds that section's keys, `domain` those of data, and `top` any other section."""
    sections = {
        "model": models.InMemory(net=copy.deepcopy(net), output=output),
        "data": data.InMemory(source=(x, y), **domain or {}),
        "preprocessing": [],
        "threat": {"norm": "linf"} | threat,
    }
    spec = spec_from_mapping(sections | (top or {}), Path())
    subject = Loader(spec).load(None)
    spec.threat.check(subject.samples)
    examination, size = subject.auditor.examine(), shard or len(x)
    parts = [
        subject.auditor.audit(range(start, min(start + size, len(x))), examination.plan)
        for start in range(0, len(x), size)
    ]
    by_epsilon = [[r for part in level for r in part.records] for level in zip(*parts, strict=True)]
    files = {key: file.content for part in parts for key, file in part[-1].counterexamples.items()}
    passes = subject.classifier.passes
    return Audited(subject, examination, by_epsilon, files, passes.forward + passes.backward)


class Wrapped(nn.Module):
    """`call(net, x)` in place of `net(x)`."""

    def __init__(self, net, call):
        super().__init__()
        self.net, self.call = net, call

    def forward(self, x):
        return self.call(self.net, x)


def digit_net(name="robust"):
    """A sample model that takes raw pixels."""
    source = importlib.util.spec_from_file_location("sample_nets", SAMPLE_MODELS / "nets.py")
    nets = importlib.util.module_from_spec(source)
    source.loader.exec_module(nets)
    net = nets.small_cnn()
    net.load_state_dict(load_file(SAMPLE_MODELS / f"{name}.safetensors"))
    return Wrapped(net, lambda net, x: net((x - 0.1307) / 0.3081)).eval().requires_grad_(False)


@cache
def digits(count):
    """8-bit images, channels first, and their labels."""
    arrays = np.load(SAMPLE_MODELS / "digits.npz")
    return torch.from_numpy(arrays["x"][:count]), torch.from_numpy(arrays["y"][:count])
