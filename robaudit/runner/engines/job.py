"""A shard's worth of work, and what a worker does with it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from robaudit.errors import InputError
from robaudit.results.plan import Plan
from robaudit.results.records import Shard
from robaudit.runner.tuning import tune_process

if TYPE_CHECKING:
    from robaudit.runner.subject import Subject
    from robaudit.spec import Spec


@dataclass(frozen=True)
class Job:
    checkpoint: Path | None
    question: str
    rows: range
    plan: Plan


class Bench:
    """Lives in a worker, and keeps the data and the latest checkpoint loaded."""

    # Quoted, because Ray evaluates an actor's signatures.
    def __init__(self, spec: "Spec", slot: int, threads: int) -> None:  # noqa: UP037
        tune_process()
        import torch

        from robaudit.runner.subject import Loader

        torch.set_num_threads(threads)
        self.loader = Loader(spec, slot)
        self.subject: Subject | None = None

    def run(self, job: Job) -> list[Shard]:
        setup = {}
        if self.subject is None or self.subject.digests["question"] != job.question:
            self.subject = None  # frees the old model before the new one is loaded
            self.subject = self.loader.load(job.checkpoint)
            setup = {"setup": self.subject.setup_cost()}
        if self.subject.digests["question"] != job.question:
            raise InputError(
                "a worker found other weights, data or code than the command did; give every "
                "machine the same files and robaudit version, and leave them alone during a run"
            )
        shards = self.subject.auditor.audit(job.rows, job.plan)
        shards[0].costs = setup | shards[0].costs
        return shards
