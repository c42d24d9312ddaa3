"""How a call can go wrong."""

from dataclasses import dataclass

from burnish.user_code import describe_exception


class CallError(Exception):
    """Raised by a call that can say what went wrong, and whether another try could help."""

    def __init__(self, reason: str, retry: bool = True) -> None:
        super().__init__(reason)
        self.retry = retry


class TimedOut(CallError):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"gave no result in {seconds:g} seconds")


@dataclass(frozen=True)
class Failure:
    error: BaseException

    @property
    def reason(self) -> str:
        """Follows the name of what was called: "gave no result in 60 seconds"."""
        if isinstance(self.error, CallError):
            return str(self.error)
        return describe_exception(self.error)

    @property
    def worth_retrying(self) -> bool:
        return self.error.retry if isinstance(self.error, CallError) else True
