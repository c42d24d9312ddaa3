"""Plain numbers as people and LaTeX write them, read exactly."""

import re
from fractions import Fraction

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\d.])\.\d+"
# A minus after a number or a bracket is a subtraction or a range, not a sign.
NUMBER = re.compile(
    rf"(?:(?<![\w)\]}}])-\$?)?(?:\d+ \d+/\d+|\d+/\d+|(?:{_DIGITS})(?:[eE][-+]?\d{{1,3}}(?!\d))?)",
    re.ASCII,
)
_DECORATION = re.compile(r"\\[!,;: ()\[\]]|\\?\$|\*\*|[€£]")
_LATEX_FRACTION = re.compile(r"(\d*)\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_LONGEST = 300


def tidy(text: str) -> str:
    """Without currency signs, maths delimiters, spacing commands and bold markers."""
    return _DECORATION.sub("", text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",")).strip()


def parse_number(text: str) -> Fraction | None:
    """The value, if the text is one number and nothing else."""
    text = _LATEX_FRACTION.sub(lambda m: f"{m[1]} {m[2]}/{m[3]}".lstrip(), tidy(text))
    text = text.removesuffix(".").removeprefix("+")
    if len(text) > _LONGEST or not NUMBER.fullmatch(text):
        return None
    try:
        size = sum(map(Fraction, text.removeprefix("-").replace(",", "").split()), Fraction())
    except ZeroDivisionError:
        return None
    return -size if text.startswith("-") else size


def last_number(text: str) -> str | None:
    numbers = NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    return numbers[-1] if numbers else None
