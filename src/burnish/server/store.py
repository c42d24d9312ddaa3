"""Jobs in the database. Each is a JSON record, beside the columns that it is found by."""

import copy
import sqlite3
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from burnish.server.database import Database
from burnish.server.jobs import EVERY_KEY, LABELS, JobRecord, Submission
from burnish.utils.errors import did_you_mean
from burnish.utils.http_error import HTTPError

FILTERS = ("status", "api", "owner", *LABELS)

_MAX_INTEGER = 2**63 - 1
_JOINED = "jobs JOIN records USING (number)"
_BY_ID = f"SELECT record FROM {_JOINED} WHERE id = ?"
_READABLE = "(owner = ? OR id IN (SELECT job FROM job_readers WHERE reader IN (?, ?)))"
_UNSELECTIVE = ("status", "api", "namespace")


class JobStore:
    """With a key, it has only that key's jobs and those shared with it. Without, it has all."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._completed: dict[str | None, dict[str, JobRecord]] = {}
        self.key: str | None = None

    def for_key(self, key: str) -> "JobStore":
        (view := copy.copy(self)).key = key
        return view

    def owns(self, owner: str | None) -> bool:
        return self.key in (None, owner)

    def get(self, name: str) -> JobRecord:
        """Return a job by its id, or else by its alias, which means something only to its owner."""
        where, values = self._condition({})
        if not (rows := self._database.read(f"{_BY_ID} AND {where}", [name, *values])):
            where, values = self._condition({"owner": self.key})
            query = f"SELECT record FROM {_JOINED} WHERE alias = ? AND {where} ORDER BY owner"
            rows = self._database.read(query, [name, *values])
        return _first_job(rows, name)

    def find(
        self,
        filters: Mapping[str, Any],
        offset: int = 0,
        limit: int = _MAX_INTEGER,
        newest_first: bool = False,
    ) -> list[JobRecord]:
        where, values = self._condition(filters)
        order = f"ORDER BY number {'DESC' if newest_first else 'ASC'}"
        page = f"SELECT number FROM jobs WHERE {where} {order} LIMIT ? OFFSET ?"
        bounds = [max(0, min(bound, _MAX_INTEGER)) for bound in (limit, offset)]
        query = f"SELECT record FROM records WHERE number IN ({page}) {order}"
        return [*map(JobRecord.from_json, self._database.column(query, values + bounds))]

    def count(self, filters: Mapping[str, Any]) -> int:
        where, values = self._condition(filters)
        query = "SELECT count(*) FROM jobs" + (f" WHERE {where}" if values else "")
        return int(self._database.column(query, values)[0])

    def names(self) -> list[str]:
        """List every job, oldest first, by its alias if it is the key's own, or else by its id."""
        where, values = self._condition({})
        query = f"SELECT id, alias, owner FROM jobs WHERE {where} ORDER BY number"
        rows = self._database.read(query, values)
        return [alias if alias and owner == self.key else job for job, alias, owner in rows]

    def completed(self) -> list[JobRecord]:
        """List the completed jobs, oldest first. Their results never change, so are read once."""
        where, values = self._condition({"status": "completed"})
        known, current = self._completed.get(self.key, {}), {}
        query = f"SELECT id FROM jobs WHERE {where} ORDER BY number"
        for job_id in self._database.column(query, values):
            with suppress(HTTPError):  # It has just been deleted.
                current[job_id] = known.get(job_id) or self.get(job_id)
        self._completed[self.key] = current
        return [*current.values()]

    def holdings(self, owner: str | None) -> tuple[set[str], set[str]]:
        """Return the ids of an owner's jobs, and the snapshots that they keep."""
        query = "SELECT id, snapshot FROM jobs LEFT JOIN snapshot_uses ON job = id WHERE owner IS ?"
        rows = self._database.read(query, [owner])
        return {job for job, _ in rows}, {snapshot for _, snapshot in rows if snapshot}

    def heads_of_queues(self) -> list[JobRecord]:
        """Return, for each kind of device, the job that has waited longest."""
        first = "SELECT min(number) FROM jobs WHERE status = 'queued' GROUP BY device"
        query = f"SELECT record FROM records WHERE number IN ({first})"
        return [*map(JobRecord.from_json, self._database.column(query))]

    def snapshots(self) -> set[str]:
        return {*self._database.column("SELECT DISTINCT snapshot FROM snapshot_uses")}

    def find_duplicate(self, submission: Submission) -> JobRecord | None:
        """Return the job that this very request has made already."""
        where = "idempotency_key = ? OR (alias = ? AND owner IS ?)"
        query = f"SELECT record, fingerprint FROM {_JOINED} WHERE {where}"
        values = [submission.scoped_key, submission.alias, submission.owner]
        if not (rows := self._database.read(query, values)):
            return None
        job = JobRecord.from_json(rows[0][0])
        if rows[0][1] != submission.fingerprint:
            is_alias = submission.alias is not None and job.alias == submission.alias
            used = f"The id {job.alias!r}" if is_alias else "This Idempotency-Key"
            raise HTTPError(409, f"{used} belongs to {job.id}, which asked for something else.")
        return job

    def add(self, job: JobRecord, submission: Submission) -> JobRecord:
        """Store a job. If the same request has got there first, return its job instead."""
        columns = {
            "id": job.id,
            "alias": job.alias,
            "idempotency_key": submission.scoped_key,
            "fingerprint": submission.fingerprint,
            "status": job.status,
            "device": job.needs.device,
            "api": job.api,
            "owner": job.owner,
            **{label: job.labels.get(label) for label in LABELS},
        }
        insert = f"INSERT INTO jobs ({', '.join(columns)}) VALUES ({_placeholders(len(columns))})"
        uses = [(job.id, snapshot) for snapshot in job.retained]
        with self._database.transaction() as connection:
            if duplicate := self.find_duplicate(submission):
                return duplicate
            for name, base in job.bases.items():
                if not connection.execute(_BY_ID, [base]).fetchone():
                    raise HTTPError(422, f"The model {name!r:.200} has just been deleted.")
            number = connection.execute(insert, [*columns.values()]).lastrowid
            connection.execute("INSERT INTO records VALUES (?, ?)", [number, job.to_json()])
            connection.executemany("INSERT INTO snapshot_uses VALUES (?, ?)", uses)
        return job

    def change(self, job_id: str, change: Callable[[JobRecord], JobRecord]) -> JobRecord:
        """Apply `change` to the job as it is now, and store the result, in one transaction."""
        with self._database.transaction() as connection:
            before = _current(connection, job_id)
            if (job := change(before)) != before:
                _write(connection, job)
            if job.readers != before.readers:
                connection.execute("DELETE FROM job_readers WHERE job = ?", [job.id])
                readers = [(job.id, reader) for reader in job.readers]
                connection.executemany("INSERT INTO job_readers VALUES (?, ?)", readers)
        return job

    def give_unowned_to(self, key: str) -> int:
        """Return how many were given. One whose alias or idempotency key is taken stays unowned."""
        update = "UPDATE OR IGNORE jobs SET owner = ?, idempotency_key = ? || idempotency_key"
        given = 0
        with self._database.transaction() as connection:
            for job_id in self._database.column("SELECT id FROM jobs WHERE owner IS NULL"):
                if connection.execute(f"{update} WHERE id = ?", [key, key, job_id]).rowcount:
                    _write(connection, replace(_current(connection, job_id), owner=key))
                    given += 1
        return given

    def delete(self, job_id: str, remove_files: Callable[[], None]) -> JobRecord:
        with self._database.transaction() as connection:
            job = _current(connection, job_id)
            if not job.is_over and job.status != "queued":
                raise HTTPError(409, f"{job.id} is {job.status}. Cancel it, and then delete it.")
            _check_unneeded(connection, job)
            remove_files()
            connection.execute("DELETE FROM jobs WHERE id = ?", [job.id])
        return job

    def _condition(self, filters: Mapping[str, Any]) -> tuple[str, list[Any]]:
        where, values = _matching(filters)
        if self.key is None:
            return where, values
        return f"{where} AND {_READABLE}", [*values, self.key, self.key, EVERY_KEY]


