"""Blocking calls to all replicas at once. The requests run on a background event loop."""

from collections.abc import Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeVar

from burnish.sampling.protocol import Response, SamplingParams
from burnish.sampling.remote.client import GenerateRequest, WeightSnapshot
from burnish.sampling.remote.replica import Replica, gather_or_cancel
from burnish.utils import interrupt
from burnish.utils.calls import CallFailure
from burnish.utils.calls.threads import POLL_SECONDS, BackgroundLoop
from burnish.utils.errors import BurnishError

T = TypeVar("T")


class ReplicaPool:
    """The servers of one engine. A call returns once every replica has answered."""

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self.replicas = replicas
        self._loop = BackgroundLoop()
        self._in_flight: set[Future[Any]] = set()
        self.resend: Callable[[Replica], WeightSnapshot] | None = None
        """It streams the trainer's present weights to a replica that has lost its own."""

    def connect(self) -> None:
        self.run(replica.wait_until_started() for replica in self.replicas)
        self.on_each(Replica.read_model_card)

    def serves(self, model: str, pinned: bool) -> bool:
        return all(self.on_each(lambda replica: replica.serves(model, pinned)))

    def load(self, weights: WeightSnapshot, wake: bool) -> None:
        self.on_each(lambda replica: replica.load(weights, wake))

    def sleep(self) -> None:
        self.on_each(Replica.sleep)

    def start_sampling(
        self,
        weights: WeightSnapshot,
        requests: Sequence[GenerateRequest],
        params: SamplingParams,
        affinity: int | None,
    ) -> Future[list[list[Response]] | CallFailure]:
        """Return the future of each replica's responses, which together are in order."""
        replicas = self.replicas
        if affinity is not None:
            replicas = [replicas[affinity % len(replicas)]]
        # Contiguous shards keep a prompt's responses on one replica, which caches the prompt.
        bounds = pairwise(i * len(requests) // len(replicas) for i in range(len(replicas) + 1))
        return self._start(
            replica.supervised(replica.sample(requests[start:stop], params, weights))
            for replica, (start, stop) in zip(replicas, bounds, strict=True)
        )

    def sample_on_each(
        self, weights: WeightSnapshot, request: GenerateRequest, params: SamplingParams
    ) -> list[Response]:
        """Return every replica's response to the same request."""
        groups = self.on_each(lambda replica: replica.sample([request], params, weights))
        return [response for (response,) in groups]

    def sample_base_on_each(
        self, adapter: WeightSnapshot, request: GenerateRequest, params: SamplingParams
    ) -> list[Response]:
        base = replace(adapter, is_adapter=False)
        groups = self.on_each(lambda replica: replica.sample_unchecked([request], params, base))
        return [response for (response,) in groups]

    def leave(self, owner: str, wake: bool) -> None:
        """Hand the user's servers back as they were found."""
        self._cancel()  # A request that outlived this would load its weights again.
        with interrupt.deferred():
            self.run(replica.leave(owner, wake) for replica in self.replicas)

    def close(self) -> None:
        self._cancel()
        self._loop.close()

    def step(self) -> bool:
        """On the trainer's thread, serve a replica that waits for weights, if there is one."""
        waiting = next((replica for replica in self.replicas if replica.wants_weights), None)
        if not (waiting and (resend := self.resend) and (future := waiting.wants_weights)):
            return False
        waiting.wants_weights, self.resend = None, None  # Its own waits must not start another.
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(resend(waiting))
        except BurnishError as error:
            future.set_exception(error)
        finally:
            self.resend = resend
        return True

    def on_each(
        self,
        call: Callable[[Replica], Coroutine[Any, Any, T]],
        replicas: Sequence[Replica] | None = None,
    ) -> list[T]:
        return self.run(replica.supervised(call(replica)) for replica in replicas or self.replicas)

    def run(self, calls: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
        return self._wait(self._start(calls))

    def _start(self, calls: Iterable[Coroutine[Any, Any, T]]) -> Future[list[T] | CallFailure]:
        future = self._loop.submit(gather_or_cancel(calls))
        self._in_flight.add(future)
        future.add_done_callback(self._in_flight.discard)
        return future

    def _wait(self, future: Future[list[T] | CallFailure]) -> list[T]:
        try:
            while not future.done() and not wait([future], POLL_SECONDS).done:
                interrupt.check()
                self.step()
        finally:
            future.cancel()  # It closes the connections, at which the servers drop the requests.
        if isinstance(result := future.result(), CallFailure):
            raise result.error
        return result

    def _cancel(self) -> None:
        for future in self._in_flight.copy():
            future.cancel()
