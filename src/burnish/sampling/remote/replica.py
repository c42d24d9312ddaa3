"""One server: keep it on the right weights, retry through brief outages, and notice its death."""

import asyncio
import logging
import math
import time
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Sequence,
)
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx

from burnish.sampling.protocol import Response, SamplingParams
from burnish.sampling.remote.client import (
    LABEL_PREFIX,
    EngineClient,
    GenerateRequest,
    OriginalModel,
    ServerAddress,
    WeightSnapshot,
    is_loopback,
    key_advice,
    parsing_reply,
)
from burnish.sampling.remote.process import ServerProcess
from burnish.utils.calls import CallError, public_url
from burnish.utils.calls.failures import CallTimeout
from burnish.utils.errors import InputError, NonFiniteError, ServiceUnavailable
from burnish.utils.secrets import bearer_key

log = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_PROBE_INTERVAL = 2.0
_PROBES_PER_TIMEOUT = 10
_LOADS_PER_BATCH = 3
_SECONDS_TO_LEAVE = 3.0

_ssl_context = cache(httpx.create_ssl_context)  # It is too slow to load for each connection.


class EngineFailure(ServiceUnavailable):
    reason: str
    """The message without its advice, for when the run can go on after all."""

    @classmethod
    def of(cls, reason: str, log: Path | None = None) -> Self:
        reason, then = (f"{reason}. See {log}", "The") if log else (reason, "Once it works, the")
        error = cls(f"engine: {reason}. {then} same command resumes the run.")
        error.reason = reason
        return error


@dataclass(frozen=True)
class ReplicaLimits:
    slots: int
    timeout: float
    max_wait: float


