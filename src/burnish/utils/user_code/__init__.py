"""Load a user's function or class, notice when it changes, and say where it went wrong."""

from burnish.utils.user_code.loader import (
    LoadedFiles,
    UserCode,
    describe_exception,
    format_traceback,
    load,
    wrap_user_errors,
)

__all__ = [
    "LoadedFiles",
    "UserCode",
    "describe_exception",
    "format_traceback",
    "load",
    "wrap_user_errors",
]
