"""Terminal output: the log handler, guarded streams and small formatters."""

import errno
import io
import logging
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self, TextIO

from rich.console import Console

from burnish.utils.secrets import redact

# On import, these complain of optional kernels that Burnish does not use.
_NOISY = ("torchao", "torch.utils._pytree", "bitsandbytes.backends.cpu.ops")

WARNING_PREFIX = "Warning: "

output_closed = threading.Event()
"""It is set when a write finds that the terminal or the pipe's reader has gone."""


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


class ConsoleLogHandler(logging.Handler):
    """Inside its block, the package's log is shown on standard error."""

    def __init__(self) -> None:
        super().__init__()
        # Users' text is never markup.
        self.console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._log = logging.getLogger("burnish")
        self._log_level = self._log.level

    def __enter__(self) -> Self:
        self._log.addHandler(self)
        self._log.setLevel(self._log_level or logging.INFO)
        for name in _NOISY:
            logging.getLogger(name).addFilter(_is_error)
        return self

    def __exit__(self, *exception: object) -> None:
        self._log.removeHandler(self)
        self._log.setLevel(self._log_level)
        for name in _NOISY:
            logging.getLogger(name).removeFilter(_is_error)

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        text = (WARNING_PREFIX if warning else "") + redact(record.getMessage())
        self.console.print(
            escape_control(text), style="yellow" if warning else None, soft_wrap=True
        )


class GuardedStream:
    """A text stream that masks secrets, and discards its text once nobody can read it."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()  # A process may start without one.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._surviving_a_hangup():
            self._stream.write(redact(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with self._surviving_a_hangup():
            self._stream.flush()

    @contextmanager
    def _surviving_a_hangup(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            output_closed.set()
            with open(os.devnull, "w") as nowhere:  # For native code too, and the flush at exit.
                os.dup2(nowhere.fileno(), self._stream.fileno())


def escape_control(text: str) -> str:
    """Escape control characters, so that text from data or a model cannot steer the terminal."""
    return "".join(c if c in "\n\t" or not _is_control(c) else ascii(c)[1:-1] for c in text)


def _is_control(character: str) -> bool:
    return character < " " or "\x7f" <= character <= "\x9f" or "\ud800" <= character <= "\udfff"


def pluralize(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
