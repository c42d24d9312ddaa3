"""Detect dead ranks, and tell every rank of a signal or a failure, through the job's store.

Heartbeats come from a thread, so a rank that is merely slow, or waiting, is never taken for dead.
"""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from torch.distributed import Store

from burnish.distributed.rank_info import RankInfo
from burnish.utils import interrupt
from burnish.utils.errors import Interrupted, RankFailure, RankLost
from burnish.utils.secrets import redact

_PERIOD = 0.2
_FLAGS = ("stop", "disconnect", "failure")
# Once a connection has broken, this much silence is enough to tell whose it was.
_TIMEOUT_AFTER_DISCONNECT = 3.0
# A longer wait between two polls was a pause of this process, as in a job that was suspended.
_LONGEST_INTERVAL = 1.0
# It marks a loss within the failure's one key, so that the first rank to write it settles both.
_LOST = "lost: "


class Heartbeat:
    """One rank's heartbeats. On a failure, it calls `report` and ends the process."""

    def __init__(
        self, store: Store, place: RankInfo, timeout: float, report: Callable[[RankFailure], None]
    ) -> None:
        self.name = f"Rank {place.rank} (on {socket.gethostname()})"
        self._store, self._place, self._timeout = store, place, timeout
        self._local_check, self._report = interrupt.current_check(), report
        # Rank 0 watches all the others, and they watch rank 0.
        self._watched = list(range(1, place.size)) if place.rank == 0 else [0]
        self._stopping, self._closed = False, threading.Event()
        self._failure = ""
        for key in _FLAGS:
            store.compare_set(key, "", "")
        store.set(f"beat/{place.rank}", "0")
        store.set(f"host/{place.rank}", socket.gethostname())
        self._hosts = [name.decode() for name in store.multi_get(self._keys("host"))]
        self._silence = dict.fromkeys(self._watched, 0.0)
        self._beats: dict[int, bytes] = {}
        self._last_contact = time.monotonic()
        # Two threads, since a call to a store whose host is gone may never return.
        for work in (self._exchange, self._monitor):
            threading.Thread(target=work, daemon=True).start()

    def check(self) -> None:
        """Raise `Interrupted` once any rank has had a signal."""
        self._local_check()
        if self._stopping:
            raise Interrupted("Interrupted. Run the same command to continue.")

    def abort(self, cause: str, is_loss: bool = False) -> NoReturn:
        """End every rank. Some may be inside a collective, which nothing can interrupt."""
        cause = _LOST * is_loss + cause
        with suppress(RuntimeError):
            self._store.compare_set("failure", "", cause)
        self._failure = self._failure or cause
        threading.Event().wait()
        raise AssertionError("the monitoring thread ends the process")

    def abort_after_disconnect(self, cause: str, is_loss: bool = True) -> NoReturn:
        """Abort after a broken connection. If a rank has gone silent, it is named as the cause."""
        self._shorten_timeout()
        with suppress(RuntimeError):  # Only rank 0 watches all, and it may not have noticed.
            self._store.set("disconnect", "yes")
        time.sleep(2 * _TIMEOUT_AFTER_DISCONNECT)
        self.abort(cause, is_loss)

    def close(self) -> None:
        self._closed.set()

    def _shorten_timeout(self) -> None:
        self._timeout = min(self._timeout, _TIMEOUT_AFTER_DISCONNECT)

    def _keys(self, kind: str) -> list[str]:
        return [f"{kind}/{rank}" for rank in self._watched]

    def _exchange(self) -> None:
        with suppress(RuntimeError):  # The store is gone, which `_monitor` will notice.
            while not self._closed.wait(_PERIOD):
                self._store.add(f"beat/{self._place.rank}", 1)
                try:
                    self._local_check()
                except Interrupted:
                    self._store.set("stop", "yes")
                keys = [*_FLAGS, *self._keys("beat")]
                stop, broken, failure, *beats = self._store.multi_get(keys)
                self._stopping, self._failure = bool(stop), failure.decode() or self._failure
                if broken:
                    self._shorten_timeout()
                self._count_silence(beats)
                if cause := self._describe_dead_rank():
                    self._failure = self._store.compare_set("failure", "", cause).decode()

    def _count_silence(self, beats: list[bytes]) -> None:
        before, self._last_contact = self._last_contact, time.monotonic()
        interval = min(self._last_contact - before, _LONGEST_INTERVAL)
        for rank, beat in zip(self._watched, beats, strict=True):
            is_silent = beat == self._beats.get(rank)
            self._silence[rank] = self._silence[rank] + interval if is_silent else 0
            self._beats[rank] = beat

    def _describe_dead_rank(self) -> str | None:
        for rank, host in zip(self._watched, self._hosts, strict=True):
            if self._silence[rank] > self._timeout:
                return f"{_LOST}Rank {rank} (on {host}) has died or frozen."
        return None

    def _monitor(self) -> None:
        silence = 0.0  # It counts polls, so that a pause of this process blames nobody.
        while not self._failure and silence <= self._timeout:
            seen = self._last_contact
            if self._closed.wait(_PERIOD):
                return
            silence = silence + _PERIOD if seen == self._last_contact else 0.0
        first_host = self._hosts[0] if self._place.rank else socket.gethostname()
        gone = f"{_LOST}The launcher or the host of rank 0 ({first_host}) is gone."
        self._report(_as_error(self._failure or gone))
        time.sleep(2 * _PERIOD)  # The others must hear of it before the store goes with us.
        os._exit(RankFailure.exit_status)


def recorded_failure(store: Store) -> RankFailure | None:
    """Return the failure that ended the ranks whose heartbeats went to this store."""
    failure = store.compare_set("failure", "", "").decode()
    return _as_error(failure) if failure else None


def _as_error(failure: str) -> RankFailure:
    kind = RankLost if failure.startswith(_LOST) else RankFailure
    return kind(redact(failure.removeprefix(_LOST)))
