"""Tell a job's attempts apart in torchrun's store, which outlives a restart of the ranks.

torchrun's own count of restarts cannot do it: a node that is replaced, or that restarts only
because another did, has another count than the rest.
"""

import time
import uuid
from dataclasses import dataclass
from typing import Self

from torch.distributed import DistStoreError, PrefixStore, Store

from burnish.distributed.heartbeat import recorded_failure
from burnish.distributed.rank_info import RankInfo
from burnish.distributed.rendezvous import JOINING_TIMEOUT
from burnish.utils.errors import RankFailure, RankLost

_LATEST = "attempt"
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Attempt:
    """One meeting of all ranks: a job's first, one after a restart, or a script's next launch."""

    store: Store
    name: str

    @classmethod
    def latest(cls, store: Store) -> Self | None:
        return cls(store, store.get(_LATEST).decode()) if store.check([_LATEST]) else None

    @classmethod
    def begin(cls, store: Store, place: RankInfo) -> Self:
        """Rank 0 names a new attempt, and closes it once all the others have joined."""
        if place.rank == 0:
            store.set(_LATEST, name := uuid.uuid4().hex)
            store.wait([f"{name}/{rank}" for rank in range(1, place.size)])
            store.set(f"{name}/closed", "")
            return cls(store, name)
        joined, deadline = None, time.monotonic() + JOINING_TIMEOUT.total_seconds()
        while time.monotonic() < deadline:
            if joined and store.check([f"{joined}/closed"]):
                return cls(store, joined)
            name = store.get(_LATEST).decode()
            if name != joined and not store.check([f"{name}/closed"]):
                store.set(f"{name}/{place.rank}", "")
                joined = name
            time.sleep(_POLL_SECONDS)
        raise DistStoreError("some have not come")

    def part(self, name: str) -> Store:
        """Return a connection of its own to keys that no other attempt has."""
        return PrefixStore(f"{self.name}/{name}", self.store.clone())  # type: ignore[attr-defined]

    def record(self, error: str) -> None:
        """Record the error that rank 0 ends with, when all ranks are still there."""
        self.store.set(f"{self.name}/error", error)

    def ending(self) -> RankFailure:
        """Return what ended it. Ranks that were killed could not say, so silence is a loss."""
        if self.store.check([key := f"{self.name}/error"]):
            return RankFailure(self.store.get(key).decode())
        return recorded_failure(self.part("heartbeat")) or RankLost("A rank was lost.")
