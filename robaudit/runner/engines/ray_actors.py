"""Workers as Ray actors."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from robaudit.errors import InputError
from robaudit.results.records import Shard
from robaudit.runner.engines.job import Bench, Job
from robaudit.runner.engines.pool import Worker, WorkerLost
from robaudit.spec import Spec

try:
    import ray
except ImportError:
    raise InputError("runtime.engine: ray needs Ray; pip install ray, under Python 3.14") from None


class Actor:
    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def run(self, job: Job) -> list[Shard]:
        try:
            return ray.get(self._handle.run.remote(job))
        except ray.exceptions.RayTaskError as error:
            raise error.cause if isinstance(error.cause, InputError) else error from None
        except ray.exceptions.RayError as error:
            raise WorkerLost from error

    def kill(self) -> None:
        ray.kill(self._handle)


@contextmanager
def connect(spec: Spec) -> Iterator[Callable[[int], Worker]]:
    """Uses the caller's Ray, else the cluster at RAY_ADDRESS, else a private one."""
    ours = not ray.is_initialized()
    try:
        if ours:
            _init(spec.runtime.workers)
        yield _launcher(spec)
    finally:
        if ours:
            ray.shutdown()


def _init(workers: int) -> None:
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        if os.environ.get("RAY_ADDRESS", "local") not in ("", "local"):
            ray.init(logging_level=logging.ERROR)
        else:
            _start_private(max(workers, torch.get_num_threads()))
    except ConnectionError as error:
        raise InputError(f"Ray cannot be reached ({error}); check RAY_ADDRESS") from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)  # Ray puts in a handler of its own


def _start_private(cpus: int) -> None:
    """A Ray that listens on loopback alone and contacts nobody. By default it does neither."""
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        patch.dict(os.environ, settings),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and statistics off, this server asks cloud metadata addresses
        # where it is running, and Ray has no setting for that.
        patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(
            "local",
            num_cpus=cpus,
            resources={"TPU": 0},  # finding one would lead to a metadata address as well
            object_store_memory=1 << 28,
            include_dashboard=False,
            logging_level=logging.ERROR,
        )


def _launcher(spec: Spec) -> Callable[[int], Worker]:
    """Shares out the cluster, never asking for more than one node has."""
    workers, device = spec.runtime.workers, spec.runtime.device
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    wants_gpu = device.startswith("cuda") or (device == "auto" and any("GPU" in n for n in nodes))
    kind = "GPU" if wants_gpu else "CPU"
    if not (nodes := [node for node in nodes if kind in node]):
        raise InputError(f"the Ray cluster has no {kind}; add a node, or change runtime.device")
    per_node = -(-workers // len(nodes))
    free = ray.available_resources().get("CPU", 0)  # the caller may be holding some
    cpus = min(free / workers, *(node.get("CPU", 0) / per_node for node in nodes))
    gpus = 1 / -(-per_node // min(node["GPU"] for node in nodes)) if wants_gpu else 0
    bench: Any = ray.remote(Bench)
    actor = bench.options(num_cpus=_rounded_down(cpus), num_gpus=_rounded_down(gpus))
    shared = ray.put(spec)
    return lambda slot: Actor(actor.remote(shared, 0, max(1, int(cpus))))


def _rounded_down(amount: float) -> float:
    """Ray takes whole resources, or a fraction of one."""
    return int(amount) or int(amount * 100) / 100
