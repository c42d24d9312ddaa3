"""Run as a script by `SymbolicChecker`: one JSON question in, one JSON verdict out, per line."""

import json
import logging
import math
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

from math_verify import parse, verify

_MEMORY_BYTES = 4 * 2**30


def _read(text: str, whole: bool) -> list[Any]:
    if whole:
        return parse(text, parsing_timeout=0)
    # Only the whole formula will do. By default, one that fails to parse gives a number inside it.
    formula = text.replace("\\$", "").replace("$", "").removeprefix("\\(").removesuffix("\\)")
    return parse(f"$\\boxed{{{formula}}}$", extraction_mode="first_match", parsing_timeout=0)


def _equal(reference: str, candidate: str, whole: bool) -> bool:
    expected, given = _read(reference, whole=False), _read(candidate, whole)
    return bool(verify(expected, given, timeout_seconds=None))


def main() -> None:
    logging.disable()
    with suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    replies, sys.stdout = sys.stdout, sys.stderr
    print(json.dumps(_equal("\\frac{1}{2}", "0.5", whole=False)), file=replies, flush=True)
    for line in sys.stdin:
        # The alarm ends this process if it is stuck and the trainer is no longer there to.
        signal.alarm(math.ceil(float(sys.argv[1])) + 5)
        print(json.dumps(_equal(*json.loads(line))), file=replies, flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    main()
