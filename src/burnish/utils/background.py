"""Run functions in the background, one after another."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Lock, Thread
from typing import TypeVar

T = TypeVar("T")

_lock = Lock()
_latest: list[Thread] = []


def run_in_background(function: Callable[[], T]) -> Future[T]:
    """Call the function once all earlier ones have ended.

    An executor would keep the process alive for them, but a second Ctrl-C must stop it at once.
    """
    future: Future[T] = Future()

    def run(earlier: list[Thread]) -> None:
        for thread in earlier:
            thread.join()
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    with _lock:
        _latest[:] = [Thread(target=run, args=[[*_latest]], name="background", daemon=True)]
        _latest[0].start()
    return future
