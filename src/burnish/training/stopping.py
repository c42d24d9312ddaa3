"""Ctrl-C and SIGTERM ask the run to stop at the next point where it can do so cleanly."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from burnish.errors import Interrupted


@contextmanager
def stop_on_signals() -> Iterator[Callable[[], None]]:
    """Yield a check that raises `Interrupted` once a signal has come."""
    received: list[int] = []

    def on_signal(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and signal.SIGINT in received:
            raise KeyboardInterrupt
        received.append(number)
        with suppress(OSError):  # Not through logging, whose locks the main thread may hold.
            os.write(2, b"\nSaving and stopping. Press Ctrl-C again to stop at once.\n")

    def check() -> None:
        if received:
            raise Interrupted("Interrupted. Run the same command to continue.")

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        yield check
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
