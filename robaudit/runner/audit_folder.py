"""Writing one audit's folder. Records are committed in sample order, a shard at a time."""

import io
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from time import perf_counter

import msgspec
import numpy as np
from msgspec import Struct

from robaudit.data.samples import Samples
from robaudit.errors import InputError
from robaudit.results import store
from robaudit.results.records import AuditInfo, Cost, Counterexample, Record, Shard
from robaudit.runner.names import sample_stem

GALLERY_SIZE = 12


class _Stored(Struct):
    id: str
    outcome: str
    counterexample: str | None = None


class AuditFolder:
    """Raises InputError if what `path` holds is not a start on these samples."""

    def __init__(self, path: Path, samples: Samples) -> None:
        self.path, self.samples = path, samples
        self.info: AuditInfo = store.read_info(path)
        self.done = self.saved = 0
        self.unsaved = 0  # counterexamples that earlier commands did not keep
        self._gallery: list[int] = []
        self.count_time_from(perf_counter())
        # A power cut can leave empty files.
        kept = (file for file in self._counterexamples() if file.stat().st_size)
        files = {f"{store.COUNTEREXAMPLES}/{file.name}" for file in kept}
        for record in store.read_records(path, _Stored):
            if self.finished or record.id != samples.ids[self.done]:
                raise InputError(f"{path} holds records of other samples")
            if record.counterexample and record.counterexample not in files:
                raise InputError(f"{path} has lost counterexamples")
            self.unsaved += record.outcome == "broken" and not record.counterexample
            self._count(record.counterexample)
        if (path / store.RECORDS).exists() and not self.finished:
            raise InputError(f"{path} has lost records")

    @property
    def finished(self) -> bool:
        return self.done == len(self.samples)

    def _counterexamples(self) -> list[Path]:
        return list((self.path / store.COUNTEREXAMPLES).glob("*"))

    def _count(self, counterexample: str | None) -> None:
        if counterexample:
            self.saved += 1
            if len(self._gallery) < GALLERY_SIZE:
                self._gallery.append(self.done)
        self.done += 1

    def discard_uncommitted(self) -> None:
        """Remove the counterexamples of a shard that was cut off before its commit."""
        if files := self._counterexamples():
            waiting = {sample_stem(id) for id in self.samples.ids[self.done :]}
            for file in files:
                if file.stem in waiting:
                    file.unlink()

    def count_time_from(self, started: float) -> None:
        """Add the time from then to each commit to what earlier commands spent."""
        self._origin = started - self.info.seconds

    def charge(self, costs: dict[str, Cost]) -> None:
        """Add to the audit's costs; the next commit stores them."""
        for stage, cost in costs.items():
            self.info.costs[stage] = self.info.costs.get(stage, Cost()) + cost

    def commit(self, rows: range, shard: Shard, limit: int) -> None:
        """Store the records that are new, and their counterexamples up to `limit` in all."""
        ids = [record.id for record in shard.records]
        if rows.start > self.done or ids != list(self.samples.ids[rows.start : rows.stop]):
            raise RuntimeError(f"the shard for {rows} does not follow sample {self.done}")
        start, records = self.done, shard.records[self.done - rows.start :]
        (self.path / store.COUNTEREXAMPLES).mkdir(exist_ok=True)
        for record in records:
            if record.id in shard.counterexamples and self.saved < limit:
                self._save(record, shard.counterexamples[record.id])
            self._count(record.counterexample)
        self.charge(shard.costs)
        self.info.seconds = perf_counter() - self._origin
        known = {finding.code for finding in self.info.findings}
        self.info.findings += [finding for finding in shard.findings if finding.code not in known]
        (self.path / store.SHARDS).mkdir(exist_ok=True)
        lines = msgspec.json.Encoder().encode_lines([self.info, *records])
        store.write_atomically(self.path / store.SHARDS / f"{start:012}.jsonl", lines)

    def _save(self, record: Record, found: Counterexample) -> None:
        record.counterexample = f"{store.COUNTEREXAMPLES}/{sample_stem(record.id)}{found.suffix}"
        record.counterexample_sha256 = sha256(found.content).hexdigest()
        (self.path / record.counterexample).write_bytes(found.content)

    def finish(self) -> None:
        """Merge the shards. It can be cut off anywhere, and called again."""
        store.write_json(self.path / store.INFO, self.info)
        if not (self.path / store.RECORDS).exists():
            store.write_atomically(self.path / store.GALLERY, self._clean_inputs())
            store.write_atomically(self.path / store.RECORDS, store.record_lines(self.path))
        for file in (self.path / store.SHARDS).glob("[0-9]*.jsonl*"):  # a cut-off one too
            file.unlink()
        with suppress(OSError):
            (self.path / store.SHARDS).rmdir()

    def _clean_inputs(self) -> bytes:
        inputs = self.samples.read(self._gallery) if self._gallery else []
        arrays = {f"clean_{place}": x.numpy() for place, x in enumerate(inputs)}
        ids = np.array([self.samples.ids[row] for row in self._gallery], dtype=str)
        file = io.BytesIO()
        np.savez(file, ids=ids, allow_pickle=False, **arrays)
        return file.getvalue()
