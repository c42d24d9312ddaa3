"""A recipe's `engine` section."""

from typing import Literal

from burnish.recipe.fields import Auto, Count, Section


class Engine(Section):
    name: Literal["local"] = "local"
    """What samples the responses."""
    slots: Count | Auto = "auto"
    """Responses that are generated at the same time."""