def _write(connection: sqlite3.Connection, job: JobRecord) -> None:
    where = "number = (SELECT number FROM jobs WHERE id = ?)"
    connection.execute(f"UPDATE jobs SET status = ? WHERE {where}", [job.status, job.id])
    connection.execute(f"UPDATE records SET record = ? WHERE {where}", [job.to_json(), job.id])


def _current(connection: sqlite3.Connection, job_id: str) -> JobRecord:
    return _first_job(connection.execute(_BY_ID, [job_id]).fetchall(), job_id)


def _check_unneeded(connection: sqlite3.Connection, job: JobRecord) -> None:
    if job.status != "completed":
        return
    query = "SELECT record FROM records WHERE instr(record, ?) ORDER BY number"
    mentioning = (JobRecord.from_json(row[0]) for row in connection.execute(query, [job.id]))
    dependents = dict.fromkeys(
        other.id if other.owner == job.owner else f"some of the key {other.owner}"
        for other in mentioning
        if other.depends_on(job.id)
    )
    if dependents:
        raise HTTPError(
            409,
            f"The model of {job.id} is needed by unfinished jobs or by adapters: "
            f"{', '.join(dependents)}. Delete those first.",
        )


def _first_job(rows: list[Any], name: str) -> JobRecord:
    if not rows:
        raise HTTPError(404, f"There is no job {name!r:.200}.")
    return JobRecord.from_json(rows[0][0])


def _matching(filters: Mapping[str, Any]) -> tuple[str, list[Any]]:
    """Return a WHERE clause. Each filter is a value, a list of alternatives, or None for any."""
    clauses = ["1"]
    values: list[Any] = []
    for name, wanted in filters.items():
        if name not in FILTERS:
            raise HTTPError(400, f"There is no filter {name!r:.80}. {did_you_mean(name, FILTERS)}")
        if wanted is not None:
            choices = wanted if isinstance(wanted, list | tuple | set) else [wanted]
            clause = f"{name} IN ({_placeholders(len(choices))})"
            # With a likelihood, SQLite prefers any other filter's index.
            clauses.append(f"likelihood({clause}, 0.3)" if name in _UNSELECTIVE else clause)
            values += map(str, choices)
    return " AND ".join(clauses), values


def _placeholders(count: int) -> str:
    return ", ".join("?" * count)
