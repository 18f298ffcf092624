"""Interrupted runs carry on, and stored answers serve only their own question."""

import errno
import json
import random
import shutil
import signal

import numpy as np
import pytest
from runner.harness import SAMPLES, Mishap, Project, wait_for

CURVE = "threat.epsilon=[0.02, 0.08]"


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_twenty_kills_lose_double_and_change_nothing(project):
    for seed in (0, 1):
        project.run(CURVE, "--seed", seed, "--out", f"whole-{seed}")
    chance, kills, seed = random.Random(0), 0, 0
    while kills < 20:
        delay = chance.choice([0, chance.uniform(0, 0.01)])
        mishap = Mishap(chance.randrange(6, 120), signal.SIGKILL, delay)
        done = project.run(CURVE, "--seed", seed, mishap=mishap, expect=None)
        if done.code:
            assert done.code in (-signal.SIGKILL, -signal.SIGALRM), done.err
            kills += 1
            if kills < 20:
                continue
            project.run(CURVE, "--seed", seed)
        assert project.answers() == project.answers(f"whole-{seed}")
        for audit in project.summary()["audits"]:
            folder = audit["folder"]
            assert files(project.out / folder) == files(project.path / f"whole-{seed}" / folder)
        # The other question next, so that kills also land while folders are being moved.
        shutil.rmtree(project.out / "earlier", ignore_errors=True)
        seed = 1 - seed


def test_a_resumed_audit_keeps_its_shards_and_its_examination(project):
    project.run("--out", "whole")
    project.run(mishap=Mishap(45, signal.SIGKILL), expect=-signal.SIGKILL)
    done = project.run()
    assert "samples are done already" in done.err and "(examined)" not in done.err
    assert project.answers() == project.answers("whole")
    (resumed,), (whole,) = project.summary()["audits"], project.summary("whole")["audits"]
    assert list(resumed["costs"])[:2] == ["setup", "checks"]
    assert resumed["costs"]["checks"]["passes"] == whole["costs"]["checks"]["passes"]
    assert resumed["passes"]["backward"] == whole["passes"]["backward"]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupted_run_reports_that_it_is_incomplete(project, number, code):
    done = project.run("gate.min_clean_accuracy=0.1", mishap=Mishap(45, number), expect=code)
    assert "Traceback" not in done.err
    assert project.summary()["verdict"] == "inconclusive"
    assert 0 < project.summary()["audits"][0]["missing"] < SAMPLES
    assert project.command("report", project.out).code == 3


@pytest.mark.parametrize("step", [3, 20, 45])
def test_a_full_disk_is_named_and_survived(project, step):
    project.run("--out", "whole")
    done = project.run(mishap=Mishap(step, errno=errno.ENOSPC), expect=2)
    assert "No space left" in done.err and "Traceback" not in done.err
    project.run()
    assert project.answers() == project.answers("whole")


def test_no_stale_summary_outlives_a_kill(project):
    project.run()
    project.run("--seed", 1, mishap=Mishap(12, signal.SIGKILL), expect=-signal.SIGKILL)
    assert not list(project.out.glob("summary.*")) and not (project.out / "junit.xml").exists()


def test_a_start_that_came_to_nothing_is_not_kept(project):
    step = 12
    while not (project.out / "net").exists():
        project.run(mishap=Mishap(step := step + 2, signal.SIGKILL), expect=-signal.SIGKILL)
    assert not (project.out / "net/shards").exists()
    project.run()
    assert not (project.out / "earlier").exists()


def test_a_second_command_is_kept_out(project):
    (project.path / "hold").touch()
    first = project.start("run", "spec.yaml")
    wait_for((project.path / "held").exists)
    second = project.run("--seed", 1, expect=2)
    (project.path / "hold").unlink()
    assert "another robaudit command" in second.err
    assert first.wait().code == 0
    assert project.summary()["audits"][0]["spec"]["seed"] == 0


def change_data(project):
    arrays = dict(np.load(project.path / "data.npz"))
    arrays["x"][-1, 0] = 0.5
    np.savez(project.path / "data.npz", **arrays)


def change_an_imported_module(project):
    # The clean outputs stay the same, so that only the code's digest can tell.
    (project.path / "layers.py").write_text("def activation(x):\n    return x.tanh()\n")


