"""Workers on this machine: a process for each GPU or share of the cores."""

import multiprocessing
import os
import pickle
import signal
import traceback
from multiprocessing.connection import Connection, wait
from threading import Thread
from typing import TYPE_CHECKING

from robaudit.errors import InputError
from robaudit.results.records import Shard
from robaudit.runner.engines.job import Bench, Job
from robaudit.runner.engines.pool import WorkerLost

if TYPE_CHECKING:
    from robaudit.spec import Spec


class Process:
    def __init__(self, spec: Spec, slot: int) -> None:
        import torch

        try:
            # Not left to multiprocessing, which would move a caller's tensors to shared memory.
            self._greeting: bytes | None = pickle.dumps(spec)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise InputError(
                f"the model or data cannot be sent to a worker ({error}); "
                "define it in an importable module, or set runtime.workers to 1"
            ) from None
        threads = max(1, torch.get_num_threads() // spec.runtime.workers)
        context = multiprocessing.get_context("spawn")  # neither CUDA nor OpenMP survives a fork
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, slot, threads), daemon=True)
        self._process.start()
        theirs.close()

    def run(self, job: Job) -> list[Shard]:
        try:
            if self._greeting:
                self._pipe.send_bytes(self._greeting)
                self._greeting = None
            self._pipe.send(job)
            reply = self._pipe.recv()
        except EOFError, OSError:
            raise WorkerLost from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def kill(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(pipe: Connection, slot: int, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C too, and decides
    Thread(target=_die_with_parent, daemon=True).start()
    bench = Bench(pipe.recv(), slot, threads)
    while True:
        job = pipe.recv()
        try:
            pipe.send(bench.run(job))
        except InputError as error:
            pipe.send(error)
        except Exception:
            pipe.send(RuntimeError(f"a worker failed:\n{traceback.format_exc()}"))


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        wait([parent.sentinel])
        os._exit(1)
