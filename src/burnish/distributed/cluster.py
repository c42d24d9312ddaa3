"""Remote calls: rank 0 runs a function on every rank at once, which may use collectives."""

import gc
import os
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import timedelta
from itertools import count
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from burnish.distributed import votes
from burnish.distributed.attempts import Attempt
from burnish.distributed.heartbeat import Heartbeat
from burnish.distributed.rank_info import RankInfo
from burnish.distributed.rendezvous import choose_interface, find_store
from burnish.utils import interrupt
from burnish.utils.errors import BurnishError, InputError, RankFailure, first_line
from burnish.utils.secrets import redact
from burnish.utils.serialization import decode, encode_or_refuse

T = TypeVar("T")

# Ranks wait for a call for as long as rank 0 scores or saves. Heartbeats tell that from death.
_FOREVER = timedelta(days=7)
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
"""It limits the collectives inside a call, since a rank on a hung device still sends heartbeats."""
_UNPICKLABLE = (
    "This call cannot be sent to the other processes: {cause}. Its arguments, such as a loss "
    "function and all that it refers to, must be picklable."
)


class Cluster:
    """The ranks of a job. Rank 0 makes calls, and the others `serve` them."""

    def __init__(self, place: RankInfo, heartbeat: Heartbeat, timeout: float, device: str) -> None:
        self.place, self.device = place, device
        self._heartbeat, self._timeout = heartbeat, timedelta(seconds=timeout)
        # Groups of their own, so that a rank that has failed cannot be mistaken for another call.
        self._control, self._ends = (dist.new_group(timeout=_FOREVER, backend="gloo") for _ in "ab")
        self._objects: dict[int, Any] = {0: self}
        self._keys = count(1)

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call the function on every rank, and return rank 0's result.

        A `BurnishError` on any rank is raised here. Anything else ends the whole job.
        """
        message = encode_or_refuse((function, arguments), self._objects, _UNPICKLABLE)
        with self._aborting_on_error():
            dist.broadcast_object_list([message], 0, self._control)
        return self._execute(function, arguments)

    def create(self, factory: Callable[..., T], *arguments: Any) -> T:
        """Create an object on every rank. Passed to `run`, it stands for each rank's instance."""
        return self.run(Cluster._make, self, factory, arguments)

    def discard(self, instance: Any) -> None:
        """Free an object that `create` returned, on every rank."""
        self.run(Cluster._forget, self, instance)
        self.run(gc.collect)

    @contextmanager
    def entering(
        self, context: Callable[..., AbstractContextManager[Any]], *arguments: Any
    ) -> Iterator[None]:
        """Have every rank spend a block inside a context manager."""
        stack = self.create(_enter, context, arguments)
        try:
            yield
        finally:
            self.run(ExitStack.close, stack)

    def serve(self) -> None:
        """Execute rank 0's calls until it dismisses this rank."""
        while True:
            received: list[Any] = [None]
            with self._aborting_on_error():
                dist.broadcast_object_list(received, 0, self._control)
            if received[0] is None:
                return self._leave()
            self._execute(_decode_and_call, (received[0], self._objects))

    def gather(self, value: T) -> list[T]:
        """Inside a call, return every rank's value on every rank."""
        values: list[Any] = [None] * self.place.size
        votes.vote(self._control)
        dist.all_gather_object(values, value, self._control)
        return values

    def sharing_out_of_memory(
        self, groups: Iterable[dist.ProcessGroup]
    ) -> AbstractContextManager[None]:
        """Inside a call, have all ranks leave a block together if one runs out of memory in it."""
        return votes.sharing_out_of_memory([self._control, *groups])

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Enter a block only if no rank has run out of memory. Running out in it ends the job."""
        votes.vote(self._control)
        with self._aborting_on_error():
            yield

    def check_interrupt(self) -> None:
        """Inside a call, stop all ranks at the same place. Rank 0 hears of any rank's signal."""
        error = None
        try:
            if self.place.rank == 0:
                interrupt.check()
        except BurnishError as raised:
            error = raised
        if first := next(filter(None, self.gather(error)), None):
            raise first

    def dismiss(self) -> None:
        """Make `serve` return on the other ranks."""
        with self._aborting_on_error():
            dist.broadcast_object_list([None], 0, self._control)
        self._leave()

    def _leave(self) -> None:
        """Fail if a rank was lost, since torchrun's signal to the rest looks like a user's."""
        with self._aborting_on_error():
            dist.barrier(self._ends)

    def _execute(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        result, error = None, None
        try:
            with self._aborting_on_error():
                result = function(*arguments)
        except BurnishError as raised:
            error = raised
            self._wait_for_the_others(error)
        else:
            with self._aborting_on_error():
                dist.barrier(self._ends)
        with self._aborting_on_error():
            errors = self.gather(error)
        if self.place.rank == 0 and (first := error or next(filter(None, errors), None)):
            raise first
        return result  # type: ignore[return-value]

    def _wait_for_the_others(self, error: BurnishError) -> None:
        """Abort if the other ranks are stuck in a collective that this rank has left."""
        try:
            dist.barrier(self._ends, async_op=True).wait(self._timeout)
        except RuntimeError:  # It may also be that a rank is gone, and that the error came of that.
            cause = f"{self._heartbeat.name} failed alone: {error}"
            self._heartbeat.abort_after_disconnect(cause, is_loss=False)

    @contextmanager
    def _aborting_on_error(self) -> Iterator[None]:
        name = self._heartbeat.name
        try:
            yield
        except BurnishError:
            raise
        except torch.OutOfMemoryError:
            self._heartbeat.abort(
                f"{name} ran out of memory. Lower train.max_memory or train.micro_batch_tokens."
            )
        except (Exception, KeyboardInterrupt) as error:
            cause = f"{name} failed: {type(error).__name__}: {first_line(error)}."
            if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
                self._heartbeat.abort_after_disconnect(cause)
            traceback.print_exception(error)
            self._heartbeat.abort(cause, is_loss=isinstance(error, torch.AcceleratorError))

    def _make(self, factory: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        key = next(self._keys)  # This comes first, so that the ranks' keys agree if one fails.
        self._objects[key] = instance = factory(*arguments)
        return instance

    def _forget(self, instance: Any) -> None:
        self._objects = {key: kept for key, kept in self._objects.items() if kept is not instance}


@contextmanager
def join_cluster(
    place: RankInfo,
    device: str,
    timeout: float,
    report: Callable[[RankFailure], None],
    on_restart: Callable[[RankFailure], None] | None = None,
) -> Iterator[Cluster]:
    """Set up the process groups. When rank 0 leaves the block, it dismisses the other ranks.

    If ranks have met in this store before, `on_restart` is first told how that ended.
    """
    # It is about changing the policy's outputs in place, which nothing does.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    on_gpu = device in ("auto", "cuda") and torch.cuda.is_available()
    if on_gpu:
        _select_gpu(place)
    with _explaining_rendezvous_errors(place):
        store = find_store(place)
        if on_restart and (earlier := Attempt.latest(store)):
            on_restart(earlier.ending())
        attempt = Attempt.begin(store, place)
        beats, addresses, groups = map(attempt.part, ("heartbeat", "addresses", "groups"))
        heartbeat = Heartbeat(beats, place, timeout, report)
        choose_interface(addresses, place)
    backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
    dist.init_process_group(
        backend, timeout=COLLECTIVE_TIMEOUT, world_size=place.size, rank=place.rank, store=groups
    )
    cluster = Cluster(place, heartbeat, timeout, device)
    error = None
    try:
        with interrupt.checking_with(heartbeat.check):
            yield cluster
    except BaseException as raised:
        error = redact(f"{type(raised).__name__}: {first_line(raised)}.")
        raise
    finally:
        if place.rank == 0:
            cluster.dismiss()
            with suppress(RuntimeError):  # A store that is gone restarts nothing.
                if error:
                    attempt.record(error)
        heartbeat.close()
        dist.destroy_process_group()


def _select_gpu(place: RankInfo) -> None:
    """Select this rank's GPU. With too few, every rank refuses, so that none is left waiting."""
    needed, present = max(place.per_node, place.local_rank + 1), torch.cuda.device_count()
    if needed > present:
        raise InputError(
            f"parallel.processes: {needed} processes run on this host, and torch finds only "
            f"{present} GPUs. Start fewer, and let each of them see all of the host's GPUs."
        )
    torch.cuda.set_device(place.local_rank)


@contextmanager
def _explaining_rendezvous_errors(place: RankInfo) -> Iterator[None]:
    try:
        yield
    except (dist.DistError, OSError) as error:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise RankFailure(
            f"Rank {place.rank} could not meet the others at {address}: {first_line(error)}. All "
            f"{place.size} must start and reach that host, and the port must be free."
        ) from None


def _decode_and_call(message: bytes, objects: Mapping[int, Any]) -> Any:
    function, arguments = decode(message, objects)
    return function(*arguments)


def _enter(
    context: Callable[..., AbstractContextManager[Any]], arguments: tuple[Any, ...]
) -> ExitStack:
    stack = ExitStack()
    stack.enter_context(context(*arguments))
    return stack