class Replica:
    """A server, given by its URL or its process. Run its coroutines through `supervised`."""

    def __init__(
        self,
        engine: type[EngineClient],
        server: str | ServerProcess,
        limits: ReplicaLimits,
        key_variable: str | None = None,
    ) -> None:
        self._engine, self._limits = engine, limits
        self._process = None if isinstance(server, str) else server
        if isinstance(server, str):
            self._address = ServerAddress(
                server, bearer_key("engine", key_variable, engine.key_variable)
            )
            self.name = f"the {engine.name} server at {public_url(server)}"
        else:
            self._address = server.address
            self.name = f"the {engine.name} server that Burnish started"
        self._key_variable = (key_variable or engine.key_variable) if self._address.key else None
        self._probe_interval = min(_MAX_PROBE_INTERVAL, limits.timeout / _PROBES_PER_TIMEOUT)
        self._probe_timeout = limits.timeout / 4
        self._to_restore: OriginalModel | None = None
        self._model = ""
        self._quiet_until = self._answered_at = -math.inf
        self._slots = asyncio.Semaphore(limits.slots)
        self._seconds_to_leave = min(_SECONDS_TO_LEAVE, limits.timeout)
        self._reloading, self._reloads, self._batches = asyncio.Lock(), 0, 0
        self._in_transfer = False
        self._substitutes: dict[str, WeightSnapshot] = {}
        self.wants_weights: Future[WeightSnapshot] | None = None
        """The trainer's thread is to stream it weights, and then say here which they were."""
        self.context: int | None = None
        self.serves_original_weights = False
        """Whether it was started on the model to sample from, which then has no label of ours."""

    async def wait_until_started(self) -> None:
        max_wait = self._limits.max_wait
        deadline = time.monotonic() + max_wait
        while self._process and await self._probe():
            if time.monotonic() > deadline:
                raise self._unavailable(f"did not start in {max_wait:g} s (engine.max_wait)")
            await asyncio.sleep(self._probe_interval / 4)

    async def supervised(self, work: Coroutine[Any, Any, T]) -> T:
        """Run the work for as long as the server shows that it is alive."""
        task, monitor = asyncio.create_task(work), asyncio.create_task(self._monitor())
        try:
            await asyncio.wait([task, monitor], return_when=asyncio.FIRST_COMPLETED)
            return task.result() if task.done() else monitor.result()
        except CallTimeout as error:
            raise self._unavailable(f"{error} (engine.max_wait)") from None
        except CallError as error:
            setting = f"{self._engine.key_variable}, or name another variable in engine.api_key_env"
            advice = "" if self._process else key_advice(error, self._key_variable, setting)
            raise self._unavailable(f"{error}{advice}") from None
        finally:
            await _cancel([task, monitor])

    async def read_model_card(self) -> None:
        async with self._connect() as client:
            cards = await self._retry(client.models)
        with parsing_reply():
            owner, self._model = cards[0]["owned_by"], cards[0]["id"]
        if owner != self._engine.name:
            raise InputError(f"engine.name: {self.name} is in fact {owner}. Correct one of them.")
        self.context = cards[0].get("max_model_len")

    async def serves(self, model: str, pinned: bool) -> bool:
        """Return whether it need not be sent that model, whose files may change unless pinned."""
        async with self._connect() as client:
            with parsing_reply():
                card = (await self._retry(client.models))[0]
                if model != (card.get("root") or card["id"]):
                    return False
            with suppress(CallError):  # Then it has no route by which weights could be changed.
                label = await self._retry(client.model_label)
                return pinned and not str(label).startswith(LABEL_PREFIX)
        return True

    async def load(self, weights: WeightSnapshot, wake: bool = False) -> None:
        """Have the server load a copy that is in a folder."""
        await self.prepare(weights, wake)
        async with self._connect() as client:
            with self._taking(weights):
                await self._retry(partial(client.load, weights))
        await self.check_holds(weights)

    async def prepare(self, weights: WeightSnapshot, wake: bool) -> None:
        async with self._connect() as client:
            if wake:
                await self._retry(client.wake)
            if self._in_transfer:  # It may have been too busy to be told when that one failed.
                await self._retry(client.abandon_transfer)
            if not (self._process or self._to_restore):
                with self._taking(weights):
                    await self._check_can_load(client, weights)

    async def transfer(self, step: Callable[[EngineClient], Awaitable[T]]) -> T:
        """Take one step of a transfer. It is not retried, since others take it at the same time."""
        self._in_transfer = True
        try:
            async with self._connect(self._limits.timeout) as client:
                with parsing_reply():
                    return await step(client)
        except CallError as error:
            limit = " (engine.timeout)" if isinstance(error, CallTimeout) else ""
            reason = f"did not take the weights: it {error}{limit}"
            raise CallError(reason, status=error.status) from None

    async def attempt(self, step: Callable[[EngineClient], Awaitable[Any]]) -> None:
        """Tidy up, if the server still answers."""
        with suppress(CallError, TimeoutError), parsing_reply():
            async with asyncio.timeout(self._seconds_to_leave), self._connect() as client:
                await step(client)

    async def check_holds(self, weights: WeightSnapshot) -> None:
        self._in_transfer = False
        if not await self.holds(weights):
            raise CallError(
                f"serves stale weights: it was sent version {weights.version}, and does not "
                "have it. No other program may send it weights, and the address must be that "
                "of one replica, not of a load balancer"
            )

    async def sleep(self) -> None:
        async with self._connect() as client:
            await self._retry(client.sleep)

    async def sample(
        self, requests: Sequence[GenerateRequest], params: SamplingParams, weights: WeightSnapshot
    ) -> list[Response]:
        """Return responses, once the server has held the weights until the last of them."""
        for _ in range(_LOADS_PER_BATCH):
            async with self._reloading:
                held, reloads = self._substitutes.get(weights.label, weights), self._reloads
                self._batches += 1
            try:
                responses = await self.sample_unchecked(requests, params, held)
            except CallError as error:  # A lost adapter shows as a refusal.
                if error.retry or await self.holds(held):
                    raise
            else:
                if await self.holds(held):
                    return responses
            finally:
                self._batches -= 1
            async with self._reloading:
                if reloads == self._reloads:
                    await self._reload(weights)
        raise CallError("keeps going back to stale weights. No other program may send it any")

    async def sample_unchecked(
        self, requests: Sequence[GenerateRequest], params: SamplingParams, weights: WeightSnapshot
    ) -> list[Response]:
        """Return responses from whatever the server holds."""
        waiting, responses = enumerate(requests), {}

        async def fill_slot() -> None:
            async with self._connect() as client:
                for index, request in waiting:
                    # A server of the user's may have a shorter context than the recipe.
                    room = self.context - len(request.prompt) if self.context else request.limit
                    request = request._replace(limit=max(1, min(request.limit, room)))
                    generate = partial(client.generate, request, params, self._model, weights)
                    async with self._slots:
                        tokens, logprobs, routing = await self._retry(generate)
                    _check_logprobs(tokens, logprobs)
                    response = Response.of(tokens, logprobs, params, weights.version)
                    responses[index] = replace(response, routing=routing)

        await gather_or_cancel(fill_slot() for _ in range(min(self._limits.slots, len(requests))))
        return [responses[index] for index in range(len(requests))]

    async def leave(self, owner: str, wake: bool) -> None:
        """Hand a user's server back as it was found, if it still answers."""

        async def unload(client: EngineClient) -> None:
            if wake:
                await client.wake()
            await client.unload(owner)

        await self.attempt(unload)
        if self._to_restore:
            try:
                await self._restore(self._to_restore, wake, self._seconds_to_leave)
            except CallError as error:
                stale = "which may still hold the weights that it was sent"
                log.warning("engine: restart %s, %s: it %s.", self.name, stale, error)

    async def _reload(self, weights: WeightSnapshot) -> None:
        """Other batches end first. Or they would find the label, and keep stale responses."""
        while self._batches:
            await asyncio.sleep(self._probe_interval / 8)
        log.warning("Sending the weights again to %s, which has lost them.", self.name)
        if weights.is_streamed:  # There is no copy, and the trainer may have moved on.
            self.wants_weights = future = Future[WeightSnapshot]()
            self._substitutes = {weights.label: await asyncio.wrap_future(future)}
        else:
            await self.load(weights)
        self._reloads += 1

    @contextmanager
    def _taking(self, weights: WeightSnapshot) -> Iterator[None]:
        """Say what a user's server needs, if it refuses the weights."""
        try:
            yield
        except CallTimeout:
            raise
        except CallError as error:
            reads = f"must be able to read {weights.folder}, and " * (weights.route == "disk")
            needs = f". It {reads}needs {self._engine.requirements}"
            advice = "" if self._process or error.status == 401 else needs
            reason = f"did not take the weights: it {error}{advice}"
            raise CallError(reason, status=error.status) from None

    async def _check_can_load(self, client: EngineClient, weights: WeightSnapshot) -> None:
        """Check that a user's server has an adapter's base, or can get its weights back later."""
        if weights.is_adapter:
            with suppress(CallError):  # Then it has no route by which weights could be changed.
                if str(await self._retry(client.model_label)).startswith(LABEL_PREFIX):
                    raise InputError(
                        f"engine: {self.name} holds the weights of a run that is under way or was "
                        "killed, and not the adapter's base. Wait for that run, or restart it."
                    )
            return
        label = str(await self._retry(client.model_label))
        original = await self._retry(client.original_model)
        if original is None or not (label == original.label or label.startswith(LABEL_PREFIX)):
            why = "another program sent them" if original else "it cannot reload a Hub revision"
            raise InputError(
                f"engine.url: the weights of {self.name} could not be put back afterwards, since "
                f"{why}. Start it on a folder that holds them, or remove engine.url."
            )
        self._to_restore = original
        if label.startswith(LABEL_PREFIX):  # A run may have been killed in the middle of one.
            await client.abandon_transfer()

    async def _restore(self, original: OriginalModel, wake: bool, seconds: float) -> None:
        if reason := await self._probe():
            raise CallError(reason)
        log.info("Putting %s back on %s.", original.path, self.name)
        if self._in_transfer:  # It may be stuck in NCCL, and signals are deferred meanwhile.
            async with self._connect(self._limits.timeout) as client:
                await self._retry(client.abandon_transfer, seconds)
        async with self._connect() as client:
            if wake:
                await self._retry(client.wake, seconds)
            await self._retry(partial(client.load_model, original.label, original.path), seconds)
            if await self._retry(client.model_label, seconds) != original.label:
                raise CallError("did not load it")

    async def holds(self, weights: WeightSnapshot) -> bool:
        if self.serves_original_weights and not weights.is_adapter:
            return True
        async with self._connect() as client:
            return await self._retry(partial(client.holds, weights))

    async def _retry(self, call: Callable[[], Awaitable[T]], seconds: float = 0.0) -> T:
        """Retry a call for `seconds`, or else `engine.timeout`, after its first failure."""
        seconds = seconds or self._limits.timeout
        deadline, pause = math.inf, self._probe_interval / 8
        while True:
            try:
                with parsing_reply():
                    return await call()
            except CallError as error:
                if not error.retry or isinstance(error, CallTimeout):
                    raise
                if (now := time.monotonic()) >= deadline:
                    raise _down_for(seconds, error) from None
                if now > self._quiet_until:  # Every slot meets an outage, but only one reports it.
                    self._quiet_until = now + seconds
                    log.warning("engine: %s %s. Trying again for %g s.", self.name, error, seconds)
            deadline = min(deadline, now + seconds)
            await asyncio.sleep(pause := min(2 * pause, self._probe_interval))

    async def _monitor(self) -> Any:
        """Raise once the server has failed every probe for `engine.timeout`."""
        down = 0.0
        while True:
            started = time.monotonic()
            await asyncio.sleep(self._probe_interval)
            # Each episode's turn has a monitor, and one answer is enough for all of them.
            reason = None if self._answered_at > started else await self._probe()
            # Time for which this process itself stood still is not held against the server.
            passed = min(time.monotonic() - started, self._probe_interval + self._probe_timeout)
            down = down + passed if reason else 0.0
            if reason and down >= self._limits.timeout:
                raise _down_for(self._limits.timeout, reason)

    async def _probe(self) -> str | None:
        """Return why the server seems to be down, or None if it answers, even with a refusal."""
        if self._process and (reason := self._process.exit_reason()):
            raise self._unavailable(reason)
        try:
            async with self._connect(self._probe_timeout) as client:
                await client.get("/v1/models")
        except CallError as error:
            return str(error) if error.retry else None
        self._answered_at = time.monotonic()
        return None

    def _unavailable(self, reason: str) -> EngineFailure:
        log = self._process.log if self._process else None
        return EngineFailure.of(f"{self.name} {reason}", log)

    @asynccontextmanager
    async def _connect(self, timeout: float = 0.0) -> AsyncIterator[EngineClient]:
        # Slots do not share a connection pool, since httpx's takes time quadratic in its size.
        url, key, socket = self._address
        async with httpx.AsyncClient(
            timeout=httpx.Timeout(timeout or self._limits.max_wait, connect=self._probe_timeout),
            headers={"Authorization": f"Bearer {key}"} if key else None,
            transport=httpx.AsyncHTTPTransport(_ssl_context(), uds=socket) if socket else None,
            verify=_ssl_context(),
            trust_env=not is_loopback(url),  # A proxy would be shown the key for nothing.
        ) as http:
            yield self._engine(url, http)


async def gather_or_cancel(calls: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run the calls concurrently. The first to fail cancels the others."""
    tasks = [asyncio.create_task(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _cancel(tasks)


async def _cancel(tasks: Sequence[asyncio.Task[Any]]) -> None:
    # httpx can swallow a cancellation that comes while it connects, so it is repeated.
    while running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=0.1)
    await asyncio.gather(*tasks, return_exceptions=True)


def _down_for(seconds: float, reason: object) -> CallError:
    return CallError(f"has been down for {seconds:g} s (engine.timeout): it {reason}")


def _check_logprobs(tokens: list[int], logprobs: list[float]) -> None:
    with parsing_reply():
        if not len(tokens) == len(logprobs) > 0:
            raise ValueError("not one log-probability for each token")
    if not all(logprob is not None and math.isfinite(logprob) for logprob in logprobs):
        raise NonFiniteError("the server's log-probabilities are not finite")
