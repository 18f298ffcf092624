"""Where shards are computed. Every engine hands them back in the order that they were asked."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from robaudit.results.records import Shard
from robaudit.runner.engines.job import Job
from robaudit.runner.engines.pool import Pool, Worker

if TYPE_CHECKING:
    from robaudit.audit.auditor import Auditor
    from robaudit.spec import Spec

Progress = Callable[[float], None]
type Engine = Callable[[Iterable[Job], Auditor, Progress], Iterator[tuple[Job, list[Shard]]]]


@contextmanager
def start(spec: Spec) -> Iterator[Engine]:
    """The engine that the spec names. Its workers start only once there is work."""
    if spec.runtime.engine == "local" and spec.runtime.workers == 1:
        yield _inline
        return
    with ExitStack() as stack:
        pool: Pool | None = None

        def in_workers(
            jobs: Iterable[Job], auditor: Auditor, progress: Progress
        ) -> Iterator[tuple[Job, list[Shard]]]:
            nonlocal pool
            pool = pool or stack.enter_context(Pool(_launcher(spec, stack), spec.runtime.workers))
            for job, shards in pool.map(jobs):
                progress(len(job.rows))
                yield job, shards

        yield in_workers


def _inline(
    jobs: Iterable[Job], auditor: Auditor, progress: Progress
) -> Iterator[tuple[Job, list[Shard]]]:
    return ((job, auditor.audit(job.rows, job.plan, progress)) for job in jobs)


def _launcher(spec: Spec, stack: ExitStack) -> Callable[[int], Worker]:
    if spec.runtime.engine == "ray":
        from robaudit.runner.engines.ray_actors import connect

        return stack.enter_context(connect(spec))
    from robaudit.runner.engines.processes import Process

    return partial(Process, spec)
