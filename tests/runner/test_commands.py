"""Each command, and its exit codes."""

import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from runner.harness import SAMPLES, labelled

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run-format-1"


def test_run_writes_the_layout(project):
    done = project.run("--seed", 3)
    assert "\x1b" not in done.out + done.err and "Robust accuracy" in done.out
    summary = project.summary()
    (audit,) = summary["audits"]
    assert summary["command"] == "robaudit run spec.yaml --seed 3"
    assert (audit["name"], audit["folder"], audit["samples"]) == ("net", "net", SAMPLES)
    weights = (project.path / "net.safetensors").read_bytes()
    assert audit["digests"]["weights"] == hashlib.sha256(weights).hexdigest()
    assert audit["seconds"] >= sum(cost["seconds"] for cost in audit["costs"].values()) > 0
    assert audit["costs"]["setup"]["passes"] == {"forward": 1, "backward": 0}
    assert {path.name for path in (project.out / "net").iterdir()} == {
        *("audit.json", "examination.json", "gallery.npz"),
        *("samples.jsonl", "samples.csv", "counterexamples"),
    }
    outcomes = {id: found for (_, id), found in project.outcomes().items()}
    assert list(outcomes) == [str(row) for row in range(SAMPLES)]
    broken = [id for id, (outcome, _) in outcomes.items() if outcome == "broken"]
    assert [outcomes[id][1] for id in broken] == [f"counterexamples/{id}.npy" for id in broken]
    gallery = np.load(project.out / "net" / "gallery.npz")
    assert gallery["ids"].tolist() == broken[:12]
    assert np.array_equal(gallery["clean_1"], labelled()[0][int(broken[1])])


def test_a_bad_spec_replaces_the_reports_but_not_the_answers(project):
    project.run()
    done = project.run("threat.nrom=l2", expect=2)
    assert "nrom" in done.err and "Traceback" not in done.err
    assert project.summary()["verdict"] == "error"
    assert "nrom" in (project.out / "junit.xml").read_text()
    assert project.command("verify", project.out).code == 0


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["run", "absent.yaml"], "absent.yaml"),
        (["run", "spec.yaml", "--out", "nets.py"], "nets.py"),
        (["run", "spec.yaml", "--out", "nets.py/below"], "nets.py"),
        (["run", "spec.yaml", "--set", "runtime.device=abacus"], "runtime.device"),
        (["run", "spec.yaml", "--set", "data.path=absent.npz"], "absent.npz"),
        (["run", "spec.yaml", "--weights", "absent.pt"], "absent.pt"),
        (["run", "spec.yaml", "--weights", ""], "is empty"),
        (["run", "spec.yaml", "--out", ""], "is empty"),
        (["run", "spec.yaml", "--set", "model.weights=''"], "is empty"),
        (["run", "spec.yaml", "--weights", "~best.pt"], "~best.pt does not exist"),
        (["run", "spec.yaml", "--set", "threat.norm=~x"], "threat.norm"),
        (["run", "spec.yaml", "--out", "bad\udcff"], "not UTF-8"),
        (["run", "spec.yaml", "--set", "data.path=bad\udcff"], "data.path"),
        (["run", "spec.yaml", "--colour"], "--colour"),
        (["check", "spec.yaml", "--weights", "data.npz"], "data.npz"),
        (["verify", "."], "run.json"),
        (["report", "absent"], "absent"),
        (["init", "--weights", "net.safetensors"], "--data"),
    ],
)
def test_bad_usage_exits_2_with_its_cause(project, words, named):
    done = project.command(*words)
    assert done.code == 2 and named in done.out + done.err and "Traceback" not in done.err


@pytest.mark.parametrize("bounds", ["[0, inf]", "[-inf, inf]"])
def test_a_range_may_be_unbounded(project, bounds):
    project.run(f"data.range={bounds}", "attacks=standard")
    assert project.summary()["audits"][0]["outcomes"]["broken"]
    assert project.command("verify", project.out).code == 0


def test_an_exit_in_the_users_code_is_no_pass(project):
    (project.path / "layers.py").write_text("import sys\nactivation = lambda x: sys.exit(0)\n")
    project.run(expect=2)
    assert project.summary()["verdict"] == "error"


def test_a_fault_of_robaudits_own_exits_4(project):
    (project.path / "layers.py").write_text(
        "from torch import tanh as activation\n"
        "from robaudit.audit.auditor import Auditor\n"
        "Auditor.audit = lambda *arguments: 1 / 0\n"
    )
    assert "ZeroDivisionError" in project.run(expect=4).err
    assert project.summary()["verdict"] == "error"


def test_results_that_may_not_fit_are_refused_before_any_attack(project):
    (project.path / "layers.py").write_text(
        "import shutil, types\n"
        "from torch import tanh as activation\n"
        "shutil.disk_usage = lambda path: types.SimpleNamespace(free=250_000)\n"
    )
    done = project.run(expect=2)
    assert "runtime.save" in done.err and "(examined)" not in done.err
    project.run("runtime.save=2")
    assert "lower runtime.save" in project.run().err
    assert "2 counterexamples confirmed" in project.command("verify", project.out).out


