"""Send all weights to the servers in buckets, over NCCL, CUDA IPC or HTTP, with no copy on disk."""

import logging
from collections.abc import Awaitable, Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import accumulate
from typing import Any

import torch

from burnish.sampling.remote import CLIENTS
from burnish.sampling.remote.buckets import Bucket
from burnish.sampling.remote.checks import EngineSpec
from burnish.sampling.remote.client import EngineClient, WeightSnapshot
from burnish.sampling.remote.launch import replica_gpus
from burnish.sampling.remote.nccl import NcclSender
from burnish.sampling.remote.pool import ReplicaPool
from burnish.sampling.remote.replica import EngineFailure, Replica
from burnish.utils import interrupt

log = logging.getLogger(__name__)

Buckets = Callable[[Sequence[int], bool], Generator[Bucket]]
"""It gathers the trainer's weights, or else zeros in their shapes, with handles on these GPUs."""

_TRAINERS_GPU = 0


class Transfer:
    """Only the trainer's thread may use it, since gathering the weights takes every rank."""

    def __init__(self, spec: EngineSpec, route: str, pool: ReplicaPool, buckets: Buckets) -> None:
        self._spec, self._route, self._pool, self._buckets = spec, route, pool, buckets
        self._sender: NcclSender | None = None
        self._members: Sequence[Replica] = ()
        self._last: WeightSnapshot | None = None

    def send(
        self,
        weights: WeightSnapshot,
        replicas: Sequence[Replica],
        wake: bool = False,
        zeros: bool = False,
        retry: bool = False,
    ) -> None:
        """Return once each of these replicas reports the label of `weights`."""
        try:
            self._send(weights, replicas, wake, zeros)
        except EngineFailure as error:
            if not retry:
                raise
            log.warning("engine: %s. Sending the weights once more.", error.reason)
            self._send(weights, replicas, wake, zeros)

    def close(self) -> None:
        if sender := self._sender:
            self._tidy(lambda client: client.leave_group(sender.group), self._members)
            self._stop_sender()

    def _send(
        self, weights: WeightSnapshot, replicas: Sequence[Replica], wake: bool, zeros: bool
    ) -> None:
        pool, route, last = self._pool, self._route, self._last
        pool.on_each(lambda replica: replica.prepare(weights, wake), replicas)
        if last and self._sender:
            # A server that has restarted has left the group, and the others would wait for it.
            is_whole = replicas == self._members and all(
                pool.on_each(lambda r: r.holds(last), replicas)
            )
            if not is_whole:
                self.close()
        gpus = {"nccl": [_TRAINERS_GPU], "ipc": self._spec.config.gpus}.get(route, [])
        try:
            if route == "nccl" and not self._sender:
                self._form_group(replicas)
            self._on_each(lambda client, _: client.begin_transfer(route, weights.label), replicas)
            with closing(self._buckets(gpus, zeros)) as buckets:
                for bucket in buckets:
                    self._send_bucket(bucket, weights.label, replicas)
                    del bucket  # Its memory can then hold the next but one.
            self._on_each(lambda client, _: client.finish_transfer(weights.label), replicas)
        except BaseException:
            self._stop_sender()  # First, since a server may be waiting for it.
            self._tidy(lambda client: client.abandon_transfer(), replicas)
            raise
        pool.on_each(lambda replica: replica.check_holds(weights), replicas)
        self._last = weights

    def _form_group(self, replicas: Sequence[Replica]) -> None:
        spec, sizes = self._spec, self._on_each(lambda client, _: client.world_size(), replicas)
        *starts, size = accumulate(sizes, initial=1)
        first_ranks = dict(zip(replicas, starts, strict=True))
        kind, engine = spec.hardware.device.type, spec.config
        device, path = torch.device(kind, _TRAINERS_GPU), spec.folder / "weight-sync.log"
        self._sender = sender = NcclSender(CLIENTS[engine.name], size, engine.url, device, path)
        self._members, address = replicas, sender.answer(engine.max_wait, "engine.max_wait")
        self._on_each(
            lambda client, replica: client.join_group(
                sender.group, address, first_ranks[replica], size
            ),
            replicas,
        )

    def _send_bucket(self, bucket: Bucket, label: str, replicas: Sequence[Replica]) -> None:
        def shared(client: EngineClient, replica: Replica) -> Awaitable[None]:
            gpus = replica_gpus(self._spec.config, self._pool.replicas.index(replica))
            return client.read_shared(bucket, [bucket.handles[gpu] for gpu in gpus], label)

        if sender := self._sender:
            sender.send(bucket.handles[_TRAINERS_GPU])
            # A server that was told to receive would wait for ever for a sender that has failed.
            sender.answer(self._spec.config.timeout, "engine.timeout")
            self._on_each(lambda client, _: client.receive(bucket, sender.group, label), replicas)
            sender.answer(self._spec.config.timeout, "engine.timeout")
        elif self._route == "ipc":
            self._on_each(shared, replicas)
        else:  # A slice would be pickled with all of its storage.
            on_host = Bucket(bucket.entries, bucket.data.to("cpu", copy=True))
            self._on_each(lambda client, _: client.read_inline(on_host, label), replicas)

    def _on_each(
        self, step: Callable[[EngineClient, Replica], Awaitable[Any]], replicas: Sequence[Replica]
    ) -> list[Any]:
        with self._watching_sender():
            return self._pool.on_each(
                lambda replica: replica.transfer(lambda client: step(client, replica)), replicas
            )

    def _tidy(
        self, step: Callable[[EngineClient], Awaitable[Any]], replicas: Sequence[Replica]
    ) -> None:
        with interrupt.deferred():
            self._pool.run(replica.attempt(step) for replica in replicas)

    @contextmanager
    def _watching_sender(self) -> Iterator[None]:
        """Its own error says more than a server's wait for it would."""
        outer, sender = interrupt.current_check(), self._sender

        def check() -> None:
            outer()
            if sender:
                sender.check()

        with interrupt.checking_with(check):
            yield

    def _stop_sender(self) -> None:
        if sender := self._sender:
            self._sender = None
            sender.close()
