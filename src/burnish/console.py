"""What the package logs, shown on standard error."""

import logging
from typing import Self

from rich.console import Console

from burnish.recipe.environment import redact

# On import, these complain of optional kernels that Burnish does not use.
_NOISY = ("torchao", "torch.utils._pytree", "bitsandbytes.backends.cpu.ops")


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


class Notices(logging.Handler):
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
        text = ("Warning: " if warning else "") + redact(record.getMessage())
        self.console.print(printable(text), style="yellow" if warning else None, soft_wrap=True)


def printable(text: str) -> str:
    """Text from data or from a model must not be able to steer the terminal."""
    return "".join(c if c in "\n\t" or not _is_control(c) else ascii(c)[1:-1] for c in text)


def _is_control(character: str) -> bool:
    return character < " " or "\x7f" <= character <= "\x9f" or "\ud800" <= character <= "\udfff"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def gibibytes(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
