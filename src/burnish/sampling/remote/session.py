"""Send jobs to the servers as they come. Only a replica that has lost its weights needs `step`."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from burnish.sampling.protocol import Request, Response
from burnish.sampling.remote.client import GenerateRequest, ImagePrompt, WeightSnapshot
from burnish.sampling.remote.pool import ReplicaPool
from burnish.sampling.session import Job, Session
from burnish.utils import interrupt
from burnish.utils.calls import CallFailure
from burnish.utils.calls.threads import POLL_SECONDS


class RemoteSession(Session):
    """`with_images` gives a request's prompt as the servers take it, if it has images."""

    def __init__(
        self,
        pool: ReplicaPool,
        weights: WeightSnapshot,
        with_images: Callable[[Request], ImagePrompt],
        checked: Callable[[Request, Response], Response] = lambda request, response: response,
    ) -> None:
        super().__init__()
        self._pool, self._weights = pool, weights
        self._with_images, self._checked = with_images, checked
        self._unfinished: set[Future[Any]] = set()

    def submit(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            try:
                flat = [one for request in job.requests for one in self._split(request, job)]
            except Exception as error:
                job.finish(error)
                continue
            sent = self._pool.start_sampling(self._weights, flat, job.params, job.affinity)
            self._unfinished.add(job.future)
            job.future.add_done_callback(partial(self._forget, sent))
            sent.add_done_callback(partial(self._finish, job))

    def step(self) -> bool:
        return self._pool.step()

    def drain(self) -> None:
        """Wait until every job that was submitted has ended."""
        while wait(self._unfinished.copy(), POLL_SECONDS).not_done and self._unfinished:
            interrupt.check()
            self.step()

    def _split(self, request: Request, job: Job) -> list[GenerateRequest]:
        images = self._with_images(request) if request.images else None
        limit, allowed = job.params.max_new_tokens, request.allowed
        return [GenerateRequest(request.prompt, s, limit, images, allowed) for s in request.seeds]

    def _forget(self, sent: Future[Any], future: Future[Any]) -> None:
        self._unfinished.discard(future)
        sent.cancel()  # It closes the connections, at which the servers drop the requests.

    def _finished(self, request: Request, response: Response) -> Response:
        if request.allowed:  # A server may report a log-probability among the allowed tokens alone.
            response = replace(response, forced=tuple(range(len(response.tokens))))
        return self._checked(request, response)

    def _finish(self, job: Job, sent: Future[list[list[Response]] | CallFailure]) -> None:
        if sent.cancelled():
            job.future.cancel()
        elif isinstance(shards := sent.result(), CallFailure):
            job.finish(shards.error)
        else:
            responses = chain.from_iterable(shards)
            job.finish(
                [
                    [self._finished(request, r) for r in islice(responses, len(request.seeds))]
                    for request in job.requests
                ]
            )
