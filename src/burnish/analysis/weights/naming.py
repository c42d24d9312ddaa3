"""Where in a model a tensor is, to go by its name."""

import re

_NUMBERED = re.compile(r"(.*?\.\d+)\.(.*)")


def layer_and_part(name: str) -> tuple[str, str]:
    """A layer is a numbered block or, outside those, a module such as the embedding."""
    if numbered := _NUMBERED.fullmatch(name):
        return numbered[1], numbered[2]
    module, _, leaf = name.rpartition(".")
    return module or leaf, leaf
