"""The worker as servers need it, with each call made on every rank."""

from collections import ChainMap
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from burnish.batch import Episode
from burnish.models.save import save_policy_metadata
from burnish.sampling.remote import buckets
from burnish.sampling.remote.buckets import Bucket, Handle
from burnish.sampling.remote.replica import EngineFailure
from burnish.trainer.worker import Worker
from burnish.utils.errors import first_line

_streams: dict[Worker, Iterator[Bucket]] = {}
"""Each rank's place in a sync that is under way."""


@dataclass(frozen=True)
class ServedWorker:
    worker: Worker

    @property
    def version(self) -> int:
        return self.worker.optimizer.steps

    def save_weights(self, folder: Path) -> None:
        self.worker.save_weights(folder)

    def save_metadata(self, folder: Path) -> None:
        save_policy_metadata(self.worker.policy, self.worker.config.model, folder)

    def buckets(self, gpus: Sequence[int] = (), zeros: bool = False) -> Generator[Bucket]:
        """Each bucket is a call of its own, so no rank is in a collective when a server fails."""
        try:
            while bucket := self.worker.on_every_rank(_next_bucket, gpus, zeros):
                yield bucket
                del bucket
        finally:
            self.worker.on_every_rank(_end_stream)

    def logprobs(self, episode: Episode, temperature: float) -> list[float]:
        (outputs,) = self.worker.on_every_rank(Worker.forward, [episode], temperature)
        return outputs[:, 0].tolist()

    def make_room(self, release_cache: bool) -> None:
        self.worker.on_every_rank(Worker.offload)
        if release_cache:
            self.worker.on_every_rank(Worker.release_memory)


def _next_bucket(worker: Any, gpus: Sequence[int], zeros: bool) -> Bucket | None:
    if worker not in _streams:
        _streams[worker] = buckets.pack(worker.stream_weights())
    if (bucket := next(_streams[worker], None)) is None:
        return None
    if zeros:
        bucket.data.zero_()
    # Every rank has gathered the bucket on its own GPU. Rank 0 copies it to those without a rank.
    own = (gpu for gpu in gpus if worker.rank == (gpu if gpu < worker.config.per_node else 0))
    handles: dict[int, Handle] = {}
    failure = None
    try:
        handles = {gpu: buckets.share(bucket.data, gpu) for gpu in own}
    except RuntimeError as error:  # Some drivers and allocators have no CUDA IPC.
        failure = f"rank {worker.rank} cannot share its GPU's memory ({first_line(error)})"
    if gpus and worker.config.parallel.processes > 1:
        parts, failures = zip(*worker.cluster.gather((handles, failure)), strict=True)
        handles, failure = dict(ChainMap(*parts)), next(filter(None, failures), None)
    if failure:
        raise EngineFailure.of(failure)
    return replace(bucket, handles=handles)


def _end_stream(worker: Worker) -> None:
    _streams.pop(worker, None)
    buckets.free_shared()