def test_check_writes_nothing_and_exits_3_for_a_model_that_cannot_be_trusted(project):
    done = project.command("check", "spec.yaml")
    assert done.code == 0 and f"{SAMPLES - 1} of {SAMPLES}" in done.out
    (project.path / "layers.py").write_text("activation = lambda x: x * float('nan')\n")
    assert project.command("check", "spec.yaml").code == 3
    assert not (project.path / "runs").exists()


def remove(project, file):
    file.unlink()


def nudge(project, file):
    np.save(file, np.nextafter(np.load(file), np.float32(0.5)))


def mend_the_model(project, file):
    (project.path / "layers.py").write_text("activation = lambda x: x * 0\n")


def retrain(project, file):
    project.save_weights("net.safetensors", 1)


def relabel(project, file):
    x, y = labelled()
    np.savez(project.path / "data.npz", x=x.numpy(), y=y.roll(1).numpy())


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (remove, "is missing"),
        (nudge, "was altered"),
        (mend_the_model, "no longer a counterexample"),
        (retrain, "weights changed"),
        (relabel, "data changed"),
    ],
)
def test_verify_fails(project, spoil, said):
    project.run()
    spoil(project, min((project.out / "net" / "counterexamples").iterdir()))
    done = project.command("verify", project.out)
    assert done.code == 1 and said in done.out


def test_verify_finds_moved_files_by_a_spec(project, tmp_path):
    project.run("--seed", 2, "data.first=48", "threat.norm=l2", "threat.epsilon=0.2")
    broken = project.summary()["audits"][0]["outcomes"]["broken"]
    project.path = shutil.move(project.path, tmp_path / "moved")
    assert project.command("verify", "runs/spec").code == 2
    done = project.command("verify", "runs/spec", "--spec", "spec.yaml")
    assert done.code == 0 and f"{broken} counterexamples confirmed" in done.out


def test_init_then_check(project):
    assert project.command("init", "new").code == 0
    assert project.command("check", "new/audit.yaml", "--set", "data.first=50").code == 0
    words = "--weights", "net.safetensors", "--data", "data.npz", "--factory", "nets.py:Net"
    assert project.command("init", *words).code == 0
    assert "net.safetensors" in (project.path / "audit.yaml").read_text()


def test_schema_and_version(project):
    assert "threat" in json.loads(project.command("schema").out)["properties"]
    assert project.command("--version").out.startswith("robaudit 0.")


def without_torch(*words):
    code = "import sys; sys.modules['torch'] = None; from robaudit.cli import main; main()"
    command = [sys.executable, "-c", code, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_a_run_folder_of_format_1_opens_without_torch(tmp_path):
    run = shutil.copytree(FIXTURE, tmp_path / "run")
    stored = json.loads((run / "summary.json").read_text())
    assert without_torch("report", run).returncode == stored["exit_code"] == 0
    rebuilt = json.loads((run / "summary.json").read_text())
    for key in ("name", "verdict", "outcomes", "robust_accuracy", "passes"):
        assert [a[key] for a in rebuilt["audits"]] == [a[key] for a in stored["audits"]]
    (tmp_path / "strict.yaml").write_text("gate: {min_robust_accuracy: 1}")
    assert without_torch("report", run, "--spec", tmp_path / "strict.yaml").returncode == 1
    assert "Newly broken" in without_torch("compare", FIXTURE, run).stdout
    assert "verify" in without_torch("--help").stdout


def test_a_baseline_is_refused_once_its_predicate_is_edited(project):
    rules, asked = project.path / "rules.py", "threat.success={python: rules.py:wins}"
    rules.write_text("def wins(outputs, labels):\n    return outputs[:, 0] + 1\n")
    project.run(asked, "--out", "old")
    project.run(asked, "gate.baseline=old")
    rules.write_text(rules.read_text().replace("+ 1", "+ 9"))
    done = project.run(asked, "gate.baseline=old", expect=2)
    assert "the code of threat.success has changed" in done.err
    assert "(examined)" not in done.err
    project.run(asked)
    assert "threat.success has changed" in project.command("compare", "old", project.out).out


def test_a_corrected_header_is_another_question(project):
    def write(header):
        x, y = labelled()
        table = np.column_stack([x, y])
        np.savetxt(project.path / "data.csv", table, "%g", ",", header=header, comments="")

    asked = "data={path: data.csv, frozen: [a]}"
    write("a,b,c,d,e,f,g,h,label")
    project.run(asked)
    shutil.copytree(project.out, project.path / "old")
    write("b,a,c,d,e,f,g,h,label")
    assert "(examined)" in project.run(asked).err
    assert "other columns" in project.run(asked, "gate.baseline=old", expect=2).err


def test_the_time_left_is_estimated_from_the_end_of_the_checks(project):
    log = project.run().err
    assert log.index("(examined)") < log.index("auditing 48 samples")
