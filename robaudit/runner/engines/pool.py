"""Workers that are kept busy, and replaced when they die."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from threading import Lock
from typing import Protocol, Self

from robaudit.errors import InputError
from robaudit.results.records import Shard
from robaudit.runner.engines.job import Job

ATTEMPTS = 3


class WorkerLost(Exception):
    """The worker died, and its job with it."""


class Worker(Protocol):
    def run(self, job: Job) -> list[Shard]: ...
    def kill(self) -> None: ...


class Pool:
    """`launch(slot)` starts a worker. A thread waits on each."""

    def __init__(self, launch: Callable[[int], Worker], size: int) -> None:
        self._launch = launch
        self._workers = [launch(slot) for slot in range(size)]
        self._threads = ThreadPoolExecutor(size)
        self._idle: SimpleQueue[int] = SimpleQueue()
        for slot in range(size):
            self._idle.put(slot)
        self._lock = Lock()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._closed = True
            for worker in self._workers:
                worker.kill()
        self._threads.shutdown(cancel_futures=True)

    def map(self, jobs: Iterable[Job]) -> Iterator[tuple[Job, list[Shard]]]:
        """Workers run only a little ahead, which bounds memory and what a crash can lose."""
        waiting: deque[Future[tuple[Job, list[Shard]]]] = deque()
        for job in jobs:
            waiting.append(self._threads.submit(self._attempt, job))
            if len(waiting) == 2 * len(self._workers):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()

    def _attempt(self, job: Job) -> tuple[Job, list[Shard]]:
        slot = self._idle.get()
        try:
            for _ in range(ATTEMPTS):
                try:
                    return job, self._workers[slot].run(job)
                except WorkerLost:
                    self._replace(slot)
        finally:
            self._idle.put(slot)
        raise InputError(
            f"workers died {ATTEMPTS} times on samples {job.rows[0]} to {job.rows[-1]}; if memory "
            "ran out, lower runtime.workers or runtime.batch_size, or else try a single worker"
        )

    def _replace(self, slot: int) -> None:
        with self._lock:
            if self._closed:
                raise WorkerLost
            self._workers[slot].kill()
            self._workers[slot] = self._launch(slot)