CHANGES = {
    "weights": lambda project: project.save_weights("net.safetensors", seed=1),
    "data": change_data,
    "imported module": change_an_imported_module,
    "file that the model reads": lambda project: (project.path / "scale.txt").write_text("2"),
    "lost records": lambda project: (project.out / "net/samples.jsonl").write_text(""),
    "lost counterexample": lambda project: min(project.out.glob("net/*/*.npy")).unlink(),
    "emptied counterexample": lambda project: min(project.out.glob("net/*/*.npy")).write_text(""),
    "damaged records": lambda project: (project.out / "net/samples.jsonl").write_text("{\n"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_stored_answer_is_set_aside_after_a_change(project, change):
    project.run()
    change(project)
    old = (project.out / "net/samples.jsonl").read_bytes()
    assert "(examined)" in project.run().err
    (earlier,) = (project.out / "earlier").iterdir()
    assert (earlier / "samples.jsonl").read_bytes() == old
    assert project.summary()["audits"][0]["missing"] == 0


def test_an_earlier_answer_comes_back(project):
    project.run()
    first = project.summary(), project.answers()
    assert "(examined)" in project.run(CURVE).err
    assert [audit["folder"] for audit in project.summary()["audits"]] == [
        "net-eps0.02",
        "net-eps0.08",
    ]
    assert not (project.out / "net").exists()
    assert "(examined)" not in project.run().err
    assert (project.summary(), project.answers()) == first
    assert len(list((project.out / "earlier").iterdir())) == 2


def test_place_runtime_and_gate_are_no_part_of_the_question(project, tmp_path):
    project.run()
    moved = Project(tmp_path / "moved")
    shutil.move(project.path / "runs", moved.path)
    shutil.rmtree(project.path)
    done = moved.run("runtime.batch_size=5", "gate.min_robust_accuracy=1", expect=1)
    assert "(examined)" not in done.err
    assert moved.command("verify", moved.out).code == 0


def test_other_peoples_files_stay_where_they_are(project):
    (project.out / "net").mkdir(parents=True)
    theirs = [project.out / "net" / "samples.jsonl", project.out / "net-2" / "notes.txt"]
    theirs[0].write_text("mine")
    project.run()
    theirs[1].write_text("mine")
    project.run("--seed", 1)
    assert project.summary()["audits"][0]["folder"] == "net-3"
    assert "(examined)" not in project.run().err
    assert project.summary()["audits"][0]["folder"] == "net-2"
    assert [path.read_text() for path in theirs] == ["mine", "mine"]


@pytest.mark.parametrize("name", ["summary.md", "run.json"])
def test_a_folder_with_a_foreign_report_is_refused(project, name):
    (project.path / name).write_text("{}")
    assert name in project.run("--out", ".", expect=2).err
    assert (project.path / name).read_text() == "{}"


def test_an_empty_report_outside_a_run_folder_is_foreign_too(project):
    (project.path / "junit.xml").touch()
    assert "did not write" in project.run("--out", ".", expect=2).err


def test_a_report_that_another_tool_replaced_is_left_alone(project):
    project.run()
    (project.out / "junit.xml").write_text('<testsuites name="pytest"/>')
    for done in project.run(expect=2), project.command("report", project.out):
        assert done.code == 2 and "did not write" in done.err
    assert (project.out / "junit.xml").read_text() == '<testsuites name="pytest"/>'


def test_a_randomized_model_is_replayed_from_its_seed(project):
    (project.path / "layers.py").write_text(
        "import torch\nactivation = lambda x: x.tanh() + torch.randn_like(x) / 100\n"
    )
    project.run()
    assert "(examined)" not in project.run("runtime.batch_size=3").err
    (project.path / "scale.txt").write_text("2")
    assert "(examined)" in project.run().err


@pytest.mark.parametrize("cap", ["{}", "torch.tensor({})"])
def test_a_constant_from_a_file_counts_even_if_no_clean_output_changes(project, cap):
    cap = cap.format("float(open('cap').read())")
    source = f"import torch\nCAP = {cap}\nactivation = lambda x: x.tanh().clamp(max=CAP)\n"
    (project.path / "layers.py").write_text(source)
    (project.path / "cap").write_text("3")
    project.run()
    assert "(examined)" not in project.run().err
    (project.path / "cap").write_text("2")
    assert "(examined)" in project.run().err


def test_a_predicate_that_reads_a_file_must_rule_as_it_did(project):
    (project.path / "rules.py").write_text(
        "def wins(outputs, labels):\n    return outputs[:, 0] + float(open('bar').read())\n"
    )
    asked = "threat.success={python: rules.py:wins}"
    (project.path / "bar").write_text("3")
    project.run(asked)
    assert "(examined)" not in project.run(asked).err
    (project.path / "bar").write_text("0")
    assert "(examined)" in project.run(asked).err


def test_files_that_a_crash_emptied_stop_no_report(project):
    project.run()
    for name in ("gallery.npz", "samples.csv"):
        (project.out / "net" / name).write_text("")
    assert project.command("report", project.out).code == 0
    assert len((project.out / "net/samples.csv").read_text().splitlines()) == SAMPLES + 1


def test_a_later_format_is_refused(project):
    project.out.mkdir(parents=True)
    (project.out / "run.json").write_text(json.dumps({"format": 2}))
    for done in project.run(expect=2), project.command("report", project.out):
        assert done.code == 2 and "format 2" in done.err
