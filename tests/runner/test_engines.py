"""Worker processes and Ray give what one process gives."""

import ipaddress
import os
import signal

import pytest
from runner.harness import SAMPLES, wait_for

ASKED = ("--weights", "all", "threat.epsilon=[0.02, 0.08]", "runtime.save=9")


def workers(project):
    return [int(line) for line in (project.path / "workers.txt").read_text().split()]


def is_running(pid):
    with os.popen(f"ps -o stat= -p {pid}") as state:
        return state.read().strip()[:1] not in ("", "Z")


@pytest.mark.parametrize("engine", ["local", "ray"])
def test_two_workers_match_one_process_though_one_is_killed(project, engine):
    if engine == "ray":
        pytest.importorskip("ray")
    for seed in (0, 1):
        project.save_weights(f"all/{seed}.safetensors", seed)
    project.run(*ASKED, "--out", "inline")
    (project.path / "die-once").touch()
    project.run(*ASKED, "runtime.workers=2", f"runtime.engine={engine}", shard_size=7)
    assert not (project.path / "die-once").exists()
    assert project.outcomes() == project.outcomes("inline")
    assert project.answers().keys() == project.answers("inline").keys()
    assert len(list(project.out.glob("0-eps0.08/counterexamples/*"))) == 9
    loads = workers(project)
    assert len(set(loads)) == 3 and len(loads) <= 5  # at most one for each worker and checkpoint
    wait_for(lambda: not any(map(is_running, loads)))


def test_workers_die_with_a_killed_command(project):
    (project.path / "hold-worker").touch()
    command = project.start("run", "spec.yaml", "--set", "runtime.workers=2")
    wait_for((project.path / "held").exists)
    command.process.kill()
    assert command.wait().code == -signal.SIGKILL
    wait_for(lambda: not any(map(is_running, workers(project))))


def test_a_private_ray_stays_on_loopback_and_stops_with_the_command(project):
    pytest.importorskip("ray")
    psutil = pytest.importorskip("psutil")  # Ray brings it
    (project.path / "hold-worker").touch()
    command = project.start("run", "spec.yaml", "--set", "runtime.engine=ray")
    wait_for((project.path / "held").exists)
    family = psutil.Process(command.process.pid).children(recursive=True)
    programs = " ".join(word for process in family for word in process.cmdline())
    hosts = {link.laddr.ip for process in family for link in process.net_connections()}
    command.process.terminate()
    assert command.wait().code == 143
    assert "raylet" in programs and "dashboard.py" not in programs
    assert hosts and all(
        ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts
    )
    wait_for(lambda: not any(is_running(process.pid) for process in family))


def test_a_worker_that_finds_other_weights_is_refused(project):
    (project.path / "hold").touch()
    command = project.start("run", "spec.yaml", "--set", "runtime.workers=2")
    wait_for((project.path / "held").exists)
    project.save_weights("net.safetensors", 1)
    (project.path / "hold").unlink()
    done = command.wait()
    assert done.code == 2 and "other weights" in done.out
    assert project.summary()["audits"][0]["missing"] == SAMPLES
