"""The local engine on every rank, each with a part of the prompts."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from weakref import WeakKeyDictionary

from burnish.sampling import Job, LocalEngine, Request, SamplingParams, Session
from burnish.sampling.protocol import continued_prompt
from burnish.sampling.session import Groups
from burnish.trainer.parallel.checks import check_local_sampling
from burnish.trainer.parallel.ddp import DdpWorker
from burnish.trainer.parallel.sampling_copy import policy_for_sampling, update_copy
from burnish.trainer.worker import Worker
from burnish.utils.errors import BurnishError

# Ranks take episodes' new turns only between calls, each of which prepares the weights again.
_SECONDS_PER_CALL = 0.5

_numbers = count()  # Samplers may share an engine.
_jobs_here: WeakKeyDictionary[LocalEngine, dict[int, Job]] = WeakKeyDictionary()
"""This rank's unfinished parts, by their job's number."""


@dataclass(frozen=True)
class _Part:
    """The requests of a job that go to one rank."""

    number: int
    rank: int
    requests: Sequence[Request]
    params: SamplingParams
    episodes: int


@dataclass(frozen=True)
class _SplitJob:
    job: Job
    ranks: list[int]
    """The rank of each request."""
    results: dict[int, Groups]


class DataParallelSampler(Session):
    def __init__(self, worker: Worker, slots: int, prefill_tokens: int) -> None:
        assert isinstance(worker, DdpWorker)
        check_local_sampling(worker.config.parallel, worker.config.model)
        super().__init__()
        self._worker, self._slots, self._size = worker, slots, worker.cluster.place.size
        self._ranks: dict[tuple[int, ...], int] = {}
        self._running: dict[int, _SplitJob] = {}
        self._weight_version = 0
        worker.on_every_rank(_add_engine, slots, prefill_tokens)

    @property
    def needs_lockstep(self) -> bool:
        return self._worker.on_every_rank(_needs_lockstep, self._slots)

    @contextmanager
    def serving(self, weight_version: int, keep_cache: bool = False) -> Iterator[Session]:
        if not keep_cache:
            self.clear()
        if self._worker.engines[self._slots].policy is not self._worker.policy:
            self._worker.on_every_rank(_update_weights, self._slots)
        self._weight_version = weight_version
        yield self
        if not keep_cache:  # Not after an error, when a rank may be gone.
            self.clear()

    def clear(self) -> None:
        self._worker.on_every_rank(Worker.free_kv_caches)

    def step(self) -> bool:
        parts = [part for job in self._take_submitted() for part in self._split(job)]
        self._running = {n: s for n, s in self._running.items() if not s.job.future.done()}
        if not self._running:
            return False
        goes_on = any(s.job.affinity is not None for s in self._running.values())
        seconds = _SECONDS_PER_CALL if goes_on else math.inf
        arguments = self._slots, self._weight_version, parts, {*self._running}, seconds
        for rank, results in enumerate(self._worker.on_every_rank(_sample, *arguments)):
            for number, result in results.items():
                self._collect(self._running[number], rank, result)
        return True

    def _split(self, job: Job) -> Iterator[_Part]:
        ranks, number = self._choose_ranks(job), next(_numbers)
        self._running[number] = _SplitJob(job, ranks, {})
        for rank in sorted({*ranks}):
            requests = [r for r, chosen in zip(job.requests, ranks, strict=True) if chosen == rank]
            yield _Part(number, rank, requests, job.params, math.ceil(job.episodes / self._size))
        if not ranks:
            job.finish([])

    def _choose_ranks(self, job: Job) -> list[int]:
        """A later turn goes to the rank that has cached the earlier ones."""
        if job.affinity is not None:
            return [job.affinity % self._size] * len(job.requests)
        if not self._worker.engines[self._slots].cache_bytes:
            self._ranks.clear()
        earlier, ranks = sorted(self._ranks), []
        for index, request in enumerate(job.requests):
            turn = continued_prompt(request.prompt, earlier)
            ranks.append(index % self._size if turn is None else self._ranks[earlier[turn]])
        self._ranks |= {r.prompt: rank for r, rank in zip(job.requests, ranks, strict=True)}
        return ranks

    def _collect(self, split: _SplitJob, rank: int, result: Groups | BaseException) -> None:
        if isinstance(result, BaseException):
            split.job.finish(result)
            return
        split.results[rank] = result
        if split.results.keys() == {*split.ranks}:
            groups = {rank: iter(part) for rank, part in split.results.items()}
            split.job.finish([next(groups[rank]) for rank in split.ranks])


def _add_engine(worker: DdpWorker, slots: int, prefill_tokens: int) -> None:
    other = next(iter(worker.engines.values()), None)
    policy = other.policy if other else policy_for_sampling(worker)
    worker.engines.setdefault(slots, LocalEngine(policy, slots, prefill_tokens))


def _update_weights(worker: DdpWorker, slots: int) -> None:
    update_copy(worker, worker.engines[slots].policy)


def _needs_lockstep(worker: DdpWorker, slots: int) -> bool:
    """Nodes may differ in their kernels."""
    return any(worker.cluster.gather(worker.engines[slots].session.needs_lockstep))


def _sample(
    worker: DdpWorker,
    slots: int,
    weight_version: int,
    new: Sequence[_Part],
    wanted: set[int],
    seconds: float,
) -> list[dict[int, Groups | BaseException]]:
    """Sample for about that long, and return each rank's finished parts.

    A pause changes no batch, so where it falls does not change any result.
    """
    engine = worker.engines[slots]
    jobs = _jobs_here.setdefault(engine, {})
    for number in jobs.keys() - wanted:
        jobs.pop(number).future.cancel()
    for part in (part for part in new if part.rank == worker.cluster.place.rank):
        jobs[part.number] = Job(part.requests, part.params, episodes=part.episodes)
        engine.session.submit([jobs[part.number]])
    try:
        with engine.serving(weight_version, keep_cache=True) as session:
            deadline = time.monotonic() + seconds
            while session.step() and time.monotonic() < deadline:
                pass
    except BurnishError as error:  # It waits for the others, however long they take.
        for job in jobs.values():
            job.finish(error)
    done = {n: jobs.pop(n).future for n in list(jobs) if jobs[n].future.done()}
    return worker.cluster.gather({n: f.exception() or f.result() for n, f in done.items()})
