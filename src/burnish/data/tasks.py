"""Tasks that are generated rather than read."""

from collections.abc import Callable
from typing import Any

from burnish.seeds import derive_seed

_OPERANDS = range(2, 50)
_HELD_OUT_PAIRS = 128


def addition(held_out: bool) -> list[dict[str, Any]]:
    """A pair is held out in both orders, so that 25 + 17 never teaches 17 + 25."""

    def scrambled(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
        return sorted(pairs, key=lambda pair: derive_seed("addition", *pair))

    distinct = [(a, b) for a in _OPERANDS for b in _OPERANDS if a < b]
    reserved = {frozenset(pair) for pair in scrambled(distinct)[:_HELD_OUT_PAIRS]}
    pairs = [(a, b) for a in _OPERANDS for b in _OPERANDS if ({a, b} in reserved) == held_out]
    return [
        {"prompt": f"What is {a} + {b}?", "answer": str(a + b), "answer_format": "last_number"}
        for a, b in scrambled(pairs)
    ]


TASKS: dict[str, Callable[[bool], list[dict[str, Any]]]] = {"addition": addition}
