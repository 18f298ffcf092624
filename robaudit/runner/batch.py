"""Each checkpoint of a spec in turn: find what is stored of its audits, and do the rest."""

import math
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

import msgspec

from robaudit.data.samples import Samples
from robaudit.errors import InputError
from robaudit.results import store
from robaudit.results.plan import Examination, Plan
from robaudit.results.records import AuditInfo, Cost
from robaudit.results.store import Entry
from robaudit.runner import engines, identity
from robaudit.runner.audit_folder import AuditFolder
from robaudit.runner.engines.job import Job
from robaudit.runner.names import slug
from robaudit.runner.resume import Replay
from robaudit.runner.run import Watcher
from robaudit.runner.run_folder import RunFolder
from robaudit.runner.subject import Loader, RunError, Subject, named_checkpoints
from robaudit.spec import Spec

_BLOCK = 4096  # a file takes at least this much disk


class Batch:
    def __init__(self, spec: Spec, folder: RunFolder, watcher: Watcher) -> None:
        self.spec, self.folder, self.watcher = spec, folder, watcher
        self.resolved = spec.model_dump(mode="json")
        self.loader = Loader(spec)
        self.save = sys.maxsize if spec.runtime.save == "all" else spec.runtime.save
        self.audited: dict[str, list[Entry]] = {}  # by the checkpoint file's digest

    def audit_all(self) -> None:
        checkpoints, manifest = named_checkpoints(self.spec), self.folder.manifest
        entries = {name: self._entries(name) for name in checkpoints}
        manifest.audits = [entry for group in entries.values() for entry in group]
        manifest.gate = self.resolved["gate"]
        with engines.start(self.spec) as engine:
            for place, (name, checkpoint) in enumerate(checkpoints.items(), 1):
                title = f"{name} ({place} of {len(checkpoints)})" if len(checkpoints) > 1 else name
                try:
                    self._audit(checkpoint, entries[name], title, engine)
                except RunError:
                    raise
                except InputError as error:
                    for entry in entries[name]:
                        entry.error = str(error)
        self.folder.save()
        self.folder.retire_previous()

    def _entries(self, name: str) -> list[Entry]:
        threat = self.spec.threat
        suffix = "-eps{:.6g}" if len(threat.epsilons) > 1 else ""
        return [
            Entry(name, slug(name) + suffix.format(epsilon), threat.norm.name, epsilon)
            for epsilon in threat.epsilons
        ]

    def _audit(
        self, checkpoint: Path | None, entries: list[Entry], title: str, engine: engines.Engine
    ) -> None:
        started = perf_counter()
        weights = identity.file_digest(checkpoint) if checkpoint else ""
        if weights in self.audited:
            for entry, twin in zip(entries, self.audited[weights], strict=True):
                entry.folder, entry.question, entry.same_as = twin.folder, twin.question, twin.name
            return
        self.watcher.prepare(title)
        subject = self.loader.load(checkpoint, weights)
        for note in self.loader.preflight(subject, self.folder.path):
            self.watcher.note(note)
        folders, plan = self._open_folders(checkpoint, entries, subject)
        for folder in folders:
            folder.count_time_from(started)
        done = min(folder.done for folder in folders)
        self.watcher.begin(title, done, len(subject.samples))
        jobs = self._jobs(checkpoint, subject, plan, done)
        for job, shards in engine(jobs, subject.auditor, self.watcher.advance):
            for folder, shard in zip(folders, shards, strict=True):
                if folder.done < job.rows.stop:
                    folder.commit(job.rows, shard, self.save)
        for folder in folders:
            folder.finish()
        self.audited[weights] = entries

    def _open_folders(
        self, checkpoint: Path | None, entries: list[Entry], subject: Subject
    ) -> tuple[list[AuditFolder], Plan]:
        question, samples, replay = subject.digests["question"], subject.samples, Replay(subject)
        stored = [replay.first_trusted(self.folder.answers(entry, question)) for entry in entries]
        self._require_room(samples, stored)
        if any(folder and folder.unsaved and folder.saved < self.save for folder in stored):
            self.watcher.note(
                "These were audited with a lower runtime.save; for the counterexamples that it "
                "left out, audit into another --out"
            )
        setup = {"setup": subject.setup_cost()}
        examination = replay.examination
        if examination is None:
            examination = subject.auditor.examine()
            setup["checks"] = examination.cost
        self.folder.save()  # so that the manifest on disk never names a folder that has moved
        folders = []
        for entry, folder in zip(entries, stored, strict=True):
            if folder is None:
                info = self._info(entry, subject, examination)
                files = {store.INFO: info, store.EXAMINATION: examination}
                folder = AuditFolder(self.folder.create(entry, question, files), samples)
            folder.path = self.folder.claim(entry, question, folder.path)
            folder.info.name = entry.name
            folder.info.checkpoint = str(checkpoint) if checkpoint else None
            runtime = (folder.info.spec if folder.finished else self.resolved)["runtime"]
            folder.info.spec = self.resolved | {"runtime": runtime}
            if not folder.finished:
                folder.discard_uncommitted()
                folder.charge(setup)
                setup = {}
            folders.append(folder)
        self.folder.save()
        return folders, examination.plan

    def _info(self, entry: Entry, subject: Subject, examination: Examination) -> AuditInfo:
        samples = subject.samples
        return AuditInfo(
            name=entry.name,
            checkpoint=None,
            norm=entry.norm,
            epsilon=entry.epsilon,
            objective=self.spec.threat.objective,
            samples=len(samples),
            input_shape=None if samples.shape is None else list(samples.shape),
            value_range=self.spec.data.value_range,
            class_names=samples.class_names,
            feature_names=samples.feature_names,
            spec=self.resolved,
            digests=subject.digests,
            versions=identity.versions(),
            device=self.loader.device_name,
            plan=msgspec.to_builtins(examination.plan),
            findings=examination.findings,
            costs={"setup": Cost(), "checks": Cost()},
            seconds=0,
        )

    def _jobs(self, path: Path | None, subject: Subject, plan: Plan, done: int) -> Iterator[Job]:
        total = len(subject.samples)
        size = plan.shard_size
        if plan.draws == 1:  # a randomized model's draws would change with the shard's bounds
            size = min(size, math.ceil(total / self.spec.runtime.workers))
        for start in range(done, total, size):
            rows = range(start, min(start + size, total))
            yield Job(path, subject.digests["question"], rows, plan)

    def _require_room(self, samples: Samples, stored: list[AuditFolder | None]) -> None:
        """For the worst case, in which every sample that is left breaks."""
        needed = 0
        values = math.prod(samples.shape or samples.read([0])[0].shape)
        file = values * (4 if self.spec.threat.encoding.name == "float" else 1)
        record = 1500 + 60 * len(samples.class_names)
        for folder in stored:
            left = len(samples) - (folder.done if folder else 0)
            files = min(left, self.save - (folder.saved if folder else 0))
            # Records lie on disk twice while their shards are merged.
            needed += max(files, 0) * (file // _BLOCK + 1) * _BLOCK + 2 * left * record
        if needed > (free := shutil.disk_usage(self.folder.path).free):
            raise RunError(
                f"{self.folder.path} has {free / 1e6:,.1f} MB free, and the results may take "
                f"{needed / 1e6:,.1f} MB; make room, choose another --out, or keep fewer "
                "counterexamples with runtime.save"
            )
