from threading import Event

import pytest

from robaudit.errors import InputError
from robaudit.runner.engines.job import Job
from robaudit.runner.engines.pool import ATTEMPTS, Pool, WorkerLost

JOBS = [Job(None, "question", range(start, start + 1), None) for start in range(20)]


class Worker:
    def __init__(self, run):
        self.run = run

    def kill(self):
        pass


def test_results_keep_their_order_and_workers_stay_close():
    started, third_done = [], Event()

    def run(job):
        started.append(job)
        if job is JOBS[0]:
            assert third_done.wait(60)
        if job is JOBS[2]:
            third_done.set()
        return [job.rows]

    with Pool(lambda slot: Worker(run), 2) as pool:
        results = pool.map(JOBS)
        first = next(results)
        assert len(started) <= 4
        assert [first, *results] == [(job, [job.rows]) for job in JOBS]


def test_work_that_kills_every_worker_is_given_up():
    tries = []

    def run(job):
        tries.append(job)
        raise WorkerLost

    with Pool(lambda slot: Worker(run), 1) as pool, pytest.raises(InputError, match="workers died"):
        list(pool.map(JOBS[:1]))
    assert len(tries) == ATTEMPTS
