"""Calls as bytes. An object that every rank has a twin of travels as its number alone."""

import io
import pickle
import sys
from collections.abc import Mapping
from typing import Any

import cloudpickle

from burnish.user_code import MODULE_PREFIX


def encode(value: Any, twins: Mapping[int, Any]) -> bytes:
    numbers = {id(twin): number for number, twin in twins.items()}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, item: Any) -> int | None:
            return numbers.get(id(item))

    for name in [name for name in sys.modules if name.startswith(MODULE_PREFIX)]:
        cloudpickle.register_pickle_by_value(sys.modules[name])  # No other rank has run that file.
    Pickler(content := io.BytesIO()).dump(value)
    return content.getvalue()


def decode(content: bytes, twins: Mapping[int, Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return twins[number]

    return Unpickler(io.BytesIO(content)).load()
