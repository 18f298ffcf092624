"""A sample's result is its own, and the presets stand in their order of strength."""

import pytest
import torch
import torch.nn.functional as F
from auditing import Wrapped, audit, digit_net, digits
from torch import nn

from robaudit.diagnose import repair
from robaudit.gradients import traced


def test_batches_and_shards_change_no_outcome_and_no_pruning():
    net, (images, y) = digit_net().double(), digits(20)
    runs = [
        audit(net, images, y, epsilon=0.17, shard=shard, top={"runtime": {"batch_size": size}})
        for size, shard in [(64, None), (7, None), (1, None), (64, 6)]
    ]
    assert 0 < runs[0].count("broken") < 20
    for run in runs[1:]:
        assert run.outcomes() == runs[0].outcomes()
        assert [r.final.attack for r in run.records] == [r.final.attack for r in runs[0].records]
        assert run.passes == runs[0].passes


def test_the_seed_sets_the_random_starts():
    def finals(seed):
        top = {"seed": seed, "attacks": [{"pgd": 10}]}
        return [r.final for r in audit(digit_net(), *digits(10), epsilon=0.15, top=top).records]

    assert finals(1) == finals(1) != finals(2)


def test_standard_is_stronger_than_apgd_at_a_fraction_of_its_passes():
    case = digit_net(), *digits(60)
    quick, standard, apgd = (
        audit(*case, epsilon=0.19, top={"attacks": attacks})
        for attacks in ("quick", "standard", [{"apgd": {"steps": 50, "classes": 4}}])
    )
    assert standard.count("unbroken") <= apgd.count("unbroken") <= quick.count("unbroken")
    assert standard.count("unbroken") < quick.count("unbroken")
    assert standard.passes < apgd.passes / 3


def test_thorough_breaks_all_that_standard_does():
    case = digit_net(), *digits(6)
    standard, thorough = (
        audit(*case, epsilon=0.15, top={"attacks": attacks}) for attacks in ("standard", "thorough")
    )
    assert (thorough.marks("broken") >= standard.marks("broken")).all()
    assert thorough.passes > standard.passes


def test_every_pass_is_counted(monkeypatch):
    seen = []

    def counted(outputs):
        seen.append(len(outputs))
        if outputs.requires_grad:
            outputs.register_hook(lambda gradient: seen.append(len(gradient)))
        return outputs

    replay = traced.replay  # it runs the model's operations without calling the model
    for user in traced, repair:
        monkeypatch.setattr(user, "replay", lambda *args: counted(replay(*args)))
    audited = audit(Wrapped(digit_net(), lambda net, x: counted(net(x))), *digits(20), epsilon=0.15)
    assert audited.passes == sum(seen)


def test_a_curve_is_monotone_shares_its_work_and_is_as_strong_as_single_audits():
    case, epsilons = (digit_net("plain"), *digits(60)), [0.1, 0, 0.025, 0.05, 0.075]
    curve = audit(*case, epsilon=epsilons)
    singles = [audit(*case, epsilon=epsilon) for epsilon in sorted(epsilons)]
    for level, (epsilon, single) in enumerate(zip(sorted(epsilons), singles, strict=True)):
        assert curve.outcomes(level) == single.outcomes()
        for record in curve.by_epsilon[level]:
            assert record.final.realized.linf <= epsilon * (1 + 1e-6)
            if record.outcome != "clean_failure":
                smallest = record.smallest_epsilon
                assert (record.outcome == "broken") == (
                    smallest is not None and smallest <= epsilon
                )
    assert curve.passes < 0.7 * sum(single.passes for single in singles)


def test_preprocessing_is_inside_the_gradient():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Flatten(), nn.Linear(3 * 4 * 4, 2))
    x = 0.2 + 0.6 * torch.rand(6, 3, 12, 12)
    mean, std = [0.1, 0.2, 0.3], [0.2, 0.5, 2.0]
    steps = [{"center_crop": 8}, {"resize": 4}, {"channels": [2, 1, 0]}]
    steps.append({"normalize": {"mean": mean, "std": std}})

    def deployed(x):
        small = F.interpolate(x[..., 2:10, 2:10], 4, mode="bilinear", antialias=True).flip(1)
        return net((small - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None])

    y = deployed(x).argmax(dim=1)
    audited = audit(net, x, y, epsilon=0.01, top={"preprocessing": steps, "attacks": ["probe"]})
    loss = F.cross_entropy(deployed(x.requires_grad_()), y, reduction="sum")
    for record, gradient in zip(audited.records, torch.autograd.grad(loss, x)[0], strict=True):
        assert record.probe.realized.l0 == 3 * 8 * 8
        gain = 0.01 * float(gradient.abs().sum())
        assert record.probe.realized.linear_gain == pytest.approx(gain, rel=1e-3)


def test_a_faint_l2_gradient_gets_a_full_step():
    net = Wrapped(digit_net(), lambda net, x: net(x) * 1e-20)
    audited = audit(net, *digits(4), norm="l2", epsilon=0.5, top={"attacks": ["probe"]})
    assert [r.probe.realized.l2 for r in audited.records] == pytest.approx([0.5] * 4, rel=1e-3)


def test_out_of_memory_halves_the_batch_and_goes_on():
    def small_memory(net, x):
        if len(x) > 5:
            raise torch.OutOfMemoryError("out of memory")
        return net(x)

    tight = audit(Wrapped(digit_net(), small_memory), *digits(30), epsilon=0.1)
    assert tight.outcomes() == audit(digit_net(), *digits(30), epsilon=0.1).outcomes()
