"""A recipe's `parallel` section."""

from typing import Literal

from pydantic import field_validator

from burnish.recipe.fields import Count, Section


class Parallel(Section):
    strategy: Literal["fsdp"] = "fsdp"
    """How several processes share the model."""
    processes: Count = 1
    """Training processes. This version runs one."""
    sequence: Count = 1
    """Processes that share each sequence. This version runs one."""

    @field_validator("processes", "sequence")
    @classmethod
    def _single(cls, value: int) -> int:
        if value != 1:
            raise ValueError("this version trains in one process; set it to 1")
        return value
